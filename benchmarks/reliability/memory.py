"""The service's resident memory over mixed requests: synthetic walks of many lengths, bad input, erasures.

It fails on a server error, or if memory grows by `MAX_GROWTH_MB` in the second half of the run.

python -m benchmarks.reliability.memory [--requests 2000] [--small-model]
"""

import argparse
import io
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gaitdef.model import synthetic
from harness.live import Server, generate_walk_npy, serialize_array, write_small_model

SAMPLE_COUNT = 10
MAX_GROWTH_MB = 60
MAX_FRAMES = 300  # frames; more than the CPU's longest forward pass, so that every pass size is used


def measure_memory(requests: int, small: bool) -> dict[str, Any]:
    walks = [np.load(io.BytesIO(generate_walk_npy(person, frames=MAX_FRAMES))) for person in range(3)]
    raw = serialize_array(synthetic.render_walk(0, frames=60))

    def send_request(seed: int) -> int:
        rng = random.Random(seed)
        walk = serialize_array(rng.choice(walks)[: rng.randrange(30, MAX_FRAMES)])
        subject = f"/galleries/default/subjects/p{rng.randrange(10)}"
        method, path, body = rng.choice(
            [
                ("POST", f"{subject}/walks", {"files": {"walk": walk}}),
                ("POST", "/identify", {"content": walk}),
                ("POST", "/identify", {"files": {"walk": raw}}),
                ("POST", "/embed", {"content": walk}),
                ("POST", "/identify", {"content": raw[: rng.randrange(len(raw))]}),
                ("POST", "/identify", {"content": walk, "headers": {"Authorization": "Bearer wrong"}}),
                ("GET", "/audit", {}),
                ("DELETE", subject, {}),
            ]
        )
        return server.http.request(method, path, **body).status_code

    statuses: Counter[int] = Counter()
    resident = []
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(4) as pool:
        data_dir = Path(directory)
        with Server(data_dir, model=write_small_model(data_dir) if small else None) as server:
            for seeds in np.array_split(np.arange(requests), SAMPLE_COUNT):
                statuses.update(pool.map(send_request, seeds.tolist()))
                resident.append(round(server.resident_mb()))
    return {"statuses": dict(statuses), "resident_mb": resident}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--small-model", dest="small", action="store_true", help="test the service, not the network")
    result = measure_memory(**vars(parser.parse_args()))
    print(json.dumps(result))
    assert max(result["statuses"]) < 500
    assert result["resident_mb"][-1] < result["resident_mb"][SAMPLE_COUNT // 2 - 1] + MAX_GROWTH_MB
