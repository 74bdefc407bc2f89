"""Where to put a camera, what to enrol, and what several passes add: from CASIA-B's views and outfits.

Walks that the service would refuse are left out. Names are given at the default target of 1%.

python -m benchmarks.accuracy.cameras CASIA_B [--people 100-124] [--cache DIRECTORY]
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import combinations

import numpy as np

from benchmarks.accuracy.labelled import (
    EvaluatedWalk,
    WalkEvaluator,
    build_parser,
    build_trials,
    format_rate,
    select_answered,
)
from benchmarks.accuracy.site_data import ENROLLED, read_casia_b
from gaitdef.gallery.scoring import agreement
from gaitdef.gallery.scoring.agreement import PassScore
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET, combine_probabilities
from gaitdef.training.calibration.trials import Trial

VIEWS = [f"{degrees:03}" for degrees in range(0, 181, 18)]
SIDE = ["090"]
PROBES = {"same clothes": ("nm-05", "nm-06"), "bag": ("bg-02",), "coat": ("cl-02",)}


class Site:
    def __init__(self, walks: list[EvaluatedWalk], calibration: Calibration) -> None:
        self.labels, self.calibration = [walk.label for walk in walks], calibration
        self.trials = build_trials(walks, walks)

    def select_indices(self, conditions: Collection[str], views: Collection[str]) -> list[int]:
        return [
            index for index, label in enumerate(self.labels) if label.condition in conditions and label.view in views
        ]

    def search(self, gallery: list[int], probes: list[int], strangers: bool = False) -> list[Trial]:
        return self.trials.run_searches(strangers=strangers, gallery=gallery, probes=probes)

    def format_scores(self, trials: list[Trial]) -> str:
        first = np.mean([trial.search.neighbours[0].subject_id == trial.person for trial in trials])
        named = np.mean([trial.find_named_person(self.calibration, DEFAULT_TARGET) == trial.person for trial in trials])
        return f"{named:.0%} ({first:.0%})"

    def build_pass_score(self, trial: Trial) -> PassScore:
        decision, nearest = trial.decide_match(self.calibration, DEFAULT_TARGET), trial.search.neighbours[0].subject_id
        fields = {
            "nearest_subject": nearest,
            "false_match_probability": decision.probabilities[nearest],
            "is_named": decision.match is not None,
        }
        return PassScore(trial.probe.embedding, trial.probe.magnitude, **fields)


def print_row(title: str, cells: list[str]) -> None:
    print(f"| {title} | {' | '.join(cells)} |")


def report_placement(site: Site) -> None:
    print("Named (and rank-1), by the probe's view")
    print_row("Enrolled", VIEWS)
    for title, conditions, enrolled in [
        ("Same view; same clothes", PROBES["same clothes"], None),
        ("Same view; a coat", ("cl-01", "cl-02"), None),
        ("From the side; same clothes", PROBES["same clothes"], SIDE),
    ]:
        galleries = [site.select_indices(("nm-01", "nm-02"), enrolled or [view]) for view in VIEWS]
        trials = [
            site.search(g, site.select_indices(conditions, [view])) for g, view in zip(galleries, VIEWS, strict=True)
        ]
        print_row(title, [site.format_scores(view_trials) for view_trials in trials])


def report_enrolment(site: Site) -> None:
    print("\nNamed (and rank-1), probing from every view")
    print_row("Enrolled", list(PROBES))
    three_views = ["036", "090", "144"]
    for title, conditions, views in [
        ("1 walk from the side", ["nm-01"], SIDE),
        ("4 walks from the side", ["nm-01", "nm-02", "nm-03", "nm-04"], SIDE),
        ("3 views", ["nm-01"], three_views),
        ("5 views", ["nm-01"], ["000", *three_views, "180"]),
        ("11 views", ["nm-01"], VIEWS),
        ("5 views, each also with a bag and in a coat", ["nm-01", "bg-01", "cl-01"], ["000", *three_views, "180"]),
    ]:
        gallery = site.select_indices(conditions, views)
        print_row(
            title,
            [
                site.format_scores(site.search(gallery, site.select_indices(probes, VIEWS)))
                for probes in PROBES.values()
            ],
        )


def report_several_passes(site: Site) -> None:
    """Measure decisions over several passes, treating one person's walks in one view as the passes of a video."""
    gallery, probes = (
        site.select_indices(("nm-01", "nm-02"), VIEWS),
        site.select_indices(("nm-03", "nm-04", "nm-05", "nm-06"), VIEWS),
    )
    known, strangers = defaultdict(list), defaultdict(list)
    for videos in (known, strangers):
        for index, trial in zip(probes, site.search(gallery, probes, videos is strangers), strict=True):
            videos[trial.person, site.labels[index].view].append(site.build_pass_score(trial))

    def format_share(videos: list, predicate: Callable[[list[PassScore]], bool]) -> str:
        return format_rate([predicate(video) for video in videos])

    def has_several_people(passes: list[PassScore]) -> bool:
        return agreement.has_several_people(passes, site.calibration)

    def is_named(passes: list[PassScore]) -> bool:
        return not has_several_people(passes) and combine_probabilities(passes, DEFAULT_TARGET).is_named

    print()
    print_row(
        "Passes", ["Enrolled people named", "Strangers named", "Strangers, if any pass could name", "Called different"]
    )
    for count in (1, 2, 4):
        own, others = (
            [list(c) for v in videos.values() for c in combinations(v, count)] for videos in (known, strangers)
        )
        naive = format_share(others, lambda passes: any(score.is_named for score in passes))
        print_row(
            str(count),
            [format_share(own, is_named), format_share(others, is_named), naive, format_share(own, has_several_people)],
        )
    pairs = [(a, b) for a, b in combinations(known, 2) if a[1] == b[1]]
    print(
        "Two enrolled people called different:",
        format_share([[known[a][0], known[b][0]] for a, b in pairs], has_several_people),
    )
    mixed = [[known[a][0], strangers[b][0]] for a, b in pairs]
    print("An enrolled person and a stranger called different:", format_share(mixed, has_several_people))


def main() -> None:
    args = build_parser(__doc__).parse_args()
    evaluator = WalkEvaluator(args.model, args.cache)
    walks = (
        replace(walk, role=ENROLLED) if walk.label.condition in ("bg-01", "cl-01") else walk
        for walk in read_casia_b(args.data, args.people)
    )
    site = Site(select_answered(map(evaluator.evaluate_labelled_walk, walks)), evaluator.calibration)
    for measure in (report_placement, report_enrolment, report_several_passes):
        measure(site)


if __name__ == "__main__":
    main()
