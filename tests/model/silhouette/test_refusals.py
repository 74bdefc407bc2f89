"""What is refused, with which code. All walkers are synthetic."""

import gzip
import math
import pickle
import zipfile

import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from gaitdef.gallery.scoring.calibration import MIN_QUALITY, compute_quality
from gaitdef.model import synthetic
from gaitdef.model.errors import WalkError
from gaitdef.model.silhouette.reading import convert_masks_to_walk, read_array_walk
from gaitdef.service.pipeline.calibration import load_calibration
from gaitdef.training.data.degradations import DEGRADATIONS, degrade_masks, downscale_masks
from harness import formats
from harness.formats import encode_frames, encode_json, encode_npy, encode_zip, generate_masks, read_walk, wrap_file

MASKS = generate_masks(frames=40)
LONG_MASKS = generate_masks(frames=80)


def make_photographs(channels):
    scene = cv2.resize(np.random.default_rng(0).integers(30, 220, (12, 16, 3), np.uint8), (352, 240))
    return np.where(MASKS[:3, ..., None] > 0, 20, scene)[..., channels]


def measure_quality(masks, embedder):
    clip = read_array_walk(masks, purpose="enrol").clip()
    return compute_quality(embedder.measure([embedder.prepare(clip)]).magnitudes[0], load_calibration(embedder))


def truncate_to_half(parts):
    return wrap_file(parts[0][1][: len(parts[0][1]) // 2])


def make_hls_playlist():
    return [("walk.mp4", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nwalk.ts\n#EXT-X-ENDLIST\n")]


UPLOADS = {
    "empty_upload": [list, lambda: wrap_file(b""), lambda: encode_zip([]), lambda: encode_npy(MASKS[:0])],
    "unsupported_format": [
        lambda: wrap_file(b"%PDF-1.7"),
        lambda: wrap_file(gzip.compress(b"text")),
        lambda: encode_zip([("inner.zip", encode_zip(encode_frames(MASKS[:2]))[0][1])]),
        lambda: encode_zip(encode_frames(MASKS[:2]), zipfile.ZIP_BZIP2),
        make_hls_playlist,
        lambda: [("walk.avi", b"ffconcat version 1.0\nfile walk.mp4\n")],
    ],
    "unreadable_file": [
        lambda: truncate_to_half(encode_npy(MASKS)),
        lambda: truncate_to_half(encode_zip(encode_frames(MASKS))),
        lambda: truncate_to_half(formats.encode_tar(encode_frames(LONG_MASKS))),
        lambda: truncate_to_half(formats.encode_tar(encode_frames(LONG_MASKS), "w:gz")),
        lambda: truncate_to_half(formats.encode_pages(LONG_MASKS, "GIF")),
        lambda: truncate_to_half(formats.encode_pages(LONG_MASKS, "TIFF", compression="tiff_lzw")),
        lambda: truncate_to_half(formats.encode_video(LONG_MASKS)),
        lambda: truncate_to_half(formats.encode_video(LONG_MASKS, "matroska", "ffv1", pixels="gray")),
        lambda: truncate_to_half(formats.encode_video(LONG_MASKS, "avi", "mjpeg", pixels="yuvj420p")),
        lambda: truncate_to_half(encode_json(formats.encode_run_lengths(MASKS))),
        lambda: truncate_to_half(encode_frames(MASKS[:1])),
    ],
    "pickle_refused": [lambda: wrap_file(pickle.dumps(MASKS)), lambda: encode_npy(np.array([MASKS[0], None], object))],
    "invalid_values": [
        lambda: encode_npy(np.where(MASKS[:2], np.nan, 0)),
        lambda: encode_npy(np.where(MASKS[:2], np.inf, 0)),
    ],
    "invalid_array": [
        lambda: encode_npy(np.arange(50)),
        lambda: encode_npy(np.array(["a"])),
        lambda: encode_npy(np.ones((9,) * 5)),
    ],
    "invalid_coco": [
        lambda: encode_json({"walk": 1}),
        lambda: encode_json([{"size": [64, 44], "counts": [5, 5]}]),
        lambda: encode_json([{"size": [64, 44], "counts": [-5, 2821]}]),
        lambda: encode_json([{"size": [64, 44], "counts": "é"}]),
        lambda: encode_json([{"segmentation": [[0, 0, 5, 5, 9, 0]]}]),
    ],
    "invalid_rate": [lambda: encode_json({"fps": "n/a", "masks": formats.encode_run_lengths(MASKS[:2])})],
    "not_masks": [
        lambda: encode_frames(make_photographs(0), "JPEG"),
        lambda: encode_frames(make_photographs([0, 1, 2]), "JPEG"),
    ],
    "no_person": [lambda: encode_npy(0 * MASKS), lambda: encode_npy(np.ones((40, 64, 44)))],
    "several_people": [
        lambda: encode_npy(MASKS | np.roll(generate_masks(2, 40), 90, 2)),
        lambda: encode_json([{"image_id": 1, "segmentation": code} for code in formats.encode_run_lengths(MASKS[:2])]),
    ],
    "several_walks": [
        lambda: encode_zip(encode_frames(MASKS, name="a/{}") + encode_frames(MASKS, name="b/{}")),
        lambda: encode_frames(MASKS, name="ann-{}") + encode_frames(MASKS, name="bob-{}"),
        lambda: encode_frames(MASKS, name="nm-01-{}") + encode_frames(MASKS, name="nm-02-{}"),
        lambda: wrap_file(formats.capture_bytes(np.savez, MASKS, MASKS)),
        lambda: encode_npy(MASKS) + encode_npy(MASKS),
        lambda: encode_npy(np.stack([MASKS[:9], MASKS[:9]] * 3)),
        lambda: encode_npy(np.stack([MASKS, MASKS])),
        lambda: encode_npy(np.concatenate([LONG_MASKS, generate_masks(2, 80)])),
        lambda: encode_npy(np.concatenate([LONG_MASKS, 0 * MASKS, generate_masks(2, 80)])),
        lambda: encode_npy(np.concatenate([LONG_MASKS, 0 * MASKS, generate_masks(2, 80)[:, :, ::-1]])),
    ],
    "body_cut_off": [lambda: encode_npy(MASKS[:, :170]), lambda: encode_npy(MASKS[:, 100:])],
    "too_few_frames": [lambda: encode_frames(MASKS[:1]), lambda: encode_npy(MASKS[:12].repeat(4, 0))],
}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    ("code", "upload"), [(code, upload) for code, uploads in UPLOADS.items() for upload in uploads]
)
def test_a_bad_upload_is_refused_with_its_cause(code, upload):
    with pytest.raises(WalkError) as caught:
        read_walk(upload())
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("degradation", "code"),
    [
        ("8 frames", "too_few_frames"),
        ("8 frames looped", "too_few_frames"),
        ("8 fps", "implausible_cadence"),
        ("12.5 fps", "implausible_cadence"),
        ("boxes", "not_a_person"),
        ("ellipses", "not_a_person"),
        ("noise", "not_a_person"),
        ("upside down", "not_a_person"),
        ("thickened 12%", "masks_too_thick"),
        ("frozen", "not_walking"),
        ("standing", "not_walking"),
        ("shuffled", "frames_out_of_order"),
        ("lower half hidden", "body_cut_off"),
        ("30 pixels tall", "person_too_small"),
    ],
)
def test_a_degraded_walk_is_refused_even_as_a_probe(degradation, code):
    with pytest.raises(WalkError) as caught:
        read_array_walk(degrade_masks(LONG_MASKS, degradation))
    assert caught.value.code == code


@pytest.mark.parametrize("degradation", ["boxes", "noise", "standing", "shuffled", "thickened 6%"])
def test_aligning_first_does_not_get_a_degraded_walk_enrolled(degradation):
    aligned = convert_masks_to_walk(DEGRADATIONS[degradation](generate_masks(frames=48, view=18.0))).masks
    with pytest.raises(WalkError):
        read_array_walk(aligned, purpose="enrol")


@pytest.mark.parametrize("masks", [MASKS[:26], downscale_masks(MASKS, 48)])
def test_enrolment_has_stricter_minimums(masks):
    assert read_array_walk(masks).frames_used == len(masks)
    with pytest.raises(WalkError):
        read_array_walk(masks, purpose="enrol")


@pytest.mark.parametrize(
    "timing",
    [
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": 1e9},
        {"timestamps": [0, 1]},
        {"timestamps": [0.0] * 40},
        {"timestamps": [float("inf")] * 40},
        {"timestamps": list(range(0, 1600, 40))},  # milliseconds
    ],
)
def test_impossible_timing_is_refused(timing):
    with pytest.raises(WalkError) as caught:
        read_array_walk(MASKS, **timing)
    assert caught.value.code == "invalid_rate"


def test_a_wrong_rate_gets_a_message_asking_for_the_right_one():
    with pytest.raises(WalkError, match=r"steps a minute.*`fps`"):
        read_array_walk(generate_masks(4, 80), fps=6.5)


@pytest.mark.parametrize("view", [9.0, 24.0])
def test_thin_masks_upside_down_are_not_enrolled(view):
    with pytest.raises(WalkError):
        read_array_walk(
            degrade_masks(synthetic.render_walk(1, view=view, frames=48), "thinned 6% + upside down"), purpose="enrol"
        )


def test_a_video_that_declares_an_oversized_packet_is_unreadable():
    ((name, video),) = (formats.LOSSLESS | formats.LOSSY)["h264 mp4"](generate_masks(frames=26))
    size = video.index(b"stsz") + 16 + 4 * 5  # of the sixth frame
    with pytest.raises(WalkError) as caught:
        read_walk([(name, video[:size] + (0x3F00_0000).to_bytes(4) + video[size + 4 :])])
    assert caught.value.code == "unreadable_file"


def draw_on_masks(masks, draw):
    """`draw` adds to each frame, given the body's middle column, its top row and its height."""
    masks = masks.copy()
    for mask in masks:
        rows, columns = np.nonzero(mask)
        draw(mask, columns.mean(), rows.min(), np.ptp(rows))
    return masks


def make_polygon_drawer(*corners):
    def draw(mask, x, top, height):
        cv2.fillPoly(mask, [np.int32([(x + dx * height, top + dy * height) for dx, dy in corners])], 255)

    return draw


APPEARANCES = {
    "long hair": make_polygon_drawer((-0.09, 0), (0.09, 0), (0.13, 0.3), (-0.13, 0.3)),
    "a heavy build": make_polygon_drawer(
        (-0.1, 0.17), (0.1, 0.17), (0.19, 0.45), (0.13, 0.7), (-0.13, 0.7), (-0.19, 0.45)
    ),
    "a skirt": make_polygon_drawer((-0.08, 0.42), (0.08, 0.42), (0.19, 0.78), (-0.19, 0.78)),
    "a robe": make_polygon_drawer((-0.09, 0.17), (0.09, 0.17), (0.17, 0.92), (-0.17, 0.92)),
    "a stick": make_polygon_drawer((-0.05, 0.45), (-0.03, 0.45), (-0.28, 1), (-0.3, 1)),
}


@pytest.mark.parametrize("view", [0.0, 36.0, 90.0])
@pytest.mark.parametrize("look", APPEARANCES)
def test_appearance_does_not_cause_a_refusal(look, view, shipped_embedder):
    assert (
        measure_quality(draw_on_masks(generate_masks(frames=60, view=view), APPEARANCES[look]), shipped_embedder)
        >= MIN_QUALITY
    )


def test_a_slow_pace_is_not_refused():
    cycle = synthetic.Walker.from_seed(4).cycle
    assert (
        read_array_walk(generate_masks(4, 80), fps=cycle * 50 / 120, purpose="enrol").frames_used == 80
    )  # 50 steps a minute


@pytest.mark.parametrize("fps", [5, 25 / 3, 12.5])
def test_the_minimum_duration_is_in_seconds_at_any_rate(fps):
    slow = LONG_MASKS[:: round(25 / fps)]
    assert read_array_walk(slow[: math.ceil(1.2 * fps) + 1], fps=fps, purpose="enrol")
    with pytest.raises(WalkError, match=r"it takes 1\.2 s"):
        read_array_walk(slow[: int(1.1 * fps)], fps=fps, purpose="enrol")


@pytest.mark.parametrize("width", [6, 30])
def test_scenery_that_drifts_and_flickers_is_no_walk(width):
    """A post or a tree trunk, whose ragged edges change slowly."""
    noise = gaussian_filter(np.random.default_rng(0).standard_normal((2, 60, 140)), (0, 12, 6))
    left, right = width / 2 * np.exp(0.4 * noise / noise.std())
    dx = np.arange(-80, 80)
    masks = np.pad((dx > -left[..., None]) & (dx < right[..., None]), ((0, 0), (20, 20), (0, 0)))
    with pytest.raises(WalkError) as caught:
        read_array_walk(masks)
    assert caught.value.code == ("masks_too_thin" if width < 10 else "not_walking")
