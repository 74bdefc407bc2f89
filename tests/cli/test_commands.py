"""The command line against a real server with the shipped model, on synthetic walks."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from gaitdef.cli.main import main
from gaitdef.cli.output import print_listing
from gaitdef.model import synthetic
from gaitdef.uploads import MAX_BYTES
from harness.live import GAITDEF, Server, build_environment, generate_walk_npy


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data?%41")
    with Server(directory):
        yield directory


@pytest.fixture
def gaitdef(data_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(data_dir))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.npy").write_bytes(generate_walk_npy(1))

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["gaitdef", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run_command


def test_enroll_identify_and_erase_with_no_settings(gaitdef, tmp_path):
    frames = tmp_path / "frames"
    frames.mkdir()
    for index, mask in enumerate(synthetic.render_walk(2, frames=60)):
        cv2.imwrite(str(frames / f"{index}.png"), mask)
    assert "enrolled as ada" in gaitdef("enroll", "ada", "one.npy", "--name", "[red]Ada\u202e[/red]")
    assert gaitdef("enroll", "bo", "frames", "--json")["duplicate"] is False
    assert "already enrolled" in gaitdef("enroll", "bo", *map(str, frames.iterdir()))
    assert gaitdef("identify", "frames", "--json")["subject"] == "bo"
    assert gaitdef("verify", "ada", "frames", "--json")["decision"] == "unknown"
    search_output = gaitdef("identify", "one.npy")
    assert "match, ada" in search_output
    assert r"[red]Ada\u202e[/red]" in search_output
    gaitdef("gallery", "erase", "bo", "--yes")
    assert [item["subject"] for item in gaitdef("gallery", "subjects", "--json")["items"]] == ["ada"]
    assert gaitdef("gallery", "set", "--false-match-target", "0.002", "--json")["false_match_target"] == 0.002
    assert "0.002" in gaitdef("gallery", "list")


def test_one_walk_under_two_names_is_flagged_by_enroll_and_by_a_scan(gaitdef):
    gaitdef("enroll", "ada", "one.npy", "-g", "twice", "--source", "desk")
    assert "Flagged resembles_other (ada)" in gaitdef("enroll", "bo", "one.npy", "-g", "twice")
    assert [item["subject"] for item in gaitdef("gallery", "scan", "-g", "twice", "--json")["items"]] == ["ada", "bo"]
    assert "resembles_other: It is nearer" in gaitdef("gallery", "scan", "-g", "twice")
    assert "unknown, ambiguous" in gaitdef("identify", "one.npy", "-g", "twice", "--source", "desk")
    (source,) = gaitdef("gallery", "sources", "-g", "twice", "--json")["items"]
    assert source.items() >= {"source": "desk", "searches": 1, "matched": 0, "drift": None}.items()


def test_a_refused_walk_does_not_stop_the_others(gaitdef, tmp_path):
    (tmp_path / "bad.zip").write_bytes(b"not a walk")
    output = gaitdef("enroll", "ada", "bad.zip", "one.npy", "-g", "mixed", status=1)
    assert "Error: bad.zip" in output
    assert "one.npy: enrolled" in output


def test_an_id_cannot_redirect_an_erasure_to_a_parent_resource(gaitdef):
    gaitdef("enroll", "ada", "one.npy", "-g", "kept")
    for arguments in ([".."], [""], ["ada/.."], ["ada?x"], ["ada", "--walk", ".."], ["ada", "--walk", ""]):
        gaitdef("gallery", "erase", *arguments, "-g", "kept", "--yes", status=1)
    assert len(gaitdef("gallery", "walks", "ada", "-g", "kept", "--json")["items"]) == 1
    gaitdef("gallery", "delete", "kept", "--yes")
    assert "no such gallery" in gaitdef("gallery", "subjects", "-g", "kept", status=1)


@pytest.mark.parametrize("backend", ["database", "http"])
def test_keys_are_created_listed_and_revoked(gaitdef, data_dir, monkeypatch, backend):
    if backend == "http":
        monkeypatch.setenv("GAITDEF_URL", (data_dir / "server.url").read_text().strip())
    secret = gaitdef("keys", "create", backend, "--role", "enrol", "-g", "north").strip()
    assert secret not in gaitdef("keys", "list")

    def list_galleries_with_key(status):
        with monkeypatch.context() as patch:
            patch.setenv("GAITDEF_API_KEY", secret)
            return gaitdef("gallery", "list", status=status)

    assert list_galleries_with_key(0) == "None.\n"
    gaitdef("keys", "revoke", backend)
    assert "revoked" in list_galleries_with_key(1)
    assert next(key for key in gaitdef("keys", "list", "--json")["items"] if key["name"] == backend)["revoked_at"]


def test_a_backup_of_the_running_service_restores_elsewhere(
    gaitdef, tmp_path, monkeypatch, start_service, shipped_embedder
):
    gaitdef("enroll", "ada", "one.npy", "-g", "saved")
    gaitdef("gallery", "backup", "copy.db")
    assert "Stop the service" in gaitdef("gallery", "restore", "copy.db", "--yes", status=1)
    monkeypatch.setenv("GAITDEF_DATA_DIR", str(tmp_path / "new"))
    gaitdef("gallery", "restore", "copy.db")
    assert (
        start_service(shipped_embedder, data_dir=tmp_path / "new").identify(1, gallery="saved").json()["subject"]
        == "ada"
    )


def test_the_local_key_is_not_sent_to_another_host(gaitdef, monkeypatch):
    monkeypatch.setenv("GAITDEF_URL", "http://elsewhere.invalid")
    monkeypatch.setattr("httpx.Client.request", lambda *_, **__: pytest.fail("a request was made"))
    assert "Set GAITDEF_API_KEY" in gaitdef("gallery", "list", status=1)


@pytest.mark.parametrize(
    ("workers", "settings", "message"),
    [
        (2, {"model": "missing.safetensors"}, "cannot be read as a gaitdef model"),
        (1, {"database_url": "nonsense"}, "database URL"),
        (1, {"max_pending": "many"}, "GAITDEF_MAX_PENDING"),
    ],
)
def test_serve_with_a_bad_setting_stops_with_a_message(tmp_path, workers, settings, message):
    command = [*GAITDEF, "serve", "--port", "0", "--workers", str(workers)]
    process = subprocess.run(
        command, env=build_environment(tmp_path, **settings), capture_output=True, text=True, timeout=120
    )
    assert process.returncode != 0
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def run_with_import_trace(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gaitdef.cli", *arguments], capture_output=True, text=True
    )
    return process.stdout, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_sending_a_directory_imports_no_slow_library(gaitdef, tmp_path):
    output, imported_modules = run_with_import_trace("enroll", "ada", str(tmp_path), "-g", "light")
    assert "enrolled as ada" in output
    assert not imported_modules & {"torch", "numpy", "cv2", "pydantic", "asyncio"}


def test_invalid_arguments_and_keys_are_refused(gaitdef, monkeypatch):
    assert "does not exist" in gaitdef("identify", "one.npy", "absent.npy", status=2)
    assert "--start" in gaitdef("identify", "one.npy", "--start", "-1", status=2)
    assert "Did you mean 'identify'" in gaitdef("identfy", status=2)
    monkeypatch.setenv("GAITDEF_API_KEY", "secret\nkey")
    assert gaitdef("identify", "one.npy", status=1) == "Error: GAITDEF_API_KEY: use printable ASCII without spaces\n"


def test_table_columns_align_with_wide_characters(capsys):
    print_listing([{"name": "李明", "walk_count": 1}, {"name": "Ada L", "walk_count": 20}], as_json=False)
    assert capsys.readouterr().out == "name   walk count\n李明   1\nAda L  20\n"


def test_a_file_over_the_limit_is_refused_unread(gaitdef, tmp_path, monkeypatch):
    with (tmp_path / "long.mp4").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    monkeypatch.delattr(Path, "read_bytes")
    assert gaitdef("identify", "long.mp4", "--json", status=1)["code"] == "upload_too_large"


def test_help_imports_no_slow_library():
    output, imported_modules = run_with_import_trace("--help")
    assert "identify" in output
    assert not imported_modules & {"torch", "numpy", "pydantic", "sqlalchemy", "fastapi", "httpx"}
