"""A live camera through a real service, on scenes composed from KTH's outdoor (d1) videos. Linux only.

The first half of the video enrols each of the first eight people. Visits are the passes in all twelve second halves.

One visit plays in a loop over RTSP. The camera, the webhook's receiver and the service each stop for a minute.

python -m benchmarks.reliability.watching KTH [--minutes 30]
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from benchmarks.accuracy.video import read_video_frames
from gaitdef.model.video.encoding import encode_rgb_video
from harness.cameras import HttpCamera, find_free_port, read_events, run_rtsp_camera
from harness.live import Server

FPS, ENROLLED_COUNT, OUTAGE_SECONDS = 25, 8, 60
_MIN_DIFFERENCE, _MIN_PIXELS = 45, 120  # the change from the background that counts as a person


class Visit(NamedTuple):
    person: str
    frames: np.ndarray
    empty: np.ndarray  # the scene without them

    @property
    def is_rightwards(self) -> bool:
        first_x, last_x = (
            np.nonzero(is_changed)[1].mean() for is_changed in _subtract_background(self.frames[[0, -1]], self.empty)
        )
        return bool(first_x < last_x)


def _subtract_background(frames: np.ndarray, empty: np.ndarray) -> np.ndarray:
    return np.abs(frames[..., 0].astype(int) - empty[..., 0]) > _MIN_DIFFERENCE


def prepare_visits(server: Server, directory: Path) -> list[Visit]:
    """Enrols people, and finds the visits by background subtraction, so their times are independent of gaitdef."""
    visits = []
    for index, file in enumerate(sorted(directory.glob("person*_d1[_.]*"))):
        person, (first, second) = file.name[:8], np.array_split(read_video_frames(file), 2)
        if index < ENROLLED_COUNT:
            path = f"/galleries/default/subjects/{person}/walks"
            server.http.post(path, content=encode_rgb_video(first, loss=0)).raise_for_status()
        empty = np.median(second, 0).astype(np.uint8)
        has_person = _subtract_background(second, empty).sum((1, 2)) > _MIN_PIXELS
        runs = [list(run) for is_shown, run in groupby(range(len(second)), has_person.__getitem__) if is_shown]
        visits += [Visit(person, second[run], empty) for run in runs if run[0] > 0 and len(run) > 1.5 * FPS]
    return visits


def pad_visit(visit: Visit, frames: int) -> Iterator[np.ndarray]:
    """Two seconds of empty scene with a camera's noise, the visit, and then more empty scene, `frames` in all."""
    noisy = (visit.empty + np.random.default_rng(0).normal(0, 1.5, (7, *visit.empty.shape[:2], 1))).clip(0, 255)
    empty = noisy.astype(np.uint8)
    for index in range(frames):
        yield visit.frames[index - 2 * FPS] if 0 <= index - 2 * FPS < len(visit.frames) else empty[index % 7]


def run_camera(directory: Path, kth: Path, minutes: float) -> None:
    ports, streamed, stop = (find_free_port(), find_free_port()), dict[str, float](), threading.Event()
    with ExitStack() as stack, ExitStack() as camera, ExitStack() as receiver:
        server = stack.enter_context(Server(directory))
        visit = prepare_visits(server, kth)[0]
        loop = list(pad_visit(visit, 10 * FPS))

        def collect_events() -> None:
            resume = {}
            while not stop.wait(1):
                with suppress(httpx.HTTPError, RuntimeError):
                    for event in read_events(server.http, **resume):
                        resume = {"Last-Event-ID": event["id"]} if "id" in event else resume
                        if event.get("event") == "sighting":
                            streamed[json.loads(event["data"])["search_id"]] = time.time()

        def get_delivery_times() -> dict[str, float]:
            bodies = [(json.loads(call.body), call.at) for call in calls]
            return {
                body["data"]["search_id"]: received_at for body, received_at in bodies if body["type"] == "sighting"
            }

        def wait_for_recovery(component: str) -> None:
            restarted_at = time.time()
            while not any(
                _parse_timestamp(sighting["at"]) > restarted_at and sighting["search_id"] in get_delivery_times()
                for sighting in server.items("/sightings")
            ):
                time.sleep(0.5)
            print(
                f"After the {component} came back, a new sighting was delivered in {time.time() - restarted_at:.0f} s",
                flush=True,
            )

        threading.Thread(target=collect_events, daemon=True).start()
        stack.callback(stop.set)
        calls = (web := receiver.enter_context(HttpCamera(port=ports[1]))).calls
        url, started_at = camera.enter_context(run_rtsp_camera(loop, ports[0]))
        server.http.post("/webhooks", json={"url": web.url}).raise_for_status()
        server.http.put("/cameras/door", json={"url": url, "budget": 100}).raise_for_status()
        time.sleep(125)
        ended_at = started_at + 2 + len(visit.frames) / FPS  # when the first visit ended
        for name, times in (("Event stream", streamed), ("Webhook", get_delivery_times())):
            delays = [(received_at - ended_at + 2) % (len(loop) / FPS) - 2 for received_at in times.values()]
            print(
                f"{name}: {len(delays)} sightings, {min(delays):.1f} to {max(delays):.1f} s after the pass", flush=True
            )

        camera.close()
        time.sleep(OUTAGE_SECONDS)
        camera.enter_context(run_rtsp_camera(loop, ports[0]))
        wait_for_recovery("camera")
        receiver.close()
        time.sleep(OUTAGE_SECONDS)
        receiver.enter_context(HttpCamera(port=ports[1])).calls = calls
        wait_for_recovery("receiver")
        server.kill()
        time.sleep(OUTAGE_SECONDS)
        server = stack.enter_context(Server(directory))
        wait_for_recovery("service")

        memory = []
        for _ in range(6):
            time.sleep(10 * minutes)
            memory.append(round(server.resident_mb()))
        print("MiB through the run:", memory, server.http.get("/cameras/door").json())
        stored = {sighting["search_id"] for sighting in server.items("/sightings")}
        time.sleep(3)
        print(
            f"Stored {len(stored)}; not streamed {len(stored - {*streamed})}; "
            f"not sent {len(stored - {*get_delivery_times()})}"
        )


def _parse_timestamp(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kth", type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="for which the camera runs after the outages")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_dir:
        run_camera(Path(data_dir), arguments.kth, arguments.minutes)
