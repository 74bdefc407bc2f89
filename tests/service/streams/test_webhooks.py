"""Webhook delivery to slow, failing and HTTPS receivers, and the event stream's limits."""

import asyncio
import json
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sqlalchemy as sa
import trustme

from gaitdef.client import Client, Unreachable
from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage import catalog
from gaitdef.service.storage.counters import allocate_number
from gaitdef.service.storage.schema import camera_changes, webhooks
from gaitdef.service.streams import delivery
from harness.live import wait_until


class Receiver(ThreadingHTTPServer):
    """Answers POSTs with each (status, headers) of `responses`, and then with 204. A status of None never completes."""

    def __init__(self, responses, ssl_context):
        super().__init__(("127.0.0.1", 0), ReceiverHandler)
        self.responses, self.event_ids, self.request_times = list(responses), [], []
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.server_port}"
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


class ReceiverHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{"status": "ok"}')

    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_times.append(time.time())
        self.server.event_ids.append(int(event["id"]))
        status, headers = self.server.responses.pop(0) if self.server.responses else (204, "")
        if status:
            self.wfile.write(f"HTTP/1.0 {status} Status\r\n{headers}\r\n".encode())
            return
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
            for _ in range(300):
                time.sleep(0.1)
                self.wfile.write(b"x")


@pytest.fixture
def start_receiver():
    def start_receiver(*responses, ssl_context=None):
        receiver = stack.enter_context(Receiver(responses, ssl_context))
        stack.callback(receiver.shutdown)
        return receiver

    with ExitStack() as stack:
        yield start_receiver


@pytest.fixture
def https_receiver(start_receiver, tmp_path):
    """A receiver whose certificate is signed by the private authority in `tmp_path / "ca.pem"`."""
    authority, ssl_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return start_receiver(ssl_context=ssl_context)


def add_webhook(api, receiver):
    api.enrol("ada", 1)
    api.post("/webhooks", json={"url": receiver.url}).raise_for_status()


def add_event(api, gallery="default"):
    with api.service.database.write() as db:
        number, gallery_id = allocate_number(db), catalog.get_state(db, gallery).id
        columns = {"camera": "door", "state": "offline", "created_at": time.time()}
        db.execute(camera_changes.insert().values(number=number, gallery_id=gallery_id, **columns))
    return number


def get_failure(api):
    return api.items("/webhooks")[0]["failure"]


def test_a_receiver_that_trickles_its_headers_times_out_and_is_retried(api, start_receiver, monkeypatch):
    monkeypatch.setattr(delivery, "_TIMEOUT_SECONDS", 1, raising=False)
    add_webhook(api, receiver := start_receiver((None, "")))
    event_id = add_event(api)
    assert "did not answer within" in wait_until(lambda: get_failure(api), 15)
    wait_until(lambda: get_failure(api) is None)
    assert receiver.event_ids == [event_id] * 2


def test_a_receiver_that_trickles_its_headers_does_not_block_shutdown(api, start_receiver):
    add_webhook(api, receiver := start_receiver((None, "")))
    add_event(api)
    wait_until(lambda: receiver.event_ids)
    start_time = time.monotonic()
    api.stop()
    assert time.monotonic() - start_time < 8


def test_each_event_is_delivered_once_on_a_full_disk(api, start_receiver, monkeypatch):
    add_webhook(api, receiver := start_receiver())
    database = api.service.database
    write = database.write

    @contextmanager
    def write_to_full_disk(**options):
        with write(**options) as db:
            yield db
            if receiver.event_ids:
                raise GalleryError("storage_full", "The database's disk is full.")

    with monkeypatch.context() as patch:
        with database.write() as db:  # so that both events exist before the disk fills
            db.execute(webhooks.update().values(delivered=2**52))
        event_ids = [add_event(api), add_event(api)]
        patch.setattr(database, "write", write_to_full_disk)
        with write() as db:
            db.execute(webhooks.update().values(delivered=0))
        wait_until(lambda: len(receiver.event_ids) >= 2)
        assert receiver.event_ids == event_ids

    def read_position():
        with database.read() as db:
            return db.scalar(sa.select(webhooks.c.delivered))

    wait_until(lambda: read_position() == event_ids[-1])
    assert receiver.event_ids == event_ids


def test_410_disables_a_webhook_across_a_restart(start_service, start_receiver):
    add_webhook(api := start_service(), gone_receiver := start_receiver((410, "")))
    add_event(api)
    assert "disabled" in wait_until(lambda: get_failure(api))
    api.stop()
    add_webhook(api := start_service(), control_receiver := start_receiver((500, "")))
    add_event(api)
    wait_until(lambda: len(control_receiver.event_ids) == 2)
    assert len(gone_receiver.event_ids) == 1


def test_retry_after_is_obeyed_as_seconds_or_a_date_and_ignored_if_malformed(api, start_receiver):
    retry_time = int(time.time()) + 6
    values = ("3", formatdate(retry_time, usegmt=True), "soon")
    receivers = [start_receiver((429, f"Retry-After: {value}\r\n")) for value in values]
    for receiver in receivers:
        add_webhook(api, receiver)
    add_event(api)
    wait_until(lambda: all(len(receiver.event_ids) == 2 for receiver in receivers))
    seconds_times, date_times, _ = (receiver.request_times for receiver in receivers)
    assert seconds_times[1] - seconds_times[0] >= 3 and date_times[1] >= retry_time


def test_a_webhook_trusts_a_private_authority_only_through_ssl_cert_file(
    start_service, https_receiver, tmp_path, monkeypatch
):
    add_webhook(api := start_service(), https_receiver)
    event_id = add_event(api)
    failure = wait_until(lambda: get_failure(api))
    api.stop()
    assert https_receiver.event_ids == []
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    start_service()
    assert wait_until(lambda: https_receiver.event_ids, 10) == [event_id] and "SSL_CERT_FILE" in failure


def test_the_client_trusts_a_private_authority_only_when_given_it(https_receiver, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert Client(https_receiver.url, use_proxy=False).health() == {"status": "ok"}
    assert Client(https_receiver.url, ca_file=tmp_path / "ca.pem").health() == {"status": "ok"}
    with pytest.raises(Unreachable, match="SSL_CERT_FILE"):
        Client(https_receiver.url).health()


def open_event_streams(api, headers, stream_count):
    """Open streams concurrently, and close them once all have answered. Returns each one's status and first chunk."""

    async def open_all():
        all_answered = asyncio.Barrier(stream_count)

        async def open_one():
            messages, is_closed = [], asyncio.Event()

            async def receive():
                await is_closed.wait()
                return {"type": "http.disconnect"}

            async def send(message):
                messages.append(message)
                if len(messages) == 2:
                    await all_answered.wait()
                    is_closed.set()

            scope = {
                "type": "http",
                "method": "GET",
                "path": "/events",
                "query_string": b"",
                "state": {**api.app_state},
            }
            await api.app(scope | {"headers": [(b"authorization", headers["Authorization"].encode())]}, receive, send)
            return messages[0]["status"], messages[1]["body"].decode().strip()

        async with asyncio.timeout(30):
            return await asyncio.gather(*(open_one() for _ in range(stream_count)))

    return api.portal.call(open_all)


def test_concurrent_event_streams_cannot_exceed_the_limit(api):
    headers = api.key("desk", "enrol")
    for _ in range(2):  # the second round shows that closed streams are released
        assert sorted(status for status, _ in open_event_streams(api, headers, 75)) == [200] * 32 + [429] * 43


def test_an_event_stream_reveals_no_event_id_from_another_gallery(api):
    api.enrol("ada", 1), api.enrol("bo", 2, gallery="yard")
    headers = api.key("yard", "enrol", ["yard"])
    add_event(api)
    assert open_event_streams(api, headers, 1) == [(200, "id: 0")]
    own_id, _ = add_event(api, "yard"), add_event(api)
    assert open_event_streams(api, headers, 1) == [(200, f"id: {own_id}")]
