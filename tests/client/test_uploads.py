"""What the client reads from disk and sends."""

import asyncio
import gzip
import io
import os
import time
import tracemalloc
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from gaitdef.client import AsyncClient, Client, Refused, Unavailable

RECORDING = b"start-of-recording" + bytes(200_000) + b"end-of-recording"


@pytest.fixture
def server(monkeypatch):
    """A mock service that records request bodies, and answers 429 to the first `overloaded_count` of them."""
    server = SimpleNamespace(bodies=[], overloaded_count=0)

    def handle_request(request):
        server.bodies.append(request.content)
        assert int(request.headers.get("content-length", len(request.content))) == len(request.content)
        if len(server.bodies) <= server.overloaded_count:
            problem = {"code": "overloaded", "detail": ""}
            return httpx.Response(429, json=problem, headers={"content-type": "application/problem+json"})
        return httpx.Response(200, json={})

    for name in ("Client", "AsyncClient"):
        monkeypatch.setattr(httpx, name, partial(getattr(httpx, name), transport=httpx.MockTransport(handle_request)))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    return server


def test_hidden_files_and_link_targets_are_not_uploaded(server, tmp_path):
    walk, outside = tmp_path / ".hidden-parent/walk", tmp_path / "outside"
    for path in (walk / ".env", walk / ".git/config", walk / "Thumbs.db", outside / "private.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("secret")
    (walk / "frames").mkdir()
    (walk / "frames/1.png").write_text("first frame")
    (walk / "2.png").symlink_to(outside / "private.png")
    (walk / "more").symlink_to(outside)
    os.mkfifo(walk / "3.png")
    (tmp_path / "latest").symlink_to(walk)  # a link that the caller names is followed
    Client().identify(tmp_path / "latest")
    [body] = server.bodies
    assert b"secret" not in body and b"first frame" in body
    assert body.count(b"filename=") == body.count(b'filename="frames/1.png"') == 1


def test_an_empty_path_and_a_directory_of_links_are_refused(server, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("secret")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/1.png").symlink_to(tmp_path / "notes.txt")
    monkeypatch.chdir(tmp_path)
    for path, cause in (("", "empty string"), ("links", "symbolic links")):
        with pytest.raises(Refused, match=cause):
            Client().identify(path)
    assert server.bodies == []


def test_an_upload_over_the_size_limit_is_refused_before_it_is_read(server, tmp_path):
    for name in ("1.png", "2.png"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(70 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(Refused, match="128 MiB"):
            Client().identify(tmp_path)
        os.truncate(tmp_path / "1.png", 129 << 20)
        with pytest.raises(Refused, match="128 MiB"):
            Client().identify(tmp_path / "1.png")
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_retried_job_sends_the_whole_recording(server, tmp_path):
    (path := tmp_path / "door.mp4").write_bytes(RECORDING)
    (compressed_path := tmp_path / "door.mp4.gz").write_bytes(gzip.compress(RECORDING))
    server.overloaded_count = 1
    with path.open("rb") as file, gzip.open(compressed_path) as decompressed_file:
        for recording in (str(path), path, RECORDING, file, decompressed_file):
            server.bodies.clear()
            Client().create_job(recording)
            assert [RECORDING in body for body in server.bodies] == [True, True]
    server.bodies.clear()
    asyncio.run(AsyncClient().create_job(path))
    assert [RECORDING in body for body in server.bodies] == [True, True]


def test_a_stream_that_cannot_be_rewound_is_not_retried(server):
    server.overloaded_count = 1
    with pytest.raises(Unavailable):
        Client().create_job(SimpleNamespace(read=io.BytesIO(RECORDING).read))
    assert [RECORDING in body for body in server.bodies] == [True]
