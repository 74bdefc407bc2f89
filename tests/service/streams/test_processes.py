"""Real servers, killed with kill -9. Stand-ins find the drawn walkers."""

import json
import sys
import time
from contextlib import ExitStack

import pytest

from harness.cameras import MEDIAMTX, PASSWORD, HttpCamera, find_free_port, read_events, run_rtsp_camera
from harness.live import Server, wait_until

COMMAND = (sys.executable, "-m", "harness.stub_command")


def get_job_results(server, job):
    sightings = server.http.get("/sightings", params={"job": job["job_id"]}).json()["items"]
    return job["tracks"], [{**sighting, "job": None, "search_id": None} for sighting in sightings]


def test_replicas_share_jobs_and_take_over_a_killed_ones_job_and_camera(
    postgres, tmp_path, enrol_subjects, recording, crossing_frames, wait_for_job
):
    shared_settings = {
        "database_url": postgres.new_database(),
        "api_key": "k" * 32,
        "recordings_dir": tmp_path / "recordings",
    }
    with ExitStack() as stack:
        web = stack.enter_context(HttpCamera(crossing_frames[:2], fps=5))
        first = stack.enter_context(Server(tmp_path / "first", command=COMMAND, **shared_settings))
        enrol_subjects(first.http)
        first.http.put("/cameras/door", json={"url": f"{web.url}/mjpeg"})
        assert wait_until(lambda: web.viewers)
        second = stack.enter_context(Server(tmp_path / "second", command=COMMAND, **shared_settings))
        responses = [second.http.post("/jobs?budget=100", content=recording) for _ in range(2)]

        def wait_for_both_jobs(condition):
            return wait_until(lambda: all(map(condition, second.items("/jobs"))))

        assert wait_for_both_jobs(lambda job: job["state"] == "running")  # and a process runs one at a time
        assert wait_for_both_jobs(lambda job: job["seconds"] > 0) and web.viewers == 1
        first.kill()
        kill_time = time.monotonic()
        assert wait_until(lambda: not web.viewers) and wait_until(lambda: web.viewers == 1)
        assert time.monotonic() - kill_time < 30
        first_result, second_result = (
            get_job_results(second, wait_for_job(second.http, response)) for response in responses
        )
        assert first_result == second_result and (first_result[0], len(first_result[1])) == (4, 3)
        assert not list(shared_settings["recordings_dir"].iterdir())


@pytest.mark.skipif(MEDIAMTX is None, reason="MediaMTX is not installed")
def test_an_rtsp_cameras_sightings_are_streamed_resumably_until_the_key_is_revoked(
    tmp_path, enrol_subjects, crossing_frames
):
    with Server(tmp_path, command=COMMAND) as server, run_rtsp_camera(crossing_frames, find_free_port()) as (url, _):
        enrol_subjects(server.http)
        key = server.http.post("/keys", json={"name": "desk", "role": "enrol"}).json()["key"]
        stream = read_events(server.http, Authorization=f"Bearer {key}")
        next(stream)
        server.http.put("/cameras/door", json={"url": url, "budget": 100})
        state, sighting = next(stream), next(stream)
        assert (state["event"], json.loads(state["data"])["state"]) == ("camera", "watching")
        assert (sighting["event"], json.loads(sighting["data"])["subject"]) == ("sighting", "ada")
        resumed = read_events(server.http, **{"Last-Event-ID": state["id"]})
        assert [next(resumed), next(resumed)] == [{"id": state["id"]}, sighting]
        server.http.delete("/keys/desk")
        assert len(list(stream)) <= 1
        server.process.terminate()
        server.process.wait(20)  # an open stream does not delay shutdown
    assert PASSWORD not in server.log.read_text()
