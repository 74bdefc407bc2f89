"""What a change of pace, or a wrong frame rate, costs: the same walks, played slower or faster.

Someone who hurries also takes longer steps, which this does not show. nm-01 to 04 are enrolled, and nm-05 and 06 probe.

python -m benchmarks.accuracy.pace CASIA_B [--people 100-124] [--views 000 036 072 090 144] [--paces 0.8 0.9 1 1.1 1.2]
"""

from benchmarks.accuracy.labelled import (
    EvaluatedWalk,
    WalkEvaluator,
    build_parser,
    build_trials,
    format_rate,
    select_answered,
)
from benchmarks.accuracy.site_data import ENROLLED, PLAIN, read_casia_b
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.model.silhouette.walk import MODEL_FPS


def format_cells(gallery: list[EvaluatedWalk], probes: list[EvaluatedWalk], calibration: Calibration) -> list[str]:
    """The figures for one row of the table. A refused probe counts as not named."""
    answered = select_answered(probes)
    trials = build_trials(answered, [walk for walk in gallery if walk.enrols])
    known, refused = trials.run_searches(strangers=False), [False] * (len(probes) - len(answered))
    names = [(trial.find_named_person(calibration, DEFAULT_TARGET), trial.person) for trial in known]
    return [
        format_rate([trial.search.neighbours[0].subject_id == trial.person for trial in known] + refused),
        format_rate([name == person for name, person in names] + refused),
        str(sum(name not in (person, None) for name, person in names)),
        format_rate(
            [
                trial.find_named_person(calibration, DEFAULT_TARGET) is not None
                for trial in trials.run_searches(strangers=True)
            ]
        ),
        str(len(refused)),
    ]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--views", nargs="+", default=["000", "036", "072", "090", "144"])
    parser.add_argument("--paces", type=float, nargs="+", default=[0.8, 0.9, 1, 1.1, 1.2])
    args = parser.parse_args()
    evaluator = WalkEvaluator(args.model, args.cache)
    walks = [walk for walk in read_casia_b(args.data, args.people) if walk.label.view in args.views]

    def evaluate_at_pace(role: str, pace: float) -> list[EvaluatedWalk]:
        return [
            evaluator.evaluate_masks(w.label, role, w.load()[0], fps=pace * MODEL_FPS) for w in walks if w.role == role
        ]

    gallery = evaluate_at_pace(ENROLLED, 1)
    print("| Pace | Of | Rank-1 | Named | Given another's name | Strangers named | Refused |")
    for pace in args.paces:
        probes, galleries = evaluate_at_pace(PLAIN, pace), {"the probes": gallery}
        if pace != 1:
            galleries["every walk"] = evaluate_at_pace(ENROLLED, pace)
        for subset, enrolled in galleries.items():
            print(
                f"| {pace} | {subset} | {' | '.join(format_cells(enrolled, probes, evaluator.calibration))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
