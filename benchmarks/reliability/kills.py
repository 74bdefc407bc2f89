"""kill -9 the service, again and again, while clients enrol, search and delete synthetic walks.

python -m benchmarks.reliability.kills [--kills 50] [--workers 1]
"""

import argparse
import json

from harness.kills import FAULTS, measure_kills

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--workers", type=int, default=1)
    result = measure_kills(**vars(parser.parse_args()))
    print(json.dumps(result))
    raise SystemExit(any(result[fault] for fault in FAULTS))
