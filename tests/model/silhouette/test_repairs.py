"""Faulty frames are repaired or dropped and counted, and timing is preserved. All walkers are synthetic."""

import numpy as np
import pytest

from gaitdef.model.silhouette.reading import convert_masks_to_walk, read_array_walk
from gaitdef.training.data.degradations import resample_masks
from harness import formats
from harness.formats import generate_masks, read_walk

MASKS = generate_masks(frames=80)
CLEAN = convert_masks_to_walk(MASKS).clip().masks


def test_specks_and_distant_blobs_are_removed_and_counted():
    masks = MASKS.copy()
    masks[::2, 3:6, 5:8] = masks[::2, 230:, 340:] = masks[::2, 2:14, 310:350] = 255
    walk = read_array_walk(masks)
    assert np.array_equal(walk.clip().masks, CLEAN)
    assert (walk.repaired, walk.frames_dropped) == ({"specks": 40}, 0)


def test_a_pole_is_neither_a_body_part_nor_a_second_person():
    masks = generate_masks(frames=40, view=0.0)
    beside_poles = masks.copy()
    beside_poles[:, 20:120, 215:220] = beside_poles[:, 60:200, 300:306] = 255
    assert read_array_walk(beside_poles).digest() == convert_masks_to_walk(masks).digest()


def test_every_piece_of_a_broken_body_is_kept():
    masks = MASKS.copy()
    masks[:, 110:113] = masks[:, 140:143] = 0
    pieces = read_array_walk(masks).clip().masks
    assert (pieces & CLEAN).sum() / (pieces | CLEAN).sum() > 0.85


def test_a_short_gap_is_filled_from_its_neighbours():
    parts = formats.encode_frames(MASKS)
    walk = read_walk(parts[:30] + parts[32:])
    clip = walk.clip()
    assert np.array_equal(np.delete(clip.masks, [30, 31], 0), np.delete(CLEAN, [30, 31], 0))
    assert (clip.masks != CLEAN).sum() < (CLEAN[[29, 32]] != CLEAN[30:32]).sum()  # nearer than repeats would be
    assert clip.joined.all()
    assert walk.repaired == {"short_gaps": 1}


def test_nothing_is_joined_across_a_long_gap():
    masks = MASKS.copy()
    masks[30:50] = 0
    walk = read_array_walk(masks)
    assert np.flatnonzero(~walk.clip().joined).tolist() == [29]
    assert (walk.frames_used, walk.dropped, walk.repaired) == (60, {"blank": 20}, {"long_gaps": 1})


@pytest.mark.parametrize("pack", [list, formats.encode_zip, formats.encode_tar])
def test_dropping_unreadable_frames_preserves_frame_indices(pack):
    parts = formats.encode_frames(MASKS)
    flipped = bytearray(parts[30][1])
    flipped[len(flipped) // 2] ^= 4
    for index, data in ((10, b""), (20, parts[20][1][:200]), (30, bytes(flipped))):
        parts[index] = (parts[index][0], data)
    walk = read_walk(pack(parts))
    assert walk.dropped == {"unreadable": 3}
    assert np.array_equal(walk.clip().masks[31:], CLEAN[31:])


def test_short_runs_between_long_gaps_are_dropped():
    masks = MASKS.copy()
    masks[2:20] = 0
    assert read_array_walk(masks).dropped == {"blank": 18, "stray": 2}


def test_a_thumbnail_beside_the_masks_is_skipped():
    thumbnail = formats.encode_image(np.tile(np.arange(256, dtype=np.uint8), (90, 1)), "JPEG")
    assert np.array_equal(read_walk([("cover.jpg", thumbnail), *formats.encode_frames(MASKS)]).clip().masks, CLEAN)


def test_frames_cut_by_the_edge_are_dropped():
    masks = MASKS[:, :, 90:270]
    touching = masks[:, :, [0, -1]].any((1, 2)) | (masks.sum((1, 2)) < MASKS.sum((1, 2)))
    walk = read_array_walk(masks)
    assert walk.dropped["cut_by_edge"] > 15
    assert np.array_equal(walk.clip().masks, CLEAN[~touching])


def test_frames_that_lose_half_the_body_or_gain_a_passer_by_are_dropped():
    masks = MASKS.copy()
    masks[20:22, 140:] = 0
    masks[70:73] |= MASKS[5:8]
    assert read_array_walk(masks).dropped == {"second_figure": 3, "broken": 2}


def test_a_slow_camera_is_resampled_from_its_rate_or_timestamps():
    interpolated = convert_masks_to_walk(MASKS[::2], fps=12.5).clip().masks
    assert len(interpolated) == 79 and np.array_equal(interpolated[::2], CLEAN[::2])
    for timing in ({"fps": 12.5}, {"timestamps": (1.7e9 + np.arange(40) * 0.08).tolist()}):
        assert np.array_equal(read_array_walk(MASKS[::2], **timing).clip().masks, interpolated)


def test_a_file_keeps_its_rate_unless_fps_is_given():
    assert len(read_walk(formats.encode_pages(MASKS[::2], "GIF", duration=80)).clip().masks) == 79
    assert read_walk(formats.encode_json({"fps": 30, "masks": formats.encode_run_lengths(MASKS)})).fps == 30
    assert np.array_equal(read_walk(formats.encode_pages(MASKS, "GIF", duration=100), fps=25).clip().masks, CLEAN)


@pytest.mark.parametrize("view", [0, 36, 90])
@pytest.mark.parametrize("fps", [30, 50, 60])
def test_frames_repeated_past_25_fps_are_detected_without_fps(view, fps):
    masks = generate_masks(frames=80, view=view)
    walk = read_array_walk(resample_masks(masks, fps))
    assert np.array_equal(walk.clip().masks, convert_masks_to_walk(masks).clip().masks)
    assert walk.dropped == {"repeated": 80 * fps // 25 - 80}


@pytest.mark.parametrize("view", [0, 90])
def test_a_slow_camera_padded_to_25_fps_keeps_its_length(view):
    walk = read_array_walk(generate_masks(frames=80, view=view)[::2].repeat(2, 0))
    assert (walk.frames_used, len(walk.clip().masks)) == (40, 79)
