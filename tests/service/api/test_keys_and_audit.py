import hashlib
import re
import stat

import pytest
from starlette.websockets import WebSocket, WebSocketDisconnect

from harness.live import generate_walk_npy

SUBJECT = "/galleries/north/subjects/ada"
MIN_ROLE_BY_ROUTE = {
    ("POST", "/identify?gallery=north"): "identify",
    ("POST", "/verify?gallery=north&subject=ada"): "identify",
    ("GET", "/model"): "identify",
    ("POST", f"{SUBJECT}/walks"): "enrol",
    ("GET", f"{SUBJECT}/walks"): "enrol",
    ("GET", "/galleries"): "enrol",
    ("GET", "/galleries/north/subjects"): "enrol",
    ("PATCH", SUBJECT): "enrol",
    ("POST", "/embed"): "admin",
    ("GET", f"{SUBJECT}/walks/x/masks"): "admin",
    ("DELETE", f"{SUBJECT}/walks/x"): "admin",
    ("DELETE", SUBJECT): "admin",
    ("DELETE", "/galleries/north"): "admin",
    ("PUT", "/galleries/north"): "admin",
    ("GET", "/audit"): "admin",
    ("GET", "/keys"): "admin",
    ("POST", "/keys"): "admin",
    ("DELETE", "/keys/x"): "admin",
}


def test_every_route_but_the_probes_needs_a_key(api):
    paths = api.get("/openapi.json").json()["paths"]
    api.headers["Authorization"] = "Bearer not-a-key"
    unguarded = {
        path
        for path, methods in paths.items()
        for method in methods
        if api.request(method, re.sub(r"{\w+}", "x", path)).status_code != 401
    }
    assert unguarded == {"/healthz", "/readyz"}
    del api.headers["Authorization"]
    assert api.get("/model").json()["code"] == "key_missing"
    assert api.get("/model").headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("included_roles", [["identify"], ["identify", "enrol"], ["identify", "enrol", "admin"]])
def test_a_role_can_access_its_own_routes_and_those_of_lower_roles(api, included_roles):
    key = api.key("k", included_roles[-1])
    allowed = {route for route in MIN_ROLE_BY_ROUTE if api.request(*route, headers=key).status_code != 403}
    assert allowed == {route for route, role in MIN_ROLE_BY_ROUTE.items() if role in included_roles}


def test_a_key_limited_to_a_gallery_cannot_read_other_galleries(api):
    api.enrol("ada", 1, gallery="north")
    api.enrol("bo", 2, gallery="south")
    search_id = api.identify(1, gallery="north").json()["search_id"]
    api.headers.update(api.key("south-admin", "admin", ["south"]))
    for method, path in MIN_ROLE_BY_ROUTE:
        if "north" in path or "keys" in path:
            assert api.request(method, path).json()["code"] == "gallery_forbidden", path
    assert api.identify(2).status_code == 403
    assert api.identify(2, gallery="south").json()["subject"] == "bo"
    assert {item["gallery"] for item in api.items("/galleries") + api.items("/audit")} == {"south"}
    assert api.post(f"/searches/{search_id}/reviews", json={"verdict": "confirmed"}).status_code == 404


def test_a_key_is_stored_hashed_and_a_revocation_holds_on_another_worker(start_service, tmp_path):
    first_worker, second_worker = start_service(), start_service()
    key = first_worker.key("camera", "identify")
    assert second_worker.get("/model", headers=key).status_code == 200
    secret = key["Authorization"].split()[1]
    assert not any(secret.encode() in file.read_bytes() for file in tmp_path.iterdir())
    assert first_worker.delete("/keys/camera").status_code == 204
    assert second_worker.get("/model", headers=key).json()["code"] == "key_invalid"
    assert first_worker.post("/keys", json={"name": "camera"}).status_code == 409


def test_the_first_start_makes_a_private_key_that_stays_revoked_once_revoked(start_service, tmp_path):
    api = start_service(api_key=None)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    key = {"Authorization": f"Bearer {(tmp_path / 'admin.key').read_text().strip()}"}
    [key_item] = start_service(api_key=None).get("/keys", headers=key).json()["items"]
    api.delete(f"/keys/{key_item['name']}", headers=key)
    assert start_service(api_key=None).get("/keys", headers=key).status_code == 401


def test_searches_refusals_and_reviews_are_in_the_audit_log(api):
    api.enrol("ada", 1)
    api.enrol("bo", 2)
    camera_key = api.key("camera", "identify")
    search_id = api.post("/identify?source=gate-1", content=generate_walk_npy(1), headers=camera_key).json()[
        "search_id"
    ]
    api.post("/identify", content=b"not a walk", headers=camera_key)
    reviews = f"/searches/{search_id}/reviews"
    assert api.post(reviews, json={"verdict": "confirmed"}).json()["subject"] == "ada"
    assert api.post(reviews, json={"verdict": "rejected", "subject": "bo"}).json()["subject"] == "bo"
    assert api.post(reviews, json={"verdict": "confirmed", "subject": "cy"}).json()["code"] == "not_a_candidate"

    refused, answered = api.items("/audit", key="camera")
    assert (refused["outcome"], refused["details"]) == ("refused", {"code": "unsupported_format"})
    expected = {"id": search_id, "gallery": "default", "model": "stand-in", "subject": "ada", "source": "gate-1"}
    assert answered.items() >= expected.items()
    assert answered["input_digest"] == hashlib.sha256(generate_walk_npy(1)).hexdigest()
    assert [row["outcome"] for row in api.items("/audit", search_id=search_id)] == ["rejected", "confirmed", "match"]
    page = api.get("/audit", params={"limit": 3}).json()
    assert page["items"] + api.items("/audit", cursor=page["next"]) == api.items("/audit")


def test_a_key_limited_to_galleries_cannot_read_metrics(api):
    assert api.get("/metrics", headers=api.key("lobby", "admin", ["lobby"])).json()["code"] == "gallery_forbidden"
    monitor_key = api.key("scraper", "monitor")
    assert api.get("/metrics", headers=monitor_key).is_success
    assert api.post("/identify", headers=monitor_key).json()["code"] == "role_forbidden"


def test_the_generated_key_stops_working_once_an_admin_key_is_given(start_service, tmp_path):
    start_service(api_key=None).stop()
    secret = (tmp_path / "admin.key").read_text().strip()
    generated = {"Authorization": f"Bearer {secret}"}
    assert start_service(api_key=secret).get("/keys", headers=generated).is_success  # it was given as the admin key
    api = start_service()
    assert api.get("/keys", headers=generated).status_code == 401
    assert (api.items("/audit")[0]["action"], (tmp_path / "admin.key").exists()) == ("revoke_key", False)


def test_a_websocket_route_is_refused(api):
    @api.app.websocket("/socket")
    async def accept(socket: WebSocket):
        await socket.accept()

    with pytest.raises(WebSocketDisconnect) as refusal, api.websocket_connect("/socket"):
        pass
    assert refusal.value.code == 1008
