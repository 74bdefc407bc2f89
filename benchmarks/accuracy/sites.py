"""How often strangers, and enrolled people, are named at sites that the calibration has not seen.

Each site is measured as it was filmed, and with its frames thinned out to slower rates. CASIA-B is also measured from
one side walk, and with every fault of `training/data/degradations.py`, applied to both enrolments and probes.
Galleries that mix two sites are measured too. A stranger's search is a probe whose own person is not in the gallery. A
refused probe counts as not named.
`benchmarks.accuracy.site_data` gives the layout of DATA.

python -m benchmarks.accuracy.sites DATA [--cache DIRECTORY] [--parts sites slow faults]
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np

from benchmarks.accuracy.labelled import (
    EvaluatedWalk,
    WalkEvaluator,
    build_parser,
    build_trials,
    format_rate,
    select_answered,
)
from benchmarks.accuracy.site_data import ENROLLED, PLAIN, LabelledWalk, read_sites
from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.scoring import agreement
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.gallery.scoring.monitoring import Drift, assess_drift, flag_walk, summarise_search
from gaitdef.training.calibration.trials import Trial
from gaitdef.training.data.degradations import DEGRADATIONS, degrade_masks, enlarge_and_pad

SIZES = (1, 3, 12)
SLOW_RATES = (12.5, 8, 5)
_DRAWS = 40  # random galleries of each size above 1
_SOME_VIEWS = ("036", "090")  # of CASIA-B, for slow rates and faults


class Site:
    def __init__(
        self, gallery: Sequence[EvaluatedWalk], probes: Sequence[EvaluatedWalk], calibration: Calibration
    ) -> None:
        self.walks, self.probes, self.answered = (
            [walk for walk in gallery if walk.enrols],
            probes,
            select_answered(probes),
        )
        self.calibration, self.trials = calibration, build_trials(self.answered, self.walks)
        self.people = sorted({walk.label.person for walk in self.walks})

    def find_named_person(self, trial: Trial) -> str | None:
        return trial.find_named_person(self.calibration, DEFAULT_TARGET)

    def search_galleries(self, size: int) -> Iterator[tuple[set[str], Trial]]:
        """Every probe, against galleries of this many people."""
        groups = list(combinations(self.people, size)) if size == 1 else []
        if not groups:
            random = np.random.default_rng(0)
            groups = [random.choice(self.people, size, replace=False).tolist() for _ in range(_DRAWS)]
        for group in map(set, groups):
            columns = [column for column, walk in enumerate(self.walks) if walk.label.person in group]
            yield from ((group, trial) for trial in self.trials.run_searches(strangers=False, gallery=columns))

    def format_strangers(self) -> str:
        """The false match rate at each gallery size, and in brackets how many pairs of people were confused."""
        sized = [
            [t for group, t in self.search_galleries(n) if t.person not in group] for n in SIZES if n < len(self.people)
        ]
        cells = []
        for trials in (*sized, self.trials.run_searches(strangers=True)):
            wrong = [frozenset((trial.person, name)) for trial in trials if (name := self.find_named_person(trial))]
            cells.append(f"{len(wrong) / len(trials):.1%} ({len(set(wrong))})")
        return " | ".join(cells)

    def format_named(self, trials: Sequence[Trial], role: str) -> str:
        right = {trial.probe.label for trial in trials if self.find_named_person(trial) == trial.person}
        return format_rate([w.label in right for w in self.probes if w.role == role and w.label.person in self.people])

    def format_enrolled(self) -> str:
        whole, alone = (
            self.trials.run_searches(strangers=False),
            [t for group, t in self.search_galleries(1) if t.person in group],
        )
        roles = sorted({walk.role for walk in self.probes}, key=lambda role: (role != PLAIN, role))
        wrong = sum(
            self.find_named_person(trial) not in (trial.person, None) for trial in whole if trial.person in self.people
        )
        by_role = ", ".join(f"{role} {self.format_named(whole, role)}" for role in roles)
        return f"{by_role}; plain, by a gallery of one {self.format_named(alone, PLAIN)}; given another's name {wrong}"

    def format_pairs(self) -> str:
        """Grouping errors when two enrolled walks from one camera are treated as the passes of one video."""
        passes = [(walk.label, agreement.PassScore(*walk.sample[1:])) for walk in self.walks]
        as_one: dict[bool, list[bool]] = {True: [], False: []}
        for (a, first_pass), (b, other) in combinations(passes, 2):
            if a.view == b.view:
                as_one[a.person == b.person].append(
                    len(agreement.group_by_person([first_pass, other], self.calibration)) == 1
                )
        split_rate = format_rate([not x for x in as_one[True]])
        return f"two people as one {format_rate(as_one[False])}; one person as two {split_rate}"

    def format_flags(self) -> str:
        """Each walk screened against the rest, and again as if it had been filed under the next person."""
        following = dict(zip(self.people, np.roll(self.people, 1), strict=True))
        flags, caught = Counter[str](), []
        for walk, trial in zip(
            self.walks, build_trials(self.walks, self.walks).run_searches(strangers=True), strict=True
        ):
            own, wrong = (
                [other.sample.embedding for other in self.walks if other.label.person == person and other is not walk]
                for person in (trial.person, following[trial.person])
            )
            reference = Reference(*walk.sample[1:])
            flags.update(flag.code for flag in flag_walk(reference, own, trial.search, self.calibration))
            misfiled = flag_walk(reference, wrong, trial.search, self.calibration)
            caught.append(any(flag.code == "unlike_own" for flag in misfiled))
        return f"{dict(flags)} of {len(self.walks)}; misfiled walks flagged unlike_own {format_rate(caught)}"

    def measure_drift(self) -> Drift:
        scores = [
            summarise_search(trial.search, trial.impostor_scales, trial.decide_match(self.calibration, DEFAULT_TARGET))
            for trial in self.trials.run_searches(strangers=False)
        ]
        return assess_drift(scores, len(self.probes) - len(self.answered), self.calibration)


def report_site(title: str, walks: list[EvaluatedWalk], calibration: Calibration, *, in_full: bool = False) -> None:
    gallery, probes = ([walk for walk in walks if (walk.role == ENROLLED) == side] for side in (True, False))
    site, everyone = Site(gallery, probes, calibration), {walk.label.person for walk in walks}
    print(f"\n{title}: {len(site.walks)} walks of {len(site.people)} people enrolled")
    print("  strangers named by 1 | 3 | 12 | all (pairs):", site.format_strangers())
    print("  named correctly:", site.format_enrolled())
    print("  refused at enrolment:", format_rate([not walk.enrols for walk in walks]), end="; ")
    print("people shut out:", len(everyone - {walk.label.person for walk in walks if walk.enrols}))
    if in_full:
        print(
            "  passes:", site.format_pairs(), "\n  flags:", site.format_flags(), "\n ", site.measure_drift(), flush=True
        )


def report_side_walk(walks: list[EvaluatedWalk], calibration: Calibration) -> None:
    """CASIA-B's plain walks from the other views, with each person enrolled by one walk from the side."""
    gallery = [walk for walk in walks if walk.label[1:] == ("nm-01", "090")]
    site = Site(gallery, [walk for walk in walks if walk.role == PLAIN and walk.label.view != "090"], calibration)
    print("  from one side walk:", site.format_enrolled(), "\n    strangers:", site.format_strangers())


def report_first_people(walks: list[EvaluatedWalk], calibration: Calibration, person_count: int) -> None:
    people = sorted({walk.label.person for walk in walks if walk.role == ENROLLED and walk.enrols})[:person_count]
    gallery = [walk for walk in walks if walk.role == ENROLLED and walk.label.person in people]
    site = Site(gallery, [walk for walk in walks if walk.role != ENROLLED], calibration)
    print(f"  with {len(people)} people enrolled:", site.format_enrolled())


def report_mixed_galleries(walks_by_site: dict[str, list[EvaluatedWalk]], calibration: Calibration) -> None:
    """Strangers of one site, searched for in a gallery of one person from their site and up to 11 from another."""
    for site, other_site in permutations(walks_by_site, 2):
        own, others = (
            [w for w in walks_by_site[name] if w.role == ENROLLED and w.enrols] for name in (site, other_site)
        )
        other_people = sorted({walk.label.person for walk in others})[: max(SIZES) - 1]
        others = [replace(w, sample=w.sample._replace(label=w.label._replace(person=f"other {w.label.person}")))
                  for w in others if w.label.person in other_people]  # fmt: skip
        probes = select_answered(walk for walk in walks_by_site[site] if walk.role == PLAIN)
        trials, is_named = build_trials(probes, others + own), []
        for person in sorted({walk.label.person for walk in own}):
            columns = [len(others) + index for index, walk in enumerate(own) if walk.label.person == person]
            searches = trials.run_searches(strangers=False, gallery=[*range(len(others)), *columns])
            is_named += [
                bool(trial.find_named_person(calibration, DEFAULT_TARGET))
                for trial in searches
                if trial.person != person
            ]
        print(f"One person of {site} among {other_site}: strangers named {format_rate(is_named)}", flush=True)


def is_tried_slowly(walk: LabelledWalk) -> bool:
    """Whether a walk is among those tried at slow rates."""
    if walk.label.condition.startswith("nm-"):
        return walk.label.view in _SOME_VIEWS and walk.label.condition not in ("nm-03", "nm-04")
    return walk.role in (ENROLLED, PLAIN)


def report_faults(evaluator: WalkEvaluator, casia_b: list[LabelledWalk]) -> None:
    print("\n| Fault | Taken as probes | Enrolled | Strangers named by 1 (pairs) | 3 | 12 | all |")
    selected = [walk for walk in casia_b if walk.label.condition == "nm-05" and walk.label.view in _SOME_VIEWS]
    clean = {walk.label: enlarge_and_pad(walk.load()[0]) for walk in selected}
    for fault in DEGRADATIONS:
        walks = [
            evaluator.evaluate_masks(label, ENROLLED, degrade_masks(masks, fault)) for label, masks in clean.items()
        ]
        people = {walk.label.person for walk in walks if walk.enrols}
        named = Site(walks, walks, evaluator.calibration).format_strangers() if len(people) > 5 else "too few people"
        print(
            f"| {fault} | {len(select_answered(walks))} | {sum(walk.enrols for walk in walks)} | {named} |", flush=True
        )


def main() -> None:
    parser = build_parser(__doc__, "a directory with a subdirectory for each site")
    parser.add_argument("--parts", nargs="+", default=["sites", "slow", "faults"], choices=["sites", "slow", "faults"])
    args = parser.parse_args()
    evaluator, sites = WalkEvaluator(args.model, args.cache), read_sites(args.data, args.people)
    walks_by_site = {}
    for name, walks in sites.items():
        if "sites" in args.parts:
            embedded = walks_by_site[name] = [evaluator.evaluate_labelled_walk(walk) for walk in walks]
            report_site(name, embedded, evaluator.calibration, in_full=True)
            if name == "CASIA-B":
                report_side_walk(embedded, evaluator.calibration)
            if name == "CASIA-C":
                report_first_people(embedded, evaluator.calibration, 50)
        for rate in SLOW_RATES if "slow" in args.parts else ():
            if (step := round(walks[0].fps / rate)) > 1 and (slow_walks := list(filter(is_tried_slowly, walks))):
                report_site(
                    f"{name} at {rate} fps",
                    [evaluator.evaluate_labelled_walk(walk, step) for walk in slow_walks],
                    evaluator.calibration,
                )
    walks_by_site.pop("CASIA-B turning", None)  # its people are CASIA-B's
    report_mixed_galleries(walks_by_site, evaluator.calibration)
    if "faults" in args.parts and "CASIA-B" in sites:
        report_faults(evaluator, sites["CASIA-B"])


if __name__ == "__main__":
    main()
