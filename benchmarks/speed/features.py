"""Time comparisons, reports, people and the audit log, on a small and a large site, beside a plain /identify.

The walks, the gallery and its past searches are synthetic. Video and jobs have benchmarks of their own.

python -m benchmarks.speed.features [--walks 100 10000] [--frames 80 240] [--seed 1]
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

import sqlalchemy as sa

from benchmarks.speed.model_stages import measure_median_ms
from benchmarks.speed.request_path import fill_database
from gaitdef.gallery.storage import schema
from gaitdef.gallery.storage.database import Database
from gaitdef.service.storage import audit
from gaitdef.service.storage.schema import audit as audit_table
from harness.live import Server, generate_walk_npy

SEARCHES_PER_WALK = 10  # rows in the audit log, for each walk in the gallery
GALLERY_PATH = "/galleries/default"


def repeat_search(data_dir: Path, count: int) -> None:
    """Fill the audit log with copies of its one search, from ten sources."""
    with closing(Database(f"sqlite:///{data_dir}/gaitdef.db")) as database, database.write() as db:
        row = db.execute(sa.select(audit_table).where(audit_table.c.action == "identify")).mappings().one()
        search = audit.Event(**{field.name: row[field.name] for field in fields(audit.Event)})
        ids = enumerate(schema.generate_id() for _ in range(count))
        audit.record_events(
            db, [replace(search, id=search_id, search_id=search_id, source=f"camera-{n % 10}") for n, search_id in ids]
        )


def build_walk_requests(walk: bytes, other_walk: bytes) -> Iterator[tuple[str, str, dict]]:
    for path in ("/identify", "/identify?report=true", "/verify?subject=walker", "/tracks", "/inspect"):
        yield "POST", path, {"content": walk}
    for path in ("/compare", "/compare?report=true"):
        yield "POST", path, {"files": {"a": walk, "b": other_walk}}


def build_record_requests() -> Iterator[tuple[str, str, dict]]:
    yield "POST", f"{GALLERY_PATH}/find", {"json": {"text": "walker"}}
    for path in ("subjects", "scan", "sources", "subjects/walker/export"):
        yield "GET", f"{GALLERY_PATH}/{path}", {}
    for path in ("/audit", "/audit?gallery=default&subject=p3", "/audit?source=camera-3", "/audit.csv", "/sightings"):
        yield "GET", path, {}


def time_requests(server: Server, requests: Iterator[tuple[str, str, dict]], **labels: int) -> None:
    for method, path, body in requests:
        request = server.http.build_request(method, path, **body)
        request.read()
        elapsed_ms = measure_median_ms(
            lambda request=request: server.http.send(request).raise_for_status(), 0.5, warm_up=1
        )
        print(json.dumps({**labels, "request": f"{method} {path}", "median_ms": elapsed_ms}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--walks", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--frames", type=int, nargs="+", default=[80, 240], help="one length for each gallery")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for walks, frames in zip(arguments.walks, arguments.frames, strict=True):
        enrolled, walk, other_walk = (generate_walk_npy(arguments.seed, take, frames) for take in range(3))
        with tempfile.TemporaryDirectory() as directory:
            fill_database(data_dir := Path(directory), walks)
            with Server(data_dir) as server:
                server.http.post(f"{GALLERY_PATH}/subjects/walker/walks", content=enrolled).raise_for_status()
                server.http.post("/identify", content=walk).raise_for_status()
                repeat_search(data_dir, SEARCHES_PER_WALK * walks)
                time_requests(server, build_record_requests(), walks=walks)
                time_requests(server, build_walk_requests(walk, other_walk), walks=walks, frames=frames)


if __name__ == "__main__":
    main()
