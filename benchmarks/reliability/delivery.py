"""Whether a rejection and an erasure reach a webhook and an MQTT subscriber through outages. Linux only.

Two replicas on PostgreSQL watch a camera that shows two synthetic walkers. In each round, one's sighting is rejected
and the other is erased. In all rounds but the first, the broker is stopped and the receiver answers 503 at that time.

python -m benchmarks.reliability.delivery
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from gaitdef.cli.demo import ENROLLED
from gaitdef.model.video.encoding import encode_rgb_video
from harness.broker import Broker, Subscriber
from harness.cameras import HttpCamera
from harness.live import Server, wait_until
from harness.postgres import Postgres
from harness.scenes import CROSSING, Crossing, render_scene

_COMMAND = (sys.executable, "-m", "harness.stub_command")
_TIMEOUT_SECONDS, _OUTAGE_SECONDS = 180, 3
_LAST_SIGHTING = "gaitdef/door/last_sighting"


class Site:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory, self._stack = directory, stack
        self.broker = stack.enter_context(Broker(directory / "broker"))
        self.subscriber = stack.enter_context(Subscriber(self.broker))
        frames = render_scene([Crossing(ENROLLED["ben"]), Crossing(ENROLLED["ada"], start=CROSSING + 25)])
        self.camera = stack.enter_context(HttpCamera([*frames, *render_scene([])[:75]]))
        self.receiver = stack.enter_context(HttpCamera())
        database_url = stack.enter_context(Postgres()).new_database()
        self._settings = {"database_url": database_url, "api_key": "k" * 32, "mqtt_url": self.broker.url}
        self.servers = [self._start_server(name) for name in ("first", "second")]
        self._enrol_walker("ben", "ben")
        self.servers[0].http.post("/webhooks", json={"url": self.receiver.url}).raise_for_status()
        self.servers[0].http.put("/cameras/door", json={"url": f"{self.camera.url}/mjpeg", "budget": 100})

    def run_round(self, subject: str, fault: Callable[[], object] | None) -> dict[str, object]:
        """Enrols Ada as `subject`. Calls `fault` during the outage, after the changes have been acknowledged."""
        self._enrol_walker(subject, "ada")
        sighting = self._watch_until_seen(subject)
        self.servers.sort(key=lambda server: "gaitdef_mqtt_connected 1.0" in server.http.get("/metrics").text)
        assert subject in self.broker.read_retained()[_LAST_SIGHTING]
        if fault:
            self.broker.stop()
            self.receiver.status = 503
        http, review_path = self.servers[0].http, f"/searches/{sighting['search_id']}/reviews"
        subject_ref = self.servers[0].items("/sightings", subject=subject)[0]["subject_ref"]
        http.post(review_path, json={"verdict": "rejected"}).raise_for_status()
        http.delete(f"/galleries/default/subjects/{subject}").raise_for_status()
        if fault:
            fault()
            self.receiver.status, self.receiver.calls = 204, []
            self.broker.start()
        started_at = time.monotonic()

        def has_corrections(events: list[dict[str, Any]]) -> bool:
            reviews = [event["data"]["search_id"] for event in events if event["type"] == "review"]
            erasures = [event["data"]["subject_refs"] for event in events if event["type"] == "erasure"]
            return sighting["search_id"] in reviews and [subject_ref] in erasures

        conditions = {
            "mqtt_seconds": lambda: has_corrections(self.subscriber.list_events()),
            "webhook_seconds": lambda: has_corrections([json.loads(call.body) for call in self.receiver.calls]),
        }
        seconds: dict[str, float] = {}

        def record_arrivals() -> bool:
            for name in [name for name, condition in conditions.items() if name not in seconds and condition()]:
                seconds[name] = round(time.monotonic() - started_at, 1)
            return len(seconds) == len(conditions)

        wait_until(record_arrivals, _TIMEOUT_SECONDS)
        retained, event_ids = self.broker.read_retained(), [event["id"] for event in self.subscriber.list_events()]
        return seconds | {
            "still_retained": sum(subject in text or sighting["search_id"] in text for text in retained.values()),
            "available": retained["gaitdef/available"],
            "mqtt_events": len(event_ids),
            "repeated_events": len(event_ids) - len(set(event_ids)),
        }

    def kill_publisher(self) -> None:
        """Starts another replica if that was the last."""
        self.servers.pop().kill()
        self.servers = self.servers or [self._start_server("third")]

    def _start_server(self, name: str) -> Server:
        return self._stack.enter_context(Server(self._directory / name, command=_COMMAND, **self._settings))

    def _enrol_walker(self, subject: str, walker: str) -> None:
        clip = encode_rgb_video(render_scene([Crossing(ENROLLED[walker], take=3)]))
        self.servers[0].http.post(f"/galleries/default/subjects/{subject}/walks", content=clip).raise_for_status()

    def _watch_until_seen(self, subject: str) -> dict[str, Any]:
        """Plays the camera until `subject` is its last sighting, and returns an unreviewed sighting of Ben."""
        self.camera.is_on = True
        wait_until(lambda: subject in "".join(self.subscriber.list_payloads(_LAST_SIGHTING)[-1:]), _TIMEOUT_SECONDS)
        self.camera.is_on = False
        return self.servers[0].items("/sightings", subject="ben", verdict="unreviewed")[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as exit_stack:
        site = Site(Path(directory_name), exit_stack)
        faults = {
            "none": None,
            "broker restarted": partial(time.sleep, _OUTAGE_SECONDS),
            "and kill -9 of the publishing replica": site.kill_publisher,
            "and kill -9 of the last replica": site.kill_publisher,
        }
        for index, (name, fault) in enumerate(faults.items()):
            print(json.dumps({"fault": name, **site.run_round(f"ada-{index}", fault)}), flush=True)
