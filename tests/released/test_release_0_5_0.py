"""The database, backup and model file that release 0.5.0 wrote open whole. `write_0_5_0.py` made them."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from gaitdef.model.embedder import Embedder
from gaitdef.service.storage import cameras
from gaitdef.service.storage.backup import copy_database, replace_database
from harness.cameras import HttpCamera
from harness.live import generate_walk_npy, wait_until

SUBJECTS = "/galleries/default/subjects"
# Fields that the running service updates.
LIVE_FIELDS = {"state", "detail", "walks_to_reembed", "failure", "url"}


@pytest.fixture
def web():
    with HttpCamera() as web:
        yield web


@pytest.fixture
def expected(tmp_path, web):
    """Extracts the files, and points their cameras and webhook at `web`. Returns the replies of release 0.5.0."""
    with tarfile.open(Path(__file__).with_name("0.5.0.tar.xz")) as archive:
        archive.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    addresses = [origin.removeprefix("http://") for origin in (expected["origin"], web.url)]
    for name in ("gaitdef.db", "backup.db"):
        with closing(sqlite3.connect(tmp_path / name)) as db, db:
            db.execute("PRAGMA secure_delete = ON")
            for table in ("cameras", "webhooks"):
                db.execute(f"UPDATE {table} SET url = replace(url, ?, ?)", addresses)
    return expected


@pytest.fixture
def start_release(start_service, tmp_path, stub_video_models, expected):
    def start_release(embedder=None):
        # Setting GAITDEF_API_KEY would revoke the generated key, which created the webhook.
        api = start_service(embedder, api_key=None, sighting_days=1e6)
        api.headers["Authorization"] = f"Bearer {(tmp_path / 'admin.key').read_text().strip()}"
        return api

    return start_release


def assert_contains(actual, expected):
    """Checks that `actual` has everything in `expected`. Later releases may add fields."""
    if isinstance(expected, dict):
        for name in expected.keys() - LIVE_FIELDS:
            assert_contains(actual[name], expected[name])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_the_database_and_the_model_file_open_whole(start_release, expected, web, tmp_path):
    api = start_release(Embedder(tmp_path / "small.safetensors", "cpu"))
    key_name = api.items("/audit")[0]["details"]["name"]

    def is_new_key(item):
        return key_name in (item.get("name"), item.get("details", {}).get("name"))

    for path, items in expected["listings"].items():
        assert_contains([item for item in api.items(path) if not is_new_key(item)], items)
    assert api.items("/sightings", verdict="confirmed")[0]["subject"] == "ada"
    keys = {name: {"Authorization": f"Bearer {key}"} for name, key in expected["keys"].items()}
    assert [api.get(SUBJECTS, headers=keys[name]).status_code for name in ("desk", "lost")] == [200, 401]

    wait_until(lambda: api.get("/readyz").is_success)
    search = api.post("/identify", content=generate_walk_npy(3)).json()
    assert (search["decision"], search["subject"]) == (expected["search"]["decision"], "new-id")
    assert search["candidates"][0]["false_match_probability"] is not None

    with api.service.database.read() as db:
        assert f"admin:{expected['password']}@" in cameras.list_cameras(db)[0]["url"]
    api.put("/cameras/gate", json={"url": web.url})
    call = wait_until(lambda: web.calls)[0]
    assert call.path.endswith(expected["password"]) and Webhook(expected["webhook_secret"]).verify(
        call.body, call.headers
    )
    content = b"".join(path.read_bytes() for path in tmp_path.glob("gaitdef.db*"))
    assert expected["password"].encode() not in content and expected["webhook_secret"].encode() not in content


def test_the_backup_opens_whole_where_there_is_no_database(start_release, tmp_path):
    (tmp_path / "gaitdef.db").unlink()
    copy_database(tmp_path / "backup.db", tmp_path / "gaitdef.db")
    api = start_release()
    counts = {path: len(api.items(path)) for path in ("/galleries", SUBJECTS, "/sightings", "/cameras", "/webhooks")}
    assert list(counts.values()) == [2, 6, 1, 2, 1]


def test_the_backup_obeys_the_changes_that_release_0_5_0_made_after_it(start_release, expected, tmp_path):
    assert replace_database(tmp_path / "backup.db", tmp_path / "gaitdef.db")[:2] == (4, 1)
    api = start_release()
    assert {item["subject"] for item in api.items(SUBJECTS)} == {"ada", "new-id", "corrected"}
    assert [item["gallery"] for item in api.items("/galleries")] == ["default"]
    for path in ("/cameras", "/webhooks", "/sightings"):
        assert_contains(api.items(path), expected["listings"][path])
    with api.service.database.read() as db:
        assert expected["password"] in cameras.list_cameras(db)[0]["url"]
    api.service.settings.sighting_days = 1e-9
    wait_until(lambda: not any(row["subject_ref"] for row in api.items("/audit", action="review")))
