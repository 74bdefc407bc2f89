# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""TPS-RPM as one Triton kernel, in which the matrices for one pair of frames stay in registers."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gaitdef.model.features.registration import MAX_MATCH_EXPONENT, Schedule
from gaitdef.model.mask_format import HEIGHT, WIDTH


@triton.jit
def _compute_squared_distances(x, y, other_x, other_y):
    dx, dy = x[:, None] - other_x[None, :], y[:, None] - other_y[None, :]
    return dx * dx + dy * dy


@triton.jit
def _compute_matches(x, y, other_x, other_y, temperature, FLOOR: tl.constexpr):
    return tl.exp(tl.maximum(_compute_squared_distances(x, y, other_x, other_y) * (-1 / temperature), -FLOOR))


@triton.jit
def _weight_rows(matrix, vector):
    return tl.sum(matrix * vector[:, None], 0)


@triton.jit
def _select_row(matrix, k, BLOCK: tl.constexpr):
    """Select row `k` by masking, since registers cannot be indexed.

    Selecting its band of eight rows first takes one comparison for each band instead of one for each row.
    """
    bands = (tl.arange(0, BLOCK // 8) == k // 8).to(tl.float32)
    band = tl.sum(tl.reshape(matrix, (BLOCK // 8, 8, BLOCK)) * bands[:, None, None], 0)
    return tl.sum(tl.where(tl.arange(0, 8)[:, None] == k % 8, band, 0.0), 0)


@triton.jit
def _register_kernel(
    source,
    target,
    moves,
    temperatures,
    outlier,
    affine_prior,
    STAGES: tl.constexpr,
    STEPS: tl.constexpr,
    BALANCING: tl.constexpr,
    POINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    FLOOR: tl.constexpr,
):
    index = tl.arange(0, BLOCK)
    valid = index < POINTS
    valid_pair = valid[:, None] & valid[None, :]
    diagonal = index[:, None] == index[None, :]
    offset = (tl.program_id(0) * POINTS + index) * 2
    x = (tl.load(source + offset, valid, 0).to(tl.float32) - W / 2) / H
    y = (tl.load(source + offset + 1, valid, 0).to(tl.float32) - H / 2) / H
    target_x = (tl.load(target + offset, valid, 0).to(tl.float32) - W / 2) / H
    target_y = (tl.load(target + offset + 1, valid, 0).to(tl.float32) - H / 2) / H
    warped_x, warped_y, matched_x, matched_y = x, y, x, y

    for stage in range(STAGES):
        temperature = tl.load(temperatures + stage)
        smoothing = POINTS * temperature
        squared = _compute_squared_distances(x, y, x, y)
        system = squared * tl.log(tl.maximum(squared, 1e-20)) / 2
        system += affine_prior * (1 + x[:, None] * x[None, :] + y[:, None] * y[None, :])
        system = tl.where(valid_pair, system, 0.0) + tl.where(diagonal, smoothing, 0.0)
        # Invert the system with the sweep operator, one outer product for each pivot. This leaves 2I minus the inverse.
        for k in range(POINTS):
            row = _select_row(system, k, BLOCK)
            pivot = tl.sum(tl.where(index == k, row, 0.0), 0)
            row = tl.where(index == k, row - 1, row)
            system -= row[:, None] * (row / pivot)[None, :]
        residual = smoothing * (tl.where(diagonal, 2.0, 0.0) - system)

        for _ in range(STEPS):
            # Keep both the match matrix and its transpose. Column sums stay within a thread, but row sums do not.
            match = _compute_matches(warped_x, warped_y, target_x, target_y, temperature, FLOOR)
            transposed = _compute_matches(target_x, target_y, warped_x, warped_y, temperature, FLOOR)
            rows = valid.to(tl.float32)
            columns = rows
            for _ in range(BALANCING):
                columns = tl.where(valid, 1 / (_weight_rows(match, rows) + outlier), 0.0)
                rows = tl.where(valid, 1 / (_weight_rows(transposed, columns) + outlier), 0.0)
            matched_x = rows * (_weight_rows(transposed, columns * target_x) + outlier * warped_x)
            matched_y = rows * (_weight_rows(transposed, columns * target_y) + outlier * warped_y)
            warped_x = matched_x - _weight_rows(residual, matched_x - x)
            warped_y = matched_y - _weight_rows(residual, matched_y - y)

    tl.store(moves + offset, (matched_x - x) * H, valid)
    tl.store(moves + offset + 1, (matched_y - y) * H, valid)


@cache
def _get_temperatures(schedule: Schedule, device: torch.device) -> Tensor:
    return torch.tensor(schedule.temperatures, device=device)


def register_points(source: Tensor, target: Tensor, schedule: Schedule) -> Tensor:
    """As `registration.register_points`, for uint8 points on a GPU."""
    moves = torch.empty(source.shape, device=source.device)
    points = source.shape[1]
    _register_kernel[(len(source),)](
        source.contiguous(),
        target.contiguous(),
        moves,
        _get_temperatures(schedule, source.device),
        schedule.outlier,
        schedule.affine_prior,
        len(schedule.sigmas),
        schedule.steps,
        schedule.balancing,
        points,
        triton.next_power_of_2(points),
        HEIGHT,
        WIDTH,
        MAX_MATCH_EXPONENT,
        num_warps=8,
    )
    return moves
