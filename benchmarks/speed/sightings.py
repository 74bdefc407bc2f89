"""The cost of storing, listing and erasing sightings, by their number. The rows are synthetic, and so are the walks.

Ten people pass two doors. Each job is an hour with 100 sightings, and the last one has 5,000.

python -m benchmarks.speed.sightings [COUNT ...]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import Database, build_sqlite_url
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.service.schemas.streams import JobQuery
from gaitdef.service.storage import audit, budget, jobs, sightings
from gaitdef.service.storage.counters import TrackCounters
from gaitdef.service.storage.keys import Key
from harness.live import Server, generate_walk_npy

_PERSON_COUNT, _START_TIME = 10, 1_800_000_000
_SUBJECT = "/galleries/default/subjects/p0"
_PATHS = (
    *("/healthz", f"{_SUBJECT}/last-seen", "/sightings?source=door0&direction=in"),
    *("/sightings?source=absent", "/sightings?verdict=rejected", "/sightings.csv?subject=p0"),
)


def store_job(database: Database, hour: int, count: int, *, is_held: bool) -> str:
    """Stores a job with `count` matches. They are held, or else are sightings of a job that has ended."""
    start, seconds = _START_TIME + 3600 * hour, 17 * count
    with database.write() as db:
        columns = jobs.build_request_columns(JobQuery(source=f"door{hour % 2}"), "synthetic", start)
        job = jobs.create_job(db, Key("benchmark", "admin"), "default", None, columns | {"id": generate_id()})
        counters = TrackCounters(tracks=count, false_match_target=5e-4)
        jobs.update_job(db, job["id"], None, position={"seconds": seconds}, tally=vars(counters))
        subject_ids = [catalog.get_subject_id(db, job["gallery_id"], f"p{index}") for index in range(_PERSON_COUNT)]
        matches = []
        for index in range(count):
            ids = {"id": (search_id := generate_id()), "search_id": search_id}
            search = audit.Event(
                "identify", "benchmark", "match", "default", subject_ref=subject_ids[index % 10], **ids
            )
            row = {"job": job["id"], "start": 17 * index, "end": 17 * index + 3, "at": start + 17 * index}
            row |= {"direction": ("in", "out")[index % 2], "extrapolated": False}
            row |= {"false_match_probability": 0, "false_match_target": 5e-4}
            row["box"] = {"seconds": 0, "left": 0, "top": 0, "right": 1, "bottom": 1}
            matches.append(sightings.Match(search, row))
        if is_held:
            budget.hold_matches(db, job["id"], matches)
        else:
            sightings.store_matches(db, job["gallery_id"], matches)
            jobs.end_job(db, job["id"], None, "done")
    return str(job["id"])


def report_time(title: str, operation: Callable[[], object], repeats: int = 1) -> None:
    durations = []
    for _ in range(repeats):
        started = time.perf_counter()
        operation()
        durations.append(time.perf_counter() - started)
    print(f"  {title}: {1000 * statistics.median(durations):.1f} ms", flush=True)


def run_benchmark(directory: Path, counts: list[int]) -> None:
    with Server(directory) as server, closing(Database(build_sqlite_url(directory / "gaitdef.db"))) as database:
        for index in range(_PERSON_COUNT):
            path = f"/galleries/default/subjects/p{index}/walks"
            server.http.post(path, content=generate_walk_npy(index)).raise_for_status()
        hour = 0
        for count in counts:
            while 100 * hour < count:
                store_job(database, hour, 100, is_held=False)
                hour += 1
            print(f"{count} sightings")
            for path in _PATHS:
                report_time(f"GET {path}", lambda path=path: server.http.get(path).raise_for_status(), 7)

    with closing(Database(build_sqlite_url(directory / "gaitdef.db"))) as database:

        def end_job(job_id: str) -> None:
            with database.write() as db:
                jobs.end_job(db, job_id, None, "done")

        for title in ("Ending a job with 5,000 matches", "The same, all repeats"):
            report_time(title, partial(end_job, store_job(database, hour, 5000, is_held=True)))
    with Server(directory) as server:
        report_time("Erasing a person", lambda: server.http.delete(_SUBJECT).raise_for_status())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as data_dir:
        run_benchmark(Path(data_dir), [int(count) for count in sys.argv[1:]] or [100, 100_000])
