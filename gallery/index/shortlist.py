"""Uses sketches to choose the walks whose exact distance is worth computing.

FAISS scans 128 principal components of each sketch, at 4 bits each. Its results are then re-ranked using the full
sketches.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from gaitdef.gallery.index.sketch import (
    LEVEL,
    LEVELS,
    WIDTH,
    Floats,
    Sketches,
    estimate_squared_distances,
    project_sketches,
    rotate_embeddings,
)

Slots = NDArray[np.int64]

SAMPLE_SIZE = 4096  # embeddings that the components are fitted on
_COMPONENT_COUNT = 128
_MIN_PARALLEL_WALKS = 100_000  # walks; a smaller scan finishes before a second thread could wake

_executor = ThreadPoolExecutor(thread_name_prefix="scan", initializer=faiss.omp_set_num_threads, initargs=(1,))


# FAISS's 4-bit fast scan, with codes that can be replaced in place.
# Callers scale their points so that each coordinate runs from 0 to `LEVELS`. Its integer part is then its code.


class FastScanIndex:
    """An approximate nearest-neighbour index of points with `size` coordinates. Not thread-safe."""

    def __init__(self, size: int) -> None:
        # Use evenly spaced centroids. They need no training, and NumPy can quantise to them fifty times as fast as
        # FAISS can search for the nearest centroid.
        self._encoder: Any = faiss.IndexPQ(size, size, 4)
        centroids = np.tile(np.arange(LEVELS, dtype=np.float32) + 0.5, size)
        faiss.copy_array_to_vector(centroids, self._encoder.pq.centroids)
        self._encoder.is_trained = True
        self._index: Any = faiss.IndexPQFastScan(self._encoder)  # type: ignore[arg-type]
        self._packer = self._index.get_CodePacker()  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return int(self._index.ntotal)

    def extend(self, points: Floats) -> None:
        if len(points):
            self._encoder.add_sa_codes(_encode_points(points))
            self._index.merge_from(faiss.IndexPQFastScan(self._encoder))
            self._encoder.reset()

    def replace(self, indices: Slots, points: Floats) -> None:
        """Overwrite the codes at `indices`. FAISS's own removal would shift every later code."""
        if not len(indices):
            return
        codes, packer = self._index.codes, self._packer
        blocks = faiss.rev_swig_ptr(codes.data(), codes.size()).reshape(-1, 1, packer.block_size)
        for index, code in zip(indices.tolist(), _encode_points(points), strict=True):
            packer.pack_1(code, index % packer.nvec, blocks[index // packer.nvec])

    def find_nearest(self, point: Floats, depth: int) -> Slots:
        labels: Slots = self._index.search(point[None], min(depth, len(self)))[1][0]
        return labels[labels >= 0]


def _encode_points(points: Floats) -> NDArray[np.uint8]:
    levels = np.clip(points, 0, LEVELS - 1).astype(np.uint8)
    return np.asarray(levels[:, ::2] | levels[:, 1::2] << 4, np.uint8)


class Shortlist:
    """Holds a code for every slot, including free ones. Not thread-safe."""

    def __init__(self, sample: Floats) -> None:
        rotated = rotate_embeddings(sample)
        centre = rotated.mean(0)
        rotated -= centre
        axes = _compute_principal_axes(rotated)
        self._axes = axes / np.float32(LEVEL * (rotated @ axes).std() + 1e-9)  # (WIDTH, _COMPONENTS), in levels
        self._sums, self._origin = self._axes.sum(0), centre @ self._axes - LEVELS / 2
        # Keep one scan for the even slots and one for the odd, so that two cores can share a search.
        self._scans = FastScanIndex(_COMPONENT_COUNT), FastScanIndex(_COMPONENT_COUNT)

    def __len__(self) -> int:
        return sum(map(len, self._scans))

    def extend(self, sketches: Sketches) -> None:
        start = len(self)
        self._map_scans(lambda scan, parity: scan.extend(self._project_sketches(sketches[(parity - start) % 2 :: 2])))

    def replace(self, slots: Slots, sketches: Sketches) -> None:
        for parity, scan in enumerate(self._scans):
            has_parity = slots % 2 == parity
            scan.replace(slots[has_parity] // 2, self._project_sketches(sketches[has_parity]))

    def find_nearest(self, probe: Floats, sketches: Sketches, depth: int) -> Slots:
        """About `depth` slots, in order of estimated distance from the probe."""
        rotated = rotate_embeddings(probe[None])[0]
        # Use einsum, which runs on this thread. BLAS would wake a thread pool that then competes with the network.
        point = np.einsum("w,wc->c", rotated, self._axes) - self._origin
        slots = np.concatenate(
            self._map_scans(lambda scan, parity: 2 * scan.find_nearest(point, (depth + 1) // 2) + parity)
        )
        return slots[np.argsort(estimate_squared_distances(rotated, sketches.take(slots)), kind="stable")]

    def _project_sketches(self, sketches: Sketches) -> Floats:
        return np.asarray(project_sketches(sketches, self._axes, self._sums) - self._origin, np.float32)

    def _map_scans[Result](self, function: Callable[[FastScanIndex, int], Result]) -> list[Result]:
        if len(self) < _MIN_PARALLEL_WALKS:
            return [function(scan, parity) for parity, scan in enumerate(self._scans)]
        future = _executor.submit(function, self._scans[1], 1)
        return [function(self._scans[0], 0), future.result()]


def _compute_principal_axes(centred: Floats) -> Floats:
    """A basis for the leading principal subspace, found by power iteration.

    The basis is randomly rotated so that all axes have similar variance and can share one quantisation step.
    """
    rng = np.random.default_rng(0)
    axes = rng.standard_normal((WIDTH, _COMPONENT_COUNT), np.float32)
    for _ in range(6):
        axes = np.linalg.qr(centred.T @ (centred @ axes)).Q
    rotation = np.linalg.qr(rng.standard_normal((_COMPONENT_COUNT, _COMPONENT_COUNT))).Q
    return np.ascontiguousarray(axes @ rotation, np.float32)
