"""Trajectory-user linking: the default method, published baselines, and the accuracy of each."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numba
import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from sklearn.cluster import DBSCAN
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from gaitdef.traces.grid import compute_cell_centres, compute_cell_ids, convert_to_cartesian, snap_to_grid
from gaitdef.traces.times import SECONDS_PER_DAY
from gaitdef.traces.tokens import (
    STOP_SECONDS,
    compute_intervals,
    count_tokens,
    mark_run_endpoints,
    mark_run_starts,
    quantize_log,
    tokenize_steps,
)
from gaitdef.traces.trips import Trips

_BACKOFF_PROBABILITY = 0.1  # of a cell that is absent from the user's training trips
_MAX_STATES = 10

METHODS = ("svm", "bilstm", "lstm", "gru", "markov", "hmm", "four-points")
_DEFAULT_CELL_SIZE = 300  # metres, for the published methods
_ROUTE_CELL_SIZES, _STOP_CELL_SIZES = (30, 100, 1000, 3000, 30_000), (10, 100, 1000)
_RECENCY_WEIGHT, _RECENCY_DECAY_TRIPS = 5, 10


# The published baselines for linking: four points, a Markov chain and a hidden Markov model.
# Each returns (test trips, users) scores.


class _Steps:
    """The cell sequences of all trips, concatenated. `cell_prior` has a value per cell, and other arrays per step."""

    def __init__(self, trips: Trips, cell_size: float) -> None:
        paths = trips.compute_paths(cell_size)
        self.cells = np.concatenate(paths)
        self.trip_ids = np.repeat(np.arange(len(paths)), [len(path) for path in paths])
        self.users, self.is_training = trips.users[self.trip_ids], trips.is_training[self.trip_ids]
        self.is_start = mark_run_starts(self.trip_ids)
        visit_counts = np.bincount(self.cells[self.is_training], minlength=self.cells.max() + 1) + 1
        self.cell_prior = visit_counts / visit_counts.sum()

    def find_training_indices(self, user: int) -> np.ndarray:
        return np.flatnonzero(self.is_training & (self.users == user))


def score_four_points(trips: Trips, cell_size: float, seed: int) -> np.ndarray:
    """Counts how many of four random cells of the trip are in the user's training trips."""
    steps, user_count = _Steps(trips, cell_size), trips.user_count
    sampled = pd.DataFrame({"trip": steps.trip_ids, "cell": steps.cells})[~steps.is_training].drop_duplicates()
    sampled = sampled.sample(frac=1, random_state=np.random.default_rng(seed)).groupby("trip").head(4)
    rows = np.concatenate([steps.users[steps.is_training], user_count + pd.factorize(sampled["trip"], sort=True)[0]])
    cells = np.concatenate([steps.cells[steps.is_training], sampled["cell"]])
    visited = count_tokens(rows, cells, int(rows.max()) + 1).sign()
    return np.asarray((visited[user_count:] @ visited[:user_count].T).toarray())


def score_markov(trips: Trips, cell_size: float) -> np.ndarray:
    """Computes the trip's log likelihood under the user's cell transitions, with backoff to visit frequencies."""
    steps = _Steps(trips, cell_size)
    cell_count, is_test = len(steps.cell_prior), ~steps.is_training
    previous_cells = np.where(steps.is_start, cell_count, np.roll(steps.cells, 1))
    transitions = pd.factorize(previous_cells * cell_count + steps.cells)[0]
    prior = _BACKOFF_PROBABILITY * steps.cell_prior[steps.cells[is_test]]
    scores = []
    for user in range(trips.user_count):
        indices = steps.find_training_indices(user)
        transition_counts, departure_counts, visit_counts = (
            np.bincount(values[indices], minlength=values.max() + 1)[values[is_test]]
            for values in (transitions, previous_cells, steps.cells)
        )
        backoff = (1 - _BACKOFF_PROBABILITY) * visit_counts / len(indices) + prior
        probabilities = (transition_counts + 5 * backoff) / (departure_counts + 5)
        scores.append(np.add.reduceat(np.log(probabilities), np.flatnonzero(steps.is_start[is_test])))
    return np.column_stack(scores)


def score_hmm(trips: Trips, cell_size: float) -> np.ndarray:
    """Computes the log likelihood of the trip's best path through the user's hidden Markov model."""
    steps = _Steps(trips, cell_size)
    cell_ids = np.unique(compute_cell_ids(trips.fixes, cell_size))
    positions = convert_to_cartesian(compute_cell_centres(cell_ids, cell_size))
    test_cells, test_starts = steps.cells[~steps.is_training], steps.is_start[~steps.is_training]
    scores = []
    for user in range(trips.user_count):
        indices = steps.find_training_indices(user)
        visited, symbols = np.unique(steps.cells[indices], return_inverse=True)
        transitions, visited_emissions = _fit_hmm(symbols, steps.is_start[indices], positions[visited], cell_size)
        # A cell that the user has not visited is emitted in proportion to all users' visits.
        emissions = np.tile(_BACKOFF_PROBABILITY * steps.cell_prior[:, None], transitions.shape[1])
        emissions[visited] = (1 - _BACKOFF_PROBABILITY) * visited_emissions
        scores.append(run_viterbi(test_cells, test_starts, np.log(transitions), np.log(emissions)).max(1))
    return np.column_stack(scores)


def _fit_hmm(
    symbols: np.ndarray, is_start: np.ndarray, positions: np.ndarray, cell_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Runs three Baum-Welch iterations from DBSCAN clusters of `positions`, which has a row for each symbol.

    Returns transitions (states + 1, states), whose last row is the start distribution, and emissions (symbols, states).
    """
    visit_counts = np.bincount(symbols)
    clustering = DBSCAN(eps=1.5 * cell_size, min_samples=max(3, len(symbols) // 50))
    clusters = clustering.fit_predict(positions, sample_weight=visit_counts)
    # The smallest clusters are merged with DBSCAN's noise, which is a state of its own.
    largest = pd.Series(visit_counts).groupby(clusters).sum().nlargest(_MAX_STATES - 1).index
    states = pd.factorize(np.where(np.isin(clusters, largest), clusters, -1))[0]
    state_count = states.max() + 1
    transitions = np.full((state_count + 1, state_count), 1 / state_count)
    emissions = visit_counts[:, None] * np.eye(state_count)[states] + 0.01
    emissions /= emissions.sum(0)
    for _ in range(3):
        expected_counts = run_forward_backward(symbols, is_start, transitions, emissions)
        transitions, emissions = (counts + 0.1 for counts in expected_counts)
        transitions, emissions = transitions / transitions.sum(1, keepdims=True), emissions / emissions.sum(0)
    return transitions, emissions


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def run_forward_backward(
    symbols: np.ndarray, is_start: np.ndarray, transitions: np.ndarray, emissions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the expected count of each entry of `transitions` and `emissions`, laid out as in `_fit_hmm`."""
    step_count, state_count = len(symbols), emissions.shape[1]
    # `weights[step]` is the distribution over the rows of `transitions` that leads into `step`.
    weights, priors = np.zeros((step_count + 1, state_count + 1)), np.zeros((step_count, state_count))
    posteriors = np.zeros((step_count, state_count))
    for step in range(step_count):
        weights[step, state_count], total = is_start[step], 0.0
        for state in range(state_count):
            for source in range(state_count + 1):
                priors[step, state] += weights[step, source] * transitions[source, state]
            total += priors[step, state] * emissions[symbols[step], state]
        output = weights[step + 1] if step + 1 < step_count and not is_start[step + 1] else posteriors[step]
        for state in range(state_count):
            output[state] = priors[step, state] * emissions[symbols[step], state] / total
    transition_counts, emission_counts = np.zeros(transitions.shape), np.zeros(emissions.shape)
    for step in range(step_count - 1, -1, -1):
        for state in range(state_count):
            emission_counts[symbols[step], state] += posteriors[step, state]
            for source in range(state_count + 1):
                count = (
                    weights[step, source] * transitions[source, state] * posteriors[step, state] / priors[step, state]
                )
                transition_counts[source, state] += count
                if source < state_count:
                    posteriors[step - 1, source] += count
    return transition_counts, emission_counts


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def run_viterbi(
    symbols: np.ndarray, is_start: np.ndarray, log_transitions: np.ndarray, log_emissions: np.ndarray
) -> np.ndarray:
    """Returns (trips, states): the log likelihood of each trip's best path that ends in each state."""
    state_count = log_emissions.shape[1]
    scores, previous_scores, trip = np.zeros((is_start.sum(), state_count)), np.zeros(state_count), -1
    for step in range(len(symbols)):
        for state in range(state_count):
            previous_scores[state] = scores[trip, state]
        trip += is_start[step]
        for state in range(state_count):
            best = log_transitions[-1, state] if is_start[step] else -np.inf
            for source in range(0 if is_start[step] else state_count):
                best = max(best, previous_scores[source] + log_transitions[source, state])
            scores[trip, state] = best + log_emissions[symbols[step], state]
    return scores


def evaluate_linking(trips: Trips, method: str, cell_size: float | None, seed: int, epochs: int) -> dict[str, float]:
    """Returns the top-1, top-5 and macro-F1 of `method` on the test trips, after snapping them to `cell_size`."""
    trips = replace(trips, fixes=snap_to_grid(trips.fixes, cell_size))
    cell_size = cell_size or _DEFAULT_CELL_SIZE
    if method == "svm":
        scores = _score_svm(trips, seed)
    elif method == "four-points":
        scores = score_four_points(trips, cell_size, seed)
    elif method in ("markov", "hmm"):
        scores = (score_markov if method == "markov" else score_hmm)(trips, cell_size)
    else:
        from gaitdef.traces.recurrent import score_recurrent  # torch is slow to import

        scores = score_recurrent(trips, cell_size, seed, method, epochs)
    return evaluate_ranking(scores, trips.users[~trips.is_training], seed)


def evaluate_ranking(scores: np.ndarray, true_users: np.ndarray, seed: int) -> dict[str, float]:
    """Evaluates (test trips, users) `scores`. Ties are broken at random."""
    ranking = np.lexsort((np.random.default_rng(seed).random(scores.shape), -scores))
    precision, recall, *_ = precision_recall_fscore_support(true_users, ranking[:, 0], average="macro", zero_division=0)
    return {
        "top1": float(np.mean(ranking[:, 0] == true_users)),
        "top5": float(np.mean((ranking[:, :5] == true_users[:, None]).any(1))),
        "macro_f1": float(2 * precision * recall / (precision + recall or 1)),
    }


def _score_svm(trips: Trips, seed: int) -> np.ndarray:
    """Scores each test trip against each user with a linear SVM on TF-IDF features."""
    is_training, users = trips.is_training, trips.users[trips.is_training]
    blocks = [
        weight * TfidfTransformer().fit(block[is_training]).transform(block)
        for weight, block in _extract_features(trips)
    ]
    features = normalize(hstack(blocks, format="csr"))
    # Drop features that no training trip has, since the model stores a weight per user for every feature.
    features = features[:, np.unique(features[is_training].indices)]
    # Behaviour drifts, so a user's latest training trips get a higher sample weight.
    ages = pd.Series(users).groupby(users).cumcount(ascending=False).to_numpy()
    model = LinearSVC(dual=True, tol=0.1, random_state=seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # at coarse cells, many users' trips are identical
        warnings.filterwarnings("ignore", "The number of unique classes")  # few trips per user is expected
        model.fit(features[is_training], users, 1 + _RECENCY_WEIGHT * np.exp(-ages / _RECENCY_DECAY_TRIPS))
    scores = np.asarray(model.decision_function(features[~is_training]))
    return scores if trips.user_count > 2 else np.column_stack([-scores, scores])


def _extract_features(trips: Trips) -> Iterator[tuple[float, csr_array]]:
    """Yields (weight, block) pairs. A block has a row for each trip, with the logarithm or square root of counts.

    The date is not a feature. A user's test trips directly follow their training trips, so it would leak the label.
    """
    fixes, trip_count = trips.fixes, len(trips.users)
    trip_ids, times = fixes["trip"].to_numpy(), fixes["time"].to_numpy()
    is_start = mark_run_starts(trip_ids)
    intervals = compute_intervals(fixes, is_start)
    is_stop, is_endpoint = mark_run_endpoints(is_start | (intervals > STOP_SECONDS)), mark_run_endpoints(is_start)
    for cell_size in _ROUTE_CELL_SIZES:
        yield 1, count_tokens(trip_ids, compute_cell_ids(fixes, cell_size), trip_count).log1p()
    for cell_size in _STOP_CELL_SIZES:
        yield 1, count_tokens(trip_ids[is_stop], compute_cell_ids(fixes[is_stop], cell_size), trip_count).log1p()

    hours = (times // 3600).astype(np.int64)
    is_weekend = (hours // 24 + 3) % 7 > 4
    yield 0.5, count_tokens(trip_ids, 2 * (hours % 24) + is_weekend, trip_count).log1p()
    endpoint_tokens = 2 * (times[is_endpoint] % SECONDS_PER_DAY // 1800) + is_start[is_endpoint]
    yield 0.5, count_tokens(trip_ids[is_endpoint], endpoint_tokens, trip_count).log1p()

    is_dense = np.median(intervals[trips.is_training[trip_ids]]) < STOP_SECONDS
    for tokens in (quantize_log(intervals, 6), tokenize_steps(fixes, is_start, 2)):
        yield 1.5 if is_dense else 0.3, count_tokens(trip_ids, tokens, trip_count).sqrt()
