# mypy: disable-error-code="untyped-decorator"
"""The contour deformation field: outline points, and each one's displacement, stored at its pixel."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitdef.model.features.registration import Schedule
from gaitdef.model.kernels import kernel, kernel_helper
from gaitdef.model.mask_format import HEIGHT, WIDTH

MAX_DISPLACEMENT = 8.0  # pixels; anything longer is a failed match

MIN_CONTOUR_LENGTH = 8  # outlines with fewer pixels are specks or pinholes

# The row stride of the flattened frame, which has a blank border. It is a multiple of 8, so that `_scan_contours` can
# read whole 64-bit words.
_ROW_STRIDE = WIDTH + 4
_NEIGHBOUR_OFFSETS = np.array(
    [1, 1 - _ROW_STRIDE, -_ROW_STRIDE, -1 - _ROW_STRIDE, -1, _ROW_STRIDE - 1, _ROW_STRIDE, _ROW_STRIDE + 1]
)  # anticlockwise from east
_WEST = 4
# The states of a body pixel: not yet traced, traced, and traced with background directly to its east.
_UNTRACED, _TRACED, _CLOSED = 1, 2, -1


def compute_displacements(source: Tensor, target: Tensor, schedule: Schedule) -> Tensor:
    """Register (N, P, 2) uint8 points with the kernel for their device."""
    if source.is_cuda:
        from gaitdef.model.features import registration_cuda

        return registration_cuda.register_points(source, target, schedule)
    from gaitdef.model.features import registration_cpu

    return registration_cpu.register_points(source, target, schedule)


def rasterise_field(points: Tensor, displacements: Tensor) -> Tensor:
    """(B, T, P, 2) points and their moves -> (B, T, 64, 44, 2). Points that share a pixel are averaged."""
    x, y = points.float().round().long().unbind(-1)
    inside = (x >= 0) & (x < WIDTH) & (y >= 0) & (y < HEIGHT)
    pixel = torch.where(inside, y * WIDTH + x, 0)
    point_counts = displacements.new_zeros(*pixel.shape[:2], HEIGHT * WIDTH).scatter_add_(
        2, pixel, inside.to(displacements.dtype)
    )
    contributions = (
        displacements.clamp(-MAX_DISPLACEMENT, MAX_DISPLACEMENT)
        * (inside / point_counts.gather(2, pixel).clamp_min(1))[..., None]
    )
    field = displacements.new_zeros(*point_counts.shape, 2).scatter_add_(
        2, pixel[..., None].expand_as(contributions), contributions
    )
    return torch.unflatten(field, 2, (HEIGHT, WIDTH))


# Points at equal steps along each silhouette's outline, by border following (Suzuki and Abe, 1985).
# The weights were trained on OpenCV's order of points, so this is tested against OpenCV. Unlike OpenCV, it creates no
# Python object for each outline, so it can run on many threads at once without the GIL.


@kernel_helper
def _follow_border(image: NDArray[np.int8], start: int, outside: int, chain: NDArray[np.int16], end: int) -> int:
    """Append the outline through `start` to `chain` at index `end`, and return the new end.

    `outside` is the direction, as an index into `_NEIGHBOUR_OFFSETS`, of a background pixel next to `start`.
    """
    back_direction = (outside - 1) & 7
    while back_direction != outside and not image[start + _NEIGHBOUR_OFFSETS[back_direction]]:
        back_direction = (back_direction - 1) & 7
    if back_direction == outside:
        image[start], chain[end] = _CLOSED, start
        return end + 1
    current, last = start, start + _NEIGHBOUR_OFFSETS[back_direction]
    while True:
        next_direction = back_direction + 1
        while not image[np.uint64(current + _NEIGHBOUR_OFFSETS[next_direction & 7])]:
            next_direction += 1
        if next_direction > 8:
            image[current] = _CLOSED
        elif image[current] == _UNTRACED:
            image[current] = _TRACED
        chain[end] = current
        end += 1
        if current == last and current + _NEIGHBOUR_OFFSETS[next_direction & 7] == start:
            return end
        current, back_direction = current + _NEIGHBOUR_OFFSETS[next_direction & 7], (next_direction + 4) & 7


@kernel_helper
def _scan_contours(image: NDArray[np.int8], chain: NDArray[np.int16], ends: NDArray[np.int64]) -> int:
    """Write all the outlines into `chain` and their end offsets into `ends`, and return how many there are."""
    contour_count = 0
    for word, word_value in enumerate(image.view(np.uint64)):
        if word_value:  # skip eight background pixels at a time
            for offset in range(8 * word, 8 * word + 8):
                pixel, west, east = image[np.uint64(offset)], image[np.uint64(offset - 1)], image[np.uint64(offset + 1)]
                outer = (pixel == _UNTRACED) & (west == 0)
                if outer | (pixel > 0) & (east == 0):
                    ends[contour_count + 1] = _follow_border(image, offset, _WEST * outer, chain, ends[contour_count])
                    contour_count += 1
    return contour_count


@kernel_helper
def _sample_contours(chain: NDArray[np.int16], ends: NDArray[np.int64], points: NDArray[np.uint8]) -> None:
    """Space `points` evenly along the outlines, last outline first. Specks are skipped unless there is nothing else."""
    length = point = traversed = 0
    for contour in range(len(ends) - 1):
        size = ends[contour + 1] - ends[contour]
        length += size * (size >= MIN_CONTOUR_LENGTH)
    min_length = MIN_CONTOUR_LENGTH if length else 1
    length = length if length else ends[-1]
    for contour in range(len(ends) - 2, -1, -1):
        size = ends[contour + 1] - ends[contour]
        if size >= min_length:
            while point * length < (traversed + size) * len(points):
                offset = chain[ends[contour] + point * length // len(points) - traversed]
                points[point, 0], points[point, 1] = offset % _ROW_STRIDE - 1, offset // _ROW_STRIDE - 1
                point += 1
            traversed += size


@kernel
def _trace_contours(masks: NDArray[np.uint8], points: NDArray[np.uint8]) -> None:
    image = np.zeros((HEIGHT + 2) * _ROW_STRIDE, np.int8)
    # A pixel has four sides, so it can appear in the outlines at most four times.
    chain, ends = np.empty(4 * len(image), np.int16), np.zeros(len(image), np.int64)
    for frame in range(len(masks)):
        for y in range(masks.shape[1]):  # not HEIGHT: a constant bound is unrolled, which takes seconds to compile
            for x in range(WIDTH):
                image[np.uint64((y + 1) * _ROW_STRIDE + x + 1)] = masks[frame, y, x] != 0
        _sample_contours(chain, ends[: _scan_contours(image, chain, ends) + 1], points[frame])


def sample_contour_points(masks: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """(T, 64, 44) binary masks -> (T, count, 2) x, y along all outlines of each frame, holes included."""
    if masks.shape[1:] != (HEIGHT, WIDTH):  # the kernel checks no bounds
        raise ValueError("masks must be aligned")
    points = np.tile(np.array([WIDTH // 2, HEIGHT // 2], np.uint8), (len(masks), count, 1))
    _trace_contours(np.require(masks, np.uint8, ["C", "W"]), points)
    return points
