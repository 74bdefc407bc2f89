"""Backups that are killed, and restores over a database that records later erasures. Every walk is synthetic."""

import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.storage.database import Database, create_partial_directory
from harness.cameras import HttpCamera
from harness.live import wait_until

SUBJECTS = "/galleries/default/subjects"


@pytest.fixture
def gallery(tmp_path, monkeypatch):
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path))
    (tmp_path / "backups").mkdir()
    return lambda verb, *options, **invoke_options: CliRunner().invoke(
        app, ["gallery", verb, str(tmp_path / "backups/monday.db"), *options], **invoke_options
    )


def test_a_restore_keeps_later_erasures_revocations_and_audit_rows(start_service, gallery, tmp_path):
    api = start_service()
    for person, subject in enumerate(("ada", "bo", "cy"), 1):
        api.enrol(subject, person, name=f"Name of {subject}")
    extra_walk_id = api.enrol("bo", 2, take=1).json()["walk_id"]
    api.enrol("eli", 5, gallery="visitors")
    leaked_key, valid_key = api.key("leaked", "enrol"), api.key("kept", "enrol")
    gallery("backup")

    later_walk_id = api.enrol("dev", 4).json()["walk_id"]
    api.enrol("cy", 3, fps=20)  # listed among the removals, though it is not erased
    for path in (f"{SUBJECTS}/ada", f"{SUBJECTS}/dev", f"{SUBJECTS}/bo/walks/{extra_walk_id}", "/galleries/visitors"):
        api.delete(path).raise_for_status()
    api.delete("/keys/leaked")
    audit_ids = [row["id"] for row in api.items("/audit")]
    api.stop()

    assert gallery("restore", input="n\n").exit_code == 1
    assert json.loads(gallery("restore", "--yes", "--json").stdout)["carried_over"] == {
        "erased_walks": 3,
        "revoked_keys": 1,
    }
    api = start_service()
    assert {item["subject"]: item["walks"] for item in api.items(SUBJECTS)} == {"bo": 1, "cy": 1}
    assert [item["gallery"] for item in api.items("/galleries")] == ["default"]
    assert [api.get(SUBJECTS, headers=key).status_code for key in (leaked_key, valid_key)] == [401, 200]
    assert [row["id"] for row in api.items("/audit")][1:] == audit_ids
    assert api.get("/galleries/default/erased", params={"walk_id": later_walk_id}).json()["erased"] == [later_walk_id]
    assert not any(b"Name of ada" in file.read_bytes() for file in tmp_path.glob("gaitdef*"))


def test_a_restore_recovers_lost_subjects_that_were_not_erased(start_service, gallery, tmp_path):
    api = start_service()
    api.enrol("ada", 1)
    gallery("backup")
    api.stop()
    for file in tmp_path.glob("gaitdef.db*"):
        file.unlink()
    api = start_service()  # on an empty database, where someone tries a gallery of the same name and deletes it
    api.enrol("bo", 2)
    api.delete("/galleries/default")
    api.stop()
    assert gallery("restore", "--yes").exit_code == 0
    assert start_service().identify(1).json()["subject"] == "ada"


def test_a_damaged_database_is_not_replaced_as_if_it_had_no_erasures(start_service, gallery, tmp_path):
    start_service().stop()
    gallery("backup")
    (tmp_path / "gaitdef.db").write_bytes(b"damaged" * 1000)
    assert "cannot be carried over" in str(gallery("restore", "--yes").exception)
    assert (tmp_path / "gaitdef.db").read_bytes().startswith(b"damaged")


def test_a_killed_backup_leaves_no_copy(database, tmp_path):
    (backup_directory := tmp_path / "backups").mkdir()
    code = """
import os, sys, pathlib
from gaitdef.service.storage import backup
os.fsync = lambda _: os.killpg(0, 9)  # once the copy is complete, and before it has its name
backup.copy_database(*map(pathlib.Path, sys.argv[1:]))
"""
    process = subprocess.run(
        [sys.executable, "-c", code, database.path, backup_directory / "copy.db"], start_new_session=True
    )
    assert process.returncode == -9
    assert wait_until(lambda: not any(backup_directory.iterdir()), 5)


def test_an_abandoned_copy_is_deleted_by_the_next_erasure(api, tmp_path):
    api.enrol("ada", 1)
    with create_partial_directory(tmp_path) as active_directory:
        (abandoned_directory := active_directory.with_name(f"{active_directory.name}-left")).mkdir()
        (abandoned_directory / "copy.db").touch()
        api.delete(f"{SUBJECTS}/ada")
        assert active_directory.exists() and not abandoned_directory.exists()


@pytest.fixture
def site(start_service, tmp_path, monkeypatch):
    """A service whose `back_up` and `restore` run the commands. `restore` restarts it, and returns the JSON report."""
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path))

    def run_command(*arguments):
        return json.loads(CliRunner().invoke(app, ["gallery", *arguments, "--json"], catch_exceptions=False).stdout)

    def restore(name):
        site.api.stop()
        report = run_command("restore", str(tmp_path / name), "--yes")
        site.api = start_service()
        return report

    site = SimpleNamespace(
        api=start_service(), restore=restore, back_up=lambda name: run_command("backup", str(tmp_path / name))
    )
    return site


def list_subjects(api):
    return {item["subject"]: item["name"] for item in api.items(SUBJECTS)}


def test_an_erasure_and_a_rename_persist_after_a_restore_that_drops_their_gallery(site, tmp_path):
    site.back_up("first.db")
    site.api.enrol("ada", 1, name="Name of ada"), site.api.enrol("bo", 2, name="Wrong name")
    site.back_up("second.db")
    site.api.post(f"{SUBJECTS}/ada/id", json={"subject": "id-of-ada"}), site.api.delete(f"{SUBJECTS}/id-of-ada")
    (
        site.api.post(f"{SUBJECTS}/bo/id", json={"subject": "emp-2"}),
        site.api.patch(f"{SUBJECTS}/emp-2", json={"name": None}),
    )
    site.restore("first.db"), site.restore("second.db")
    assert list_subjects(site.api) == {"emp-2": None}
    content = b"".join(path.read_bytes() for path in tmp_path.glob("gaitdef.db*"))
    assert not any(text in content for text in (b"Name of ada", b"id-of-ada", b"Wrong name"))


def test_merging_a_duplicate_walk_keeps_its_terms_and_survives_a_restore(site):
    site.api.enrol("mistyped", 1, consent="form 7", expires_at="2099-01-01T00:00:00Z")
    site.back_up("backup.db")
    site.api.enrol("ada", 1, consent="form 8", expires_at="2100-01-01T00:00:00Z")
    site.api.post(f"{SUBJECTS}/mistyped/merge", json={"into": "ada"})
    expected = [("form 8; form 7", "2099-01-01T00:00:00Z")]
    assert [(walk["consent"], walk["expires_at"]) for walk in site.api.items(f"{SUBJECTS}/ada/walks")] == expected
    assert site.restore("backup.db")["carried_over"]["erased_walks"] == 0
    assert [(walk["consent"], walk["expires_at"]) for walk in site.api.items(f"{SUBJECTS}/ada/walks")] == expected
    assert site.api.identify(1).json()["subject"] == "ada"
    assert len(site.api.items("/audit", subject="ada", action="enrol")) == 2


def test_a_restore_never_joins_two_subjects_that_were_given_one_id(site):
    site.api.enrol("ada", 1, name="Ada")
    site.back_up("first.db")
    site.api.enrol("emp-1", 2, name="Bo")
    site.back_up("second.db")
    site.restore("first.db")
    site.api.post(f"{SUBJECTS}/ada/id", json={"subject": "emp-1"})
    [displaced] = site.restore("second.db")["displaced_subjects"]
    assert list_subjects(site.api) == {"emp-1": "Ada", displaced["new_subject"]: "Bo"}


def test_a_restore_keeps_the_latest_settings_of_cameras_and_drops_those_of_erased_galleries(site, stub_video_models):
    def list_cameras():
        return {item["camera"]: (item["url"], item["region"], item["budget"]) for item in site.api.items("/cameras")}

    with HttpCamera() as web, HttpCamera() as new_web:
        site.back_up("empty.db")
        site.api.put("/galleries/default", json={}), site.api.put("/galleries/yard", json={})
        for name, gallery in (("door", "default"), ("moved", "default"), ("gate", "yard")):
            site.api.put(f"/cameras/{name}", json={"url": web.url, "gallery": gallery, "region": [0, 0, 9, 9]})
        site.back_up("backup.db")
        site.api.put("/cameras/door", json={"url": web.url, "region": [0, 0, 5, 5], "budget": 2})
        site.api.put("/cameras/moved", json={"url": new_web.url})
        site.api.delete("/galleries/yard")
        site.restore("backup.db")
        assert list_cameras() == {"door": (web.url, [0, 0, 5, 5], 2), "moved": (new_web.url, None, 0.1)}
        site.restore("empty.db")
        assert site.restore("backup.db")["missing_secrets"]["cameras"] == ["moved"]
        assert list_cameras().keys() == {"door", "moved"} and list_cameras()["door"] == (web.url, [0, 0, 5, 5], 2)
        site.api.stop()


def test_a_restore_keeps_a_revocation_whose_name_is_in_use_in_the_backup(site):
    site.back_up("empty.db")
    site.api.key("desk", "enrol")
    site.back_up("first.db"), site.restore("empty.db")
    revoked = site.api.key("desk", "enrol")
    site.back_up("second.db"), site.api.delete("/keys/desk")
    site.restore("first.db"), site.restore("second.db")
    assert site.api.get("/galleries", headers=revoked).status_code == 401


def test_a_restored_postgres_database_inherits_the_replaced_databases_history(
    start_service, postgres, tmp_path, monkeypatch
):
    api = start_service(database_url=(url := postgres.new_database()))
    api.enrol("ada", 1), api.enrol("mistyped", 2)
    api.stop()
    replaced = sa.make_url(url)
    with closing(Database(postgres.new_database())) as admin_database, admin_database.read() as db:
        db.exec_driver_sql(f"CREATE DATABASE restored TEMPLATE {replaced.database}")
    api = start_service(database_url=url)
    api.delete(f"{SUBJECTS}/ada"), api.enrol("bo", 2), api.post(f"{SUBJECTS}/mistyped/merge", json={"into": "bo"})
    restored_url = replaced.set(database="restored").render_as_string(hide_password=False)
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("GAITDEF_DATABASE_URL", restored_url)
    for erased_count in (1, 0):
        result = CliRunner().invoke(app, ["gallery", "carry-over", url, "--json"], catch_exceptions=False)
        assert json.loads(result.stdout)["carried_over"]["erased_walks"] == erased_count
    assert list_subjects(start_service(database_url=restored_url)) == {"bo": None}
