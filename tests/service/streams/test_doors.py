"""Direction, one sighting for each pass, one budget for each source, and the events that carry corrections."""

import csv
import io
import itertools
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

from gaitdef.cli.demo import ENROLLED
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.service.schemas.streams import JobQuery
from gaitdef.service.storage import audit, budget, events, jobs, sightings
from gaitdef.service.storage.backup import copy_database, replace_database
from gaitdef.service.storage.budget import Traffic
from gaitdef.service.storage.counters import TrackCounters
from gaitdef.service.storage.keys import Key
from gaitdef.service.streams.door_line import DoorLine, Path
from harness.cameras import HttpCamera
from harness.scenes import Crossing, render_scene

ADMIN, DAY, START = Key("admin", "admin"), 86_400, 1_800_000_000
SUBJECTS = "/galleries/default/subjects"


@pytest.mark.parametrize(
    ("line", "waypoints", "expected"),
    [
        ((200, 240, 200, 0), [(0, 200), (400, 200)], "in"),
        ((200, 0, 200, 240), [(0, 200), (400, 200)], "out"),
        ((100, 150, 300, 150), [(200, 110), (200, 220)], "in"),  # towards the camera, over a line on the floor
        ((100, 150, 300, 150), [(20, 110), (20, 220)], None),  # past its end
        ((200, 170, 200, 130), [(400, 200), (0, 200)], "out"),  # a short line at the height of the waist
        ((200, 60, 200, 0), [(0, 200), (400, 200)], None),  # above the head
        ((200, 240, 200, 0), [(0, 200), (300, 200), (0, 200)], None),  # there and back
        ((200, 240, 200, 0), [(0, 200), (150, 200)], None),
        ((200, 240, 200, 0), [(0, 200), (201, 200)], "in"),  # hidden by the door from there
        ((200, 240, 200, 0), [(196, 120), (204, 160), (197, 200), (203, 230)], None),  # along it
    ],
)
def test_direction_is_the_net_crossing_of_the_line(line, waypoints, expected):
    feet = np.concatenate([np.linspace(start, end, 50) for start, end in itertools.pairwise(waypoints)])
    assert DoorLine(*line).find_direction(Path(feet, np.full(len(feet), 100.0))) == expected


def test_overlapping_exports_give_a_pass_once_with_its_source_and_direction(enrolled_api, wait_for_job, monkeypatch):
    """Ada walks right and then left. The first piece ends in her second pass, before the line."""
    frames = render_scene([Crossing(ENROLLED["ada"], 0, 0, rightwards=True), Crossing(ENROLLED["ada"], 1, 110)])
    options = {"budget": 100, "source": "door", "region": "10,0,400,240", "line": "70,240,70,0"}

    def search_piece(start, end):
        recorded_at = datetime.fromtimestamp(START + start // 25, UTC).isoformat()  # whole seconds, as in a name
        video = encode_rgb_video(frames[start:end])
        response = enrolled_api.post("/jobs", params=options, files={"walk": video}, data={"recorded_at": recorded_at})
        return wait_for_job(enrolled_api, response)

    held, resolve_subjects = [], sightings.resolve_subjects
    monkeypatch.setattr(sightings, "resolve_subjects", lambda db, new: held.extend(new) or resolve_subjects(db, new))
    first = search_piece(0, 186)
    assert held[0].columns["false_match_probability"] <= held[0].min_target < first["false_match_target"]
    second_pass, first_pass = enrolled_api.items("/sightings")
    assert (first["line"], first_pass["direction"], second_pass["direction"]) == ([70, 240, 70, 0], "in", None)
    assert abs((first_pass["box"]["left"] + first_pass["box"]["right"]) / 2 - 200) < 30
    enrolled_api.post(f"/searches/{second_pass['search_id']}/reviews", json={"verdict": "rejected"})
    second = search_piece(105, None)
    assert (second["sightings"], second["repeated_sightings"]) == (0, 1) and "given before" in second["remedy"]
    [sighting] = enrolled_api.items("/sightings", source="door", direction="out", verdict="rejected")
    assert sighting["search_id"] == second_pass["search_id"] and len(enrolled_api.items("/sightings")) == 2
    rows = csv.DictReader(io.StringIO(enrolled_api.get("/sightings.csv?direction=out").text))
    assert [(row["name"], row["source"], row["verdict"]) for row in rows] == [("'=Ada", "door", "rejected")]
    last_seen = enrolled_api.get(f"{SUBJECTS}/ada/last-seen").json()
    assert (last_seen["at"], last_seen["source"], last_seen["direction"]) == (first_pass["at"], "door", "in")
    assert enrolled_api.get(f"{SUBJECTS}/ben/last-seen").json()["at"] is None
    expected = ["sighting", "sighting", "job", "review", "sighting_update", "job"]
    assert [event.type for event in list_events(enrolled_api)] == expected
    response = enrolled_api.post("/jobs?line=500,0,500,240", content=encode_rgb_video(frames[:9]))
    assert "`line` lies outside" in wait_for_job(enrolled_api, response)["error"]["detail"]


@pytest.fixture
def api(api, monkeypatch):
    """With Ada and Ben enrolled. The test itself runs its jobs."""
    monkeypatch.setattr("gaitdef.service.streams.workers.list_unfinished", lambda _: {})
    api.enrol("ada", 1), api.enrol("ben", 2)
    return api


def start_job(api, start, seconds, passes, *, source="door", key=ADMIN, tracks=1):
    """Stores a job that has held a match for each (subject, start, end, heading, min_target) of `passes`."""
    with api.service.database.write() as db:
        columns = jobs.build_request_columns(JobQuery(source=source), "digest", START + start)
        job = jobs.create_job(db, key, "default", None, columns | {"id": generate_id()})
        counters = TrackCounters(tracks=tracks, false_match_target=0.1 / budget.MIN_DAILY_TRACKS)
        jobs.update_job(db, job["id"], None, position={"seconds": seconds}, tally=vars(counters))
        for subject, first, last, heading, min_target in passes:
            subject_id, search_id = catalog.get_subject_id(db, job["gallery_id"], subject), generate_id()
            ids = {"id": search_id, "search_id": search_id, "subject_ref": subject_id}
            details = {"candidates": [{"subject_ref": subject_id}]}
            columns = {"job": job["id"], "start": first - start, "end": last - start, "at": START + first}
            columns |= {"heading": heading, "false_match_probability": min_target, "extrapolated": False}
            columns["box"] = {"seconds": 0, "left": 0, "top": 0, "right": 1, "bottom": 1}
            search = audit.Event("identify", key.name, "match", "default", details=details, **ids)
            budget.hold_matches(db, job["id"], [sightings.Match(search, columns, min_target)])
    return job["id"]


def end_job(api, job_id):
    with api.service.database.write() as db:
        jobs.end_job(db, job_id, None, "done")
    return api.get(f"/jobs/{job_id}").json()


def list_events(api, gallery_names=None):
    with api.service.database.read() as db:
        return events.list_events_after(db, 0, gallery_names, 100)[0]


def test_pieces_in_any_order_give_each_pass_once(api):
    passes = [("ada", 10, 13, 0, 0), ("ada", 13.5, 16, 3, 0), ("ben", 14, 17, 0, 0), ("ada", 27, 33, 0, 0)]

    def cut_piece(start, end, clock_error):
        clipped = [(name, max(first, start), min(last, end), *rest) for name, first, last, *rest in passes]
        seen = [(name, a + clock_error, b + clock_error, *rest) for name, a, b, *rest in clipped if b - a >= 1]
        return start + clock_error, end - start, seen

    pieces = [cut_piece(0, 13.2, 0), cut_piece(12, 30, -0.9), cut_piece(30, 40, 0.4), cut_piece(13.3, 40, 0)]
    for index, order in enumerate(itertools.permutations(pieces)):
        job_ids = [start_job(api, *piece, source=f"door{index}") for piece in order]
        assert sum(end_job(api, job_id)["sightings"] for job_id in job_ids) == len(passes)
    for options in ({"source": "yard"}, {"source": "door0", "key": Key("weak", "identify")}):
        assert end_job(api, start_job(api, *pieces[0], **options))["sightings"] == 1


def test_a_job_has_one_target_which_follows_its_sources_traffic(api):
    passes = [("ada", 1, 3, 0, 2e-4), ("ben", 50, 53, 0, 1e-7), ("ada", 100, 103, 0, 2e-4)]
    short_job = end_job(api, start_job(api, 0, 109, passes, source="quiet", tracks=17))
    assert (short_job["false_match_target"], short_job["sightings"]) == (5e-4, 3)
    for _ in range(2):  # the same day twice is no more traffic
        end_job(api, start_job(api, -DAY, DAY, [], tracks=2000))
    job_id = start_job(api, 0, 109, passes, tracks=3)
    assert api.items("/sightings", job=job_id) == []
    job, [sighting] = end_job(api, job_id), api.items("/sightings", job=job_id)
    assert sighting["false_match_target"] == job["false_match_target"] == pytest.approx(0.1 / 2000, rel=0.01)
    assert len(api.items("/audit", action="identify")) == 4


@pytest.mark.parametrize("per_day", [50, 2000, 40_000])
@pytest.mark.parametrize(("open_hours", "file_seconds"), [(24, 3600), (8, 1200), (24, DAY)])
def test_a_week_of_files_shares_a_weeks_budget(per_day, open_hours, file_seconds):
    recordings, spent = [], 0
    for start in range(0, 7 * DAY, file_seconds):
        if start % DAY < open_hours * 3600:
            track_count = per_day * file_seconds / (open_hours * 3600)
            recordings.append(Traffic(start, start + file_seconds, track_count))
            spent += track_count / budget.estimate_daily_tracks(recordings, start, start + file_seconds)
    assert 0.8 < spent / (7 * min(per_day / budget.MIN_DAILY_TRACKS, 1)) < 1.1


def test_reviews_and_erasures_are_events_that_outlive_a_restore(api, start_service, tmp_path):
    api.enrol("cy", 3)
    end_job(api, start_job(api, 0, 60, [(name, 1, 3, 0, 0) for name in ("ada", "ben", "cy")]))
    held_job_id = start_job(api, 100, 60, [("ada", 101, 103, 0, 0), ("cy", 111, 113, 0, 0)])
    cy, ben, ada = api.items("/sightings")
    copy_database(tmp_path / "gaitdef.db", tmp_path / "backup.db")
    api.post(f"/searches/{cy['search_id']}/reviews", json={"verdict": "rejected"})
    api.post(f"{SUBJECTS}/ada/merge", json={"into": "ben"})
    api.delete(f"{SUBJECTS}/ben")
    assert api.delete(f"/jobs/{held_job_id}").is_success and len(api.items("/sightings")) == 2

    def check_corrections(api):
        latest = {event.type: event.data for event in list_events(api, ["default"])}
        assert (latest["review"].search_id, latest["review"].verdict) == (cy["search_id"], "rejected")
        assert set(latest["erasure"].search_ids) == {ada["search_id"], ben["search_id"]}
        assert set(latest["erasure"].subject_refs) == {ada["subject_ref"], ben["subject_ref"]}
        assert "ben" not in str(list_events(api)) and list_events(api, ["yard"]) == []

    check_corrections(api)
    api.stop()
    replace_database(tmp_path / "backup.db", tmp_path / "gaitdef.db")
    check_corrections(api := start_service())
    assert end_job(api, held_job_id)["sightings"] == 1  # its audit row was carried over
    api.delete("/galleries/default")
    assert [event.data.whole_gallery for event in list_events(api, ["default"])] == [False, True]


def test_a_repeated_idempotency_key_returns_the_first_job(api, tmp_path):
    video, headers = encode_rgb_video(render_scene([])[:5]), {"Idempotency-Key": "monday"}
    first, repeat = (api.post("/jobs?line=1,2,3,4", content=video, headers=headers).json() for _ in range(2))
    assert first == repeat and api.items("/jobs", idempotency_key="monday") == [first]
    refusal = api.post("/jobs?line=1,2,3,5", content=video, headers=headers).json()
    assert refusal["code"] == "idempotency_key_reused" and "another line" in refusal["detail"]
    assert [file.name for file in (tmp_path / "recordings").iterdir()] == [first["job_id"]]
    other = api.post("/jobs", params={"line": [1, 2, 3, 4]}, content=video, headers=headers | api.key("b", "identify"))
    assert other.json()["job_id"] != first["job_id"] and other.json()["line"] == [1, 2, 3, 4]
    for query in ("line=1,2,3", "line=1,2,1,2", "line=a,b,c,d", "line=-1,0,5,5", "region=5,5,1,9"):
        assert api.post(f"/jobs?{query}", content=video).json()["detail"].startswith(query.partition("=")[0] + ": ")


def test_only_an_admin_of_its_gallery_sees_a_cameras_picture(api, stub_video_models, tmp_path):
    with HttpCamera(render_scene([])[:2], fps=5) as web:
        api.put("/cameras/door", json={"url": f"{web.url}/mjpeg", "rotate": 90, "region": [0, 0, 99, 99]})
        picture = api.get("/cameras/door/picture")
        assert Image.open(io.BytesIO(picture.content)).size == (240, 400)
        keys = api.key("staff", "enrol"), api.key("yard", "admin", ["yard"])
        assert [api.get("/cameras/door/picture", headers=key).status_code for key in keys] == [403, 404]
    assert picture.headers["cache-control"] == "no-store" and len(api.items("/audit", action="view_camera")) == 1
    assert not any(picture.content[-64:] in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert api.get("/cameras/door/picture").json()["code"] == "camera_unreachable"
