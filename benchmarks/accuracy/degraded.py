"""How often strangers are named when walks are degraded alike, in each way and in each pair of ways.

Each person's nm-05 walks are degraded. Those that the service would take serve as enrolments and as probes.
Clean enrolments are nm-01 to 04, and clean probes are the other walks.
A pair of degradations is tried on a few walks first, and goes no further if all are refused.

python -m benchmarks.accuracy.degraded CASIA_B [--people 100-124] [--views 090 036] [--pairs]
"""

from collections.abc import Sequence
from itertools import combinations

from benchmarks.accuracy.labelled import (
    EvaluatedWalk,
    WalkEvaluator,
    build_parser,
    build_trials,
    format_rate,
    read_accepted_clip,
    select_answered,
)
from benchmarks.accuracy.site_data import ENROLLED, read_casia_b
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.training.data.degradations import DEGRADATIONS, degrade_masks, enlarge_and_pad

LIMIT = 0.015
SAMPLE_SIZE = 4
CASES = ("probes", "one", "one+probes", "all", "all+probes", "alone+probes")


def run_cases(
    gallery: list[EvaluatedWalk], probes: list[EvaluatedWalk], degraded: list[EvaluatedWalk], calibration: Calibration
) -> dict[str, list[bool]]:
    """For each case, whether each impostor search named someone.

    A case's name says what is degraded: the `probes`, `one` person's enrolments, `all` enrolments, or those of a person
    who is `alone` in the gallery.
    """
    walks, all_probes = gallery + [walk for walk in degraded if walk.enrols], probes + degraded
    trials, named = build_trials(all_probes, walks), {case: list[bool]() for case in CASES}
    clean_columns, degraded_columns = range(len(gallery)), range(len(gallery), len(walks))
    clean_rows, degraded_rows = range(len(probes)), range(len(probes), len(all_probes))

    def search(case: str, columns: Sequence[int], rows: Sequence[int], excluded_person: str = "") -> None:
        searches = trials.run_searches(strangers=True, gallery=columns, probes=rows)
        named[case] += [
            t.find_named_person(calibration, DEFAULT_TARGET) is not None
            for t in searches
            if t.search.people and t.person != excluded_person
        ]

    search("probes", clean_columns, degraded_rows)
    search("all", degraded_columns, clean_rows)
    search("all+probes", degraded_columns, degraded_rows)
    for person in sorted({walks[column].label.person for column in degraded_columns}):
        person_columns = [column for column in degraded_columns if walks[column].label.person == person]
        columns = person_columns + [column for column in clean_columns if walks[column].label.person != person]
        search("one", columns, clean_rows, excluded_person=person)
        search("one+probes", columns, degraded_rows, excluded_person=person)
        search("alone+probes", person_columns, degraded_rows)
    return named


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--views", nargs="+", default=["090", "036"])
    parser.add_argument("--pairs", action="store_true", help="pairs of degradations, in place of single ones")
    args = parser.parse_args()
    evaluator = WalkEvaluator(args.model, args.cache)
    labelled_walks = [walk for walk in read_casia_b(args.data, args.people) if walk.label.view in args.views]
    gallery = [evaluator.evaluate_labelled_walk(walk) for walk in labelled_walks if walk.role == ENROLLED]
    probes = select_answered(
        evaluator.evaluate_labelled_walk(w)
        for w in labelled_walks
        if w.role != ENROLLED and w.label.condition != "nm-05"
    )
    walks = {walk.label: enlarge_and_pad(walk.load()[0]) for walk in labelled_walks if walk.label.condition == "nm-05"}
    sample_walks = list(walks.values())[:: max(len(walks) // SAMPLE_SIZE, 1) | 1][
        :SAMPLE_SIZE
    ]  # an odd step mixes the views

    print(f"{'':44}{'probes':>7}{'enrol':>6}", *(f"{case:>12}" for case in CASES), f"\n{f'taken of {len(walks)}':>57}")
    refused, exceeded, totals = 0, [], {case: list[bool]() for case in CASES}
    gallery = [walk for walk in gallery if walk.enrols]
    clean_searches = build_trials(probes, gallery).run_searches(strangers=True)
    print(
        "With nothing degraded:",
        format_rate([t.find_named_person(evaluator.calibration, DEFAULT_TARGET) is not None for t in clean_searches]),
    )
    for name in map(" + ".join, combinations(DEGRADATIONS, 2 if args.pairs else 1)):
        is_accepted = not args.pairs or any(read_accepted_clip(degrade_masks(masks, name))[0] for masks in sample_walks)
        degraded = select_answered(
            evaluator.evaluate_masks(label, ENROLLED, degrade_masks(masks, name))
            for label, masks in walks.items()
            if is_accepted
        )
        if not degraded:
            refused += 1
            continue
        named = run_cases(gallery, probes, degraded, evaluator.calibration)
        counts = (f"{sum(named[case])}/{len(named[case])}".rjust(12) for case in CASES)
        print(f"{name:44}{len(degraded):7}{sum(walk.enrols for walk in degraded):6}", *counts, flush=True)
        for case, outcomes in named.items():
            totals[case] += outcomes
            exceeded += [f"{name} ({case})"] * (sum(outcomes) > LIMIT * len(outcomes))
    print(f"{'in all':57}", *(f"{sum(outcomes)}/{len(outcomes)}".rjust(12) for outcomes in totals.values()))
    print(f"Always refused: {refused}. Over {LIMIT:.1%}: {', '.join(exceeded) or 'none'}.")


if __name__ == "__main__":
    main()
