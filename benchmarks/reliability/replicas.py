"""Two replicas on PostgreSQL, with clients that enrol, search, erase and revoke, each request on either replica.

python -m benchmarks.reliability.replicas [--seconds 10]
"""

import argparse
import json

from harness.postgres import Postgres
from harness.replicas import FAULTS, measure_replicas

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    with Postgres() as server:
        result = measure_replicas(server, parser.parse_args().seconds)
    print(json.dumps(result))
    raise SystemExit(any(result[fault] for fault in FAULTS))
