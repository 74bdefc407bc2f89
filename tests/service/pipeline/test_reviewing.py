"""Probes that are kept for review, and the walks that reviews enrol. Every walk is synthetic."""

import io
import json
import zipfile
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.storage import store
from gaitdef.model.features.registration import Schedule
from gaitdef.model.silhouette.reading import read_array_walk
from gaitdef.service.storage import probes, schema
from harness.live import generate_walk_npy, wait_until

ADA, BO, STRANGER = 1, 2, 3
GALLERY = "/galleries/default"
NEAR_MISS_DISTANCE = 0.85  # as a fraction of an impostor's
EXPIRY = (datetime.now(UTC) + timedelta(days=30)).replace(microsecond=0)

on_both_databases = pytest.mark.parametrize("api", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def stub_embedder_class(stub_embedder_class):
    class PositionedEmbedder(stub_embedder_class):
        """`offsets` gives, by a walk's masks, the masks of another walk and the distance between their embeddings."""

        offsets = {}  # noqa: RUF012
        info = SimpleNamespace(registration=Schedule())

        def embed(self, walks):
            embeddings = super().embed(walks)
            for embedding, masks in zip(embeddings, walks, strict=True):
                if masks.tobytes() in self.offsets:
                    origin, distance = self.offsets[masks.tobytes()]
                    step = embedding / np.linalg.norm(embedding, axis=1, keepdims=True) * np.sqrt(2 * self.shape[1])
                    embedding[:] = self.embed([origin])[0] + distance * step
            return embeddings

    return PositionedEmbedder


@pytest.fixture
def api(request, start_service):
    is_postgres = getattr(request, "param", None) == "postgres"
    api = start_service(database_url=request.getfixturevalue("postgres").new_database() if is_postgres else None)
    api.enrol("ada", ADA, consent="form-7", expires_at=EXPIRY.isoformat()), api.enrol("bo", BO)
    set_review_days(api, 7)
    return api


def set_review_days(api, days):
    return api.put(GALLERY, json={"review_days": days}).raise_for_status().json()


def read_clip_masks(walk_npy):
    return read_array_walk(np.load(io.BytesIO(walk_npy))).clip().masks


def search_near(api, take, distance=NEAR_MISS_DISTANCE, origin=(ADA, 0), source="door", frames=60):
    """Searches for a walk that lies `distance` from the walk `origin`. Returns the reply."""
    walk_npy, origin_masks = generate_walk_npy(STRANGER, take, frames), read_clip_masks(generate_walk_npy(*origin))
    api.service.embedder.offsets[read_clip_masks(walk_npy).tobytes()] = origin_masks, distance
    return api.post("/identify", content=walk_npy, params={"source": source}).raise_for_status().json()


def post_review(api, search, verdict="confirmed", headers=None, **fields):
    return api.post(f"/searches/{search['search_id']}/reviews", json={"verdict": verdict, **fields}, headers=headers)


def withdraw_review(api, review, headers=None):
    return api.delete(f"/searches/{review['search_id']}/reviews/{review['id']}", headers=headers)


def list_pending_ids(api, **query):
    return [item["search_id"] for item in api.items("/reviews/pending", **query)]


def list_walks(api, subject="ada"):
    return api.items(f"{GALLERY}/subjects/{subject}/walks")


def sample_stored_bytes(api):
    """Returns short pieces of every kept probe as it is stored, so that some lie within any one page."""
    with api.service.database.read() as db:
        tokens = db.scalars(sa.select(schema.probe_contents.c.masks)).all()
    return [token[start : start + 32] for token in tokens for start in range(32, len(token) - 32, 1024)]


def count_on_disk(directory, pieces):
    content = b"".join(path.read_bytes() for path in directory.glob("*.db*") if "reserve" not in path.name)
    return sum(piece in content for piece in pieces)


@on_both_databases
def test_a_confirmed_near_miss_is_enrolled_under_the_persons_terms_and_withdrawing_restores_the_answers(api):
    near_miss = search_near(api, 0)
    before = search_near(api, 1, 0.3, origin=(STRANGER, 0))
    [item] = [item for item in api.items("/reviews/pending") if item["search_id"] == near_miss["search_id"]]
    assert (item["subject"], item["source"], item["decision"], before["subject"]) == ("ada", "door", "unknown", None)
    assert api.get(f"/searches/{item['search_id']}/picture").json()["picture"]["frames"] == 60

    review = post_review(api, near_miss, enrol=True, headers=api.key("guard", "enrol")).json()
    _, added = list_walks(api)
    assert (added["walk_id"], added["consent"], added["source"], added["reviewer"]) == (
        (review["walk_id"], "form-7", "door", "guard")
    )
    assert datetime.fromisoformat(added["expires_at"]) == EXPIRY
    assert api.identify(STRANGER, 1).json()["subject"] == "ada"
    assert near_miss["search_id"] not in list_pending_ids(api)
    assert post_review(api, near_miss, enrol=True).json()["enrolment"]["duplicate"] and len(list_walks(api)) == 2

    withdraw_review(api, review).raise_for_status()
    assert api.identify(STRANGER, 1).json()["candidates"] == before["candidates"]
    assert len(list_walks(api)) == 1 and near_miss["search_id"] in list_pending_ids(api)


def test_confirming_another_candidate_moves_the_probe_and_only_a_verdict_with_enrol_adds_a_walk(api):
    match, near_miss = api.identify(ADA).json(), search_near(api, 0)
    assert list_pending_ids(api, decision="match") == [match["search_id"]]
    assert post_review(api, near_miss, "rejected", enrol=True).status_code == 422
    post_review(api, near_miss, subject="bo").raise_for_status()
    assert len(list_walks(api, "bo")) == 1
    duplicate = post_review(api, match, enrol=True).json()  # it is the walk that Ada was enrolled with
    withdraw_review(api, duplicate).raise_for_status()
    assert duplicate["enrolment"]["duplicate"] and len(list_walks(api)) == 1
    api.delete(f"{GALLERY}/subjects/ada").raise_for_status()
    post_review(api, near_miss, subject="bo", enrol=True).raise_for_status()
    assert len(list_walks(api, "bo")) == 2
    post_review(api, near_miss, "rejected", subject="bo").raise_for_status()
    assert len(list_walks(api, "bo")) == 1 and not sample_stored_bytes(api)


@on_both_databases
def test_only_the_best_near_misses_and_the_latest_matches_of_each_source_are_kept(api, monkeypatch):
    monkeypatch.setattr(probes, "MAX_MATCHES_PER_SUBJECT", 2)
    monkeypatch.setattr(probes, "MAX_NEAR_MISSES", 4)
    ids = [
        search_near(api, take, distance)["search_id"] for take, distance in enumerate([0.94, 0.78, 0.88, 0.82, 0.96])
    ]
    assert list_pending_ids(api) == [ids[3], ids[2], ids[1]]
    for take in (5, 6):
        search_near(api, take, 0.78, origin=(BO, 0))
    assert list_pending_ids(api, subject="ada") == [ids[3], ids[1]]
    search_near(api, 7, 1.5, source="gate")  # farther than an impostor
    assert list_pending_ids(api, source="gate") == []
    match_ids = [api.identify(ADA).json()["search_id"] for _ in range(3)]
    first_page = api.get("/reviews/pending", params={"decision": "match", "limit": 1}).json()
    assert (first_page["total"], first_page["items"][0]["search_id"]) == (2, match_ids[2])
    assert list_pending_ids(api, decision="match", cursor=first_page["next"]) == [match_ids[1]]


def test_a_walk_that_fails_screening_or_exceeds_the_limit_changes_nothing(api, monkeypatch):
    monkeypatch.setattr(store, "MAX_CONFIRMED_WALKS", 1)
    first, second, elsewhere = search_near(api, 0), search_near(api, 1), search_near(api, 2, source="gate")
    assert post_review(api, search_near(api, 3, frames=28), enrol=True).json()["code"] == "too_few_frames"
    api.service.embedder.magnitude = 3
    assert post_review(api, first, enrol=True).json()["code"] == "low_quality"
    api.service.embedder.magnitude = 1
    post_review(api, first, enrol=True).raise_for_status()
    assert post_review(api, second, enrol=True).json()["code"] == "too_many_walks"
    assert second["search_id"] in list_pending_ids(api)
    post_review(api, elsewhere, enrol=True).raise_for_status()
    flags = post_review(api, api.identify(BO).json(), subject="ada", enrol=True).json()["enrolment"]["flags"]
    assert ("resembles_other", "bo") in [(flag["code"], flag["other_subject"]) for flag in flags]


def test_added_walks_follow_a_change_of_terms_and_withdrawing_never_erases_the_person(api):
    review = post_review(api, search_near(api, 0), enrol=True).json()
    api.enrol("ada", ADA, consent="form-8", expires_at=(EXPIRY - timedelta(days=9)).isoformat()).raise_for_status()
    original, added = list_walks(api)
    assert (added["consent"], added["expires_at"]) == ("form-8", original["expires_at"])
    api.delete(f"{GALLERY}/subjects/ada/walks/{original['walk_id']}").raise_for_status()
    assert withdraw_review(api, review).json()["code"] == "last_walk"
    api.enrol("ada", STRANGER).raise_for_status()  # the same walk, now enrolled directly
    withdraw_review(api, review).raise_for_status()
    assert [walk["reviewer"] for walk in list_walks(api)] == [None]


def test_an_upload_that_was_not_kept_is_enrolled_by_sending_it_again(api):
    set_review_days(api, 0)
    search = search_near(api, 0)
    path = f"/searches/{search['search_id']}/walk"
    assert post_review(api, search, enrol=True).json()["code"] == "walk_not_kept"
    assert api.post(path, content=generate_walk_npy(STRANGER)).json()["code"] == "not_confirmed"
    review = post_review(api, search).json()
    assert api.post(path, content=generate_walk_npy(STRANGER, 1)).json()["code"] == "different_upload"
    added = api.post(path, content=generate_walk_npy(STRANGER)).json()
    assert (added["consent"], added["source"], added["duplicate"]) == ("form-7", "door", False)
    withdraw_review(api, review).raise_for_status()
    assert len(list_walks(api)) == 1 and not sample_stored_bytes(api)


def test_each_step_needs_its_role_and_gallery(api):
    search, searcher, enroller = search_near(api, 0), api.key("searcher", "identify"), api.key("enroller", "enrol")
    outsider, picture_path = api.key("outsider", "admin", ["other"]), f"/searches/{search['search_id']}/picture"
    assert [api.get("/reviews/pending", headers=key).status_code for key in (searcher, outsider)] == [403, 403]
    assert [api.get(picture_path, headers=key).status_code for key in (enroller, outsider)] == [403, 404]
    assert [post_review(api, search, enrol=True, headers=key).status_code for key in (searcher, outsider)] == [403, 404]
    assert api.put(GALLERY, json={"review_days": 30}, headers=enroller).status_code == 403
    review = post_review(api, search, enrol=True, headers=enroller).json()
    assert withdraw_review(api, review, searcher).status_code == 403
    assert post_review(api, search, "rejected", searcher, replaces=review["id"]).status_code == 403
    assert len(list_walks(api)) == 2
    api.get(picture_path).raise_for_status()
    assert len(api.items("/audit", action="read_masks", search_id=search["search_id"])) == 1


@pytest.mark.parametrize("cause", ["expiry", "lowering", "rejection", "person", "gallery", "replacement"])
def test_no_byte_of_a_probe_stays_on_disk(api, tmp_path, monkeypatch, cause):
    search = search_near(api, 0)
    pieces = sample_stored_bytes(api)
    assert count_on_disk(tmp_path, pieces) > len(pieces) / 2
    match cause:
        case "expiry":
            with api.service.database.write() as db:
                db.execute(schema.probes.update().values(created_at=schema.probes.c.created_at - 7 * 86_400))
        case "lowering":
            set_review_days(api, 1e-9)
        case "rejection":
            post_review(api, search, "rejected").raise_for_status()
        case "person" | "gallery":
            api.delete(GALLERY + "/subjects/ada" * (cause == "person")).raise_for_status()
        case "replacement":
            monkeypatch.setattr(probes, "MAX_NEAR_MISSES_PER_SUBJECT", 1)
            search_near(api, 1, 0.8)
    assert api.get(f"/searches/{search['search_id']}/picture").status_code == 404
    assert wait_until(lambda: not count_on_disk(tmp_path, pieces), 30 if cause in ("expiry", "replacement") else 0)


def test_probes_follow_a_merge_and_are_exported_with_near_misses_apart(api):
    match, near_miss = api.identify(ADA).json(), search_near(api, 0)
    api.post(f"{GALLERY}/subjects/ada/merge", json={"into": "bo"}).raise_for_status()
    archive = zipfile.ZipFile(io.BytesIO(api.get(f"{GALLERY}/subjects/bo/export").content))
    assert [item["decision"] for item in json.loads(archive.read("person.json"))["probes"]] == ["unknown", "match"]
    for path, person in ((f"probes/{match['search_id']}", ADA), (f"near_misses/{near_miss['search_id']}", STRANGER)):
        masks = np.load(io.BytesIO(archive.read(f"{path}.npz")))["masks"]
        assert np.array_equal(masks, np.load(io.BytesIO(generate_walk_npy(person))))
    assert post_review(api, near_miss, enrol=True).json()["subject"] == "bo" and len(list_walks(api, "bo")) == 3


def test_a_probe_is_enrolled_after_a_model_change(api, start_service, stub_embedder_class):
    search = search_near(api, 0)
    api.stop()
    api = start_service(stub_embedder_class("another model"))
    wait_until(lambda: not api.get(GALLERY).json()["walks_to_reembed"])
    post_review(api, search, enrol=True).raise_for_status()
    assert api.identify(STRANGER).json()["candidates"][0]["distance"] == 0


def test_a_backup_holds_no_probe_and_a_restore_keeps_withdrawals_and_review_days(
    api, start_service, route_commands_to, tmp_path
):
    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    route_commands_to(api)
    search_id, backup = search_near(api, 0)["search_id"], tmp_path / "backups" / "monday.db"
    assert search_id in run_command("reviews", "pending")
    assert "Enrolled the walk" in run_command("reviews", "confirm", search_id, "ada", "--enrol")
    backup.parent.mkdir()
    run_command("gallery", "backup", backup)
    assert count_on_disk(backup.parent, sample_stored_bytes(api)) == 0
    assert "Erased the walk" in run_command("reviews", "withdraw", search_id, "ada")
    run_command("gallery", "set", "--false-match-target", "0.002")
    assert "target 0.002, review days 0." in run_command("gallery", "set", "--review-days", "0")
    api.stop()
    run_command("gallery", "restore", backup, "--yes")
    api = start_service()
    assert (len(list_walks(api)), api.get(GALLERY).json()["review_days"]) == (1, 0)
