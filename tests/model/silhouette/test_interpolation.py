"""Interpolating the frames that a slow camera missed, and twins. The walker is synthetic."""

import numpy as np
import pytest

from gaitdef.model import synthetic
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.silhouette.transforms import build_perturbed_walks
from gaitdef.model.silhouette.walk import Walk, compute_frame_indices

FULL = convert_masks_to_walk(synthetic.render_walk(3, frames=61))


@pytest.mark.parametrize("step", [2, 3, 5])
def test_interpolated_frames_are_more_accurate_than_repeats(step):
    expected, interpolated = FULL.clip().masks, Walk(FULL.masks[::step], FULL.frames[::step], 25).clip().masks
    repeated = expected[(np.arange(61) / step).round().astype(int) * step]
    assert np.array_equal(interpolated[::step], expected[::step])
    assert (interpolated != expected).sum() < (repeated != expected).sum()
    assert (interpolated[1:] != interpolated[:-1]).any((1, 2)).all()


@pytest.mark.parametrize("fps", [25, 30, 50, 60])
def test_25_fps_or_more_needs_no_interpolation(fps):
    assert not (compute_frame_indices(np.arange(100) * 25 / fps) % 1).any()


def test_uneven_frames_are_indexed_by_their_timestamps():
    assert compute_frame_indices(np.array([0, 1, 5, 7.0])).tolist() == [0, 1, 1.25, 1.5, 1.75, 2, 2.5, 3]


def test_twins_have_opposite_builds_and_the_same_movement():
    masks = FULL.clip().masks
    first, second = (twin.sum(2).mean(0) - masks.sum(2).mean(0) for twin in build_perturbed_walks(masks))
    assert np.corrcoef(first, second)[0, 1] < -0.5
    assert all(0 < (twin != masks).sum() < 0.2 * masks.sum() for twin in build_perturbed_walks(masks))
