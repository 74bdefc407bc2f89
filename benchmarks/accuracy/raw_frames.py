"""Accuracy over HTTP from a site's raw PNGs: enrol its first walks, restart, then probe with its other plain walks.

With --enrolled-by, another model file makes the gallery, so the restart is an upgrade that re-embeds it.

python -m benchmarks.accuracy.raw_frames {casia-a,casia-c} DIRECTORY [--model FILE] [--enrolled-by FILE]
"""

import argparse
import json
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.accuracy.site_data import ENROLLED, PLAIN, LabelledWalk, read_casia_a, read_casia_c
from gaitdef.uploads import read_upload_files
from harness.live import Server

SITES = {"casia-a": read_casia_a, "casia-c": read_casia_c}


def post_walk(server: Server, path: str, walk: Path) -> httpx.Response:
    reply = server.http.post(path, files=[("walk", part) for part in read_upload_files(walk)])
    if reply.status_code == 422:
        print(f"{walk} was refused: {reply.json()['code']}")
        return reply
    return reply.raise_for_status()


def measure_accuracy(walks: list[LabelledWalk], model: Path | None, enrolled_by: Path | None) -> dict[str, float]:
    counts: Counter[str] = Counter()
    seconds, enrolled = [], set()
    first, plain = ([walk.paths[0] for walk in walks if walk.role == role] for role in (ENROLLED, PLAIN))
    with tempfile.TemporaryDirectory() as data_dir:
        with Server(Path(data_dir), model=enrolled_by or model) as server:
            for walk in first:
                reply = post_walk(server, f"/galleries/default/subjects/{walk.parent.name}/walks", walk)
                counts["enrolled" if reply.is_success else "enrolments_refused"] += 1
                enrolled |= {walk.parent.name} if reply.is_success else set()
        with Server(Path(data_dir), model=model) as server:
            for walk in plain:
                reply, person = post_walk(server, "/identify", walk), walk.parent.name
                counts["probes"] += 1
                counts["probes_refused"] += not reply.is_success
                if reply.is_success:
                    answer = reply.json()
                    seconds.append(reply.elapsed.total_seconds())
                    counts["rank_1"] += answer["candidates"][0]["subject"] == person
                    counts["named_rightly"] += answer["subject"] == person
                    counts["named_wrongly"] += answer["subject"] not in (person, None)
    return {
        **counts,
        "people_shut_out": len({walk.parent.name for walk in first} - enrolled),
        "median_ms": round(1000 * statistics.median(seconds)),
        "restart_s": round(server.start_seconds, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", choices=SITES)
    parser.add_argument("directory", type=Path)
    for option in ("--model", "--enrolled-by"):
        parser.add_argument(option, type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    if not (walks := list(SITES[arguments.site](arguments.directory))):
        parser.error("the directory holds no walks. benchmarks/accuracy/site_data.py gives the layout")
    print(json.dumps(measure_accuracy(walks, arguments.model, arguments.enrolled_by)))
