"""How well /compare's likelihood ratios are calibrated at each site, as Cllr: 0 is perfect, and 1 is no use.

Each enrolled walk is compared with each plain probe from the same camera. With the Netherlands Forensic Institute's
`lir` installed, that library checks the figures, and gives the bounds that each site's own data would support.

python -m benchmarks.accuracy.likelihood DATA [--cache DIRECTORY]
"""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from benchmarks.accuracy.labelled import WalkEvaluator, build_parser, select_answered
from benchmarks.accuracy.site_data import ENROLLED, PLAIN, read_sites
from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.scoring.score import compare_references
from gaitdef.training.calibration.calibrate import compute_cllr

_CASIA_B_VIEWS = ("000", "054", "090", "144")


def check_with_lir(ratios: np.ndarray, is_same: np.ndarray) -> str:
    from lir.algorithms.bayeserror import elub
    from lir.data.models import LLRData
    from lir.metrics import cllr, cllr_min

    data = LLRData(features=ratios, hypothesis=is_same.astype(int))
    low, high = elub(data)
    return f"; lir: Cllr {cllr(data):.3f}, least possible {cllr_min(data):.3f}, bounds {low:.1f} to {high:.1f}"


def main() -> None:
    args = build_parser(__doc__, "a directory with a subdirectory for each site").parse_args()
    evaluator = WalkEvaluator(args.model, args.cache)
    for name, walks in read_sites(args.data, args.people).items():
        selected = [walk for walk in walks if name != "CASIA-B" or walk.label.view in _CASIA_B_VIEWS]
        # Both walks of a comparison get an impostor scale, as enrolled ones do.
        first, second = (
            [
                evaluated.sample
                for evaluated in select_answered(
                    evaluator.evaluate_labelled_walk(replace(w, role=ENROLLED)) for w in selected if w.role == role
                )
            ]
            for role in (ENROLLED, PLAIN)
        )
        pairs = [(a, b) for a in first for b in second if a.label.view == b.label.view]
        ratios = np.array(
            [
                compare_references(Reference(*a[1:]), Reference(*b[1:]), evaluator.calibration).log10_likelihood_ratio
                for a, b in pairs
            ]
        )
        is_same = np.array([a.label.person == b.label.person for a, b in pairs])
        same, different = ratios[is_same], ratios[~is_same]
        print(
            f"{name}: Cllr {compute_cllr(same, different):.3f} on {len(same)} and {len(different)} pairs; misleading "
            f"{np.mean(same < 0):.1%} and {np.mean(different > 0):.1%}",
            check_with_lir(ratios, is_same) if find_spec("lir") else "",
            flush=True,
        )


if __name__ == "__main__":
    main()
