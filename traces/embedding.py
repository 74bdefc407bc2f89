"""Token embeddings trained with hierarchical softmax. Skip-gram and PV-DM differ only in their training examples."""

import heapq

import numba
import numpy as np

from gaitdef.traces.tokens import mark_run_starts

_WINDOW = 5  # tokens of context
_LEARNING_RATE = 0.025  # decays linearly to 0


def train_skip_gram(sequences: list[np.ndarray], token_count: int, dimensions: int, seed: int) -> np.ndarray:
    """Returns (token_count, dimensions) vectors, each trained to predict the tokens near it in `sequences`.

    The row of a token that has no neighbour is zero.
    """
    tokens = np.concatenate(sequences)
    sequence_ids = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences])
    context = _gather_preceding(tokens, mark_run_starts(sequence_ids))
    rows, offsets = np.nonzero(context >= 0)
    pairs = np.column_stack([tokens[rows], context[rows, offsets]])
    pairs, counts = np.unique(np.concatenate([pairs, pairs[:, ::-1]]) @ [token_count, 1], return_counts=True)
    # Each epoch has the square root of each pair's count, which subsamples the frequent pairs of dense tracks.
    sampled = np.repeat(pairs, np.sqrt(counts).astype(int))
    inputs, targets = np.divmod(sampled, token_count)
    epochs = int(np.clip(2e6 / max(len(sampled), 1), 1, 30))
    vectors = _train_vectors(inputs[:, None], targets, token_count, dimensions, epochs, seed)
    return np.asarray(vectors * np.isin(np.arange(token_count), inputs)[:, None])


def train_paragraph_vectors(
    documents: np.ndarray,
    tokens: np.ndarray,
    sample_starts: np.ndarray,
    document_count: int,
    dimensions: int,
    epochs: int,
    seed: int,
) -> np.ndarray:
    """PV-DM: returns a vector for each document, which predicts each token when summed with its preceding tokens'.

    `documents` and `tokens` are numbered from 0. No context reaches back past a true value of `sample_starts`.
    """
    token_count = int(tokens.max()) + 1
    inputs = np.column_stack([token_count + documents, _gather_preceding(tokens, sample_starts)])
    return _train_vectors(inputs, tokens, token_count + document_count, dimensions, epochs, seed)[token_count:]


def _gather_preceding(tokens: np.ndarray, sample_starts: np.ndarray) -> np.ndarray:
    """Returns (len(tokens), _WINDOW): the tokens before each one in its sample, nearest first, padded with -1."""
    indices = np.arange(len(tokens))
    preceding = indices[:, None] - np.arange(1, _WINDOW + 1)
    first_indices = np.maximum.accumulate(np.where(sample_starts, indices, 0))
    return np.where(preceding >= first_indices[:, None], tokens[np.maximum(preceding, 0)], -1)


def _train_vectors(
    inputs: np.ndarray, targets: np.ndarray, vector_count: int, dimensions: int, epochs: int, seed: int
) -> np.ndarray:
    """Trains vectors so that the sum of those in each row of `inputs`, where -1 is padding, predicts its target."""
    rng = np.random.default_rng(seed)
    vectors = (rng.random((vector_count, dimensions), np.float32) - 0.5) / dimensions
    _, leaves, counts = np.unique(targets, return_inverse=True, return_counts=True)
    parents, branches = _build_huffman_tree(counts)
    node_vectors = np.zeros((len(parents), dimensions), np.float32)
    rates = np.linspace(_LEARNING_RATE, 0, epochs * len(targets), dtype=np.float32).reshape(epochs, len(targets))
    for epoch_rates in rates:
        order = rng.permutation(len(targets))
        _run_epoch(inputs[order], leaves[order], epoch_rates, parents, branches, vectors, node_vectors)
    return vectors


def _build_huffman_tree(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each node's parent (-1 for the root) and its branch of that parent (0 or 1). Leaves come first."""
    parents, branches = np.full(2 * len(counts), -1), np.zeros(2 * len(counts), np.float32)
    heap = sorted(zip(counts.tolist(), range(len(counts)), strict=True))
    for parent in range(len(counts), 2 * len(counts) - 1):
        (left_count, left), (right_count, right) = heapq.heappop(heap), heapq.heappop(heap)
        parents[left], parents[right], branches[right] = parent, parent, 1
        heapq.heappush(heap, (left_count + right_count, parent))
    return parents, branches


@numba.njit(cache=True, fastmath=True)  # type: ignore[untyped-decorator]
def _run_epoch(
    inputs: np.ndarray,
    leaves: np.ndarray,
    rates: np.ndarray,
    parents: np.ndarray,
    branches: np.ndarray,
    vectors: np.ndarray,
    node_vectors: np.ndarray,
) -> None:
    """Takes one SGD step for each row of `inputs`, updating `vectors` and `node_vectors` in place."""
    dimensions = vectors.shape[1]
    hidden, gradient = np.empty(dimensions, np.float32), np.empty(dimensions, np.float32)
    for row in range(len(inputs)):
        hidden[:], gradient[:] = 0, 0
        for index in inputs[row]:
            for axis in range(dimensions if index >= 0 else 0):
                hidden[axis] += vectors[index, axis]
        node = leaves[row]
        while parents[node] >= 0:
            weights, logit = node_vectors[parents[node]], np.float32(0)
            for axis in range(dimensions):
                logit += hidden[axis] * weights[axis]
            step = np.float32(rates[row] * (branches[node] - 1 / (1 + np.exp(-min(max(float(logit), -20.0), 20.0)))))
            for axis in range(dimensions):
                gradient[axis] += step * weights[axis]
                weights[axis] += step * hidden[axis]
            node = parents[node]
        for index in inputs[row]:
            for axis in range(dimensions if index >= 0 else 0):
                vectors[index, axis] += gradient[axis]
