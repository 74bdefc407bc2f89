"""One caller must not stop the rest: the queue, the decoding threads and the network are shared."""

import asyncio
import gc
import io
import json
import threading
import time
import weakref
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.decode import source
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.service.pipeline import enrolment, scheduling, stages
from harness.live import generate_walk_npy, serialize_array, wait_until
from harness.scenes import Crossing, render_scene

WALKS = "/galleries/default/subjects/ada/walks"


class AsgiRequest:
    """A request made directly to the application, by a client that can stall and disconnect."""

    def __init__(self, api, path, body, key=None, is_complete=True):
        self._response_messages, self._api = [], api
        self._messages = api.portal.call(asyncio.Queue)
        self._put_message({"type": "http.request", "body": body, "more_body": not is_complete})
        headers = [(b"authorization", (key or api.headers)["Authorization"].encode())]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        self.task = api.portal.start_task_soon(
            api.app, {**scope, "state": dict(api.app_state)}, self._messages.get, self._send
        )

    async def _send(self, message):
        self._response_messages.append(message)

    def _put_message(self, message):
        if not self._response_messages:
            self._api.portal.call(self._messages.put, message)

    def disconnect(self):
        self._put_message({"type": "http.disconnect"})

    def wait_for_status(self):
        self.task.result(10)
        return self._response_messages[0]["status"]

    def json(self):
        return json.loads(self._response_messages[1]["body"])


@pytest.fixture
def start_request(start_service):
    """Starts requests, whose clients all disconnect before the service stops."""
    with ExitStack() as stack:

        def start_request(*arguments, **options):
            request = AsgiRequest(*arguments, **options)
            stack.callback(request.disconnect)
            return request

        yield start_request


@pytest.fixture
def slow_network(stub_embedder_class):
    """An embedder that blocks on a long walk until `finish` is set, and calls checkpoints meanwhile."""

    class SlowEmbedder(stub_embedder_class):
        frame_budget = 200
        started, finish, ended = threading.Event(), threading.Event(), threading.Event()

        def measure(self, walks):
            if sum(map(len, walks)) > self.frame_budget:
                self.started.set()
                spin_until_set(self.finish, self.ended)
            return super().measure(walks)

    yield SlowEmbedder()
    SlowEmbedder.finish.set()


def spin_until_set(finish, ended):
    try:
        deadline = time.monotonic() + 20
        while not finish.is_set():
            if time.monotonic() > deadline:
                raise TimeoutError("`finish` was not set within 20 s.")
            time.sleep(0.001)
            checkpoint()
    finally:
        ended.set()


def make_long_walk():
    return serialize_array(np.tile(np.load(io.BytesIO(generate_walk_npy(1))), (10, 1, 1)))


def test_a_key_that_fills_the_queue_with_stalled_uploads_is_evicted_for_another(api, start_request):
    identify_key = api.key("weak", "identify")
    stalled = [start_request(api, "/identify", b"x", identify_key, is_complete=False) for _ in range(128)]
    assert wait_until(lambda: api.app_state["admission"].walks == 128)
    assert api.post("/identify", content=generate_walk_npy(1), headers=identify_key).status_code == 429
    assert api.identify(1).status_code == 200
    assert [request.wait_for_status() for request in stalled if request.task.done()] == [429]


def test_two_busy_keys_get_half_of_the_queue_each(start_service, start_request):
    api = start_service(max_pending=6)
    first, second = api.key("first", "identify"), api.key("second", "identify")
    first_requests = [start_request(api, "/identify", b"x", first, is_complete=False) for _ in range(6)]
    assert wait_until(lambda: api.app_state["admission"].walks == 6)
    second_requests = [start_request(api, "/identify", b"x", second, is_complete=False) for _ in range(6)]
    assert wait_until(lambda: sum(request.task.done() for request in first_requests + second_requests) == 6)
    assert [
        [request.wait_for_status() for request in requests if request.task.done()]
        for requests in (first_requests, second_requests)
    ] == [[429] * 3] * 2


def test_a_key_that_uses_the_whole_byte_limit_is_evicted_for_another(start_service, start_request):
    api = start_service(max_pending_mb=1)
    stalled = start_request(api, "/identify", bytes(1 << 20), api.key("weak", "identify"), is_complete=False)
    assert wait_until(lambda: api.app_state["admission"]._bytes == 1 << 20)
    assert api.identify(1).status_code == 200
    assert stalled.wait_for_status() == 429


def test_an_upload_that_makes_no_progress_is_dropped_but_slow_work_is_not(start_service, start_request, slow_network):
    api = start_service(slow_network, stall_timeout=0.2)
    slow_request = start_request(api, "/identify", make_long_walk())
    assert slow_network.started.wait(10)
    assert start_request(api, "/identify", b"x", is_complete=False).wait_for_status() == 408
    slow_network.finish.set()
    assert slow_request.wait_for_status() == 200


@pytest.mark.parametrize("path", ["/identify", WALKS])
def test_a_short_search_is_answered_in_the_middle_of_a_long_walk(start_service, start_request, slow_network, path):
    api = start_service(slow_network)
    long_request = start_request(api, path, make_long_walk())
    assert slow_network.started.wait(10)
    assert start_request(api, "/identify", generate_walk_npy(2)).wait_for_status() == 200
    assert not slow_network.ended.is_set()
    slow_network.finish.set()
    assert long_request.wait_for_status() in (200, 201)


def test_a_short_search_bypasses_a_full_backlog_of_long_walks(start_service, start_request, slow_network, monkeypatch):
    monkeypatch.setattr(stages, "_MAX_BACKLOG_FRAMES", 0)
    api = start_service(slow_network)
    long_requests = [start_request(api, "/identify", make_long_walk()) for _ in range(12)]
    assert wait_until(lambda: api.app_state["admission"].walks == 12 and slow_network.started.is_set())
    assert start_request(api, "/identify", generate_walk_npy(2)).wait_for_status() == 200
    slow_network.finish.set()
    assert [request.wait_for_status() for request in long_requests] == [200] * 12


def test_an_abandoned_enrolment_stops_and_stores_nothing(start_service, start_request, slow_network):
    api = start_service(slow_network)
    running = start_request(api, WALKS, make_long_walk())
    assert slow_network.started.wait(10)
    queued = start_request(api, WALKS, make_long_walk())
    assert wait_until(lambda: api.service.embed._queue)
    for request in (queued, running):
        request.disconnect()
        request.wait_for_status()
    assert slow_network.ended.wait(10)
    assert api.identify(1).json()["reason"] == "empty_gallery"
    assert slow_network.batches == [1]
    assert api.items("/audit", action="enrol") == []


def test_an_enrolment_that_is_being_stored_completes_after_its_client_disconnects(api, start_request, monkeypatch):
    storing, disconnected, store = threading.Event(), threading.Event(), enrolment._store_walks

    def blocking_store(*arguments):
        storing.set()
        assert disconnected.wait(10)
        return store(*arguments)

    monkeypatch.setattr(enrolment, "_store_walks", blocking_store)
    enrol_request = start_request(api, WALKS, generate_walk_npy(1))
    assert storing.wait(10)
    enrol_request.disconnect()
    api.get("/healthz")
    disconnected.set()
    assert enrol_request.wait_for_status() == 201
    assert [row["walk_id"] for row in api.items("/audit", action="enrol")] == [enrol_request.json()["walk_id"]]


def test_long_decodes_block_no_short_search_and_stop_when_abandoned(api, start_request, monkeypatch):
    original_read, end_events, unset_event = stages.read_passes, [], threading.Event()

    def blocking_read(parts, *options):
        if len(parts[0][1]) > 1 << 20:
            end_events.append(ended := threading.Event())
            spin_until_set(unset_event, ended)
        return original_read(parts, *options)

    monkeypatch.setattr(stages, "read_passes", blocking_read)
    long_requests = [start_request(api, "/identify", make_long_walk()) for _ in range(6)]
    assert wait_until(lambda: len(end_events) >= 2)
    assert start_request(api, "/identify", generate_walk_npy(2)).wait_for_status() == 200
    assert not any(ended.is_set() for ended in end_events)
    for request in long_requests:
        request.disconnect()
    assert wait_until(lambda: api.app_state["admission"].walks == 0 and all(ended.is_set() for ended in end_events), 10)


def test_a_refused_or_abandoned_upload_is_freed_at_once(start_service, start_request, slow_network, monkeypatch):
    uploads = []

    def track_submission(*arguments):
        uploads.append(weakref.ref(submission := stages.Submission(*arguments)))
        return submission

    monkeypatch.setattr("gaitdef.service.api.submissions.Submission", track_submission)
    api = start_service(slow_network)
    gc.disable()
    try:
        assert start_request(api, "/identify", b"not a walk").wait_for_status() == 415
        abandoned = start_request(api, "/identify", make_long_walk())
        assert slow_network.started.wait(10)
        abandoned.disconnect()
        assert wait_until(lambda: [reference() for reference in uploads] == [None, None], 5)
    finally:
        gc.enable()


def test_an_abandoned_video_is_decoded_no_further(api, start_request, monkeypatch, stub_video_models):
    decoded, reached_midpoint, disconnected, create_frame = [], threading.Event(), threading.Event(), source.Frame

    def count_frame(*fields, **options):
        decoded.append(None)
        if len(decoded) == 20:
            reached_midpoint.set()
            assert disconnected.wait(10)
        return create_frame(*fields, **options)

    monkeypatch.setattr(source, "Frame", count_frame)
    search_request = start_request(api, "/identify", encode_rgb_video(render_scene([Crossing(1)])[:60]))
    assert reached_midpoint.wait(10)
    search_request.disconnect()
    search_request.wait_for_status()
    disconnected.set()
    api.stop()  # which waits for the decoding threads
    assert len(decoded) <= 21


@pytest.fixture
def fake_clock(monkeypatch):
    """Replaces the scheduler's clock with one that only its sleeps advance."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(scheduling, "time", clock)
    return clock


def test_a_recording_pauses_for_a_whole_short_request_and_keeps_a_quarter_of_the_time_under_load(fake_clock):
    scheduler, time_slice = scheduling.StreamScheduler(SimpleNamespace(is_busy=True)), scheduling.TimeSlice()
    scheduler.pause_recording(time_slice)
    assert fake_clock.now == pytest.approx(100.75, abs=0.01)
    for _ in range(1000):
        fake_clock.sleep(0.01)  # 10 s of work in all
        scheduler.pause_recording(time_slice)
    assert fake_clock.now == pytest.approx(140.75, abs=0.05)


def test_a_camera_pauses_only_until_it_would_lag_and_then_pauses_recordings(fake_clock):
    scheduler = scheduling.StreamScheduler(decoders := SimpleNamespace(is_busy=True))
    deadline = scheduler.report_camera_lag(0.2)
    for _ in range(3):
        scheduler.pause_camera(deadline)
    decoders.is_busy = False
    scheduler.pause_recording(scheduling.TimeSlice())
    assert fake_clock.now == pytest.approx(100.3, abs=0.01)
    scheduler.report_camera_lag(0.8)
    scheduler.pause_recording(scheduling.TimeSlice())
    assert fake_clock.now == pytest.approx(100.8, abs=0.02)


def test_decodes_that_wait_for_helper_threads_do_not_hold_every_core(fake_clock):
    is_released = threading.Event()

    def wait_for_helper():
        fake_clock.sleep(0.2)  # in which this thread uses no CPU time
        checkpoint()
        assert is_released.wait(10)

    async def decode_both(pool):
        with pool.job("first", 1) as long_job, pool.job("second", 1) as short_job:
            await asyncio.gather(pool.run(long_job, wait_for_helper), pool.run(short_job, is_released.set))

    with closing(scheduling.DecoderPool(cores=1)) as pool:
        asyncio.run(decode_both(pool))
