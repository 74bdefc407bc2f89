import asyncio
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa
from starlette.testclient import TestClient

from gaitdef.model import synthetic
from gaitdef.service.pipeline.scheduling import Batcher
from gaitdef.uploads import MAX_BYTES
from harness.live import generate_walk_npy, serialize_array, wait_until


def send_chunks(api, path, chunks, **headers):
    """Sends `chunks` directly to the ASGI application. Returns the status and the number of chunks consumed."""
    consumed_chunks, messages = [], []

    async def receive():
        if len(consumed_chunks) == len(chunks):
            await asyncio.sleep(30)  # a client that stalls
        consumed_chunks.append(chunks[len(consumed_chunks)])
        return {"type": "http.request", "body": consumed_chunks[-1], "more_body": True}

    async def send(message):
        messages.append(message)

    headers = {"authorization": api.headers["authorization"], **headers}
    raw_headers = [(name.replace("_", "-").encode(), str(value).encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": raw_headers}
    api.portal.call(api.app, {**scope, "state": dict(api.app_state)}, receive, send)
    return messages[0]["status"], len(consumed_chunks)


def test_the_key_its_role_and_the_declared_size_are_checked_before_the_body_is_read(api):
    assert send_chunks(api, "/identify", [b"x"], authorization="Bearer wrong") == (401, 0)
    assert send_chunks(api, "/keys", [b"x"], authorization="Bearer wrong") == (401, 0)
    assert send_chunks(api, "/embed", [b"x"], authorization=api.key("k", "identify")["Authorization"]) == (403, 0)
    assert send_chunks(api, "/identify", [b"x"], content_length=MAX_BYTES + 1) == (413, 0)


def test_a_body_of_undeclared_size_is_refused_at_the_limit(api):
    assert send_chunks(api, "/identify", [bytes(MAX_BYTES // 8)] * 20) == (413, 9)
    assert send_chunks(api, "/keys", [bytes(40_000)] * 20) == (413, 2)


def test_a_stalled_upload_releases_its_queue_slot(start_service):
    api = start_service(upload_timeout=0.2, max_pending=1)
    assert send_chunks(api, "/identify", [b"x"]) == (408, 1)
    assert api.identify(1).status_code == 200


def test_a_large_upload_and_one_of_many_parts_never_touch_the_disk(api, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *_, **__: pytest.fail("spooled to disk"))
    assert (
        api.post("/identify", files={"walk": serialize_array(synthetic.render_walk(1, frames=60))}).status_code == 200
    )
    assert api.post("/identify", files=[("walk", (f"{n}.txt", b"x")) for n in range(1500)]).status_code != 400


@pytest.mark.parametrize("limit", [{"max_pending": 3}, {"max_pending_mb": 1}])
def test_overload_is_refused_immediately_while_queued_walks_share_a_batch(start_service, stub_embedder_class, limit):
    model = stub_embedder_class()
    api = start_service(model, **limit)
    walk = generate_walk_npy(1, frames=110)  # three fit in a mebibyte
    model.running.clear()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(api.post, "/identify", content=walk) for _ in range(3)]
        assert wait_until(lambda: model.batches and model.batches[0] + len(api.service.embed._queue) == 3)
        refused = api.post("/identify", content=walk)
        assert api.get("/healthz").status_code == 200
        model.running.set()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert [future.result().status_code for future in futures] == [200] * 3
    assert len(model.batches) <= 2
    assert api.identify(1).status_code == 200


def test_uploads_are_not_decoded_far_ahead_of_the_network(start_service, stub_embedder_class, monkeypatch):
    monkeypatch.setattr("gaitdef.service.pipeline.stages._MAX_BACKLOG_FRAMES", 0)
    model, walk = stub_embedder_class(), generate_walk_npy(1)
    api = start_service(model)
    model.running.clear()
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(api.post, "/identify", content=walk)]
        assert wait_until(lambda: model.batches)
        futures.append(pool.submit(api.post, "/identify", content=walk))
        assert wait_until(lambda: api.service.embed._queue)
        futures += [pool.submit(api.post, "/identify", content=walk) for _ in range(4)]
        assert wait_until(lambda: api.app_state["admission"].walks == 6)
        time.sleep(0.2)  # long enough to decode them all
        decoded_count = len(api.service.embed._queue)
        model.running.set()
    assert decoded_count == 1
    assert [future.result().status_code for future in futures] == [200] * 6


def test_batches_respect_the_budget_and_only_the_bad_item_fails():
    released, batches = threading.Event(), []

    def process_batch(items):
        batches.append(items)
        released.wait()
        return [12 // item for item in items]

    with closing(Batcher("test", process_batch, budget=6, cost=int)) as batcher:
        futures = [batcher.submit(item) for item in (12, 1, 0, 2, 3, 4)]
        released.set()
    assert batches == [[12], [1, 0, 2, 3], [1], [0], [2], [3], [4]]
    assert isinstance(futures.pop(2).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [1, 12, 6, 4, 3]


def test_an_embedding_that_is_not_finite_is_never_stored(start_service, stub_embedder_class):
    model = stub_embedder_class()
    model.embed = lambda walks: np.full((len(walks), *model.shape), np.nan, np.float32)
    api = start_service(model)
    with pytest.raises(FloatingPointError):
        api.enrol("ada", 1)
    assert api.items("/galleries") == []


def test_a_full_disk_is_a_clear_error_that_loses_nothing(api):
    api.enrol("ada", 1)
    engine = api.service.database.engine

    def set_max_pages(page_count):
        sa.event.listen(
            engine, "checkout", lambda connection, *_: connection.execute(f"PRAGMA max_page_count={page_count}")
        )

    set_max_pages(1)  # SQLite raises this to the present size
    refused = api.enrol("bo", 2)
    assert (refused.status_code, refused.json()["code"]) == (507, "storage_full")
    set_max_pages(1_000_000)
    assert [item["subject"] for item in api.items("/galleries/default/subjects")] == ["ada"]
    assert len(api.items("/audit", action="enrol")) == 1
    assert api.enrol("bo", 2).status_code == 201
    assert api.identify(1).json()["subject"] == "ada"


def test_a_500_response_has_connection_close(start_service, stub_embedder_class):
    model = stub_embedder_class()
    model.embed = lambda walks: 1 / 0
    api = start_service(model)
    with TestClient(api.app, raise_server_exceptions=False, headers=api.headers) as non_raising_client:
        failed = non_raising_client.post("/identify", content=generate_walk_npy(1))
    assert (failed.status_code, failed.headers["connection"]) == (500, "close")


def test_a_persistent_embedder_error_fails_readiness_and_one_bad_walk_does_not(start_service, stub_embedder_class):
    def embed(walks):
        if len(walks[0]) >= min_failing_length:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return original_embed(walks)

    model = stub_embedder_class()
    original_embed, model.embed = model.embed, embed
    api = start_service(model)
    for min_failing_length in (60, 0):
        with pytest.raises(RuntimeError):
            api.identify(1)
        assert api.get("/readyz").json().get("code") == (None if min_failing_length else "embedder_failing")
    min_failing_length = 1000
    assert wait_until(lambda: api.get("/readyz").is_success)
