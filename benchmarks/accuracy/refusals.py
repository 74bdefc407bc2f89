"""How often ordinary walks, and degraded ones, are refused.

python -m benchmarks.accuracy.refusals --casia-b DIR --subjects 100-124 --casia-a DIR
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.checks import MINIMUMS
from gaitdef.model.silhouette.reading import read_array_walk
from gaitdef.training.data.degradations import DEGRADATIONS, Masks, enlarge_and_pad


def report_refusals(label: str, walks: Iterable[Masks]) -> None:
    outcomes: dict[str, Counter[str]] = {purpose: Counter() for purpose in MINIMUMS}
    for masks in walks:
        for purpose in MINIMUMS:
            try:
                read_array_walk(masks, purpose=purpose)
                outcomes[purpose]["accepted"] += 1
            except WalkError as refusal:
                outcomes[purpose][refusal.code] += 1
    total = outcomes["enrol"].total()
    rates = "".join(f"{1 - counts.pop('accepted', 0) / total:10.1%}" for counts in outcomes.values())
    causes = ", ".join(f"{code} {count}" for code, count in outcomes["enrol"].most_common())
    print(f"{label:24}{total:6}{rates}  {causes}", flush=True)


def read_raw_walk(directory: Path) -> Masks:
    return np.array([Image.open(file) for file in sorted(directory.glob("*.png"))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--casia-b", type=Path, help="aligned walks, as 075/nm-01/090.npy")
    parser.add_argument("--subjects", default="100-124")
    parser.add_argument("--casia-a", type=Path, help="raw masks, as person/walk/*.png")
    parser.add_argument("--degraded", type=int, default=110, help="how many CASIA-B walks to degrade in each way")
    args = parser.parse_args()
    print(f"{'refused':24}{'walks':>6}{'identify':>10}{'enrol':>10}  causes at enrolment")
    if args.casia_a:
        report_refusals("CASIA-A", map(read_raw_walk, sorted(args.casia_a.glob("*/*"))))
    if args.casia_b:
        first, last = map(int, args.subjects.split("-"))
        files = [file for file in sorted(args.casia_b.glob("*/*/*.npy")) if first <= int(file.parts[-3]) <= last]
        report_refusals(f"CASIA-B {args.subjects}", map(np.load, files))
        for kind in ("nm", "bg", "cl"):
            report_refusals(f"  {kind}", (np.load(file) for file in files if file.parent.name.startswith(kind)))
        for view in sorted({file.stem for file in files}):
            report_refusals(f"  view {view}", (np.load(file) for file in files if file.stem == view))
        if args.degraded:
            walks = [
                enlarge_and_pad(np.load(files[i]))
                for i in np.random.default_rng(0).permutation(len(files))[: args.degraded]
            ]
            report_refusals("not degraded", walks)
            for name, degrade in DEGRADATIONS.items():
                report_refusals(name, map(degrade, walks))


if __name__ == "__main__":
    main()
