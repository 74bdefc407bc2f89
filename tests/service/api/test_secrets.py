"""Cameras' and webhooks' secrets at rest, editing a camera, and what tracing records. Every walk is synthetic."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.errors import GalleryError
from gaitdef.service.storage import cameras
from gaitdef.service.storage.backup import copy_database
from gaitdef.service.storage.events import list_active_webhooks
from gaitdef.service.storage.schema import cameras as cameras_table
from gaitdef.service.storage.schema import webhooks as webhooks_table
from harness.cameras import PASSWORD, HttpCamera
from harness.schemas import downgrade_schema


@pytest.fixture
def url(stub_video_models):
    with HttpCamera() as web:
        yield web.url.replace("//", f"//admin:{PASSWORD}@")


def add_secrets(api, url):
    """Adds a camera and a webhook, and returns the values that `read_secrets` should give."""
    api.put("/galleries/default", json={})
    api.put("/cameras/door", json={"url": url, "region": [0, 0, 9, 9], "budget": 2}).raise_for_status()
    return [url, url, api.post("/webhooks", json={"url": url}).json()["secret"]]


def read_secrets(api):
    with api.service.database.read() as db:
        webhook_values = [row[column] for row in list_active_webhooks(db) for column in ("url", "secret")]
        return [row["url"] for row in cameras.list_cameras(db)] + webhook_values


def test_no_database_file_or_backup_holds_a_secret(api, url, tmp_path):
    *_, secret = add_secrets(api, url)
    copy_database(tmp_path / "gaitdef.db", tmp_path / "backup.db")
    content = b"".join(path.read_bytes() for path in tmp_path.glob("*.db*"))
    assert PASSWORD.encode() not in content and secret.encode() not in content
    key = (tmp_path / "encryption.key").read_text().strip()
    assert not any(encoded_key in content for encoded_key in (key.encode(), base64.b16decode(key, casefold=True)))


def test_a_restore_without_the_key_loses_only_the_secrets_and_names_them(start_service, url, tmp_path, monkeypatch):
    (api := start_service()).enrol("ada", 1)
    expected = add_secrets(api, url)
    copy_database(tmp_path / "gaitdef.db", tmp_path / "backup.db")
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path / "new"))
    report = json.loads(CliRunner().invoke(app, ["gallery", "restore", str(tmp_path / "backup.db"), "--json"]).stdout)
    assert report["missing_secrets"] == {"cameras": ["door"], "webhooks": [api.items("/webhooks")[0]["webhook_id"]]}

    restored = start_service(data_dir=tmp_path / "new")
    assert restored.identify(1).json()["subject"] == "ada"
    [camera], [webhook] = restored.items("/cameras"), restored.items("/webhooks")
    assert camera["state"] == "offline" and "decrypted" in camera["detail"] and "decrypted" in webhook["failure"]
    assert restored.patch("/cameras/door", json={"budget": 3}).json()["code"] == "url_required"
    assert restored.patch("/cameras/door", json={"url": url}).json()["region"] == [0, 0, 9, 9]
    restored.stop()
    assert (
        read_secrets(start_service(data_dir=tmp_path / "new", encryption_key_file=tmp_path / "encryption.key"))
        == expected
    )


def test_a_configured_key_file_retires_the_generated_one(start_service, url, tmp_path):
    expected = add_secrets(api := start_service(), url)
    api.stop()
    (tmp_path / "short.key").write_text("too short")
    with pytest.raises(GalleryError, match="needs 32 or more"):
        start_service(encryption_key_file=tmp_path / "short.key")
    assert read_secrets(start_service(encryption_key_file=tmp_path / "configured.key")) == expected
    assert read_secrets(start_service()) == [None]
    with closing(sqlite3.connect(tmp_path / "gaitdef.db")) as db:
        assert db.execute("SELECT count(*) FROM data_keys GROUP BY id").fetchall() == [(1,), (1,)]


def test_replicas_that_share_only_the_admin_key_share_secrets_through_its_rotation(
    start_service, postgres, url, tmp_path
):
    database_url = postgres.new_database()

    def start_replica(name, **settings):
        return start_service(database_url=database_url, data_dir=tmp_path / name, **settings)

    first, second = start_replica("first"), start_replica("second")
    expected = add_secrets(first, url)
    assert read_secrets(second) == expected
    for name in ("second", "third"):
        assert read_secrets(start_replica(name, api_key="a-new-admin-key-for-the-replicas")) == expected
    assert read_secrets(start_replica("with-the-old-key")) == [None]


def test_an_upgrade_on_postgres_encrypts_secrets_and_deletes_their_statistics(start_service, postgres, url):
    def dump_rows(db):
        queries = (f"SELECT {table}::text FROM {table}" for table in ("pg_stats", "cameras", "webhooks"))
        return str([db.exec_driver_sql(query).all() for query in queries])

    api = start_service(database_url=(database_url := postgres.new_database()))
    expected = add_secrets(api, url)
    api.put("/cameras/gate", json={"url": url}), api.enrol("ada", 1), api.enrol("bo", 2), api.enrol("cy", 3)
    api.post("/galleries/default/subjects/bo/merge", json={"into": "ada"}), api.delete("/galleries/default/subjects/cy")
    api.stop()
    with closing(api.service.database) as database, database.write() as db:
        db.execute(cameras_table.update().values(url=url))
        db.execute(webhooks_table.update().values(url=url, secret=expected[-1]))
        downgrade_schema(db, "0009")
        db.exec_driver_sql("ALTER TABLE cameras ALTER COLUMN url SET STATISTICS -1; ANALYZE cameras")
        assert PASSWORD in str(db.exec_driver_sql("SELECT pg_stats::text FROM pg_stats").all())
    upgraded = start_service(database_url=database_url)
    assert read_secrets(upgraded) == [url, *expected]
    with upgraded.service.database.read() as db:
        assert PASSWORD not in dump_rows(db) and expected[-1] not in dump_rows(db)
        assert set(db.scalars(sa.text("SELECT action FROM history"))) == {"erase_subject", "erase_walk", "merge"}


def test_editing_a_camera_keeps_the_settings_that_are_left_out(api, url):
    def edit_camera(headers=None, **changes):
        return api.patch("/cameras/door", json=changes, headers=headers)

    add_secrets(api, url)
    camera = edit_camera(url=f"{url}/new").json()
    assert (camera["region"], camera["budget"]) == ([0, 0, 9, 9], 2)
    camera = edit_camera(region=None).json()
    assert (camera["region"], camera["budget"], read_secrets(api)[0]) == (None, 2, f"{url}/new")
    yard_key, default_key = api.key("yard", "admin", ["yard"]), api.key("own", "admin", ["default"])
    refusals = [
        edit_camera(yard_key, budget=1),
        edit_camera(default_key, gallery="yard"),
        edit_camera(gallery="absent"),
    ]
    refusals += [edit_camera(url=None), edit_camera(url=""), edit_camera(region=[5, 5, 5, 5])]
    assert [reply.status_code for reply in refusals] == [404, 403, 404, 422, 422, 422]


def test_a_tracer_in_the_process_is_given_no_subject_id(start_service, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    start_service().get("/galleries/default/subjects/id-of-ada")
    assert not any("id-of-ada" in span.to_json() for span in exporter.get_finished_spans())
