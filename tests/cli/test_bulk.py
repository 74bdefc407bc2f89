"""Enrolling a directory tree of synthetic walks, against a real server with a small model."""

import hashlib
import json
import os
import sqlite3
import unicodedata
from collections import Counter
from contextlib import closing

import cv2
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.cli.tree import Person, find_walks
from gaitdef.client import Client, Unreachable
from gaitdef.model import synthetic
from harness.live import Server, generate_walk_npy, write_small_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bulk")
    with Server(directory, model=write_small_model(directory)) as server:
        yield server


@pytest.fixture
def tree(tmp_path):
    for subject, person in (("ada", 1), ("bo", 2)):
        (tmp_path / subject / "monday").mkdir(parents=True)
        for take in range(2):
            (tmp_path / subject / "monday" / f"{take}.npy").write_bytes(generate_walk_npy(person, take))
    for index, mask in enumerate(synthetic.render_walk(2, frames=60, take=5)):
        cv2.imwrite(str(tmp_path / "bo" / f"{index}.png"), mask)
    (tmp_path / "bo/.DS_Store").touch()
    (tmp_path / "bo/monday/loop").symlink_to(tmp_path / "bo")
    return tmp_path


@pytest.fixture
def enrol(server, tree, monkeypatch):
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(server.log.parent))
    server.http.delete("/galleries/default")
    return lambda *options: CliRunner().invoke(app, ["enroll-tree", str(tree), *options])


def count_outcomes(result):
    return Counter(json.loads(line)["outcome"] for line in result.stdout.splitlines())


def get_walk_counts(server):
    return {item["subject"]: item["walks"] for item in server.items("/galleries/default/subjects")}


def test_a_tree_is_enrolled_despite_bad_files_and_a_rerun_sends_only_what_changed(enrol, server, tree):
    (tree / "ada/notes.txt").write_text("not a walk")
    (tree / "ada/gone.npy").symlink_to(tree / "nowhere")
    first = enrol()
    assert (first.exit_code, get_walk_counts(server)) == (1, {"ada": 2, "bo": 3})
    assert "Enrolled 5 of 7" in first.stdout
    assert "notes.txt" in first.stderr
    assert "7/7" in first.stderr
    (tree / "ada/monday/0.npy").write_bytes(generate_walk_npy(1, 3))
    assert count_outcomes(enrol("--json")) == {"skipped": 4, "enrolled": 1, "refused": 2}
    assert count_outcomes(enrol("--json", "--again")) == {"duplicate": 5, "refused": 2}
    server.http.delete("/galleries/default")
    server.http.put("/galleries/default", json={})
    assert count_outcomes(enrol("--json"))["enrolled"] == 5


def test_a_run_stops_when_the_service_is_unreachable_and_then_resumes(enrol, server, monkeypatch):
    original_send, sent_methods = Client.send, []

    def fail_third_post(self, request):
        sent_methods.append(request.method)
        if sent_methods.count("POST") == 3:
            raise Unreachable("unreachable", "No answer.")
        return original_send(self, request)

    with monkeypatch.context() as patched:
        patched.setattr(Client, "send", fail_third_post)
        assert "will resume" in str(enrol("--jobs", "1").exception)
    assert count_outcomes(enrol("--json")) == {"skipped": 2, "enrolled": 3}
    assert get_walk_counts(server) == {"ada": 2, "bo": 3}


def test_directories_with_display_names_get_distinct_ids_and_keep_the_name(enrol, server, tree):
    names = ["Anna Smith", "anna smith", "Zoë Åberg", "Zoe Aberg", "王芳"]
    for person, name in enumerate(names, 10):
        (directory := tree / unicodedata.normalize("NFD", name)).mkdir()
        (directory / "walk.npy").write_bytes(generate_walk_npy(person))
    assert enrol().exit_code == 0
    ids = {item["name"]: item["subject"] for item in server.items("/galleries/default/subjects") if item["name"]}
    assert sorted(ids) == sorted(names) and ids["Zoë Åberg"].startswith("zoe-aberg-")

    server.http.patch(f"/galleries/default/subjects/{ids['Anna Smith']}", json={"name": "Anna Jones"})
    (tree / "Anna Smith/more.npy").write_bytes(generate_walk_npy(10, 1))
    assert count_outcomes(enrol("--json")) == {"skipped": 10, "enrolled": 1}
    assert get_walk_counts(server)[ids["Anna Smith"]] == 2


def test_walks_that_the_service_has_lost_are_sent_again(enrol, server):
    enrol()
    with closing(sqlite3.connect(server.log.with_name("gaitdef.db"))) as db:  # as after restoring an older backup
        db.executescript("PRAGMA foreign_keys = ON; DELETE FROM subjects WHERE subject = 'bo'")
    assert count_outcomes(enrol("--json")) == {"skipped": 2, "enrolled": 3}


def test_new_options_update_walks_that_are_already_enrolled(enrol, server):
    enrol()
    options = ("--json", "--consent", "form 9", "--expires-at", "2099-01-01T01:00:00+01:00")
    assert count_outcomes(enrol(*options)) == {"duplicate": 5}
    walks = server.items("/galleries/default/subjects/bo/walks")
    assert {(walk["consent"], walk["expires_at"]) for walk in walks} == {("form 9", "2099-01-01T00:00:00Z")}
    assert count_outcomes(enrol(*options)) == count_outcomes(enrol("--json")) == {"skipped": 5}


def test_what_was_erased_stays_erased_however_its_files_change(enrol, server, tree):
    enrol()
    server.http.delete("/galleries/default/subjects/ada")
    first, *_ = server.items("/galleries/default/subjects/bo/walks")
    server.http.delete(f"/galleries/default/subjects/bo/walks/{first['walk_id']}")
    for file in tree.glob("*/monday/*.npy"):
        os.utime(file, (1, 1))
    (tree / "ada/new.npy").write_bytes(generate_walk_npy(1, 3))
    assert "4 left out as erased" in enrol("--consent", "form 9").stdout
    assert get_walk_counts(server) == {"bo": 2}
    assert count_outcomes(enrol("--json", "--again"))["enrolled"] == 4


def test_an_old_format_journal_prevents_reenrolling_erased_subjects(enrol, server, tree):
    created_at = server.http.put("/galleries/default", json={}).json()["created_at"]
    journal = server.log.with_name("journals") / hashlib.sha256(f"default/{created_at}".encode()).hexdigest()[:32]
    journal.parent.mkdir(exist_ok=True)
    journal.write_text("".join(f"\n{walk.compute_legacy_hash()}" for walk in find_walks(tree / "ada", Person("ada"))))
    assert (count_outcomes(enrol("--json")), get_walk_counts(server)) == ({"skipped": 2, "enrolled": 3}, {"bo": 3})


@pytest.mark.parametrize(("route", "body"), [("id", {"subject": "emp-1"}), ("merge", {"into": "emp-1"})])
def test_a_directory_follows_its_person_to_a_new_id_and_stops_at_their_erasure(enrol, server, tree, route, body):
    enrol()
    if route == "merge":
        server.http.post("/galleries/default/subjects/emp-1/walks", content=generate_walk_npy(1, 0))
    server.http.post(f"/galleries/default/subjects/ada/{route}", json=body).raise_for_status()
    (tree / "ada/new.npy").write_bytes(generate_walk_npy(1, 3))
    assert (enrol().exit_code, get_walk_counts(server)) == (0, {"emp-1": 3, "bo": 3})
    server.http.delete("/galleries/default/subjects/emp-1")
    (tree / "ada/newer.npy").write_bytes(generate_walk_npy(1, 4))
    for name in ("ada", "emp-1", "any-other-name"):
        next(path for path in tree.iterdir() if path.name != "bo").rename(tree / name)
        assert "4 left out as erased" in enrol().stdout
    assert get_walk_counts(server) == {"bo": 3}


def test_the_service_enforces_the_history_for_a_machine_with_no_journal(enrol, server, tree):
    for subject, person, take in (("old", 1, 7), ("bo", 2, 7), ("cy", 3, 7), ("bo", 2, 0), ("bo", 4, 0)):
        reply = server.http.post(
            f"/galleries/default/subjects/{subject}/walks", content=generate_walk_npy(person, take)
        )
        if take == 0:
            server.http.delete(f"/galleries/default/subjects/bo/walks/{reply.json()['walk_id']}")
    server.http.post("/galleries/default/subjects/old/id", json={"subject": "ada"})
    server.http.delete("/galleries/default/subjects/ada")
    server.http.post("/galleries/default/subjects/cy/id", json={"subject": "emp-3"})
    for directory, person in (("old", 1), ("cy", 5), ("dev", 4)):  # dev's walk had been misfiled under bo
        (tree / directory).mkdir()
        (tree / directory / "walk.npy").write_bytes(generate_walk_npy(person))
    replies = [json.loads(line) for line in enrol("--json").stdout.splitlines()]
    assert Counter(reply.get("reason") or reply.get("code") for reply in replies) == {
        "erased": 4,
        "id_changed": 1,
        None: 3,
    }
    assert get_walk_counts(server) == {"bo": 3, "emp-3": 1, "dev": 1}
