import csv
import io
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.model.errors import VideoModelError
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import VideoModels
from gaitdef.service.storage.counters import TrackCounters
from harness.live import generate_walk_npy, wait_until

HIGH_BUDGET = {"budget": 100}  # synthetic walkers are too alike for the default


def test_a_recording_gives_a_sighting_for_each_visit_and_only_a_count_of_strangers(
    enrolled_api, recording, wait_for_job, tmp_path
):
    response = enrolled_api.post(
        "/jobs", params=HIGH_BUDGET, files={"walk": recording}, data={"recorded_at": "2027-01-01T09:00:00+01:00"}
    )
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    job = wait_for_job(enrolled_api, response)
    assert (job["state"], job["progress"], job["tracks"], job["sightings"]) == ("done", 1, 4, 3)
    assert job["expected_false_sightings"] == pytest.approx(0.04)
    sightings = enrolled_api.items("/sightings", job=job["job_id"])[::-1]
    assert [sighting["subject"] for sighting in sightings] == ["ada", "ben", "ada"]
    assert [sighting["start"] for sighting in sightings] == pytest.approx([1.6, 36.6, 58.6], abs=0.3)
    assert sightings[1]["at"].startswith("2027-01-01T08:00:36.")
    assert abs((sightings[0]["box"]["left"] + sightings[0]["box"]["right"]) / 2 - 200) < 30

    def list_subjects(**query):
        return [sighting["subject"] for sighting in enrolled_api.items("/sightings", **query)]

    assert (
        list_subjects(subject="ben")
        == list_subjects(since="2027-01-01T08:00:30Z", until="2027-01-01T08:00:40Z")
        == ["ben"]
    )
    page = enrolled_api.get("/sightings", params={"limit": 2}).json()
    assert list_subjects(cursor=page["next"]) == ["ada"]

    assert [row["outcome"] for row in enrolled_api.items("/audit", action="identify")] == ["match"] * 3
    assert not list((tmp_path / "recordings").iterdir())
    assert not any(recording[5000:5032] in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    review = enrolled_api.post(f"/searches/{sightings[1]['search_id']}/reviews", json={"verdict": "confirmed"})
    assert review.json()["subject"] == "ben"
    enrolled_api.delete("/galleries/default/subjects/ada")
    assert list_subjects() == ["ben"]
    assert enrolled_api.delete(f"/jobs/{job['job_id']}").json()["code"] == "job_ended"


def test_sightings_and_jobs_are_erased_after_the_retention_period(
    enrolled_api, crossing_frames, wait_for_job, tmp_path
):
    assert (
        wait_for_job(
            enrolled_api, enrolled_api.post("/jobs", params=HIGH_BUDGET, content=encode_rgb_video(crossing_frames))
        )["sightings"]
        == 1
    )
    with closing(sqlite3.connect(tmp_path / "gaitdef.db")) as db:
        for days, remaining_count in ((29, 1), (31, 0)):
            timestamp = time.time() - days * 86_400
            db.executescript(
                f"UPDATE sightings SET created_at = {timestamp}; UPDATE jobs SET finished_at = {timestamp}"
            )
            time.sleep(1.3 * remaining_count)
            assert wait_until(
                lambda n=remaining_count: len(enrolled_api.items("/sightings")) == len(enrolled_api.items("/jobs")) == n
            )


def test_a_job_belongs_to_its_key_and_its_gallery_and_cancelling_deletes_it(
    enrolled_api, crossing_frames, tmp_path, monkeypatch
):
    monkeypatch.setattr("gaitdef.service.streams.job_queue.run_job", lambda *_: None)  # so that it stays queued
    owner_key, other_key = enrolled_api.key("own", "identify"), enrolled_api.key("other", "identify")
    enrol_key, yard_key = enrolled_api.key("staff", "enrol"), enrolled_api.key("elsewhere", "admin", ["yard"])
    job_id = enrolled_api.post("/jobs", content=encode_rgb_video(crossing_frames), headers=owner_key).json()["job_id"]
    [file] = (tmp_path / "recordings").iterdir()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    for headers, status in ((owner_key, 200), (enrol_key, 200), (other_key, 404), (yard_key, 404)):
        assert enrolled_api.get(f"/jobs/{job_id}", headers=headers).status_code == status
        assert enrolled_api.get(f"/sightings?job={job_id}", headers=headers).status_code == status
        assert len(enrolled_api.get("/jobs", headers=headers).json()["items"]) == (status == 200)
    refusals = [enrolled_api.get("/sightings", headers=owner_key), enrolled_api.get("/events", headers=owner_key)]
    refusals += [enrolled_api.get(path, headers=yard_key) for path in ("/sightings", "/events?gallery=default")]
    refusals += [
        enrolled_api.post("/jobs", content=b"x", headers=yard_key),
        enrolled_api.delete(f"/jobs/{job_id}", headers=enrol_key),
    ]
    assert [reply.status_code for reply in refusals] == [403] * 6
    assert enrolled_api.delete(f"/jobs/{job_id}", headers=owner_key).status_code == 204
    assert enrolled_api.get(f"/jobs/{job_id}").json()["state"] == "cancelled" and not file.exists()


def test_a_running_job_stops_when_it_is_cancelled(enrolled_api, recording, crossing_frames, wait_for_job):
    job_id = enrolled_api.post("/jobs", params=HIGH_BUDGET, content=recording).json()["job_id"]
    assert wait_until(lambda: enrolled_api.get(f"/jobs/{job_id}").json()["state"] == "running")
    enrolled_api.delete(f"/jobs/{job_id}")
    assert (
        wait_for_job(enrolled_api, enrolled_api.post("/jobs", content=encode_rgb_video(crossing_frames[:9])))["state"]
        == "done"
    )
    assert enrolled_api.get(f"/jobs/{job_id}").json()["state"] == "cancelled" and enrolled_api.items("/sightings") == []


def test_an_invalid_recording_is_refused_and_leaves_no_file(api, crossing_frames, tmp_path, monkeypatch):
    api.enrol("ada", 1)
    clip = encode_rgb_video(crossing_frames[:9])
    refusals = {
        "walk_missing": api.post("/jobs"),
        "unsupported_format": api.post("/jobs", content=b"#EXTM3U\n#EXTINF:1,\nfile:///etc/hostname\n"),
        "unreadable_file": api.post("/jobs", content=generate_walk_npy(1)),
        "bad_multipart": api.post("/jobs", files=[("walk", clip), ("walk", clip)]),
        "invalid_request": api.post("/jobs", files={"walk": clip}, data={"recorded": "2027-01-01T00:00Z"}),
        "gallery_not_found": api.post("/jobs?gallery=typo", content=clip),
        "recording_too_large": api.post("/jobs", content=encode_rgb_video(crossing_frames[:99, :32, :32], fps=0.001)),
        "body_too_large": api.post("/jobs", content=clip, headers={"Content-Length": str(51 * 10**9)}),
    }
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    refusals["storage_full"] = api.post("/jobs", content=clip)
    assert [reply.json()["code"] for reply in refusals.values()] == list(refusals)
    assert api.items("/jobs") == list((tmp_path / "recordings").iterdir()) == []


def test_a_failed_job_reports_its_error_and_deletes_its_recording(
    enrolled_api, crossing_frames, wait_for_job, tmp_path
):
    job = wait_for_job(enrolled_api, enrolled_api.post("/jobs", content=encode_rgb_video(crossing_frames[:9, :16])))
    assert (job["state"], job["error"]["code"]) == ("failed", "unreadable_file")
    assert not list((tmp_path / "recordings").iterdir())


def test_a_recording_abandoned_by_a_killed_upload_is_deleted(api, tmp_path):
    (directory := tmp_path / "recordings").mkdir()
    abandoned, uploading, unrelated = directory / ("a" * 32), directory / ("b" * 32), directory / "notes.txt"
    for file in (abandoned, uploading, unrelated):
        file.touch()
    for file in (unrelated, abandoned):
        os.utime(file, (0, 0))
    assert wait_until(lambda: not abandoned.exists()) and uploading.exists() and unrelated.exists()


def test_search_prints_json_a_table_or_csv_with_escaped_names(
    enrolled_api, crossing_frames, tmp_path, route_commands_to
):
    (file := tmp_path / "door.mp4").write_bytes(encode_rgb_video(crossing_frames))
    (text := tmp_path / "notes.txt").write_text("not a video")
    route_commands_to(enrolled_api)
    result = CliRunner().invoke(app, ["search", str(text), str(file), "--budget", "100", "--json"])
    [sighting] = json.loads(result.stdout)["items"]
    assert (result.exit_code, sighting["file"], sighting["subject"], sighting["at"]) == (1, str(file), "ada", None)
    assert "notes.txt: The file is text" in result.stderr and "1 sightings among 1 tracks" in result.stderr
    [row] = csv.DictReader(io.StringIO(CliRunner().invoke(app, ["sightings", "--csv"]).stdout))
    assert (row["name"], float(row["start"])) == ("'=Ada", sighting["start"])
    assert "0:00:01." in CliRunner().invoke(app, ["sightings"]).stdout
    assert "done" in CliRunner().invoke(app, ["jobs", "list"]).stdout


def test_a_job_waits_for_the_video_models(enrolled_api, crossing_frames, wait_for_job, monkeypatch):
    outcomes = [VideoModels.load(None), VideoModelError("missing")]

    def load(_):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(VideoModels, "load", load)
    assert (
        wait_for_job(enrolled_api, enrolled_api.post("/jobs", content=encode_rgb_video(crossing_frames[:9])))["state"]
        == "done"
    )


@pytest.mark.parametrize("per_day", [50, 2000, 40_000])
@pytest.mark.parametrize("open_hours", [24, 8])
def test_a_week_of_strangers_spends_about_a_weeks_budget(per_day, open_hours):
    rng, counters, previous_second = np.random.default_rng(0), TrackCounters(), 0
    for second in np.sort(86_400 * rng.integers(7, size=7 * per_day) + rng.uniform(0, 3600 * open_hours, 7 * per_day)):
        counters.add_seconds(second - previous_second)
        counters.add_track(counters.compute_target(0.1), extrapolated=False)
        previous_second = second
    assert 0.5 < counters.expected_false_sightings < 0.75
