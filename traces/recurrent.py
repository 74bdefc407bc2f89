"""The linking method of Bu, Zhou, Li and Zhang: a recurrent network over skip-gram vectors of cells."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from gaitdef.traces.embedding import train_skip_gram
from gaitdef.traces.trips import Trips

_EMBEDDING_SIZE, _HIDDEN_SIZE, _DROPOUT = 250, 128, 0.5
_MAX_LENGTH = 100  # cells; a longer trip is subsampled evenly
_BATCH_SIZE, _LEARNING_RATE = 64, 0.01


class TripClassifier(nn.Module):
    def __init__(self, cell_vectors: torch.Tensor, architecture: str, user_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(cell_vectors)
        layer_type, direction_count = nn.GRU if architecture == "gru" else nn.LSTM, 2 if architecture == "bilstm" else 1
        # Use a separate layer for each direction: `bidirectional` would read the padding first, and packed sequences
        # are slow on a CPU.
        self.layers = nn.ModuleList(layer_type(_EMBEDDING_SIZE, _HIDDEN_SIZE) for _ in range(direction_count))
        self.head = nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(_HIDDEN_SIZE * direction_count, user_count))

    def forward(self, paths: list[torch.Tensor]) -> torch.Tensor:
        weights = pad_sequence([torch.full((len(path), 1), 1 / len(path)) for path in paths])  # (steps, trips, 1)
        means = []
        for is_reversed, layer in enumerate(self.layers):
            cells = pad_sequence([path.flip(0) if is_reversed else path for path in paths])
            means.append((layer(self.embedding(cells))[0] * weights).sum(0))
        logits: torch.Tensor = self.head(torch.cat(means, 1))
        return logits


def score_recurrent(trips: Trips, cell_size: float, seed: int, architecture: str, epochs: int) -> np.ndarray:
    """Trains a `TripClassifier` on the training trips, and returns its (test trips, users) logits."""
    paths, training_indices = trips.compute_paths(cell_size), np.flatnonzero(trips.is_training)
    cell_count = max(path.max() for path in paths) + 1
    cell_vectors = _train_cell_vectors([paths[index] for index in training_indices], cell_count, seed)
    inputs = [
        torch.tensor(path[np.linspace(0, len(path) - 1, min(len(path), _MAX_LENGTH), dtype=int)]) for path in paths
    ]
    lengths, rng = np.array([len(path) for path in inputs]), np.random.default_rng(seed)
    torch.manual_seed(seed)
    network = TripClassifier(cell_vectors, architecture, trips.user_count)
    batches = [batch for _ in range(epochs) for batch in _make_batches(training_indices, lengths, rng)]
    optimiser = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        logits = network([inputs[index] for index in batch])
        nn.functional.cross_entropy(logits, torch.tensor(trips.users[batch])).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    network.eval()
    scores = np.zeros((len(inputs), trips.user_count), np.float32)
    with torch.inference_mode():
        for batch in _make_batches(np.flatnonzero(~trips.is_training), lengths, rng):
            scores[batch] = network([inputs[index] for index in batch]).numpy()
    return np.asarray(scores[~trips.is_training])


def _train_cell_vectors(paths: list[np.ndarray], cell_count: int, seed: int) -> torch.Tensor:
    """Returns a skip-gram vector for each cell, with norm 4, or zero if the cell has no neighbour in `paths`."""
    vectors = torch.tensor(train_skip_gram(paths, cell_count, _EMBEDDING_SIZE, seed))
    is_trained = vectors.any(1)
    # Subtract the mean first: skip-gram vectors share a large component that does not depend on the cell.
    vectors[is_trained] = 4 * nn.functional.normalize(vectors[is_trained] - vectors[is_trained].mean(0))
    return vectors


def _make_batches(trip_indices: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns shuffled batches of trips of similar length, which minimises padding."""
    ordered = trip_indices[np.argsort(lengths[trip_indices] * rng.uniform(0.8, 1.2, len(trip_indices)))]
    return [ordered[start : start + _BATCH_SIZE] for start in rng.permutation(np.arange(0, len(ordered), _BATCH_SIZE))]
