# mypy: disable-error-code="untyped-decorator"
"""Convolution by Winograd's F(4, 3), which halves the multiplications for each axis on which a kernel has three taps.

Float32 convolution on a CPU is limited by multiplications, and PyTorch has no Winograd kernel for it. Each tile of six
inputs is transformed into six *points*, the points are multiplied by the transformed kernel, and the six products are
transformed into four outputs (Lavin and Gray, 2016). `Block` is the reference implementation.
"""

import math
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from numpy.typing import NDArray
from torch import Tensor, nn

from gaitdef.model.kernels import kernel_helper, launch_kernel, parallel_kernel
from gaitdef.model.network.layers import LEAK, Block, ConvUnit, GaitDef

Floats = NDArray[np.float32]
f32 = np.float32

# The transforms for the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = np.array(
    [
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ],
    np.float32,
)
_KERNEL_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # in 24ths
_SUPPORTED_KERNEL_SIZES = {(3, 3, 3), (1, 3, 3), (3, 1, 1)}  # the kernels that `WinogradUnit` can run
_MIN_INPUT_CHANNELS = 16  # input channels; a unit with fewer keeps PyTorch's own convolution


# The transforms along one axis, on slices of channels. A loop is vectorised only if it has few outputs that may overlap
# its input, so each writes at most three. Indices are unsigned, since the check for a negative one also prevents that.


@kernel_helper
def _transform_inputs(source: Floats, start: int, stride: int, outputs: tuple[Floats, ...]) -> None:
    """Apply `_INPUT_TRANSFORM` to the six slices of the flat `source` that begin at `start`, `stride` apart."""
    offset, step = np.uint64(start), np.uint64(stride)
    out0, out1, out2, out3, out4, out5 = outputs
    for i in range(np.uint64(len(out0))):
        j = offset + i + step + step
        a, b, c, d, e = source[offset + i], source[j - step], source[j], source[j + step], source[j + step + step]
        even, odd = e - f32(4) * c, d - f32(4) * b
        out0[i], out1[i], out2[i] = f32(4) * a - f32(5) * c + e, even + odd, even - odd
    offset += step
    for i in range(np.uint64(len(out0))):
        j = offset + i + step + step
        b, c, d, e, f = source[offset + i], source[j - step], source[j], source[j + step], source[j + step + step]
        even, odd = e - c, f32(2) * (d - b)
        out3[i], out4[i], out5[i] = even + odd, even - odd, f32(4) * b - f32(5) * d + f


@kernel_helper
def _transform_products(source: Floats, start: int, stride: int, outputs: tuple[Floats, ...]) -> None:
    """Turn six slices of products, given as for `_transform_inputs`, into four slices of outputs."""
    offset, step = np.uint64(start), np.uint64(stride)
    out0, out1, out2, out3 = outputs
    for i in range(np.uint64(len(out0))):
        j = offset + i + step + step
        a, b, c, d, e = source[offset + i], source[j - step], source[j], source[j + step], source[j + step + step]
        out0[i], out2[i] = a + (b + c) + (d + e), (b + c) + f32(4) * (d + e)
    offset += step
    for i in range(np.uint64(len(out0))):
        j = offset + i + step + step
        b, c, d, e, f = source[offset + i], source[j - step], source[j], source[j + step], source[j + step + step]
        out1[i], out3[i] = (b - c) + f32(2) * (d - e), (b - c) + f32(8) * (d - e) + f


@kernel_helper
def _sum_steps(output: Floats, weights: Floats, x: Floats, row: int) -> None:
    """Write to `output` the weighted sum over steps of one row of the (T, H, W * C) `x`. Most weights are zero."""
    for i in range(len(output)):
        output[i] = 0
    for step in range(len(weights)):
        if weights[step] != 0:
            weight, source = weights[step], x[step, row]
            for i in range(len(output)):
                output[i] += weight * source[i]


@parallel_kernel
def _combine_steps(x: Floats, weights: Floats, y: Floats) -> None:
    """(T, H, W * C) -> (N, H, W * C): the sums of steps that the (N, T) `weights` give."""
    for frame in prange(len(y)):
        for row in range(x.shape[1]):
            _sum_steps(y[frame, row], weights[frame], x, row)


@parallel_kernel
def _transform_to_points(x: Floats, weights: Floats, points: Floats) -> None:
    """`_combine_steps`, and then transform each tile of pixels, giving (pair, 6, 6, N, tiles down, tiles across, C)."""
    height, row_length = x.shape[1:]
    frames, tile_rows, tile_columns, channels = points.shape[3:]
    padded = (4 * tile_columns + 2) * channels
    for job in prange(len(points) * frames * tile_rows):
        part, frame, tile = job // (frames * tile_rows), job // tile_rows % frames, job % tile_rows
        rows, mixed = np.zeros(6 * padded, f32), np.empty((6, padded), f32)
        for row in range(max(4 * tile - 1, 0), min(4 * tile + 5, height)):
            _sum_steps(rows[(row + 1 - 4 * tile) * padded + channels :][:row_length], weights[part, frame], x, row)
        _transform_inputs(rows, 0, padded, (mixed[0], mixed[1], mixed[2], mixed[3], mixed[4], mixed[5]))
        for u in range(6):
            out = points[part, u].reshape(6, -1, channels)
            for column in range(tile_columns):
                k = (frame * tile_rows + tile) * tile_columns + column
                slices = out[0, k], out[1, k], out[2, k], out[3, k], out[4, k], out[5, k]
                _transform_inputs(mixed[u], 4 * column * channels, channels, slices)


@parallel_kernel
def _transform_to_pixels(products: Floats, y: Floats) -> None:
    """(pair, 6, 6, N, tiles down, tiles across, C) -> (pair, N, H, W * C), where H is padded to whole tiles."""
    frames, tile_rows, tile_columns, channels = products.shape[3:]
    plane, padded = frames * tile_rows * tile_columns * channels, 4 * tile_columns * channels
    for job in prange(len(y) * frames * tile_rows):
        part, frame, tile = job // (frames * tile_rows), job // tile_rows % frames, job % tile_rows
        flat, rows = products[part].reshape(-1), np.empty((24 * tile_columns, channels), f32)
        for u in range(6):
            for column in range(tile_columns):
                start = 6 * u * plane + ((frame * tile_rows + tile) * tile_columns + column) * channels
                k = 4 * (u * tile_columns + column)
                _transform_products(flat, start, plane, (rows[k], rows[k + 1], rows[k + 2], rows[k + 3]))
        out = y[part, frame, 4 * tile :]
        _transform_products(rows.reshape(-1), 0, padded, (out[0], out[1], out[2], out[3]))


@parallel_kernel
def _transform_to_steps(products: Floats, bias: Floats, y: Floats, add: bool) -> None:
    """(points in time, tiles in time, H, W * C) -> (T, H, W * C), with the (W * C,) bias and LeakyReLU.

    Four points in time are a tile's steps as they are. The result is added to `y`, or else replaces it.
    """
    steps, height, row_length = y.shape
    flat, has_transform = products.reshape(-1), len(products) == 6
    for row in prange(height):
        tile_sums = np.empty((4, row_length), f32)
        for step in range(steps):
            if has_transform and step % 4 == 0:
                start = (step // 4 * products.shape[2] + row) * row_length
                slices = tile_sums[0], tile_sums[1], tile_sums[2], tile_sums[3]
                _transform_products(flat, start, len(flat) // 6, slices)
            sums, output = tile_sums[step % 4] if has_transform else products[step % 4, step // 4, row], y[step, row]
            for i in range(row_length):
                value = sums[i] + bias[i]
                value = max(value, f32(LEAK) * value)
                output[i] = output[i] + value if add else value


class ScratchBuffer:
    """A reusable buffer for a layer's intermediate tensors. Allocating them each time would fragment the heap."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)

    def take(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        """A tensor of each shape, valid until the next call."""
        sizes = [math.prod(shape) for shape in shapes]
        if len(self._buffer) < sum(sizes):
            self._buffer = torch.empty(2 * sum(sizes))  # over-allocate to grow rarely; untouched pages cost no memory
        return [part.view(shape) for part, shape in zip(self._buffer[: sum(sizes)].split(sizes), shapes, strict=True)]


class WinogradUnit(nn.Module):
    """Replaces a folded `ConvUnit`, for a batch of one timeline. Units that never run at once may share a `scratch`."""

    def __init__(self, unit: ConvUnit, scratch: ScratchBuffer) -> None:
        super().__init__()
        self.scratch, self.is_spatial = scratch, unit.main.kernel_size[1] == 3
        kernel_transform = torch.tensor(_KERNEL_TRANSFORM) / 24
        in_time, in_space = (kernel_transform if size == 3 else torch.ones(1, 1) for size in unit.main.kernel_size[:2])
        kernels = torch.einsum("pt,ur,vc,oitrc->puvio", in_time, in_space, in_space, unit.main.weight)
        if len(kernels) == 6:
            self.time_in = _INPUT_TRANSFORM
            self.kernels = kernels.reshape(3, -1, *kernels.shape[-2:]).contiguous()
        else:  # with one tap in time, each of a tile's four steps is a point as it is
            self.time_in = np.eye(4, 6, 1, f32)
            self.kernels = kernels.flatten(0, 2).repeat(2, 1, 1).expand(2, -1, -1, -1)
        self.bias = torch.zeros(unit.main.out_channels) if unit.main.bias is None else unit.main.bias.detach()

    def forward(self, x: Tensor, step_matrix: Tensor, accumulator: Tensor | None = None) -> Tensor:
        """Combine the steps of `x` by the (T, T) `step_matrix`, convolve, and add the result to `accumulator`."""
        (_, steps, height, width, inputs), outputs = x.shape, len(self.bias)
        frames, tiles = -(-steps // 4), (-(-height // 4), -(-width // 4))
        windows = F.pad(step_matrix, (0, 0, 1, 4 * frames + 1 - steps)).unfold(0, 6, 4).numpy()
        weights = np.einsum("pw,ntw->pnt", self.time_in, windows, order="C")
        grid = (2, 6, 6, frames, *tiles) if self.is_spatial else (2 * frames, height, width)
        row_count = 4 * tiles[0] if self.is_spatial else height
        points, products, pixels = self.scratch.take(
            (*grid, inputs), (*grid, outputs), (len(weights), frames, row_count, width * outputs)
        )
        flat = x.contiguous().flatten(3)[0].numpy()
        # Take a pair of points in time at once. That fits the cache, and on two cores each works on its own data.
        for pair, kernel in enumerate(self.kernels):
            pair_weights, result = weights[2 * pair : 2 * pair + 2], pixels[2 * pair : 2 * pair + 2]
            if self.is_spatial:
                launch_kernel(_transform_to_points, flat, pair_weights, points.numpy())
                torch.bmm(points.view(72, -1, inputs), kernel, out=products.view(72, -1, outputs))
                launch_kernel(_transform_to_pixels, products.numpy(), result.numpy())
            else:
                launch_kernel(_combine_steps, flat, pair_weights.reshape(-1, steps), points.flatten(2).numpy())
                torch.bmm(points.view(2, -1, inputs), kernel, out=result.view(2, -1, outputs))
        y, bias = (
            torch.empty(1, steps, height, width, outputs) if accumulator is None else accumulator,
            self.bias.repeat(width),
        )
        launch_kernel(
            _transform_to_steps, pixels.numpy(), bias.numpy(), y.view(steps, height, -1).numpy(), accumulator is y
        )
        return y


class WinogradBlock(Block):
    """Replaces a folded `Block`. Differences and means of steps are computed within the transform along time."""

    def __init__(self, block: Block, scratch: ScratchBuffer) -> None:
        nn.ModuleDict.__init__(self, dict(block.items()))
        self.groups = block.groups
        for name, unit in block.items():
            if (
                isinstance(unit, ConvUnit)
                and unit.main.kernel_size in _SUPPORTED_KERNEL_SIZES
                and unit.main.in_channels >= _MIN_INPUT_CHANNELS
            ):
                self[name] = WinogradUnit(unit, scratch)

    def forward(self, x: Tensor, valid: Tensor) -> list[Tensor]:
        steps = x.shape[1]
        # Applying a linear map to the identity gives its matrix.
        matrices = self.inputs(torch.eye(steps).view(1, steps, 1, 1, steps), valid)

        def add(accumulator: Tensor | None, name: str) -> Tensor:
            unit, step_matrix = self[name], matrices[name].view(steps, steps)
            if isinstance(unit, WinogradUnit):
                y: Tensor = unit(x, step_matrix, accumulator)
                return y
            y = unit((step_matrix @ x.flatten(2)).view(x.shape))
            return y if accumulator is None else accumulator.add_(y)

        return [reduce(add, names[1:], add(None, names[0])) for names in self.groups]


def use_winograd(net: GaitDef) -> None:
    """Swap in Winograd's convolution wherever it is faster. The network must be folded, in float32 and on the CPU."""
    scratch = ScratchBuffer()
    for stream in net.streams:
        stream.blocks = nn.ModuleList(
            WinogradBlock(block, scratch) for block in stream.blocks if isinstance(block, Block)
        )
