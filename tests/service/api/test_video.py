"""Ordinary video through the routes and commands, with the shipped model. Every clip here is synthetic."""

import base64
import io
import json
import re
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from gaitdef.cli.demo import ENROLLED
from gaitdef.cli.main import app
from gaitdef.gallery.storage import schema
from gaitdef.model import synthetic
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import SEGMENTER_NAME
from harness.scenes import CROSSING, Crossing, render_scene

ADA, BEN = ENROLLED["ada"], ENROLLED["ben"]
WALKS = "/galleries/default/subjects/{}/walks"


@cache
def encode_video(*crossings):
    return encode_rgb_video(render_scene(crossings))


def encode_round_trip(first, second, take=0):
    return encode_video(Crossing(first, take), Crossing(second, take + 1, start=CROSSING, rightwards=True))


@pytest.fixture
def api(start_service, shipped_embedder, stub_video_models):
    return start_service(shipped_embedder)


def test_each_good_pass_is_enrolled_once_and_passes_that_agree_are_combined(api):
    truncated_video = encode_rgb_video(
        render_scene([Crossing(ADA), Crossing(ADA, 1, 105, True), Crossing(ADA, 2, 215)])[:250]
    )
    enrolled = api.post(WALKS.format("ada"), content=truncated_video)
    first, second, third = enrolled.json()["passes"]
    assert (enrolled.status_code, third["refusal"]["code"], third["walk_id"]) == (201, "too_few_frames", None)
    assert [walk["walk_id"] for walk in api.items(WALKS.format("ada"))] == [first["walk_id"], second["walk_id"]]
    assert len(api.items("/audit", action="enrol")) == 2
    assert api.post(WALKS.format("ada"), content=truncated_video).status_code == 200

    for path in ("/identify", "/verify?subject=ada"):
        reply = api.post(path, content=encode_round_trip(ADA, ADA, take=3)).json()
        assert (reply["subject"], [item["agrees"] for item in reply["passes"]]) == ("ada", [True, True])
    embedded = api.post("/embed", content=encode_round_trip(ADA, ADA, take=3)).json()
    assert embedded["embedding"] in [item["embedding"] for item in embedded["passes"]]


def test_two_people_never_get_one_name_and_tracks_separates_them(api, tmp_path, route_commands_to):
    sequential_video, overlapping_video = (
        encode_round_trip(ADA, BEN, take=1),
        encode_video(Crossing(ADA, 1), Crossing(BEN, 1, start=30)),
    )
    assert api.post(WALKS.format("ada"), content=sequential_video).json()["code"] == "different_people"
    assert api.post(WALKS.format("ada"), content=overlapping_video).json()["code"] == "several_people"
    assert api.items("/galleries") == []

    api.post(WALKS.format("ada"), content=encode_video(Crossing(ADA))).raise_for_status()
    reply = api.post("/identify", content=sequential_video).json()
    assert (reply["subject"], reply["reason"]) == (None, "different_people")
    assert api.items("/audit")[0]["subject"] is None

    (tmp_path / "door.mp4").write_bytes(overlapping_video)
    route_commands_to(api)
    ada, impostor = json.loads(CliRunner().invoke(app, ["tracks", str(tmp_path / "door.mp4"), "--json"]).stdout)[
        "tracks"
    ]
    assert (ada["subject"], impostor["subject"]) == ("ada", None)
    assert impostor["start"] - ada["start"] == pytest.approx(1.2, abs=0.4)
    assert ada["boxes"][0]["left"] > 300 and ada["boxes"][-1]["right"] < 100
    assert {row["search_id"] for row in api.items("/audit")[:2]} == {ada["search_id"], impostor["search_id"]}
    assert "track 1: match, ada" in CliRunner().invoke(app, ["tracks", str(tmp_path / "door.mp4")]).stdout


def test_console_files_are_public_and_pictures_require_the_admin_role(api):
    walk_id = api.enrol("ada", ADA).json()["walk_id"]
    path, enrol_key = f"{WALKS.format('ada')}/{walk_id}/picture", api.key("guard", "enrol")
    assert api.get(path, headers=enrol_key).status_code == 403
    picture = api.get(path).json()
    assert Image.open(io.BytesIO(base64.b64decode(picture["png"]))).width == 192 * picture["frames"] == 192 * 60
    assert api.items("/audit")[0]["action"] == "read_masks"
    statuses = {path: api.get(path, headers={"Authorization": ""}).status_code for path in ("/", "/console/main.js")}
    assert set(statuses.values()) == {200}
    for path in ("/session", "/samples/x", "/console/%2e%2e/app.py"):
        assert api.get(path, headers={"Authorization": ""}).status_code == 401


def test_inspect_draws_arrows_and_marks_dropped_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    masks = synthetic.render_walk(ADA, frames=40)
    masks[20, :120] = 0
    np.save("walk.npy", masks)
    report = json.loads(CliRunner().invoke(app, ["inspect", "walk.npy", "--json"]).stdout)
    assert (report["dropped"], report["refusal"]) == ({"20": "broken"}, None)
    with Image.open(report["animation"]) as animation:
        assert animation.n_frames == 40
        for frame, dropped in ((10, False), (20, True)):
            animation.seek(frame)
            colours = {colour for _, colour in animation.convert("RGB").getcolors()}
            assert ((220, 76, 76) in colours, (251, 191, 36) in colours) == (dropped, not dropped)
    assert (tmp_path / report["animation"]).stat().st_mode & 0o077 == 0

    np.save("short.npy", masks[:10])
    refused = CliRunner().invoke(app, ["inspect", "short.npy"])
    assert refused.exit_code == 1 and "Send a longer walk" in refused.stdout and (tmp_path / "short.walk.gif").exists()


def test_a_refusal_for_several_people_lists_points_that_choose_each(api):
    overlapping_video = encode_video(Crossing(ADA, 1), Crossing(BEN, 1, start=30))
    detail = api.post(WALKS.format("ada"), content=overlapping_video).json()["detail"]
    for subject, point in zip(("ada", "ben"), re.findall(r"point=(\S+)", detail), strict=True):
        enrolled = api.post(WALKS.format(subject), files={"walk": overlapping_video}, data={"point": point}).json()
        assert [item["point"] for item in enrolled["passes"]] == [point]
    assert [api.identify(person, take=2).json()["subject"] for person in (ADA, BEN)] == ["ada", "ben"]
    for point, code in (("1,5,5", "invalid_point"), ("1;5;5", "invalid_request")):
        assert api.post("/identify", params={"point": point}, content=overlapping_video).json()["code"] == code
    assert api.identify(ADA, point="1,5,5").json()["code"] == "invalid_point"


def test_start_and_end_select_one_of_two_sequential_people(api):
    api.enrol("ada", ADA), api.enrol("ben", BEN)
    sequential_video = encode_round_trip(ADA, BEN, take=1)
    for interval, subject in (({"end": 4.3}, "ada"), ({"start": 4.4}, "ben")):
        assert api.post("/identify", params=interval, content=sequential_video).json()["subject"] == subject
    assert api.identify(ADA, start=0.4, end=2).json()["walk"]["frames_used"] == 41
    for interval in ({"start": 2, "end": 1}, {"start": 50}):
        assert api.identify(ADA, **interval).json()["code"] == "invalid_stretch"


@pytest.mark.parametrize("command", ["inspect", "tracks"])
def test_the_annotated_video_outlines_each_person_where_they_are(
    api, command, tmp_path, monkeypatch, route_commands_to
):
    monkeypatch.chdir(tmp_path)
    route_commands_to(api)
    api.enrol("ada", ADA)
    (tmp_path / "door.mp4").write_bytes(encode_video(Crossing(ADA, 1)))
    assert CliRunner().invoke(app, [command, "door.mp4", "--video", "door.mp4"]).exit_code == 1
    assert CliRunner().invoke(app, [command, "door.mp4", "--video", "seen.mp4"]).exit_code == 0
    with av.open("seen.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
    assert len(frames) == CROSSING and (tmp_path / "seen.mp4").stat().st_mode & 0o077 == 0
    rows, columns = np.nonzero(frames[50][..., 1] - frames[50][..., 0] > 80)  # green, for a good pass or a match
    assert abs(columns.mean() - (400 + 45 - 4.5 * 50)) < 15 and np.ptp(rows) > 130


def test_a_scan_lists_walks_of_an_unrecorded_segmenter_once_the_gallery_is_searched_with_video(api):
    def list_flagged():
        return [(item["subject"], item["flags"][-1]["code"]) for item in api.items("/galleries/default/scan")]

    api.enrol("ada", ADA)
    with api.service.database.write() as db:
        db.execute(schema.walks.update().values(segmenter=None))  # as release 0.3.1 left it
    api.enrol("ben", BEN)
    assert list_flagged() == []
    api.post("/identify", content=encode_video(Crossing(ADA, 1))).raise_for_status()
    assert list_flagged() == [("ada", "earlier_segmenter")]
    api.post(WALKS.format("ada"), content=encode_video(Crossing(ADA, 1))).raise_for_status()
    assert list_flagged() == []
    assert [walk["segmenter"] for walk in api.items(WALKS.format("ada"))] == [None, SEGMENTER_NAME]


def test_without_the_video_models_masks_work_and_a_video_gets_503(start_service, tmp_path):
    (tmp_path / "file").touch()
    api = start_service(
        video_models=tmp_path / "file/models"
    )  # a directory that cannot be created, so nothing is requested
    refused = api.post("/identify", content=encode_video(Crossing(ADA)))
    assert (refused.status_code, refused.json()["code"]) == (503, "video_models_missing")
    masks = encode_rgb_video(synthetic.render_walk(ADA, frames=60)[..., None].repeat(3, -1))
    assert api.post("/identify", content=masks).is_success
