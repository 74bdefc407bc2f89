"""Jobs and cameras report what they did not search. Every clip here is synthetic."""

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.main import app
from gaitdef.gallery.errors import Reembedding
from gaitdef.model import synthetic
from harness.cameras import HttpCamera
from harness.live import wait_until
from harness.recorders import encode_recording, write_playlist
from harness.scenes import render_scene

EMPTY = np.tile(render_scene([])[:7, 100:196, :128], (25, 1, 1, 1))  # 7 s at 25 fps, with no one in view


@pytest.fixture
def api(start_service, stub_video_models):
    (api := start_service()).enrol("ada", 1)
    return api


def zero_bytes(data, start, end):
    """Sets the bytes between the fractions `start` and `end` of `data` to zero."""
    first, last = int(start * len(data)), int(end * len(data))
    return data[:first] + bytes(last - first) + data[last:]


def move_index_first(tmp_path, data):
    (tmp_path / "source.mp4").write_bytes(data)
    options = {"movflags": "faststart"}
    with av.open(tmp_path / "source.mp4") as source, av.open(tmp_path / "fast.mp4", "w", options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            output.mux(packet)
    return (tmp_path / "fast.mp4").read_bytes()


def test_a_job_that_can_search_nothing_fails_with_the_code_of_identify(api, wait_for_job):
    files = {
        "invalid_rate": encode_recording(EMPTY[:20], fps=4),
        "not_masks": cv2.imencode(".png", EMPTY[0])[1].tobytes(),
    }
    for code, data in files.items():
        job = wait_for_job(api, api.post("/jobs", content=data))
        assert (job["state"], job["error"]["code"], job["searched_seconds"]) == ("failed", code, 0)
        assert api.post("/identify", content=data).json()["code"] == code
    masks = encode_recording(synthetic.render_walk(1, frames=10)[..., None].repeat(3, -1))
    assert "holds masks" in wait_for_job(api, api.post("/jobs", content=masks))["error"]["detail"]
    api.service.calibration = None
    assert (
        wait_for_job(api, api.post("/jobs", content=encode_recording(EMPTY[:9])))["error"]["code"]
        == "model_uncalibrated"
    )


def test_a_job_reports_what_it_searched_and_its_gaps(api, wait_for_job, tmp_path, route_commands_to):
    mp4, stream = move_index_first(tmp_path, encode_recording(EMPTY)), encode_recording(EMPTY, container="mpegts")
    paused = encode_recording(EMPTY, container="matroska", get_seconds=lambda index: index / 25 + 60 * (index >= 75))
    slowed = encode_recording(EMPTY[:85], get_seconds=lambda index: min(index, 74) / 25 + max(index - 74, 0) / 2)
    cases = {  # the file, the seconds searched, and each gap
        "intact": (mp4, 7, []),
        "mp4 zeroed": (zero_bytes(mp4, 0.15, 1), 1, [(1, 7, "unreadable_file")]),
        "mp4 zeroed at the start": (zero_bytes(mp4, 0.02, 0.4), 4, [(0, 3, "unreadable_file")]),
        "mp4 truncated": (mp4[: len(mp4) // 2], 3.4, [(3.4, 7, "unreadable_file")]),
        "ts zeroed": (zero_bytes(stream, 0.15, 1), 1, [(1, 7, "unreadable_file")]),
        "ts zeroed in the middle": (zero_bytes(stream, 0.3, 0.65), 4, [(2, 5, "unreadable_file")]),
        "paused": (paused, 7, [(3, 63, "no_frames")]),
        "slowed": (slowed, 3.5, [(3.5, 8.5, "invalid_rate")]),
    }
    replies = {name: api.post("/jobs", content=data) for name, (data, *_) in cases.items()}
    jobs = {name: wait_for_job(api, reply) for name, reply in replies.items()}
    actual = {
        name: (job["state"], job["searched_seconds"], [tuple(gap.values()) for gap in job["gaps"]])
        for name, job in jobs.items()
    }
    assert actual == {
        name: ("done", pytest.approx(seconds, abs=0.8), [pytest.approx(gap, abs=0.8) for gap in gaps])
        for name, (_, seconds, gaps) in cases.items()
    }
    route_commands_to(api)
    (tmp_path / "paused.mkv").write_bytes(paused)
    stderr = CliRunner().invoke(app, ["search", str(tmp_path / "paused.mkv")]).stderr
    assert "7.0 s searched" in stderr and "Not searched from 3.0 to 63.0 s: no_frames" in stderr


def wait_for_camera(api, state, code=None, name="door"):
    def has_status():
        camera = api.get(f"/cameras/{name}").json()
        return (camera["state"], camera.get("code")) == (state, code)

    wait_until(has_status)


def test_a_camera_reports_when_it_cannot_search_and_sends_an_event(api, monkeypatch):
    def raise_reembedding(*_):
        raise Reembedding

    with HttpCamera(EMPTY[:7]) as web, HttpCamera(EMPTY[:7], fps=3) as slow_web:
        api.post("/webhooks", json={"url": f"{web.url}/hook"})
        api.put("/cameras/door", json={"url": f"{web.url}/mjpeg"})
        api.put("/cameras/slow", json={"url": f"{slow_web.url}/mjpeg"})
        wait_for_camera(api, "watching")
        with monkeypatch.context() as patch:
            patch.setattr(api.service.galleries.replicas, "get_index", raise_reembedding)
            wait_for_camera(api, "stalled", "gallery_reembedding")
        wait_for_camera(api, "watching")
        web.jpegs = [b"\xff\xd8\xff" + bytes(500)]
        wait_for_camera(api, "offline", "unreadable_file")
        wait_for_camera(api, "stalled", "invalid_rate", "slow")
        assert api.get("/cameras/door").json()["fps"] == 0
        wait_until(lambda: {b"stalled", b"offline"} <= {word for call in web.calls for word in call.body.split(b'"')})


def test_a_playlist_that_has_ended_or_a_file_gives_no_sighting_dated_now(api, crossing_frames):
    with HttpCamera() as web:
        web.files = {
            "/a.ts": encode_recording(crossing_frames, container="mpegts"),
            "/a.mp4": encode_recording(crossing_frames),
        }
        web.files["/a.m3u8"] = write_playlist(["a.ts"]) + b"#EXT-X-ENDLIST\n"
        for name in ("m3u8", "mp4"):
            api.put(f"/cameras/{name}", json={"url": f"{web.url}/a.{name}"})
        for name in ("m3u8", "mp4"):
            wait_for_camera(api, "offline", "not_live", name)
        assert [camera["tracks"] for camera in api.items("/cameras")] == [0, 0]
