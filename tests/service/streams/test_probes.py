"""What jobs and cameras keep for review. Every clip is synthetic."""

import sqlalchemy as sa

from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.service.storage import budget, schema
from gaitdef.service.streams.workers import erase_expired_records
from harness.cameras import HttpCamera
from harness.live import wait_until


def count_contents(api):
    with api.service.database.read() as db:
        return db.scalar(sa.select(sa.func.count()).select_from(schema.probe_contents))


def test_a_jobs_near_miss_is_kept_once_and_is_logged_only_when_reviewed(
    enrolled_api, crossing_frames, wait_for_job, monkeypatch
):
    def run_job():
        query = {"source": "door", "recorded_at": "2027-01-04T08:00:00Z", "budget": 100}
        return wait_for_job(api, api.post("/jobs", content=video, params=query))

    api, video = enrolled_api, encode_rgb_video(crossing_frames)
    api.put("/galleries/default", json={"review_days": 60}).raise_for_status()
    monkeypatch.setattr(budget, "_read_daily_tracks", lambda *_: 1e300)  # so that the held match misses its target
    assert run_job()["sightings"] == 0
    api.put("/galleries/default", json={"false_match_target": 1e-300}).raise_for_status()
    run_job()
    [item] = api.items("/reviews/pending")
    assert (item["subject"], item["decision"], item["at"][:18]) == ("ada", "unknown", "2027-01-04T08:00:0")
    path = f"/searches/{item['search_id']}"
    assert api.get(f"{path}/picture").json()["still"].startswith("data:image/jpeg")
    assert api.get(path).json()["candidates"][0]["subject"] == "ada" and not api.items("/audit", action="identify")

    api.post(f"{path}/reviews", json={"verdict": "confirmed", "enrol": True}).raise_for_status()
    [row] = api.items("/audit", action="identify")
    assert (row["outcome"], row["subject"], row["verdict"]) == ("unknown", None, "confirmed")
    api.service.settings.sighting_days = 0
    erase_expired_records(api.service)
    assert count_contents(api) == 0 and api.get(path).json()["candidates"] == []
    original, added = api.items("/galleries/default/subjects/ada/walks")
    assert (added["source"], added["segmenter"]) == ("door", original["segmenter"])


def test_a_camera_keeps_its_sightings_only_with_review_days_and_counts_their_verdicts(enrolled_api, crossing_frames):
    api = enrolled_api
    with HttpCamera(crossing_frames) as web:
        api.put("/cameras/door", json={"url": f"{web.url}/mjpeg", "budget": 100}).raise_for_status()
        unkept = wait_until(lambda: api.items("/sightings"))[-1]
        assert count_contents(api) == 0
        api.put("/galleries/default", json={"review_days": 1}).raise_for_status()
        kept = wait_until(lambda: api.items("/reviews/pending", decision="match"), 60)[-1]
    assert (kept["subject"], kept["source"]) == ("ada", "door")
    for search, verdict in ((unkept, "rejected"), (kept, "confirmed")):
        api.post(f"/searches/{search['search_id']}/reviews", json={"verdict": verdict}).raise_for_status()
    [camera] = api.items("/cameras")
    assert (camera["confirmed_sightings"], camera["rejected_sightings"]) == (1, 1)
