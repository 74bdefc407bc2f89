import asyncio
import io
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from gaitdef.cli.demo import ENROLLED
from gaitdef.client import (
    AsyncClient,
    Client,
    Conflict,
    NotFound,
    Refused,
    Unauthorized,
    Unavailable,
    Unreachable,
    calls,
    transports,
)
from gaitdef.model.video.encoding import encode_rgb_video
from harness.live import generate_walk_npy
from harness.scenes import Crossing, render_scene

ROOT = Path(__file__).parents[2]


def test_every_route_has_a_method_and_the_types_are_those_of_the_service(api, tmp_path):
    operations = [
        operation["operationId"]
        for path in api.get("/openapi.json").json()["paths"].values()
        for operation in path.values()
    ]
    assert [name for name in operations if not (hasattr(Client, name) and hasattr(AsyncClient, name))] == []
    subprocess.run([ROOT / "scripts/client-types", tmp_path / "replies.py"], check=True)
    assert (tmp_path / "replies.py").read_text() == (ROOT / "client/replies.py").read_text(), "run scripts/client-types"


def test_the_client_imports_no_other_gaitdef_package():
    script = "import sys, gaitdef.client; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "pydantic", "gaitdef.service", "gaitdef.model"} & set(loaded_modules)


def test_both_clients_paginate_follow_a_job_and_receive_its_sighting(demo, monkeypatch):
    monkeypatch.setattr(calls, "_PAGE", 2)
    recording = io.BytesIO(encode_rgb_video(render_scene([Crossing(ENROLLED["ben"], take=1)])))
    with Client(demo.url, demo.key) as client:
        assert [item["subject"] for item in client.list_subjects()] == list(ENROLLED)
        assert [item["subject"] for item in client.find_subjects("e")] == ["ben", "chloe", "dev", "eli"]
        assert client.identify(demo.samples / "ada-again.mp4", top_k=1, source="door")["subject"] == "ada"
        *_, job = client.follow_job(client.create_job(recording, budget=100)["job_id"])
        [sighting] = client.list_sightings(job=job["job_id"])
        assert next(client.stream_events(after="0"))[1:] == ("sighting", sighting)
        client.download_audit(audit_file := io.BytesIO(), action="create_job")
        assert audit_file.getvalue() == client.export_audit(action="create_job") != b""
        for error, failing_call in [
            (NotFound, lambda: client.download_subject("nobody", io.BytesIO())),
            (NotFound, lambda: client.read_subject("nobody")),
            (Conflict, lambda: client.enrol("ada", generate_walk_npy(1), name="Not Ada")),
            (Refused, lambda: client.identify(b"no walk")),
            (Refused, lambda: client.erase_subject("..")),
            (Unauthorized, lambda: next(Client(demo.url, "wrong").stream_events())),
        ]:
            with pytest.raises(error):
                failing_call()

    async def run_async_client():
        async with AsyncClient(demo.url, demo.key) as client:
            assert [item["subject"] async for item in client.list_subjects()] == list(ENROLLED)
            await client.download_audit(async_file := io.BytesIO(), action="create_job")
            assert async_file.getvalue() == audit_file.getvalue()
            event_future = asyncio.ensure_future(anext(client.stream_events()))
            created_job = await client.create_job(recording, budget=100)
            assert [item async for item in client.follow_job(created_job["job_id"])][-1]["sightings"] == 1
            assert (await event_future).data["job"] == created_job["job_id"]

    asyncio.run(run_async_client())


def make_problem_response(status, code):
    return httpx.Response(
        status, json={"code": code, "detail": ""}, headers={"content-type": "application/problem+json"}
    )


@pytest.mark.parametrize(
    ("failure", "search_attempts", "enrol_attempts"),
    [
        (make_problem_response(429, "overloaded"), 5, 5),
        (make_problem_response(503, "database_unavailable"), 1, 5),
        (httpx.ReadError("cut"), 1, 5),
        (make_problem_response(507, "storage_full"), 1, 1),
        (httpx.ConnectError("refused"), 1, 1),
    ],
)
def test_only_requests_that_are_safe_to_repeat_are_retried(monkeypatch, failure, search_attempts, enrol_attempts):
    request_bodies = []

    def handle_request(request):
        request_bodies.append(request.read())
        if isinstance(failure, Exception):
            raise failure
        return failure

    monkeypatch.setattr(transports.time, "sleep", lambda _: None)
    monkeypatch.setattr(
        httpx,
        "Client",
        lambda client_class=httpx.Client, **options: client_class(
            transport=httpx.MockTransport(handle_request), **options
        ),
    )
    for attempts, send in (
        (search_attempts, Client().identify),
        (enrol_attempts, lambda walk: Client().enrol("ada", walk)),
    ):
        request_bodies.clear()
        with pytest.raises(Unreachable if isinstance(failure, Exception) else Unavailable):
            send(b"the walk")
        assert [b"the walk" in body for body in request_bodies] == [True] * attempts
