"""A walk's stored embedding, and the distance between two: the mean, over strips, of their Euclidean distances."""

from itertools import product
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

Embedding = NDArray[np.float32]  # (strips, dim)

Floats = NDArray[np.float32]
Positions = NDArray[np.int64]
_TILE_SIZE = 64  # walks on each side of one tile of a distance table, so that the tile fits in the CPU cache


class Reference(NamedTuple):
    """An enrolled walk's embedding, with the two numbers used for quality and score normalisation."""

    embedding: Embedding
    magnitude: float  # the embedding's length before scaling; see `scoring.calibration`
    impostor_scale: float  # proportional to the expected distance of impostors from this walk; see `scoring.score`


def compute_distances(probe: Floats, walks: Floats, indices: Positions | None = None) -> Floats:
    """Distances from one (strips, dim) probe to each of the (N, strips, dim) `walks`, or only to `walks[indices]`."""
    indices = np.arange(len(walks)) if indices is None else indices
    return _compute_paired_distances(probe[None], np.zeros_like(indices), walks, indices)


def compute_distance_matrix(probes: Floats, walks: Floats) -> Floats:
    """The distance matrix, with a row for each probe and a column for each walk."""
    probes, walks = (np.ascontiguousarray(array, np.float32) for array in (probes, walks))
    table = np.empty((len(probes), len(walks)), np.float32)
    for top, left in product(range(0, len(probes), _TILE_SIZE), range(0, len(walks), _TILE_SIZE)):
        tile = table[top : top + _TILE_SIZE, left : left + _TILE_SIZE]
        rows, columns = np.indices(tile.shape).reshape(2, -1)
        tile[:] = _compute_paired_distances(probes, top + rows, walks, left + columns).reshape(tile.shape)
    return table


def _compute_paired_distances(a: Floats, indices_a: Positions, b: Floats, indices_b: Positions) -> Floats:
    """The distance between `a[indices_a[i]]` and `b[indices_b[i]]` for each i. FAISS reads the rows in place."""
    if not len(indices_a):
        return np.empty(0, np.float32)
    if a.shape[1:] != b.shape[1:]:
        raise ValueError("embeddings of different shapes cannot be compared")
    _, strips, dim = a.shape
    a, b = (np.ascontiguousarray(array, np.float32) for array in (a, b))
    strips_a, strips_b = (
        indices[:, None] * strips + np.arange(strips, dtype=np.int64) for indices in (indices_a, indices_b)
    )
    squared = np.empty((len(indices_a), strips), np.float32)
    arrays: list[NDArray[np.generic]] = [a, strips_a, b, strips_b, squared]
    faiss.omp_set_num_threads(1)  # affects only this thread, and leaves the other cores to the network
    faiss.pairwise_indexed_L2sqr(dim, squared.size, *map(faiss.swig_ptr, arrays))  # type: ignore[attr-defined]
    return np.asarray(np.sqrt(squared).mean(1), np.float32)
