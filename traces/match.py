"""Trace matching: the default method, published methods, and how well each joins two releases."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack
from scipy.spatial import KDTree
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import precision_recall_curve
from sklearn.preprocessing import normalize

from gaitdef.traces import TraceError
from gaitdef.traces.embedding import train_paragraph_vectors
from gaitdef.traces.grid import (
    compute_cell_centres,
    compute_cell_ids,
    compute_step_distances,
    convert_to_cartesian,
    snap_to_grid,
)
from gaitdef.traces.releases import Releases
from gaitdef.traces.times import SECONDS_PER_DAY
from gaitdef.traces.tokens import (
    STOP_SECONDS,
    add_day_quarter,
    compute_intervals,
    mark_run_endpoints,
    mark_run_starts,
    tokenize_steps,
)

_DIMENSIONS, _EPOCHS = 100, 20
_VIEW_WEIGHTS = (1 / 3, 1 / 3, 1 / 3)  # samples split by time, samples split by distance, cells with day quarters
_MAX_STEP_METRES = 1000

METHODS = ("profiles", "cdtraj2vec", "shuffled", "uncut", "tfidf", "kbct")
_DEFAULT_CELL_SIZES = {"strict": 100, "paper": 200}  # metres, for the published methods under each protocol
_ROUTE_CELL_SIZES, _STOP_CELL_SIZES = (10, 100, 1000), (30, 100, 300, 1000)
_STEP_WEIGHT = 6  # each block of cells has weight 1
_DAY_START_SECONDS = 4 * 3600
_SINKHORN_TEMPERATURE, _SINKHORN_ITERATIONS = 0.015, 30


# The matching method CDTraj2vec and its published baselines. Each returns (first release, second release) scores.


def score_cdtraj2vec(releases: Releases, cell_size: float, seed: int, window_hours: float, variant: str) -> np.ndarray:
    """Computes a weighted mean of the cosines of three PV-DM vectors for each trace.

    The `variant` "shuffled" permutes each trace's tokens, and "uncut" makes each trace a single sample.
    """
    fixes, user_count = releases.fixes, releases.user_count
    traces, cells = fixes["trace"].to_numpy(), compute_cell_ids(fixes, cell_size)
    is_start = mark_run_starts(traces)
    views = [
        (cells, mark_window_starts(is_start, fixes["time"].to_numpy(), 3600 * window_hours)),
        (cells, is_start | (compute_step_distances(fixes) >= _MAX_STEP_METRES)),
        (add_day_quarter(cells, fixes), is_start),
    ]
    sort_keys = np.random.default_rng(seed).random(len(traces)) if variant == "shuffled" else np.arange(len(traces))
    order = np.lexsort((sort_keys, traces))
    scores = np.zeros((user_count, user_count))
    for weight, (tokens, sample_starts) in zip(_VIEW_WEIGHTS, views, strict=True):
        tokens, sample_starts = pd.factorize(tokens[order])[0], is_start if variant == "uncut" else sample_starts
        vectors = train_paragraph_vectors(traces, tokens, sample_starts, 2 * user_count, _DIMENSIONS, _EPOCHS, seed)
        vectors = normalize(vectors)
        scores += weight * vectors[:user_count] @ vectors[user_count:].T
    return scores


def mark_window_starts(is_start: np.ndarray, times: np.ndarray, window_seconds: float) -> np.ndarray:
    """Splits the runs that `is_start` marks into the longest runs that last at most `window_seconds`."""
    is_start, start_time = is_start.copy(), 0.0
    for index, time in enumerate(times.tolist()):
        if is_start[index] or time - start_time > window_seconds:
            is_start[index], start_time = True, time
    return is_start


def score_tfidf(releases: Releases, cell_size: float) -> np.ndarray:
    """Computes the cosine of two traces' TF-IDF weights over cells."""
    counts = releases.count_tokens(releases.fixes, compute_cell_ids(releases.fixes, cell_size))
    return releases.compute_dot_products(TfidfTransformer().fit_transform(counts))


def score_kbct(releases: Releases, cell_size: float) -> np.ndarray:
    """Computes the mean, over the first trace's cells, of exp(-kilometres to the second trace's nearest cell)."""
    cell_ids = compute_cell_ids(releases.fixes, cell_size)
    positions = convert_to_cartesian(compute_cell_centres(pd.unique(cell_ids), cell_size)) / 1000
    visited = releases.count_tokens(releases.fixes, cell_ids).sign()
    first, second = visited[: releases.user_count], visited[releases.user_count :]
    # Beyond 30 km a cell adds under 1e-13, and the bound saves most of the search.
    nearest = (KDTree(positions[cells]).query(positions, distance_upper_bound=30)[0] for cells in second.tolil().rows)
    # A sum would rank each row as the mean does, but the longest trace would then be the best in every column.
    weights = normalize(first, "l1")
    return np.column_stack([weights @ np.exp(-distances) for distances in nearest])


def evaluate_matching(
    releases: Releases, method: str, cell_size: float | None, seed: int, window_hours: float, protocol: str
) -> dict[str, float]:
    """Returns the precision, recall and F1 of `method` under `protocol`, after snapping fixes to `cell_size`."""
    if releases.fixes.empty:
        raise TraceError(f"The tracks have no stay points for the method {method!r} to use. Give --no-stays.")
    releases = replace(releases, fixes=snap_to_grid(releases.fixes, cell_size))
    cell_size = cell_size or _DEFAULT_CELL_SIZES[protocol]
    if method == "profiles":
        scores = _score_profiles(releases)
    elif method in ("tfidf", "kbct"):
        scores = (score_tfidf if method == "tfidf" else score_kbct)(releases, cell_size)
    else:
        scores = score_cdtraj2vec(releases, cell_size, seed, window_hours, method)
    if method != "profiles" or protocol == "paper":
        scores = np.where(mark_candidate_pairs(releases, cell_size), scores, -np.inf)
    return evaluate_balanced_pairs(scores) if protocol == "paper" else evaluate_mutual_best(scores, seed)


def mark_candidate_pairs(releases: Releases, cell_size: float) -> np.ndarray:
    """Returns a mask of the pairs of traces that share at least two cells."""
    visited = releases.count_tokens(releases.fixes, compute_cell_ids(releases.fixes, cell_size)).sign()
    return releases.compute_dot_products(visited) >= 2


def evaluate_mutual_best(scores: np.ndarray, seed: int) -> dict[str, float]:
    """Evaluates the pairs that are the maximum of both their row and their column. A score of -inf excludes a pair."""
    # Shuffle the columns first. True pairs lie on the diagonal, so breaking ties by index would favour them.
    rows, order = np.arange(len(scores)), np.random.default_rng(seed).permutation(len(scores))
    columns = order[scores[:, order].argmax(1)]
    is_joined = (scores.argmax(0)[columns] == rows) & np.isfinite(scores[rows, columns])
    correct_count, joined_count = int((is_joined & (columns == rows)).sum()), int(is_joined.sum())
    return {
        "precision": correct_count / max(joined_count, 1),
        "recall": correct_count / len(scores),
        "f1": 2 * correct_count / (joined_count + len(scores)),
    }


def evaluate_balanced_pairs(scores: np.ndarray) -> dict[str, float]:
    """Evaluates the best threshold on the true pairs with finite `scores`, each against one random false pair.

    The false pairs are weighted rather than sampled, which gives the expected counts. Both the threshold and the
    choice of true pairs use the true pairing, so the result is no estimate of an attack.
    """
    is_true, is_candidate = np.eye(len(scores), dtype=bool), np.isfinite(scores)
    true_count = (is_true & is_candidate).sum()
    if true_count == 0:
        return {"precision": 0.0, "recall": 0.0, "f1": 0.0}
    weights = np.where(is_true[is_candidate], 1, true_count / (~is_true).sum())
    precision, recall, _ = precision_recall_curve(is_true[is_candidate], scores[is_candidate], sample_weight=weights)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = f1.argmax()
    return {"precision": float(precision[best]), "recall": float(recall[best]), "f1": float(f1[best])}


def _score_profiles(releases: Releases) -> np.ndarray:
    """Computes a weighted mean of TF-IDF cosines, and normalises it to favour one-to-one pairs."""
    weights, blocks = zip(*_extract_features(releases), strict=True)
    blocks = [
        weight**0.5 * TfidfTransformer().fit_transform(block) for weight, block in zip(weights, blocks, strict=True)
    ]
    cosines = releases.compute_dot_products(hstack(blocks, format="csr")) / sum(weights)
    # Sinkhorn normalisation: a trace that clearly matches one candidate loses weight for the others.
    scores = np.exp(cosines / _SINKHORN_TEMPERATURE)
    for _ in range(_SINKHORN_ITERATIONS):
        scores /= scores.sum(1, keepdims=True)
        scores /= scores.sum(0, keepdims=True)
    return np.where(cosines > 0, scores, -np.inf)


def _extract_features(releases: Releases) -> Iterator[tuple[float, csr_array]]:
    """Yields (weight, block) pairs. A block has a row for each trace, with the logarithm or square root of counts.

    The date is not a feature. A user's second trace directly follows the first, so it would leak the pairing.
    """
    fixes = releases.fixes
    is_start = mark_run_starts(fixes["trace"])
    stops = fixes[mark_run_endpoints(is_start | (compute_intervals(fixes, is_start) > STOP_SECONDS))]
    # A day's first and last fixes are usually where the user sleeps.
    day_endpoints = fixes[
        mark_run_endpoints(is_start | mark_run_starts((fixes["time"] - _DAY_START_SECONDS) // SECONDS_PER_DAY))
    ]
    for cell_size in _ROUTE_CELL_SIZES:
        yield 1, releases.count_tokens(fixes, compute_cell_ids(fixes, cell_size)).log1p()
    for cell_size in _STOP_CELL_SIZES:
        cell_ids = compute_cell_ids(stops, cell_size)
        yield 1, releases.count_tokens(stops, cell_ids).log1p()
        yield 1, releases.count_tokens(stops, add_day_quarter(cell_ids, stops)).log1p()
        yield 1, releases.count_tokens(day_endpoints, compute_cell_ids(day_endpoints, cell_size)).log1p()
    yield _STEP_WEIGHT, releases.count_tokens(fixes, tokenize_steps(fixes, is_start, 6)).sqrt()
