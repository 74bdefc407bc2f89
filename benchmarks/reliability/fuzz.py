"""Fuzz every input format. Reports crashes (anything but a walk or a refusal), the slowest case and peak memory.

python -m benchmarks.reliability.fuzz --seconds 60
"""

import argparse
import resource
import time
import traceback
import warnings
from collections import Counter

import numpy as np

from gaitdef.model.errors import WalkError
from harness import formats
from harness.formats import read_walk


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    masks = np.ascontiguousarray(formats.generate_masks(frames=26)[:, 40:216:2, 100:252:2])
    samples = [(name, encoder(masks)) for name, encoder in (formats.LOSSLESS | formats.LOSSY).items()]
    rng = np.random.default_rng(args.seed)
    outcomes: Counter[str] = Counter()
    slowest, start = (0.0, ""), time.monotonic()
    while time.monotonic() - start < args.seconds:
        name, parts = samples[outcomes.total() % len(samples)]
        parts = list(parts)
        for index in set(rng.integers(len(parts), size=3)):
            parts[index] = (parts[index][0], formats.corrupt_bytes(parts[index][1], rng))
        case_start = time.monotonic()
        try:
            read_walk(parts).clip()
            outcomes["read"] += 1
        except WalkError as error:
            outcomes[error.code] += 1
        except Exception:
            print(f"case {outcomes.total()} ({name}):\n{traceback.format_exc()}")
            outcomes["CRASHED"] += 1
        slowest = max(slowest, (time.monotonic() - case_start, name))
    print(f"{outcomes.total()} cases over {len(samples)} forms: {dict(outcomes.most_common())}")
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"crashes {outcomes['CRASHED']}; slowest {slowest[0]:.2f} s ({slowest[1]}); peak resident {peak_mib:.0f} MiB")
    return bool(outcomes["CRASHED"])


if __name__ == "__main__":
    raise SystemExit(main())
