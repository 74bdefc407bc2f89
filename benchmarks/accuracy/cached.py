"""An embedder that caches its results in a directory, to speed up repeated runs of a benchmark."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gaitdef.model.embedder import Embedder, EmbeddingBatch
from gaitdef.model.silhouette.walk import Clip


class CachedEmbedder(Embedder):
    def __init__(self, model: Path | None, directory: Path) -> None:
        super().__init__(model)
        self._directory = directory / self.fingerprint
        self._directory.mkdir(0o700, parents=True, exist_ok=True)

    def measure(self, walks: Sequence[Clip]) -> EmbeddingBatch:
        rows = np.array([self._read_or_compute_row(walk) for walk in walks], np.float32)
        residuals = rows[:, 1] if self.info.network.conditions else None
        return EmbeddingBatch(rows[:, 2:].reshape(-1, *self.shape), rows[:, 0], residuals)

    def _read_or_compute_row(self, walk: Clip) -> np.ndarray:
        """The magnitude, the residual, and then the embedding."""
        key = np.packbits(walk.masks).tobytes() + walk.joined.tobytes() + repr(walk.stride).encode()
        file = self._directory / f"{hashlib.sha256(key).hexdigest()[:32]}.npy"
        if not file.exists():
            embeddings, magnitudes, residuals = super().measure([walk])
            partial = file.with_suffix(f".{os.getpid()}.npy")  # several runs may share the directory
            np.save(partial, np.r_[magnitudes, 1 if residuals is None else residuals, embeddings.ravel()])
            partial.replace(file)
        return np.load(file)
