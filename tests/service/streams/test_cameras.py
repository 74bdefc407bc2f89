import json
import logging
import time
from datetime import datetime

import pytest
from standardwebhooks import Webhook
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.model.video.tracker import Tracker
from gaitdef.service.storage.backup import copy_database, replace_database
from harness.cameras import PASSWORD, HttpCamera
from harness.live import wait_until


def put_camera(api, url, name="door", headers=None, **settings):
    return api.put(f"/cameras/{name}", json={"url": url, "budget": 100, **settings}, headers=headers)


def get_camera(api, name="door"):
    return api.get(f"/cameras/{name}").json()


def test_a_camera_gives_sightings_reconnects_and_never_shows_its_password(
    enrolled_api, crossing_frames, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG, "gaitdef")
    with HttpCamera(crossing_frames) as web:
        url = web.url.replace("//", f"//admin:{PASSWORD}@") + f"/mjpeg?pwd={PASSWORD}"
        secret = enrolled_api.post("/webhooks", json={"url": f"{web.url}/hook?token={PASSWORD}"}).json()["secret"]
        enrolled_api.post(
            "/webhooks", json={"url": f"{web.url}/yard"}, headers=enrolled_api.key("yard", "admin", ["yard"])
        )
        assert put_camera(enrolled_api, url, region=[20, 10, 4000, 240]).json()["url"] == web.url
        sighting = wait_until(lambda: enrolled_api.items("/sightings", camera="door"))[-1]
        assert (
            sighting["subject"] == "ada" and abs(time.time() - datetime.fromisoformat(sighting["at"]).timestamp()) < 8
        )
        assert sighting["box"]["bottom"] == pytest.approx(207, abs=4)  # in the whole picture's pixels
        camera = get_camera(enrolled_api)
        assert (camera["state"], camera["fps"]) == ("watching", pytest.approx(25, abs=3)) and camera["tracks"] >= 1
        web.is_on = False
        assert wait_until(lambda: "404" in (get_camera(enrolled_api)["detail"] or ""))
        listing_text = enrolled_api.get("/cameras").text
        web.is_on = True
        assert wait_until(
            lambda: len(web.calls) >= 4 and json.loads(web.calls[-1].body)["data"].get("state") == "watching"
        )
        events = [Webhook(secret).verify(call.body, call.headers) for call in web.calls]
        assert [item["data"]["state"] for item in events if item["type"] == "camera"] == [
            "watching",
            "offline",
            "watching",
        ]
        assert sighting in [item["data"] for item in events] and {call.path[:5] for call in web.calls} == {"/hook"}
        assert 'gaitdef_tracks_total{origin="camera",outcome="match"}' in enrolled_api.get("/metrics").text
        assert enrolled_api.delete("/cameras/door").status_code == 204
        assert wait_until(lambda: not web.viewers) and enrolled_api.items("/sightings")
    assert (
        PASSWORD
        not in listing_text + enrolled_api.get("/audit").text + enrolled_api.get("/webhooks").text + caplog.text
    )
    assert not any(f"admin:{PASSWORD}".encode() in file.read_bytes() for file in tmp_path.glob("gaitdef.db*"))


def test_a_camera_sheds_frames_rather_than_fall_behind(enrolled_api, crossing_frames, monkeypatch):
    monkeypatch.setattr(Tracker, "update", lambda *_: time.sleep(0.2) or [])
    with HttpCamera(crossing_frames) as web:
        put_camera(enrolled_api, f"{web.url}/mjpeg")
        assert wait_until(lambda: get_camera(enrolled_api)["shed_fps"] > 17)
        assert get_camera(enrolled_api)["lag"] < 4.5


@pytest.mark.parametrize(
    "url",
    [
        "file:///etc/hostname",
        "/dev/video0",
        "concat:http://a|file:b",
        "udp://127.0.0.1:9",
        "http://",
        "rtsp://a:b/c@d",
        "HTTP://a",
    ],
)
def test_only_a_network_camera_url_is_accepted(api, url):
    api.enrol("ada", 1)
    assert put_camera(api, url).json()["code"] == "invalid_request"


def test_cameras_and_webhooks_are_for_admins_of_their_galleries(api, stub_video_models):
    api.enrol("ada", 1), api.enrol("bo", 2, gallery="yard")
    enrol_key, yard_key = api.key("staff", "enrol"), api.key("yard", "admin", ["yard"])
    with HttpCamera() as web:
        assert put_camera(api, web.url).status_code == 200
        webhook_id = api.post("/webhooks", json={"url": web.url}).json()["webhook_id"]
        replies = [put_camera(api, web.url, headers=enrol_key), put_camera(api, web.url, headers=yard_key)]
        replies += [api.post("/webhooks", json={"url": web.url, "galleries": ["default"]}, headers=yard_key)]
        replies += [
            put_camera(api, web.url, headers=yard_key, gallery="yard"),
            api.get("/cameras/door", headers=yard_key),
        ]
        replies += [api.delete(path, headers=yard_key) for path in ("/cameras/door", f"/webhooks/{webhook_id}")]
        assert [reply.status_code for reply in replies] == [403, 403, 403, 409, 404, 404, 404]
        assert [api.get(path, headers=yard_key).json()["items"] for path in ("/cameras", "/webhooks")] == [[], []]
        api.delete("/galleries/default")
        assert api.items("/cameras") == []


def test_a_webhook_is_retried_across_a_restart_follows_no_redirect_and_stops_with_its_key(
    start_service, stub_video_models
):
    with HttpCamera() as web:
        (api := start_service()).enrol("ada", 1)
        web.status = 307
        api.post("/webhooks", json={"url": f"{web.url}/hook"}, headers=api.key("ops", "admin"))
        put_camera(api, web.url)
        assert wait_until(lambda: len(web.calls) >= 2)
        assert api.items("/webhooks")[0]["failure"] == "The receiver answered 307."
        api.stop()
        web.status, api = 204, start_service()
        assert wait_until(lambda: api.items("/webhooks")[0]["failure"] is None)
        assert len({(call.path, call.headers["webhook-id"], call.body) for call in web.calls}) == 1
        api.delete("/keys/ops")
        web.calls.clear()
        put_camera(api, web.url, "gate")
        assert wait_until(lambda: get_camera(api, "gate")["state"] == "offline")
        time.sleep(0.5)
        assert web.calls == []


def test_a_restore_does_not_recreate_a_removed_camera_or_webhook(
    start_service, stub_video_models, tmp_path, route_commands_to
):
    with HttpCamera() as web:
        (api := start_service()).enrol("ada", 1)
        route_commands_to(api)
        for name in ("door", "gate"):
            CliRunner().invoke(app, ["cameras", "add", name, "-", "--region", "0,0,99,99"], input=f"{web.url}\n")
        assert CliRunner().invoke(app, ["webhooks", "add", web.url]).stdout.startswith("whsec_")
        copy_database(tmp_path / "gaitdef.db", tmp_path / "backup.db")
        CliRunner().invoke(app, ["cameras", "remove", "door"])
        CliRunner().invoke(app, ["webhooks", "remove", api.items("/webhooks")[0]["webhook_id"]])
        api.stop()
        replace_database(tmp_path / "backup.db", tmp_path / "gaitdef.db")
        api = start_service()
        assert [(item["camera"], item["region"]) for item in api.items("/cameras")] == [("gate", [0, 0, 99, 99])]
        assert api.items("/webhooks") == [] and "gate" in CliRunner().invoke(app, ["cameras", "list"]).stdout
