"""Sightings' sources and directions, overlapping exports and corrections, through a real service. Linux only.

An hour of empty scene holds the visits of `benchmarks.reliability.watching`, in pairs. It is searched whole, and then
as pieces that overlap at each pair, in a random order and in its reverse. Every visit is cut by one piece's edge, and
is whole in the next or the previous piece. The pieces' start times are truncated to whole seconds, as in a file's name.

python -m benchmarks.reliability.doors KTH [--minutes 60]
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.reliability.watching import FPS, Visit, pad_visit, prepare_visits
from gaitdef.model.video.encoding import encode_rgb_video
from harness.cameras import HttpCamera
from harness.live import Server, wait_until

START_TIME = 1_800_000_000
LINE = "80,120,80,0"  # so that rightwards is `in`
_PAIR_SECONDS = 8  # between the starts of a pair's visits


class Recording(NamedTuple):
    visits: list[Visit]
    midpoints: list[float]  # of the visits, in seconds
    whole: bytes
    pieces: list[tuple[int, bytes]]  # each with its start, in whole seconds


def compose_recording(visits: list[Visit], minutes: float, rng: random.Random) -> Recording:
    """Each stretch between two cuts is encoded once, as a bare stream, so the pieces have the whole's own pixels."""
    visits = rng.sample(visits, len(visits) // 2 * 2)
    pair_frames, frames = round(minutes * 60 * FPS / (len(visits) // 2)), []
    cuts, midpoints = [0], []
    for index, visit in enumerate(visits):
        first_frame = len(frames) + 2 * FPS
        cuts.append(first_frame + round(rng.uniform(0.2, 0.8) * len(visit.frames)))
        midpoints.append((first_frame + len(visit.frames) / 2) / FPS)
        frames += pad_visit(visit, pair_frames - _PAIR_SECONDS * FPS if index % 2 else _PAIR_SECONDS * FPS)
    stretches = [
        encode_rgb_video(frames[start:end], container="h264", loss=18) for start, end in pairwise([*cuts, len(frames)])
    ]
    first_indices = (max(index, 0) for index in range(-1, len(stretches), 2))
    pieces = [(cuts[first] // FPS, b"".join(stretches[first : first + (3 if first else 2)])) for first in first_indices]
    return Recording(visits, midpoints, b"".join(stretches), pieces)


def create_job(server: Server, source: str, start_seconds: int, video: bytes) -> str:
    recorded_at = datetime.fromtimestamp(START_TIME + start_seconds, UTC).isoformat()
    query = {"source": source, "line": LINE, "recorded_at": recorded_at}
    return str(server.http.post("/jobs", params=query, content=video).raise_for_status().json()["job_id"])


def wait_for_jobs(server: Server, source: str) -> list[dict[str, Any]]:
    while not all(job["finished_at"] for job in server.items("/jobs", source=source)):
        time.sleep(2)
    return server.items("/jobs", source=source)


def report_sightings(server: Server, source: str, recording: Recording) -> Counter[int]:
    """Prints the source's results. Returns the number of sightings of each visit, by its index."""
    jobs, counts, faults = wait_for_jobs(server, source), Counter[int](), Counter[str]()
    for sighting in server.items("/sightings", source=source):
        seconds = datetime.fromisoformat(sighting["at"]).timestamp() - START_TIME
        index = min(range(len(recording.visits)), key=lambda index: abs(recording.midpoints[index] - seconds))
        visit = recording.visits[index]
        counts[index] += 1
        faults["wrong names"] += sighting["subject"] != visit.person
        faults["wrong or absent directions"] += sighting["direction"] != ("in" if visit.is_rightwards else "out")
    print(
        f"{source}: {Counter(job['state'] for job in jobs)}, {sum(job['tracks'] for job in jobs)} tracks, targets "
        f"{ {job['false_match_target'] for job in jobs} }; {counts.total()} sightings of {len(counts)} visits "
        f"{sorted(counts)}; {sum(job['repeated_sightings'] for job in jobs)} repeats dropped; {dict(faults)}",
        flush=True,
    )
    return counts


def run_benchmark(directory: Path, kth: Path, minutes: float) -> None:
    with ExitStack() as stack:
        server, receiver = stack.enter_context(Server(directory)), stack.enter_context(HttpCamera())
        recording = compose_recording(prepare_visits(server, kth), minutes, rng := random.Random(0))
        enrolled = {item["subject"] for item in server.items("/galleries/default/subjects")}
        visits = recording.visits
        print(
            f"{len(visits)} visits, {sum(visit.person in enrolled for visit in visits)} by enrolled people and "
            f"{sum(visit.is_rightwards for visit in visits)} rightwards; {len(recording.pieces)} pieces",
            flush=True,
        )
        server.http.post("/webhooks", json={"url": receiver.url}).raise_for_status()

        def restart_server() -> Server:
            server.kill()
            return stack.enter_context(Server(directory))

        create_job(server, "whole", 0, recording.whole)
        expected = report_sightings(server, "whole", recording)
        pieces = rng.sample(recording.pieces, len(recording.pieces))
        for source, ordered_pieces in (("shuffled", pieces), ("reversed", pieces[::-1])):
            job_ids = [create_job(server, source, *piece) for piece in ordered_pieces]
            if source == "reversed":
                while not server.http.get(f"/jobs/{job_ids[len(job_ids) // 2]}").json()["progress"]:
                    time.sleep(0.5)
                server = restart_server()
            print("The same as the whole:", report_sightings(server, source, recording) == expected)

        receiver.status = 503
        rejected, *sightings = server.items("/sightings")
        erased = next(sighting for sighting in sightings if sighting["subject"] != rejected["subject"])
        erased_ids = {sighting["search_id"] for sighting in sightings if sighting["subject"] == erased["subject"]}
        server.http.post(f"/searches/{rejected['search_id']}/reviews", json={"verdict": "rejected"}).raise_for_status()
        server.http.delete(f"/galleries/default/subjects/{erased['subject']}").raise_for_status()
        server = restart_server()
        receiver.status, call_count = 204, len(receiver.calls)

        def read_corrections() -> dict[str, Any]:
            events = {
                event["type"]: event["data"] for call in receiver.calls[call_count:] if (event := json.loads(call.body))
            }
            return events if "erasure" in events else {}

        events = wait_until(read_corrections, 120)
        print(
            "After the receiver failed and the service was killed, the rejection arrived:",
            (events["review"]["search_id"], events["review"]["verdict"]) == (rejected["search_id"], "rejected"),
            f"and the erasure, with all {len(erased_ids)} ids:",
            set(events["erasure"]["search_ids"]) == erased_ids,
        )
        types = {event["id"]: event["type"] for call in receiver.calls if (event := json.loads(call.body))}
        print("Events:", dict(Counter(types.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kth", type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="the recording's length, from 3")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_dir:
        run_benchmark(Path(data_dir), arguments.kth, arguments.minutes)
