"""The latency of a short search during long requests, and after their clients have disconnected.

Each kind of load is timed between two idle periods of the same server, and compared with them. The last row is a job's
CPU time beside other programs that keep every core busy. Linux only.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import httpx
import numpy as np

from gaitdef.model import synthetic
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from harness.live import GAITDEF, Server, generate_walk_npy, serialize_array, wait_until

_IDLE_SEARCHES = 15
_BUSY_SECONDS, _JOB_COUNT = 15, 5


def time_searches(server: Server, frames: int) -> Iterator[float]:
    """Yield search latencies in milliseconds. Random delays make the searches overlap every stage of the load."""
    rng = np.random.default_rng(0)
    while True:
        time.sleep(rng.uniform(0.02, 0.2))
        started = time.perf_counter()
        server.http.post("/identify", content=generate_walk_npy(2, frames=frames)).raise_for_status()
        yield (time.perf_counter() - started) * 1000


def time_under_load(
    server: Server, frames: int, path: str, body: bytes, clients: int, timeout: float
) -> dict[str, float]:
    """`clients` send `body` at once, and each disconnects if it has no response after `timeout` seconds."""

    def send_load() -> None:
        with suppress(httpx.ReadTimeout):
            reply = server.http.post(path, content=body, timeout=httpx.Timeout(600, read=timeout)).raise_for_status()
            while "job_id" in reply.json() and not reply.json()["finished_at"]:
                time.sleep(1)
                reply = server.http.get(f"/jobs/{reply.json()['job_id']}")

    latencies = time_searches(server, frames)
    idle, busy = list(islice(latencies, _IDLE_SEARCHES)), []
    with ThreadPoolExecutor(clients) as pool:
        started, futures = time.perf_counter(), [pool.submit(send_load) for _ in range(clients)]
        while not all(future.done() for future in futures):
            busy.append(next(latencies))
        seconds = time.perf_counter() - started
    for future in futures:
        future.result()
    if timeout < 600:  # measure the latency after the clients have disconnected
        busy = list(islice(latencies, _IDLE_SEARCHES))
    idle += islice(latencies, _IDLE_SEARCHES)
    idle_median = float(np.median(idle))
    return {
        "idle_ms": round(idle_median),
        "idle_worst": round(max(idle) / idle_median, 1),
        "searches": len(busy),
        **{
            name: round(np.percentile(busy, percentile) / idle_median, 1)
            for name, percentile in (("median", 50), ("p95", 95), ("worst", 100))
        },
        "load_seconds": round(seconds, 1),
    }


def measure_job_share(video: bytes) -> dict[str, float]:
    """The CPU seconds of the server during a job, and of each of as many busy programs as there are cores.

    Linux may divide the CPU between sessions first, whatever their niceness, so the server's shell starts the programs.
    """
    script = "(kill -STOP $BASHPID; while :; do :; done) & " * len(os.sched_getaffinity(0)) + 'exec "$@"'
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        server = stack.enter_context(Server(Path(directory), command=("bash", "-c", script, "bash", *GAITDEF)))
        stack.callback(server.kill)
        server.http.post("/galleries/default/subjects/ben/walks", content=generate_walk_npy(3)).raise_for_status()
        for _ in range(_JOB_COUNT):
            server.http.post("/jobs", content=video).raise_for_status()
        wait_until(lambda: time.sleep(0.5) or any(job["progress"] for job in server.items("/jobs")), 120)
        program_pids = map(int, subprocess.check_output(["pgrep", "-x", "-P", str(server.process.pid), "bash"]).split())
        start_seconds = _read_cpu_seconds(pids := [server.process.pid, *program_pids])
        os.killpg(server.process.pid, signal.SIGCONT)
        time.sleep(_BUSY_SECONDS)
        service_seconds, *program_seconds = _read_cpu_seconds(pids) - start_seconds
    return {"service_cpu_seconds": round(service_seconds, 2), "program_cpu_seconds": round(np.mean(program_seconds), 2)}


def _read_cpu_seconds(pids: Sequence[int]) -> np.ndarray:
    user_and_system_ticks = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids]
    return np.array(user_and_system_ticks, int).sum(1) / os.sysconf("SC_CLK_TCK")


def run_loads(frames: int, footage: Path, only: str) -> Iterator[dict[str, object]]:
    walk = serialize_array(convert_masks_to_walk(synthetic.render_walk(1, frames=4000, travel=0)).masks)
    video = footage.read_bytes()
    loads = {
        "a walk of 4,000 frames": ("/identify", walk, 1, 600),
        "its enrolment": ("/galleries/long/subjects/ada/walks", walk, 1, 600),
        "four such walks": ("/identify", walk, 4, 600),
        "a long video": ("/tracks", video, 1, 600),
        "two long videos": ("/tracks", video, 2, 600),
        "a job": ("/jobs?gallery=long", video, 1, 600),
        "two abandoned videos": ("/tracks", video, 2, 1),
        "two abandoned enrolments": ("/galleries/left/subjects/ada/walks", walk, 2, 1),
    }
    if loads := {name: load for name, load in loads.items() if re.search(only, name)}:
        with tempfile.TemporaryDirectory() as directory, Server(Path(directory)) as server:
            server.http.post("/tracks", params={"end": 1}, content=video)  # which loads the networks
            server.http.post("/galleries/long/subjects/ben/walks", content=generate_walk_npy(3)).raise_for_status()
            for name, load in loads.items():
                yield {"beside": name, **time_under_load(server, frames, *load)}
    if re.search(only, name := "busy programs"):
        yield {"beside": name, **measure_job_share(video)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=80, help="of the short search")
    parser.add_argument("--only", default="", help="a regular expression for the names of the loads to run")
    parser.add_argument("footage", type=Path, help="a video of people walking, about 20 seconds long")
    for row in run_loads(**vars(parser.parse_args())):
        print(json.dumps(row), flush=True)
