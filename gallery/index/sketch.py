"""Sketches: embeddings compressed to 520 bytes, which is all that a large gallery keeps of them in memory.

A sketch holds the signs of the embedding after a fixed random rotation. These give an unbiased estimate of inner
products (Gao and Long's RaBitQ, 2024). Nothing is fitted to the gallery, so a stored sketch holds no information about
anyone else.
"""

import hashlib
from functools import cache

import faiss
import numpy as np
from numpy.typing import NDArray

# The version of the sketch format. Increase it with any change to `compute_sketches`, and add a migration that empties
# the `packs` table.
SKETCH_FORMAT = 2
_HADAMARD_SIZE = 64
WIDTH = _HADAMARD_SIZE * _HADAMARD_SIZE
SKETCH_DTYPE = np.dtype([("signs", "u1", WIDTH // 8), ("scale", "<f4"), ("energy", "<f4")])
# The number of quantisation levels, and the width of one level in standard deviations. This width minimises the error
# for a normal distribution.
LEVELS, LEVEL = 16, 0.335

Floats = NDArray[np.float32]
Sketches = NDArray[np.void]

_INDICES = np.arange(_HADAMARD_SIZE)
_HADAMARD = np.where(np.bitwise_count(_INDICES[:, None] & _INDICES) & 1, -1, 1).astype(np.float32) / np.float32(
    _HADAMARD_SIZE**0.5
)
_BIT_VALUES = 1 << np.arange(4, dtype=np.uint8)  # the place value of each of a level's four bits


def rotate_embeddings(embeddings: Floats) -> Floats:
    """Flatten and rotate (N, strips, dim) embeddings to (N, WIDTH).

    The rotation preserves distances exactly, unless an embedding has more than `WIDTH` values and must be folded to
    fit.
    """
    # Rescale each strip to the square root of its relative length. Otherwise squared L2 distance would weight a strip
    # by its length squared, whereas the model's distance weights it by its length.
    lengths = np.maximum(np.sqrt(np.einsum("nsd,nsd->ns", embeddings, embeddings)), 1e-12)
    count, size = len(embeddings), embeddings.shape[1] * embeddings.shape[2]
    repeat_count = max(WIDTH // size, 1)  # repeat a small embedding, so that it still uses all the signs
    flat = (embeddings * np.sqrt(lengths.mean(1, keepdims=True) / lengths / repeat_count)[..., None]).reshape(
        count, size
    )
    flat = np.pad(np.tile(flat, repeat_count), ((0, 0), (0, -size * repeat_count % WIDTH)))
    sign_blocks = _generate_signs(flat.shape[1]).reshape(-1, WIDTH)
    folded = np.einsum("nlw,lw->nw", flat.reshape(count, *sign_blocks.shape), sign_blocks)
    rotated: Floats = _HADAMARD @ folded.reshape(count, _HADAMARD_SIZE, _HADAMARD_SIZE) @ _HADAMARD
    return rotated.reshape(count, WIDTH)


@cache
def _generate_signs(size: int) -> Floats:
    # Derive the random signs from a hash, because NumPy's generators may change between releases.
    return np.where(np.frombuffer(hashlib.shake_128(b"gaitdef").digest(size), np.uint8) & 1, 1, -1).astype(np.float32)


def compute_sketches(embeddings: Floats) -> Sketches:
    rotated = rotate_embeddings(embeddings)
    sketches = np.empty(len(rotated), SKETCH_DTYPE)
    sketches["signs"] = np.packbits(rotated > 0, 1)
    sketches["energy"] = np.einsum("nw,nw->n", rotated, rotated)
    sketches["scale"] = sketches["energy"] / np.maximum(np.abs(rotated).sum(1), 1e-12)
    return sketches


def project_sketches(sketches: Sketches, axes: Floats, sums: Floats) -> Floats:
    """Estimate the rotated embeddings' projections onto the (WIDTH, N) `axes`. `sums` is `axes.sum(0)`."""
    # Work in chunks that still fit in the CPU cache once their bits are unpacked.
    chunks = np.array_split(sketches["signs"], len(sketches) // 256 + 1)
    set_bit_sums = np.concatenate([np.unpackbits(signs, 1).astype(np.float32) @ axes for signs in chunks])
    projections: Floats = (2 * set_bit_sums - sums) * sketches["scale"][:, None]
    return projections


def estimate_squared_distances(probe: Floats, sketches: Sketches) -> Floats:
    """Estimate the squared distance from a rotated probe to each sketch, omitting the probe's own squared norm.

    The probe is quantised to four bits, so that each inner product reduces to four Hamming distances.
    """
    step = LEVEL * float(np.sqrt(np.square(probe).mean())) + 1e-12
    levels = np.clip(probe / step + LEVELS / 2, 0, LEVELS - 1).astype(np.uint8)
    bit_planes, signs = np.packbits(levels & _BIT_VALUES[:, None], 1), np.ascontiguousarray(sketches["signs"])
    hamming_distances = np.empty((len(signs), len(bit_planes)), np.int32)
    faiss.hammings(  # type: ignore[attr-defined]
        faiss.swig_ptr(signs),
        faiss.swig_ptr(bit_planes),
        *hamming_distances.shape,
        WIDTH // 8,
        faiss.swig_ptr(hamming_distances),
    )
    products = ((WIDTH - 2 * hamming_distances) @ _BIT_VALUES) * (step / 2) * sketches["scale"]
    squared: Floats = sketches["energy"] - 2 * products
    return squared
