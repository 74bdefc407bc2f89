import cv2
import numpy as np
import pytest
import torch
from scipy.interpolate import RBFInterpolator

from gaitdef.model.features.field import compute_displacements, rasterise_field, sample_contour_points
from gaitdef.model.features.registration import SCHEDULES, Schedule, Spline, register_points


def test_the_spline_matches_scipy():
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.5, 0.5, (120, 2))
    targets = points + rng.normal(0, 0.03, points.shape)
    for smoothing in (0.005, 0.5):
        actual = Spline(torch.tensor(points)[None], smoothing, affine_prior=1e6).fit(torch.tensor(targets)[None])
        expected = RBFInterpolator(points, targets, kernel="thin_plate_spline", smoothing=smoothing)(points)
        np.testing.assert_allclose(actual[0], expected, atol=1e-6)


@pytest.mark.parametrize("schedule", ["short", "chui"])
@pytest.mark.parametrize(("noise", "outliers"), [(0, 0), (0.3, 0), (0.3, 15)])
def test_a_known_warp_is_recovered(masks, schedule, noise, outliers):
    rng = np.random.default_rng(1)
    source = sample_contour_points(masks[5:6], 120)[0].astype(np.float32)
    x, y = source.T
    warp = np.stack([1 + 1.5 * np.sin(y / 14), 0.05 * (x - 22) - 0.6], 1)
    target = source + warp + rng.normal(0, noise, source.shape)
    target[rng.permutation(120)[:outliers]] = rng.uniform(0, (44, 64), (outliers, 2))
    pair = torch.tensor(source)[None], torch.tensor(rng.permutation(target), dtype=torch.float32)[None]
    error = np.linalg.norm(register_points(*pair, SCHEDULES[schedule])[0].numpy() - warp, axis=1)
    assert np.median(error) < 0.45 * np.median(np.linalg.norm(warp, axis=1))


def test_chuis_schedule_cools_from_half_the_height_to_a_pixel():
    chui = SCHEDULES["chui"]
    assert chui.temperatures[:2] == pytest.approx([0.5, 0.5 * 0.93])
    assert 1 <= chui.sigmas[-1] < 1.04
    assert len(chui.sigmas) * chui.steps > 400


@pytest.mark.parametrize("schedule", [Schedule(), Schedule(points=50, sigmas=(6, 1), steps=2, affine_prior=100)])
def test_each_device_kernel_matches_the_reference(masks, device, schedule):
    frames = masks[:12].copy()
    frames[4], frames[8] = 0, 1  # coincident points, and a rectangle
    points = torch.from_numpy(sample_contour_points(frames, schedule.points))
    expected = register_points(points[:-1].double(), points[1:].double(), schedule)
    actual = compute_displacements(points[:-1].to(device), points[1:].to(device), schedule)
    np.testing.assert_allclose(actual.cpu(), expected, atol=0.03)
    assert (actual.cpu() - expected).abs().median() < 1e-3


@pytest.mark.parametrize("noise", [0, 0.02, 0.5, 0.97, 1])
def test_contours_match_opencv(masks, noise):
    rng = np.random.default_rng(2)
    frames = masks[:10] ^ (rng.random((10, 64, 44)) < noise)
    frames[3] = frames[6] = 0
    frames[6, 63, 43] = 1
    for frame, points in zip(frames, sample_contour_points(frames, 80), strict=True):
        outlines = cv2.findContours(frame, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        chain = np.concatenate([outline for outline in outlines if len(outline) >= 8] or outlines or [[[(22, 32)]]])[
            :, 0
        ]
        np.testing.assert_array_equal(points, chain[np.arange(80) * len(chain) // 80])


def test_the_field_averages_clamps_and_ignores_points_out_of_bounds():
    points = torch.tensor([[[[3, 5], [3, 5], [0, 0], [44, 2]]]])
    moves = torch.tensor([[[[1.0, 2], [3, 0], [20, -20], [7, 7]]]])
    field = rasterise_field(points, moves)[0, 0]
    assert field[5, 3].tolist() == [2, 1]
    assert field[0, 0].tolist() == [8, -8]
    assert field.count_nonzero() == 4
