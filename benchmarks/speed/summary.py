"""The main speed figures of this checkout, beside another checkout and any peers. It takes about two minutes.

Each server starts with no compiled kernels. The servers and the peers take turns, so all see the same load. The walks
are synthetic: 80 PNGs of 352x240 pixels. Linux only.

python -m benchmarks.speed.summary [--baseline CHECKOUT] [--peers FILE] [--repeats 15] [--seed 1]
"""

import argparse
import json
import os
import resource
import runpy
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.interfaces import parse_stage_timings
from gaitdef.model import synthetic
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from harness.formats import encode_frames
from harness.live import GAITDEF, Server, build_environment

FRAME_COUNT = 80
Timings = dict[str, float]  # in milliseconds


def measure_call(call: Callable[[], Timings | None], get_cpu_seconds: Callable[[], float]) -> Timings:
    start_cpu, start_wall = get_cpu_seconds(), time.perf_counter()
    stages = call() or {}
    return {"ms": 1000 * (time.perf_counter() - start_wall), "cpu_ms": 1000 * (get_cpu_seconds() - start_cpu), **stages}


def get_process_cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def get_children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def build_measurements(server: Server, command: list[str], walk_directory: Path, walks: list) -> dict[str, Callable]:
    """For each interface, a function that uses it once. The first of `walks` is the probe, in `walk_directory`."""
    probe, *references = walks

    def measure_post(path: str, **parts_by_field: list[tuple[str, bytes]]) -> Timings:
        files = [(field, part) for field, parts in parts_by_field.items() for part in parts]
        request = server.http.build_request("POST", path, files=files)
        request.read()
        return measure_call(
            lambda: parse_stage_timings(server.http.send(request).raise_for_status()),
            partial(get_process_cpu_seconds, server.process.pid),
        )

    def measure_enrolment() -> Timings:
        return measure_post(f"/galleries/default/subjects/{len(references)}/walks", walk=references.pop())

    def run_command() -> None:
        environment = build_environment(server.log.parent)
        subprocess.run([*command, "identify", walk_directory], env=environment, capture_output=True, check=True)

    return {
        "enrol": measure_enrolment,
        "/identify": partial(measure_post, "/identify", walk=probe),
        "/compare": partial(measure_post, "/compare", a=probe, b=references[0]),
        "gaitdef identify": partial(measure_call, run_command, get_children_cpu_seconds),  # the command's own CPU time
    }


@torch.inference_mode()
def run_peer(network: torch.nn.Module, masks: torch.Tensor) -> None:
    network(masks)


def run_benchmark(arguments: argparse.Namespace, directory: Path, stack: ExitStack) -> None:
    people = np.random.default_rng(arguments.seed).integers(1000, 1_000_000, arguments.repeats + 2).tolist()
    raw_walks = [synthetic.render_walk(person, frames=FRAME_COUNT) for person in people]
    walks, walk_directory = list(map(encode_frames, raw_walks)), directory / "walk"
    walk_directory.mkdir()
    for name, data in walks[0]:
        (walk_directory / name).write_bytes(data)

    measurements = {}
    for name, checkout in {"current": Path(__file__).parents[2], "baseline": arguments.baseline}.items():
        if checkout:
            variables = [f"PYTHONPATH={checkout.resolve()}/src", f"NUMBA_CACHE_DIR={directory}/{name}-kernels"]
            command = ["env", "--unset=PYTHONDONTWRITEBYTECODE", *variables, *GAITDEF]
            server = stack.enter_context(Server(directory / name, command=command, device="cpu"))
            start = {"seconds": round(server.start_seconds, 1), "cpu_s": get_process_cpu_seconds(server.process.pid)}
            precision = server.http.get("/model").json()["precision"]
            print(json.dumps({"what": "first start", "of": name, "precision": precision, **start}), flush=True)
            for what, measure in build_measurements(server, command, walk_directory, walks).items():
                measurements[what, name] = measure
    masks = torch.from_numpy(convert_masks_to_walk(raw_walks[0]).clip().masks).float()[None]
    for name, network in runpy.run_path(arguments.peers)["NETWORKS"].items() if arguments.peers else []:
        run = partial(run_peer, network.eval(), masks)
        measurements["network alone, float32", name] = partial(measure_call, run, time.process_time)

    samples = defaultdict(list)
    for _ in range(arguments.repeats + 1):  # the first round is a warm-up
        for key, measure in measurements.items():
            time.sleep(0.05)  # the previous process's OpenMP threads stop spinning
            samples[key].append(measure())
    for (what, name), (_, *rows) in sorted(samples.items()):
        medians = {column: round(float(np.median([row[column] for row in rows])), 1) for column in rows[0]}
        print(json.dumps({"what": what, "of": name, **medians}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", type=Path, help="another checkout, which runs on this environment's libraries")
    parser.add_argument("--peers", help="as for benchmarks.speed")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as exit_stack:
        run_benchmark(parser.parse_args(), Path(temporary_directory), exit_stack)
