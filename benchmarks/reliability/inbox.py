"""Searches a data directory for the bytes of passers-by, and times the review inbox when it is small and large.

One person of KTH is enrolled, and another's video is searched as an upload and as a job. The inboxes that are timed
hold copies of one synthetic walk.

python -m benchmarks.reliability.inbox [--videos KTH_VIDEOS] [--counts 10 10000]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import batched
from pathlib import Path

import sqlalchemy as sa
from pydantic import SecretStr
from starlette.testclient import TestClient

from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.model.upload import read_passes
from gaitdef.service.api.app import create_app
from gaitdef.service.pipeline.service import Service
from gaitdef.service.settings import Settings
from gaitdef.service.storage import probes, schema
from harness.live import generate_walk_npy, wait_until

_KEY = "the-admin-key-of-this-benchmark"
_PIECE_BYTES, _PIECE_STRIDE = 24, 512
_STILL_BYTES = 8000
_GALLERY = "/galleries/default"


def split_pieces(contents: Iterable[bytes]) -> set[bytes]:
    """Short pieces of each of `contents`, without those of a JPEG's header or those that are nearly constant."""
    starts = ((content, start) for content in contents for start in range(1024, len(content), _PIECE_STRIDE))
    pieces = (content[start : start + _PIECE_BYTES] for content, start in starts)
    return {piece for piece in pieces if len(set(piece)) > _PIECE_BYTES // 2}


def report_pieces(title: str, directory: Path, pieces: set[bytes]) -> None:
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    print(f"{title}: {sum(piece in content for piece in pieces)} of {len(pieces)} pieces are on disk", flush=True)


def set_review_days(http: TestClient, days: float) -> None:
    http.put(_GALLERY, json={"review_days": days}).raise_for_status()


def search_video(http: TestClient, video: bytes) -> None:
    http.post("/tracks", content=video, params={"source": "upload"}).raise_for_status()
    job_id = http.post("/jobs", content=video, params={"source": "job"}).raise_for_status().json()["job_id"]
    wait_until(lambda: http.get(f"/jobs/{job_id}").json()["finished_at"], 600)


def scan_bytes(http: TestClient, service: Service, directory: Path, video: bytes) -> None:
    passes = [walk_pass for walk_pass in read_passes([("", video)], models=service.video_models) if walk_pass.walk]
    plaintexts = [video, *(walk_pass.still for walk_pass in passes)]
    plaintexts += [walk_pass.walk.to_bytes() for walk_pass in passes]
    pieces = split_pieces(plaintexts)
    search_video(http, video)
    report_pieces("The video, stills and masks, with review_days at 0", directory, pieces)
    with service.database.read() as db:
        print("Kept probes:", db.scalar(sa.select(sa.func.count()).select_from(schema.probe_contents)))
    set_review_days(http, 1)
    search_video(http, video)
    pending = http.get("/reviews/pending").json()["items"]
    print("Pending, with review_days at 1:", [(item["source"], item["decision"]) for item in pending])
    with service.database.read() as db:
        tokens = [token for row in db.execute(sa.select(*schema.probe_contents.c["masks", "still"])) for token in row]
    print(f"Stored bytes per probe: {sum(map(len, tokens)) // len(pending)}")
    report_pieces("The same plaintext, while they are kept", directory, pieces)
    report_pieces("Their ciphertext, while they are kept", directory, split_pieces(tokens))
    with service.database.read() as db:
        age_seconds = time.time() - db.scalar(sa.select(sa.func.max(schema.probes.c.created_at)))
    set_review_days(http, (age_seconds + 2) / 86_400)
    time.sleep(3.5)
    report_pieces("Both, 1.5 s after the last has expired", directory, pieces | split_pieces(tokens))


def measure_call(title: str, call: Callable[[], object], repeat_count: int = 9) -> None:
    timings = []
    for _ in range(repeat_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        call()
        timings.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    wall_ms, cpu_ms = (1000 * statistics.median(column) for column in zip(*timings, strict=True))
    print(f"  {title}: {wall_ms:.1f} ms, {cpu_ms:.1f} ms of CPU", flush=True)


def time_inbox(http: TestClient, service: Service, count: int) -> None:
    print(f"With {count} probes:")
    http.post(f"{_GALLERY}/subjects/resident/walks", content=generate_walk_npy(1)).raise_for_status()
    walk = generate_walk_npy(1, take=1)
    measure_call("identify, keeping nothing", lambda: http.post("/identify", content=walk).raise_for_status())
    set_review_days(http, 1)
    search_id = http.post("/identify", content=walk, params={"false_match_target": 1e-300}).json()["search_id"]
    with service.database.read() as db:
        content = probes.find_content(db, search_id)._replace(still=bytes(_STILL_BYTES))
        probe = probes.Probe(probes.find_near_miss(db, search_id), content, 0.5)
    search_ids = [generate_id() for _ in range(count)]
    for batch in batched(enumerate(search_ids), 50, strict=False):
        with service.database.write() as db:
            searches = (
                replace(probe.search, id=search_id, search_id=search_id, source=f"camera-{index // 3}")
                for index, search_id in batch
            )
            gallery_id = catalog.get_state(db, "default").id
            probes.keep_probes(db, gallery_id, [replace(probe, search=search) for search in searches])

    def post_review(**body: object) -> None:
        http.post(f"/searches/{search_ids.pop()}/reviews", json=body).raise_for_status()

    def check_expiry() -> None:
        with service.database.read() as db:
            probes.has_garbage(db)

    def keep_upload() -> None:
        http.post("/identify", content=walk, params={"source": generate_id()}).raise_for_status()

    measure_call("identify, keeping the probe", keep_upload)
    measure_call("list 100", lambda: http.get("/reviews/pending").raise_for_status())
    measure_call("draw", lambda: http.get(f"/searches/{search_ids[0]}/picture").raise_for_status())
    measure_call("reject", lambda: post_review(verdict="rejected"), 5)
    measure_call("confirm and enrol", lambda: post_review(verdict="confirmed", enrol=True), 3)
    measure_call("check for expiry, as each worker does twice a second", check_expiry)
    measure_call("erase all", lambda: set_review_days(http, 0), 1)
    http.delete(_GALLERY).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--videos", type=Path, help="a directory with person01_walking_d1_uncomp.avi and the like")
    parser.add_argument("--counts", nargs="+", type=int, default=[10, 10_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        app = create_app(Settings.model_construct(data_dir=Path(directory), api_key=SecretStr(_KEY)))
        with TestClient(app, headers={"Authorization": f"Bearer {_KEY}"}) as http:
            service = http.app_state["service"]
            if args.videos:
                resident, passer_by = (next(args.videos.glob(f"person0{number}_walking_d4*")) for number in (1, 3))
                http.post(f"{_GALLERY}/subjects/resident/walks", content=resident.read_bytes()).raise_for_status()
                scan_bytes(http, service, Path(directory), passer_by.read_bytes())
                http.delete(_GALLERY).raise_for_status()
            for count in args.counts:
                time_inbox(http, service, count)


if __name__ == "__main__":
    main()
