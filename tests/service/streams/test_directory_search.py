"""`gaitdef search DIRECTORY`, as cron runs it."""

import json
import os
import re
import struct
import time
from datetime import datetime

import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.cli.recorder import directory as directory_module
from gaitdef.cli.recorder.search import Searcher
from gaitdef.client import Unreachable
from gaitdef.service.streams import job_run
from harness.recorders import encode_recording


@pytest.fixture
def recorder_directory(tmp_path):
    (directory := tmp_path / "recorder").mkdir()
    return directory


@pytest.fixture
def run_search(recorder_directory):
    def run_search(*options):
        arguments = ["search", str(recorder_directory), "--json", "--budget", "100", "--settle-seconds", "0"]
        result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
        return result.exit_code, json.loads(result.stdout)["items"], result.stderr

    return run_search


@pytest.fixture
def empty_api(start_service, stub_video_models, route_commands_to):
    route_commands_to(api := start_service())
    api.enrol("ada", 1)
    return api


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def encode_noise(seed, frame_count=25, **options):
    frames = np.random.default_rng(seed).integers(150, 200, (frame_count, 48, 64, 3), np.uint8)
    return encode_recording(frames, **options)


def wrap_in_dhav(bitstream, start):
    """A Dahua file of 64x48 H.264 at 25 fps, which lasts under a second from the local time `start`."""
    fields = ((start.year - 2000, 26), (start.month, 22), (start.day, 17), (start.hour, 12), (start.minute, 6))
    date, chunks = sum(value << shift for value, shift in fields) + start.second, []
    for index, frame in enumerate(re.split(rb"(?=\x00\x00\x00\x01\x41)", bitstream)):
        extension, size = bytes([0x80, 0, 8, 6, 0x81, 0, 2, 25]), len(frame) + 40
        header = struct.pack("<4sB3xIIIHBx", b"DHAV", 0xFC if index else 0xFD, index, size, date, 40 * index, 8)
        chunks.append(header + extension + frame + struct.pack("<4sI", b"dhav", size))
    return b"".join(chunks)


def test_frigates_segments_are_joined_and_searched_once(
    enrolled_api, route_commands_to, crossing_frames, recorder_directory, run_search
):
    route_commands_to(enrolled_api)
    frames = np.concatenate([crossing_frames[-26:-1], crossing_frames])
    paths = [  # no segment of 1 s holds a usable pass
        write_file(recorder_directory / f"2027-01-04/08/door/00.0{second}.mp4", encode_recording(segment))
        for second, segment in enumerate(np.split(frames, 7))
    ]
    status, [sighting], stderr = run_search("--time-zone", "Asia/Tokyo", "--line", "200,0,200,240")
    assert (status, sighting["subject"], sighting["source"]) == (0, "ada", "door") and sighting["direction"]
    second = paths.index(recorder_directory / sighting["file"])
    assert second in (1, 2) and 0 <= sighting["start"] < 1
    expected = datetime.fromisoformat("2027-01-04T08:00Z").timestamp() + second + sighting["start"]
    assert datetime.fromisoformat(sighting["at"]).timestamp() == pytest.approx(expected, abs=0.01)
    assert "in UTC. The next 6 files" in stderr
    paths[0].rename(recorder_directory / "renamed.mp4")
    status, sightings, stderr = run_search("--line", "200,0,200,240")
    assert (status, sightings, len(enrolled_api.items("/jobs"))) == (0, [], 1) and "7 searched before" in stderr


def test_a_dry_run_lists_each_files_time_and_zone(empty_api, recorder_directory, run_search):
    dav = wrap_in_dhav(encode_noise(0, 10, container="h264"), datetime(2026, 7, 4, 8, 30, 15))
    write_file(recorder_directory / "export.dav", dav)
    write_file(recorder_directory / "undated.mp4", encode_noise(1))
    write_file(recorder_directory / "snapshot.jpg", b"")
    write_file(recorder_directory / ".partial.mp4", b"")
    second_hour = write_file(recorder_directory / "ch1_20261025023000.mp4", encode_noise(2))
    os.utime(second_hour, (0, datetime.fromisoformat("2026-10-25T02:30:01+01:00").timestamp()))
    write_file(recorder_directory / "ch2_20261025024000.mp4", encode_noise(3))
    status, rows, stderr = run_search("--dry-run", "--time-zone", "Europe/Berlin")
    assert {row["file"].rpartition("/")[2]: (row["recorded_at"], row["origin"]) for row in rows} == {
        "export.dav": ("2026-07-04T08:30:15+02:00", "by its first frame, in Europe/Berlin"),
        "ch1_20261025023000.mp4": ("2026-10-25T02:30:00+01:00", "by its path, in Europe/Berlin"),
        "undated.mp4": (None, None),
    }
    assert status == 1 and "02:40:00 came twice" in stderr and "1 ignored (.jpg)" in stderr
    assert "--include '*ch1[!0-9]*' or '*ch2[!0-9]*'" in run_search("--source", "door")[2]
    assert not empty_api.items("/jobs")
    status, rows, _ = run_search("--dry-run", "--source", "door", "--include", "*ch2[!0-9]*", "--time-zone", "+02:00")
    assert (status, [row["recorded_at"] for row in rows]) == (0, ["2026-10-25T02:40:00+02:00"])


def test_only_a_failure_that_is_not_the_files_is_retried(empty_api, recorder_directory, run_search, monkeypatch):
    write_file(recorder_directory / "good.mp4", encode_noise(0))
    damaged = write_file(recorder_directory / "damaged.mp4", encode_noise(1)[:500])
    write_file(recorder_directory / "empty.mp4", b"")
    with monkeypatch.context() as patch:
        patch.setattr(job_run._JobRun, "_search_recording", lambda _: 1 / 0)
        status, _, stderr = run_search()
    assert status == 1 and "Files: 3 failed." in stderr
    status, _, stderr = run_search()
    assert status == 0 and "2 failed before" in stderr and "1 searched." in stderr
    damaged.write_bytes(encode_noise(1))
    stderr = run_search()[2]
    assert "1 searched before" in stderr and "1 searched." in stderr


def test_an_overlapping_run_stops_and_a_later_one_follows_an_interrupted_runs_job(
    empty_api, recorder_directory, run_search, monkeypatch
):
    write_file(recorder_directory / "door.mp4", encode_noise(0))
    overlapping_results = []

    def lose_connection(*_):
        overlapping_results.append(run_search())
        raise Unreachable("unreachable", "No answer.")

    with monkeypatch.context() as patch:
        patch.setattr(Searcher, "wait_for_job", lose_connection)
        assert run_search()[0] == 1
    [(status, _, stderr)] = overlapping_results
    assert status == 0 and "An earlier run is still searching" in stderr
    assert "Files: 1 searched." in run_search()[2] and len(empty_api.items("/jobs")) == 1


def test_a_file_that_is_still_being_written_is_left_for_a_later_run(
    empty_api, recorder_directory, run_search, monkeypatch
):
    path = write_file(recorder_directory / "door.ts", (content := encode_noise(0, container="mpegts"))[:2000])
    clock = type("Clock", (), {"time": time.time, "sleep": lambda seconds: seconds and path.write_bytes(content)})
    monkeypatch.setattr(directory_module, "time", clock)
    assert "Files: 1 still being written." in run_search("--settle-seconds", "60")[2] and not empty_api.items("/jobs")
