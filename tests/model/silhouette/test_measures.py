"""What is measured on masks and not learned: profiles and cadence. The walkers are synthetic."""

import numpy as np
import pytest
import torch

from gaitdef.model import synthetic
from gaitdef.model.embedder import Embedder
from gaitdef.model.features.descriptors import encode_cadence_strip, estimate_stride_frames, measure_rows
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.model.silhouette.walk import Clip


def test_a_rows_measures_are_those_of_its_pixels():
    rows = np.random.default_rng(0).random((50, 44)) < np.linspace(0, 1, 50)[:, None] ** 3
    assert not rows[0].any() and rows[-1].all()
    for row, actual in zip(rows, measure_rows(torch.from_numpy(rows)), strict=True):
        columns = np.flatnonzero(row) - 21.5
        expected = (
            [columns[0], columns[-1], columns.mean(), len(columns), (np.diff(columns) - 1).sum()]
            if len(columns)
            else [0] * 5
        )
        assert actual.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("person", range(4))
def test_the_stride_matches_the_walkers_cycle(person):
    masks = convert_masks_to_walk(synthetic.render_walk(person, frames=60)).clip().masks
    for walk in (masks, masks[..., ::-1], masks[:40]):
        assert estimate_stride_frames(walk) == pytest.approx(synthetic.Walker.from_seed(person).cycle, rel=0.03)


def test_a_walk_that_is_short_or_still_has_no_stride(masks):
    assert [estimate_stride_frames(walk) for walk in (masks[:4], masks[:20], masks[[0] * 60])] == [None] * 3


def test_strip_distance_grows_with_stride_difference_and_saturates():
    reference, *strips = (encode_cadence_strip(stride, 64) for stride in (22, 22.4, 23, 25, 30, 35))
    distances = [float(np.linalg.norm(reference - strip)) for strip in strips]
    assert distances == sorted(distances) and distances[0] < 0.25 and 1.4 < distances[-1] <= 2**0.5 + 1e-6
    assert np.linalg.norm(reference - encode_cadence_strip(None, 64)) == pytest.approx(1)


def test_cadence_adds_one_strip_and_changes_no_other(build_narrow_network, masks):
    embeddings = []
    for cadence in (0, 2):
        embedder = Embedder(build_narrow_network("profile", cadence=cadence), "cpu")
        embeddings.append(embedder.embed([embedder.prepare(Clip.of(masks[:frames])) for frames in (60, 10)]))
        assert embeddings[-1].shape == (2, *embedder.shape) and embeddings[-1].dtype == np.float32
    np.testing.assert_array_equal(embeddings[1][:, :-1], embeddings[0])
    np.testing.assert_allclose(
        embeddings[1][:, -1], [2 * encode_cadence_strip(estimate_stride_frames(masks[:60]), 64), np.zeros(64)]
    )
