"""Ordinary video to passes. Every clip here is synthetic, and stand-ins take the place of the two networks."""

import re
from fractions import Fraction
from functools import cache, reduce

import cv2
import numpy as np
import pytest

from gaitdef.model import synthetic
from gaitdef.model.errors import WalkError
from gaitdef.model.passes import select_usable_passes
from gaitdef.model.silhouette.align import Box
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.upload import read_passes
from gaitdef.model.video.encoding import encode_rgb_video
from gaitdef.model.video.models import Networks, VideoModels
from harness import formats
from harness.scenes import CROSSING, STUB_NETWORKS, WIDTH, Crossing, render_scene

pytestmark = pytest.mark.usefixtures("stub_video_models")


@cache
def render_single_walker():
    return render_scene([Crossing(1)])


def read_video_passes(frames, **options):
    return read_passes([("clip", encode_rgb_video(frames, **options))])


def compute_similarity(result, person):
    """Overlap of the pass's mean silhouette with the walker's true one, facing either way."""
    expected = convert_masks_to_walk(synthetic.render_walk(person, frames=50)).masks.mean(0)
    mean = result.walk.masks.mean(0)
    return max(
        np.minimum(m, expected).sum() / np.maximum(m, expected).sum() for m in (mean, np.roll(mean[:, ::-1], 1, 1))
    )


def get_boxes(result):
    return np.array([detection.body.box for detection in result.detections])


def get_centres(result):
    return get_boxes(result)[:, [0, 2]].mean(1)


def get_refusal_code(frames):
    with pytest.raises(WalkError) as caught:
        select_usable_passes(read_video_passes(frames))
    return caught.value.code


@pytest.mark.parametrize("container", ["mp4", "mov", "avi", "webm"])
def test_each_container_gives_the_walker_at_its_own_rate(container):
    [result] = read_video_passes(render_single_walker(), container=container, fps=30)
    assert compute_similarity(result, 1) > 0.85
    assert result.walk.fps == pytest.approx(30, abs=0.1)
    assert result.walk.frames_used > 65
    assert cv2.imdecode(np.frombuffer(result.still, np.uint8), cv2.IMREAD_COLOR).shape == (256, 160, 3)


def test_a_phone_held_upright_is_turned_and_its_boxes_are_in_its_own_pixels():
    large = (cv2.resize(np.rot90(frame, -1), None, fx=3, fy=3) for frame in render_single_walker()[20:80])
    [result], [reference] = read_video_passes(large, rotation=90), read_video_passes(render_single_walker()[20:80])
    assert compute_similarity(result, 1) > 0.85
    assert np.abs(np.median(get_boxes(result) / 3, axis=0) - np.median(get_boxes(reference), axis=0)).max() < 4


def render_grey_frames():
    return render_single_walker()[20:80, :, :, 1]


def test_a_recorders_stream_is_shown_as_a_player_would_show_it():
    [reference] = read_passes(formats.encode_video(render_grey_frames()))
    stored = render_grey_frames()[:, :, ::-1].repeat(3, 2)
    for parts in (
        formats.encode_video(render_grey_frames(), "mpegts"),
        formats.encode_video(stored, aspect=Fraction(1, 3), mirrored=True),
    ):
        [result] = read_passes(parts)
        assert compute_similarity(result, 1) > 0.85
        assert np.abs(get_centres(result)[[0, -1]] - get_centres(reference)[[0, -1]]).max() < 6


def test_a_pause_in_the_recording_ends_the_pass_and_does_not_count_as_length():
    first, second = read_passes(
        formats.encode_timed_video(render_grey_frames(), lambda n: 40 * n + 600_000 * (n >= 30))
    )
    assert (first.end, second.start) == pytest.approx((1.16, 601.2))


def test_a_long_first_interval_is_not_the_frame_rate_but_a_long_video_is_refused():
    frames = np.tile(render_scene([])[:1, 100:164, :64, 1], (200, 1, 1))
    for get_milliseconds, code in (
        (lambda n: 40 * n + 900 * (n > 0), "no_person"),
        (lambda n: 900 * n, "walk_too_large"),
    ):
        with pytest.raises(WalkError) as caught:
            read_passes(formats.encode_timed_video(frames, get_milliseconds))
        assert caught.value.code == code


def test_video_errors_do_not_mention_masks():
    for frames in (render_single_walker()[20:80, ::-1], render_single_walker()[20:80, ::4, ::4]):
        with pytest.raises(WalkError) as caught:
            select_usable_passes(read_video_passes(frames))
        assert not re.search("silhouette|mask|segmenter", caught.value.detail)


def test_a_fast_camera_keeps_its_times():
    [result], [reference] = (
        read_video_passes(render_single_walker().repeat(2, axis=0), fps=50),
        read_video_passes(render_single_walker()),
    )
    assert result.seconds[[0, -1]] == pytest.approx(reference.seconds[[0, -1]], abs=0.1)
    assert result.walk.fps == 25


@pytest.mark.parametrize("change", ["night", "exposure", "fade_in"])
def test_changing_or_poor_light_is_still_footage(change):
    gains = {
        "night": np.full(CROSSING, 0.14),
        "exposure": np.linspace(1.15, 0.8, CROSSING),
        "fade_in": np.minimum(np.arange(CROSSING) / 6, 1),
    }[change]
    frames = [cv2.convertScaleAbs(frame, alpha=gain) for frame, gain in zip(render_single_walker(), gains, strict=True)]
    [result] = select_usable_passes(read_video_passes(frames))
    assert compute_similarity(result, 1) > 0.8


def test_black_bars_do_not_make_footage_a_mask_video():
    [result] = read_video_passes(np.pad(render_single_walker()[20:80], ((0, 0), (200, 200), (0, 0), (0, 0))))
    assert compute_similarity(result, 1) > 0.85


def test_black_bars_do_not_shrink_the_person_for_the_detector(monkeypatch):
    def get_detected_height(frames):
        boxes = []
        networks = STUB_NETWORKS._replace(detector=lambda image: boxes.extend(STUB_NETWORKS.detector(image)) or [])
        monkeypatch.setattr(VideoModels, "load", lambda _: networks)
        assert get_refusal_code(frames) == "too_few_frames"
        return boxes[0].height

    padded = np.pad(render_single_walker()[30:45], ((0, 0), (240, 240), (0, 0), (0, 0)))
    assert get_detected_height(padded) == pytest.approx(get_detected_height(render_single_walker()[30:45]), rel=0.15)


def test_a_close_follower_is_a_second_pass():
    first, second = read_video_passes(render_scene([Crossing(1), Crossing(2, start=26)]))
    assert first.overlaps(second)
    for result, start in ((first, 0), (second, 26)):
        assert np.abs(get_centres(result) - (WIDTH + 45 - 4.5 * (result.seconds * 25 - start))).max() < 25
    assert compute_similarity(first, 1) > compute_similarity(first, 2) and compute_similarity(
        second, 2
    ) > compute_similarity(second, 1)


def test_someone_entering_where_another_leaves_is_a_second_pass():
    first, second = read_video_passes(render_scene([Crossing(1), Crossing(2, start=CROSSING - 14, rightwards=True)]))
    assert compute_similarity(first, 1) > 0.85 and compute_similarity(second, 2) > 0.85


@pytest.mark.parametrize(("other", "passes"), [(2, 2), (1, 4)])
def test_people_who_cross_keep_their_passes_unless_they_are_dressed_alike(other, passes):
    frames = render_scene([Crossing(1), Crossing(other, rightwards=True)])
    result = select_usable_passes(read_video_passes(frames))
    assert len(result) == passes
    for walk_pass in result:
        assert abs(np.sign(np.diff(get_centres(walk_pass)[::5])).mean()) == 1
        assert np.abs(get_centres(walk_pass) - WIDTH / 2).min() > 20  # they overlap in the middle, and that is left out
        assert (
            compute_similarity(walk_pass, 1 if get_centres(walk_pass)[-1] < get_centres(walk_pass)[0] else other) > 0.8
        )


def test_a_pass_survives_a_moment_out_of_sight_but_not_a_change_of_clothes():
    empty_frames = render_scene([])[:8]
    [whole] = read_video_passes([*render_single_walker()[:50], *empty_frames, *render_single_walker()[58:]])
    assert whole.end - whole.start > 3
    first, second = read_video_passes([*render_single_walker()[:50], *empty_frames, *render_scene([Crossing(2)])[58:]])
    assert first.end < 2 < second.start and first.track_index != second.track_index


def test_the_detector_runs_rarely_and_never_on_a_still_scene(monkeypatch):
    calls = []
    counted = STUB_NETWORKS._replace(detector=lambda image: calls.append(1) or STUB_NETWORKS.detector(image))
    monkeypatch.setattr(VideoModels, "load", lambda _: counted)
    assert (get_refusal_code(render_scene([])), calls) == ("no_person", [])
    [result] = read_video_passes(render_single_walker())
    assert len(calls) <= 5 and get_boxes(result)[0, 2] == WIDTH  # it went back to where the walker came in


def test_footage_that_opens_on_a_title_is_not_taken_for_masks():
    title = cv2.putText(np.zeros_like(render_single_walker()[0]), "Camera 2", (40, 120), 0, 2, (255, 255, 255), 4)
    [result] = read_video_passes([*[title] * 20, *render_single_walker()])
    assert compute_similarity(result, 1) > 0.85 and result.start > 0.8


def test_turning_back_in_view_makes_two_passes_and_standing_is_left_out():
    outbound = render_single_walker()[:85]
    out, back = read_video_passes([*outbound, *outbound[-1:].repeat(75, axis=0), *outbound[::-1]])
    assert get_centres(out)[-1] < get_centres(out)[0] and get_centres(back)[-1] > get_centres(back)[0]
    assert back.start - out.end > 2 and out.track_index == back.track_index


@pytest.mark.parametrize("motion", ["pan", "shake"])
def test_a_moving_camera_gives_the_walker(motion):
    shifts = np.arange(60) * 4 if motion == "pan" else np.rint(9 * np.sin(np.arange(60) / 3)).astype(int)
    [result] = read_video_passes(
        [np.roll(frame, shift, 1) for frame, shift in zip(render_single_walker()[25:85], shifts, strict=True)]
    )
    assert compute_similarity(result, 1) > 0.85 and result.walk.frames_used > 55


@pytest.mark.parametrize("step", [2, 5])
def test_a_slow_camera_gives_the_walker(step):
    [result] = read_video_passes(render_single_walker()[::step], fps=25 / step)
    assert compute_similarity(result, 1) > 0.8 and result.end - result.start > 2.5


def test_an_empty_scene_a_distant_walker_and_a_glimpse_are_each_explained():
    assert get_refusal_code(render_scene([])) == "no_person"
    assert get_refusal_code(render_single_walker()[:, ::4, ::4]) == "person_too_small"
    assert get_refusal_code([*render_scene([])[:40], *render_single_walker()[:34]]) == "too_few_frames"


def test_two_videos_in_one_upload_or_a_cut_one_are_refused():
    video = encode_rgb_video(render_single_walker(), container="webm")
    for parts, code in (([("a", video), ("b", video)], "not_masks"), ([("a", video[:-9000])], "unreadable_file")):
        with pytest.raises(WalkError) as caught:
            read_passes(parts)
        assert caught.value.code == code


def test_a_long_walk_is_cut_into_pieces_of_one_tracklet():
    in_place_masks = synthetic.render_walk(1, frames=600, travel=0)[::5]
    result = read_video_passes(np.where(in_place_masks[..., None], np.uint8(40), render_scene([])[0, :, :352]), fps=5)
    assert [round(walk_pass.end - walk_pass.start) for walk_pass in result] == [12, 12]
    assert result[0].track_index == result[1].track_index


def test_two_boxes_for_one_person_do_not_end_their_pass(monkeypatch):
    def detect_twice(image):
        boxes = STUB_NETWORKS.detector(image)
        return boxes + [box._replace(left=box.left + 16, right=box.right + 16) for box in boxes]

    [expected] = read_video_passes(render_single_walker())
    monkeypatch.setattr(VideoModels, "load", lambda _: STUB_NETWORKS._replace(detector=detect_twice))
    [result] = read_video_passes(render_single_walker())
    assert result.seconds.tolist() == expected.seconds.tolist()


def test_a_silhouette_that_holds_two_people_is_left_out(monkeypatch):
    """Until its third call, the detector sees two walkers as one, and so does the segmenter."""
    calls = []

    def detect(image):
        calls.append(boxes := STUB_NETWORKS.detector(image))
        return boxes if len(calls) > 2 or not boxes else [reduce(Box.union, boxes)]

    def segment(crop):
        is_dark = (crop.max(-1) < 115) & (crop.max(-1) > 2)
        merged = cv2.morphologyEx(is_dark.view(np.uint8), cv2.MORPH_CLOSE, np.ones((1, 99), np.uint8)) > 0
        return STUB_NETWORKS.segmenter(crop) if len(calls) > 2 else merged

    monkeypatch.setattr(VideoModels, "load", lambda _: Networks(detect, segment))
    passes = read_video_passes(render_scene([Crossing(1), Crossing(2, start=16)])[40:])
    assert len(passes) == 2 and all(np.ptp(get_boxes(item)[:, [0, 2]], axis=1).max() < 95 for item in passes)


def test_companions_whom_the_detector_misses_are_found_by_their_motion(monkeypatch):
    networks = STUB_NETWORKS._replace(detector=lambda _: [])
    monkeypatch.setattr(VideoModels, "load", lambda _: networks)
    passes = read_video_passes(render_scene([Crossing(1), Crossing(2, start=26)])[45:85])
    assert [walk_pass.refusal for walk_pass in passes] == [None, None]


@pytest.mark.parametrize(
    ("after_gap", "track_count"),
    [
        ([Crossing(1)], 1),
        ([Crossing(2)], 2),  # other clothes
        ([Crossing(1, start=7, rightwards=True)], 2),  # the same clothes and position, and the other direction
        ([Crossing(1), Crossing(1, start=28)], 3),  # either of two could be the person
    ],
)
def test_tracklets_are_joined_across_a_gap_only_if_no_one_else_could_be_meant(after_gap, track_count):
    frames = [*render_single_walker()[12:42], *render_scene([])[:32], *render_scene(after_gap)[74:98]]
    assert len({walk_pass.track_index for walk_pass in read_video_passes(frames)}) == track_count


def test_every_frame_is_segmented_unless_the_person_is_too_small_to_identify():
    [near] = read_video_passes(render_single_walker()[30:60])
    [distant] = read_video_passes(render_single_walker()[:, ::4, ::4])
    assert (np.diff(near.seconds).max(), np.diff(distant.seconds).max()) == pytest.approx((0.04, 0.2))
