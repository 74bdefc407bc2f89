"""TPS-RPM (Chui and Rangarajan): how each outline point moves between two frames.

This is the plain reference. `registration_cpu` and `registration_cuda` are tested against it.
"""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from gaitdef.model.config import Config
from gaitdef.model.mask_format import HEIGHT, WIDTH

MAX_MATCH_EXPONENT = 30.0  # match weights are floored at exp(-FAINTEST), to avoid slow subnormal numbers


class Schedule(Config):
    """The annealing schedule. It is stored with a model, because changing it changes the embeddings."""

    points: Annotated[int, Field(ge=8, le=128)] = 120
    sigmas: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (3.0, 1.7, 1.0)  # match widths, in pixels
    steps: PositiveInt = 3  # rounds of matching and fitting at each width
    balancing: PositiveInt = 3  # rounds of row and column normalisation in each match
    outlier: PositiveFloat = 0.02  # the weight of matching nothing
    affine_prior: PositiveFloat = 10.0  # bending weight over affine weight

    @property
    def temperatures(self) -> list[float]:
        return [2 * (sigma / HEIGHT) ** 2 for sigma in self.sigmas]


def _build_chui_schedule() -> Schedule:
    max_sigma, cooling = HEIGHT / 2, math.sqrt(0.93)
    count = int(math.log(1 / max_sigma, cooling)) + 1  # down to one pixel
    return Schedule(sigmas=tuple(max_sigma * cooling**n for n in range(count)), steps=5, affine_prior=100.0)


SCHEDULES = {"short": Schedule(), "chui": _build_chui_schedule()}


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    dx, dy = (a[:, :, None, axis] - b[:, None, :, axis] for axis in (0, 1))
    return dx * dx + dy * dy


class Spline:
    """The smoothed thin-plate spline on fixed (N, P, 2) points, factored once for many fits."""

    def __init__(self, points: Tensor, smoothing: float, affine_prior: float) -> None:
        squared = squared_distances(points, points)
        # A wide prior on the affine part makes the system positive definite.
        system = torch.xlogy(squared, squared) / 2 + affine_prior * (1 + points @ points.mT)
        system.diagonal(dim1=1, dim2=2).add_(smoothing)
        self.points, self.smoothing = points, smoothing
        self.factor = torch.linalg.cholesky_ex(system).L

    def fit(self, targets: Tensor) -> Tensor:
        """Fit the spline to `targets`, and return the points as warped by it."""
        forward = torch.linalg.solve_triangular(self.factor, targets - self.points, upper=False)
        weights: Tensor = torch.linalg.solve_triangular(self.factor.mT, forward, upper=True)
        return targets - self.smoothing * weights


def register_points(source: Tensor, target: Tensor, schedule: Schedule) -> Tensor:
    """(N, P, 2) pixel positions in two frames -> each source point's move, in pixels. Needs float32 or better."""
    centre = source.new_tensor([WIDTH / 2, HEIGHT / 2])
    source, target = (source - centre) / HEIGHT, (target - centre) / HEIGHT
    warped = matched = source
    for temperature in schedule.temperatures:
        spline = Spline(source, source.shape[1] * temperature, schedule.affine_prior)
        for _ in range(schedule.steps):
            match = squared_distances(warped, target).div_(-temperature).clamp_min_(-MAX_MATCH_EXPONENT).exp_()
            rows = torch.ones_like(source[..., :1])
            for _ in range(schedule.balancing):
                columns = (match.mT @ rows + schedule.outlier).reciprocal()
                rows = (match @ columns + schedule.outlier).reciprocal()
            # The unmatched share of each point's weight stays at its current warped position.
            matched = rows * (match @ (columns * target) + schedule.outlier * warped)
            warped = spline.fit(matched)
    return (matched - source) * HEIGHT
