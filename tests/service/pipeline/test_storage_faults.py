"""A full disk, and a PostgreSQL that is frozen or busy. Every walk is synthetic."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage import catalog, database, store
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import walks
from gaitdef.service.storage import probes, reviews
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.keys import Key
from gaitdef.service.storage.schema import probe_contents
from harness.live import wait_until
from tests.gallery.storage.test_store import build_walk


@pytest.fixture
def disk(tmp_path):
    """A directory on a separate 24 MB tmpfs."""
    (directory := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", directory], capture_output=True).returncode:
        pytest.skip("mounting a file system is not allowed")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(directory):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_on_a_full_disk_people_are_still_erased_and_keys_revoked(disk, start_service, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_FULL_FOR", 0)
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(disk))
    api = start_service(data_dir=disk)
    for person, subject in enumerate(("ada", "bo", "cy"), 1):
        api.enrol(subject, person, name=f"Name of {subject}")
    desk_key, _ = api.key("desk", "enrol"), api.key("door", "identify")
    assert api.service.database.wipe_deleted_data()
    fill_disk(disk)
    assert (api.get("/readyz").status_code, api.get("/readyz").json()["code"]) == (503, "storage_full")
    assert api.enrol("dev", 4).status_code == 507

    assert api.delete("/galleries/default/subjects/ada").status_code == 204
    assert not any(b"Name of ada" in file.read_bytes() for file in disk.iterdir())
    fill_disk(disk)
    assert api.delete("/keys/desk").status_code == 204
    assert api.get("/galleries", headers=desk_key).status_code == 401
    fill_disk(disk)
    api.enrol("bo", 2, expires_at=(datetime.now(UTC) + timedelta(days=1)).isoformat())
    with api.service.database.write(essential=True) as db:
        db.execute(walks.update().where(walks.c.version == 2).values(expires_at=1))
    assert [item["subject"] for item in api.items("/galleries/default/subjects")] == ["cy"]

    api.stop()
    fill_disk(disk)
    for command in (["keys", "revoke", "door"], ["gallery", "backup", str(tmp_path / "copy.db")]):
        assert CliRunner().invoke(app, command).exit_code == 0
    (disk / "filler").unlink()
    api = start_service(data_dir=disk)
    assert wait_until(lambda: api.get("/readyz").is_success)
    assert [row["action"] for row in api.items("/audit")[:3]] == ["backup", "revoke_key", "expire"]


def test_on_a_full_disk_more_probes_are_erased_than_the_reserve_holds(disk, start_service):
    api = start_service(data_dir=disk)
    api.enrol("ada", 1), api.enrol("bo", 2)
    api.put("/galleries/default", json={"review_days": 1}).raise_for_status()
    ada_id, *bo_ids = (api.identify(person).json()["search_id"] for person in (1, 2, 2))
    with api.service.database.read() as db:
        search, gallery_id = reviews.find_search(db, ada_id, Key("admin", "admin")), catalog.get_state(db, "default").id
    content = probes.ProbeContent(bytes(database.RESERVE_BYTES // 120), None, None)  # encryption adds a third
    for _ in range(10):  # in several transactions, since the disk has no room for a log of them all
        with api.service.database.write() as db:
            events = (Event("identify", "admin", "match", details=search["details"]) for _ in range(10))
            probes.keep_probes(db, gallery_id, [probes.Probe(event, content, 0) for event in events])
        assert api.service.database.wipe_deleted_data()
    fill_disk(disk)
    for erase, remaining_count in (
        (lambda: api.delete("/galleries/default/subjects/ada"), 2),
        (lambda: api.post(f"/searches/{bo_ids[0]}/reviews", json={"verdict": "rejected"}), 1),
        (lambda: api.put("/galleries/default", json={"review_days": 0}), 0),
    ):
        erase().raise_for_status()
        with api.service.database.read() as db:
            assert db.scalar(sa.select(sa.func.count()).select_from(probe_contents)) == remaining_count
    assert wait_until(lambda: (disk / "gaitdef.db-reserve").stat().st_size > 0.9 * database.RESERVE_BYTES)


def test_an_expired_person_is_not_shown_even_if_they_cannot_be_erased(api, monkeypatch):
    def raise_storage_full(*_):
        raise GalleryError("storage_full", "The disk is full.")

    api.enrol("ada", 1, name="Ada")
    monkeypatch.setattr(store, "erase_expired", raise_storage_full)
    with api.service.database.write() as db:
        db.execute(walks.update().values(expires_at=1))
    for path in ("subjects", "subjects/ada", "subjects/ada/walks"):
        assert api.get(f"/galleries/default/{path}").status_code == 507
    assert api.items("/audit")[0]["subject"] is None
    assert api.get("/readyz").json()["code"] == "storage_full"


def test_a_frozen_postgres_is_an_error_and_not_a_hang(start_service, postgres, monkeypatch):
    monkeypatch.setattr("gaitdef.gallery.storage.postgres.TIMEOUT_SECONDS", 1)
    api = start_service(database_url=f"{postgres.new_database()}?connect_timeout=2")
    api.enrol("ada", 1)
    with ThreadPoolExecutor() as pool, postgres.frozen():
        futures = [pool.submit(api.get, "/readyz"), pool.submit(api.identify, 1)]
        assert [future.result(20).json()["code"] for future in futures] == ["database_unavailable"] * 2
    assert wait_until(lambda: api.identify(1).json().get("subject") == "ada")


def test_an_erasure_may_take_longer_than_other_statements(postgres, monkeypatch):
    with closing(Database(postgres.new_database())) as database:
        monkeypatch.setattr("gaitdef.gallery.storage.postgres.TIMEOUT_SECONDS", 0.2)
        with database.write(essential=True) as db:
            db.exec_driver_sql("SELECT pg_sleep(0.6)")
        with pytest.raises(GalleryError, match="database failed"), database.write() as db:
            db.exec_driver_sql("SELECT pg_sleep(5)")


def test_an_enrolment_that_races_its_gallerys_deletion_recreates_the_gallery(postgres):
    def enrol(subject):
        with database.write() as db:
            store.enrol_walks(db, "g", subject, build_walk(1))

    with closing(Database(postgres.new_database(), 4)) as database:
        enrol("ada")
        enrol_thread = threading.Thread(target=enrol, args=("bo",))
        with database.write() as db:
            db.exec_driver_sql("SELECT * FROM galleries FOR UPDATE")
            enrol_thread.start()
            wait_until(lambda: db.scalar(sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")))
            store.erase_gallery(db, "g")
        enrol_thread.join()
        with database.read() as db:
            assert [row["subject"] for row in catalog.list_subjects(db, catalog.get_state(db, "g").id, 0, 9)] == ["bo"]
