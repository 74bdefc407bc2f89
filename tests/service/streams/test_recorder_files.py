"""Recorders' files give the same person through /identify, a job and a camera. Every clip here is synthetic."""

import json

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from gaitdef.cli.demo import ENROLLED
from gaitdef.cli.main import app
from gaitdef.model import synthetic
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from harness.cameras import HttpCamera
from harness.live import wait_until
from harness.recorders import encode_recording, flip_timestamp_bit, wrap_in_hxvs
from harness.scenes import Crossing, render_scene

ADA, BEN = (render_scene([Crossing(ENROLLED[name])])[26:86] for name in ("ada", "ben"))
BUDGET = {"budget": 100}
ROTATED = np.rot90(ADA, -1, (1, 2))
SQUEEZED = np.array([cv2.resize(frame, None, fx=0.5, fy=1, interpolation=cv2.INTER_AREA) for frame in ADA])


def pad_frames(top, bottom, left, right):
    return np.pad(ADA, ((0, 0), (top, bottom), (left, right), (0, 0)))


def interlace_frames():
    frames = ADA[::2].copy()
    frames[:, 1::2] = ADA[1::2, 1::2]
    return frames


def record_bursts(size):
    return encode_recording(ADA, get_seconds=lambda index: index // size * size / 25 + index % size / 1000)


def record_resolution_change():
    small = [cv2.resize(frame, None, fx=0.5, fy=0.5) for frame in ADA[:10]]
    return encode_recording(small, container="h264") + encode_recording(ADA[10:], container="h264")


def record_clock_reset():
    first = encode_recording(ADA[:25], container="mpegts", get_seconds=lambda index: 600 + index / 25)
    return first + encode_recording(ADA[25:], container="mpegts")


@pytest.fixture
def enrolled_api(start_service, stub_embedder_class, stub_video_models):
    """Its embedder gives each enrolled walker's own point to any walk whose mean silhouette is nearly theirs."""
    templates = [
        convert_masks_to_walk(synthetic.render_walk(ENROLLED[name], frames=50)).clip().masks for name in ("ada", "ben")
    ]

    def measure_overlap(masks, template):
        actual, expected = masks.mean(0), template.mean(0)
        both_directions = (actual, np.roll(actual[:, ::-1], 1, 1))
        return max(np.minimum(mean, expected).sum() / np.maximum(mean, expected).sum() for mean in both_directions)

    def find_template(masks):
        nearest = max(templates, key=lambda template: measure_overlap(masks, template))
        return nearest if measure_overlap(masks, nearest) > 0.8 else masks

    embedder = stub_embedder_class()
    embed = embedder.embed
    embedder.embed = lambda walks: embed([find_template(masks) for masks in walks])
    api = start_service(embedder)
    for name in ("ada", "ben"):
        api.enrol(name, ENROLLED[name]).raise_for_status()
    return api


@pytest.fixture
def search_both(enrolled_api, wait_for_job):
    def search_both(cases):
        """For each of the `cases`, a file and its options, the reply of /identify, the job, and the job's sightings."""
        job_responses = {
            name: enrolled_api.post("/jobs", params=BUDGET | options, content=data)
            for name, (data, options) in cases.items()
        }
        for name, (data, options) in cases.items():
            job = wait_for_job(enrolled_api, job_responses[name])
            reply = enrolled_api.post("/identify", params=options, content=data).json()
            yield name, reply, job, enrolled_api.items("/sightings", job=job["job_id"])

    return search_both


def test_each_file_names_its_person_on_both_routes_at_the_right_time(search_both):
    cases = {
        "bursts of 30": (record_bursts(30), {}),
        "initial burst": (
            encode_recording(ADA, get_seconds=lambda index: min(index, 12) / 1000 + max(index - 12, 0) / 25),
            {},
        ),
        "flipped bit": (flip_timestamp_bit(encode_recording(ADA, container="mpegts"), 3, 30), {}),
        "clock reset": (record_clock_reset(), {}),
        "mosaic": (encode_recording(pad_frames(0, 240, 0, 400)), {}),
        "letterbox": (encode_recording(pad_frames(240, 240, 0, 0)), {}),
        "resolution change": (record_resolution_change(), {}),
        "hxvs": (wrap_in_hxvs(encode_recording(ADA, container="h264"), 400, 240), {}),
        "interlaced": (encode_recording(interlace_frames(), fps=12.5, is_interlaced=True), {}),
        "rotated": (encode_recording(ROTATED), {"rotate": 270}),
        "squeezed": (encode_recording(SQUEEZED), {"pixel_aspect": 2}),
        "second stream": (encode_recording(BEN, ADA), {"stream": 1}),
    }
    actual = {
        name: (
            reply.get("subject", reply.get("code")),
            [(sighting["subject"], sighting["start"] < 0.7, sighting["end"] > 2) for sighting in sightings],
            job["gaps"],
        )
        for name, reply, job, sightings in search_both(cases)
    }
    assert actual == dict.fromkeys(cases, ("ada", [("ada", True, True)], []))


def test_an_ambiguous_file_gets_a_message_with_the_cause_and_the_option(enrolled_api, search_both):
    occluded = ADA.copy()
    occluded[:, :96] = 0
    cases = {
        "`rotate`": (encode_recording(ROTATED), {}),
        "`pixel_aspect`": (encode_recording(SQUEEZED), {}),
        "occludes": (encode_recording(occluded), {}),
    }
    for expected, reply, job, sightings in search_both(cases):
        assert expected in (reply.get("detail") or reply["remedy"]) and expected in job["remedy"] and not sightings
    two_streams = encode_recording(BEN[:9], ADA[:9])
    for path in ("/identify", "/jobs"):
        refusal = enrolled_api.post(path, content=two_streams).json()
        assert refusal["code"] == "several_streams" and "`stream`" in refusal["detail"]
        assert (
            enrolled_api.post(path, params={"stream": 2}, content=two_streams).json()["code"] == "invalid_video_option"
        )
        assert enrolled_api.post(path, params={"rotate": 45}, content=two_streams).json()["code"] == "invalid_request"
    assert enrolled_api.identify(1, rotate=90).json()["code"] == "invalid_video_option"


def test_cameras_and_commands_take_the_video_options(enrolled_api, route_commands_to, tmp_path):
    route_commands_to(enrolled_api)
    frames = np.rot90(SQUEEZED, -1, (1, 2))  # its stored pixels are twice as tall as they are wide
    options = ["--rotate", "270", "--pixel-aspect", "0.5", "--stream", "0"]
    (path := tmp_path / "corridor.mp4").write_bytes(encode_recording(frames))
    result = CliRunner().invoke(app, ["tracks", str(path), *options, "--json", "--video", str(tmp_path / "out.mp4")])
    assert result.exception is None
    assert [track["subject"] for track in json.loads(result.stdout)["tracks"]] == ["ada"]
    with HttpCamera([*frames, *[np.rot90(render_scene([])[0, :, ::2], -1)] * 50], fps=25) as web:
        CliRunner().invoke(app, ["cameras", "add", "door", f"{web.url}/mjpeg", *options])
        assert CliRunner().invoke(app, ["cameras", "edit", "door", "--budget", "100"]).exit_code == 0
        assert wait_until(lambda: enrolled_api.items("/sightings", camera="door"))[0]["subject"] == "ada"
        assert enrolled_api.get("/cameras/door").json()["rotate"] == 270
