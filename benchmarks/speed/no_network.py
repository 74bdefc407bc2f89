"""The `gaitdef` command with a wait in place of registration and the network, to time the rest of a request.

Like a GPU call, the wait releases the GIL. The embeddings are random, so it identifies no one.
"""

import time
from collections.abc import Sequence

import numpy as np

from gaitdef.cli.main import main
from gaitdef.model.embedder import Embedder, EmbeddingBatch
from gaitdef.model.silhouette.walk import Clip

DELAY_SECONDS = 0.002  # per batch


def simulate_measure(embedder: Embedder, walks: Sequence[Clip]) -> EmbeddingBatch:
    time.sleep(DELAY_SECONDS)
    return EmbeddingBatch(
        RANDOM.random((len(walks), *embedder.shape), np.float32) - 0.5, np.ones(len(walks), np.float32)
    )


RANDOM = np.random.default_rng(0)
Embedder.measure = simulate_measure  # on import, so that workers have it too

if __name__ == "__main__":
    main()
