"""Latency and throughput of /identify with an aligned .npy, and each stage's share, against a large gallery.

The probe is a synthetic walker, and the gallery is filled with synthetic embeddings.

python -m benchmarks.speed.request_path [--walks 10000] [--clients 1 32] [--workers 1] [--seconds 10] [--no-network]
"""

import argparse
import http.client
import json
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.storage import store
from gaitdef.gallery.storage.database import Database
from gaitdef.model.embedder import Embedder
from harness.live import GAITDEF, Server, generate_walk_npy

WALKS_PER_PERSON = 4
NO_NETWORK = (sys.executable, str(Path(__file__).with_name("no_network.py")))


def fill_database(data_dir: Path, walks: int) -> None:
    embedder = Embedder(device="cpu")
    fingerprint, rng = embedder.fingerprint, np.random.default_rng(0)
    axes = rng.standard_normal((96, np.prod(embedder.shape)), np.float32) / 16
    people = rng.standard_normal((walks // WALKS_PER_PERSON + 1, 96), np.float32).repeat(WALKS_PER_PERSON, 0)[:walks]
    embeddings = (people + rng.standard_normal(people.shape, np.float32) / 2) @ axes
    with closing(Database(f"sqlite:///{data_dir}/gaitdef.db")) as database, database.write() as db:
        for index, embedding in enumerate(embeddings):
            reference = Reference(embedding, magnitude=1, impostor_scale=1)
            walk = store.NewWalk(masks=b"", digest=str(index), frames=0, fingerprint=fingerprint, reference=reference)
            store.enrol_walks(db, "default", f"p{index // WALKS_PER_PERSON}", walk)


def run_client(port: int, key: str, walk: bytes, start: float, end: float) -> list[tuple[float, str]]:
    """Send requests until `end`. It uses http.client, because a richer client would use more CPU than the server."""
    samples = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while (sent_at := time.time()) < end:
            connection.request("POST", "/identify", walk, {"Authorization": key})
            response = connection.getresponse()
            body = response.read()
            if response.status != 200:
                raise RuntimeError(body)
            if sent_at > start:
                samples.append((1000 * (time.time() - sent_at), response.headers["Server-Timing"]))
    return samples


def measure_load(server: Server, clients: int, seconds: float) -> dict[str, object]:
    target = server.http.base_url.port, server.http.headers["Authorization"], generate_walk_npy(0, frames=80)
    start = time.time() + 3  # after a warm-up
    with ProcessPoolExecutor(clients, multiprocessing.get_context("fork")) as pool:
        futures = [pool.submit(run_client, *target, start, start + seconds) for _ in range(clients)]
        samples = [sample for future in futures for sample in future.result()]
    elapsed_seconds, stages = time.time() - start, defaultdict(list)  # the last requests end after `seconds`
    for _, header in samples:
        for name, duration in (stage.split(";dur=") for stage in header.split(", ")):
            stages[name].append(float(duration))
    median, p99 = np.percentile([total for total, _ in samples], [50, 99]).round(1).tolist()
    return {
        "clients": clients,
        "per_second": round(len(samples) / elapsed_seconds, 1),
        "median_ms": median,
        "p99_ms": p99,
        "stage_median_ms": {name: round(float(np.median(times)), 2) for name, times in stages.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--walks", type=int, default=10_000)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--no-network", action="store_true", help="replace the network with a 2 ms wait, like a GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data_dir = Path(directory)
        fill_database(data_dir, arguments.walks)
        with Server(data_dir, arguments.workers, NO_NETWORK if arguments.no_network else GAITDEF) as server:
            print(json.dumps({"start_s": round(server.start_seconds, 1)}))
            for clients in arguments.clients:
                print(json.dumps(measure_load(server, clients, arguments.seconds)), flush=True)
