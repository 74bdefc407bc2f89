# mypy: disable-error-code="untyped-decorator"
"""TPS-RPM as a Numba kernel, in which the matrices for one pair of frames stay in the CPU cache."""

import subprocess
import sys
from pathlib import Path
from threading import Thread

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from gaitdef.model.features.registration import MAX_MATCH_EXPONENT, Schedule
from gaitdef.model.kernels import kernel_helper, launch_kernel, parallel_kernel
from gaitdef.model.mask_format import HEIGHT, WIDTH

Floats = NDArray[np.float32]
Settings = tuple[int, int, np.float32, np.float32]
f32 = np.float32
# Rows are padded to a multiple of this many floats, so that no unrolled SIMD loop ends with a scalar remainder.
_ROW_ALIGNMENT = 64
_PADDING_COORDINATE = 100  # so far outside the frame that a padding point matches nothing

# Points have integer coordinates, so the spline's r^2 log r can be looked up by squared distance.
_squared = np.arange(HEIGHT**2 + WIDTH**2) / HEIGHT**2
RADIAL = (_squared * np.log(np.maximum(_squared, 1e-20)) / 2).astype(f32)


@kernel_helper
def _approximate_negative_exp(x: np.float32) -> np.float32:
    """Approximate exp(-x) by a Taylor series for exp(-x / 64), squared six times. Unlike libm's exp, it vectorises."""
    t = min(x, f32(MAX_MATCH_EXPONENT)) * f32(-1 / 64)
    y = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * (f32(1 / 6) + t * (f32(1 / 24) + t * f32(1 / 120)))))
    for _ in range(6):
        y *= y
    return y


@kernel_helper
def _dot_product(a: Floats, b: Floats) -> np.float32:
    total = f32(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@kernel_helper
def _add_scaled(accumulator: Floats, scale: np.float32, row: Floats) -> None:
    for j in range(len(accumulator)):
        accumulator[j] += scale * row[j]


@kernel_helper
def _factor_cholesky(system: Floats, smoothing: np.float32, upper: Floats, sums: Floats) -> None:
    """Write the Cholesky factor of `system` + `smoothing` * I to `upper`."""
    for i in range(len(upper)):
        start = i & -_ROW_ALIGNMENT
        row = sums[start:]
        for j in range(len(sums)):  # assigning to a slice takes seconds to compile
            sums[j] = system[i, j]
        sums[i] += smoothing
        for k in range(0, i & ~3, 4):
            a, b, c, d = upper[k, start:], upper[k + 1, start:], upper[k + 2, start:], upper[k + 3, start:]
            wa, wb, wc, wd = upper[k, i], upper[k + 1, i], upper[k + 2, i], upper[k + 3, i]
            for j in range(len(row)):
                row[j] -= wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
        for k in range(i & ~3, i):
            _add_scaled(sums, -upper[k, i], upper[k])
        scale = f32(1) / np.sqrt(sums[i])
        for j in range(len(sums)):
            upper[i, j] = sums[j] * scale if j >= i else f32(0)


@kernel_helper
def _solve_cholesky(upper: Floats, values: Floats, scratch: Floats) -> None:
    """Solve in place for both rows of `values`. Substitution is latency-bound, so the second row costs little."""
    for i in range(len(upper)):
        x, y = values[0, i] / upper[i, i], values[1, i] / upper[i, i]
        scratch[0, i], scratch[1, i] = x, y
        _add_scaled(values[0], -x, upper[i])
        _add_scaled(values[1], -y, upper[i])
    for j in range(values.shape[1]):
        values[0, j] = values[1, j] = 0
    for i in range(len(upper) - 1, -1, -1):
        x, y = scratch[0, i], scratch[1, i]
        for j in range(values.shape[1]):
            x, y = x - upper[i, j] * values[0, j], y - upper[i, j] * values[1, j]
        values[0, i], values[1, i] = x / upper[i, i], y / upper[i, i]


@kernel_helper
def _match_points(
    points: Floats, target: Floats, match: Floats, scratch: Floats, temperature: np.float32, settings: Settings
) -> None:
    """Move each of the (2, P) `points` to the weighted mean of its soft matches in `target`."""
    _, balancing, outlier, _ = settings
    sums, columns, target_x, target_y = scratch[0], scratch[1], target[0], target[1]
    inverse_temperature = f32(1) / temperature
    for j in range(len(sums)):
        sums[j] = outlier
    for i in range(len(match)):
        x, y, row = points[0, i], points[1, i], match[i]
        for j in range(len(row)):
            dx, dy = x - target_x[j], y - target_y[j]
            row[j] = _approximate_negative_exp((dx * dx + dy * dy) * inverse_temperature)
        _add_scaled(sums, f32(1), row)
    for remaining_rounds in range(balancing - 1, -1, -1):
        for j in range(len(sums)):
            columns[j], sums[j] = f32(1) / sums[j], outlier
        for i in range(len(match) if remaining_rounds else 0):
            _add_scaled(sums, f32(1) / (_dot_product(match[i], columns) + outlier), match[i])
    for i in range(len(match)):  # the unmatched share of each point's weight stays at its position
        total, x, y = outlier, outlier * points[0, i], outlier * points[1, i]
        for j in range(len(columns)):
            weight = match[i, j] * columns[j]
            total, x, y = total + weight, x + weight * target_x[j], y + weight * target_y[j]
        points[0, i], points[1, i] = x / total, y / total


@kernel_helper
def _register_pair(
    source_points: NDArray[np.uint8],
    target_points: NDArray[np.uint8],
    moves: Floats,
    temperatures: Floats,
    settings: Settings,
) -> None:
    steps, _, _, affine_prior = settings
    count = len(source_points)
    row_length = (count + _ROW_ALIGNMENT - 1) & -_ROW_ALIGNMENT
    matrices, vectors = np.zeros((3, count, row_length), f32), np.zeros((5, 2, row_length), f32)
    system, upper, match = matrices[0], matrices[1], matrices[2]
    source, target, points, weights, scratch = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    for axis in range(2):
        centre = (HEIGHT if axis else WIDTH) / 2
        for i in range(count):
            source[axis, i] = points[axis, i] = (source_points[i, axis] - centre) / HEIGHT
            target[axis, i] = (target_points[i, axis] - centre) / HEIGHT
        for i in range(count, row_length):
            target[axis, i] = _PADDING_COORDINATE
    for i in range(count):
        for j in range(i, count):
            offset_x = np.int64(source_points[i, 0]) - source_points[j, 0]
            offset_y = np.int64(source_points[i, 1]) - source_points[j, 1]
            affine = f32(1) + source[0, i] * source[0, j] + source[1, i] * source[1, j]
            system[i, j] = RADIAL[np.uint64(offset_x * offset_x + offset_y * offset_y)] + affine_prior * affine

    smoothing = f32(0)
    for step in range(steps * len(temperatures)):
        if step:  # replace the previous matches by their spline fit
            for i in range(count):
                weights[0, i], weights[1, i] = points[0, i] - source[0, i], points[1, i] - source[1, i]
            _solve_cholesky(upper, weights, scratch)
            _add_scaled(points[0], -smoothing, weights[0])
            _add_scaled(points[1], -smoothing, weights[1])
        temperature = temperatures[step // steps]
        if step % steps == 0:
            smoothing = f32(count) * temperature
            _factor_cholesky(system, smoothing, upper, scratch[0])
        _match_points(points, target, match, scratch, temperature, settings)
    for i in range(count):
        for axis in range(2):
            moves[i, axis] = (points[axis, i] - source[axis, i]) * HEIGHT


@parallel_kernel
def _register_pairs(
    sources: NDArray[np.uint8], targets: NDArray[np.uint8], moves: Floats, temperatures: Floats, settings: Settings
) -> None:
    for pair in prange(len(sources)):
        _register_pair(sources[pair], targets[pair], moves[pair], temperatures, settings)


def register_points(source: Tensor, target: Tensor, schedule: Schedule) -> Tensor:
    """As `registration.register_points`, for uint8 points inside the frame, on as many threads as torch uses."""
    moves = torch.empty(source.shape)
    arrays = (tensor.contiguous().numpy() for tensor in (source, target, moves))
    settings = schedule.steps, schedule.balancing, f32(schedule.outlier), f32(schedule.affine_prior)
    launch_kernel(_register_pairs, *arrays, np.array(schedule.temperatures, f32), settings)
    return moves


def start_compilation() -> None:
    """If the kernel is not in Numba's cache, compile it in another process while this one compiles the other kernels.

    Numba compiles one function at a time in each process, and this kernel is a third of a first start.
    """
    if not any(Path(_register_pairs.stats.cache_path).glob("*._register_pairs-*.nbi")):
        command = [sys.executable, "-P", "-c", f"from {__name__} import _compile_kernel; _compile_kernel()"]
        Thread(target=subprocess.run, args=[command], daemon=True).start()


def _compile_kernel() -> None:
    points = torch.zeros(1, Schedule().points, 2, dtype=torch.uint8)
    register_points(points, points, Schedule())
