"""Integer tokens that describe sorted fixes, and their counts for each trip or trace."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from gaitdef.traces.grid import compute_step_distances
from gaitdef.traces.times import SECONDS_PER_DAY

STOP_SECONDS = 300  # a longer interval between two fixes marks a stop


def mark_run_starts(*columns: np.ndarray | pd.Series) -> np.ndarray:
    """Returns a mask that is true at the first row, and wherever any of `columns` differs from the previous row."""
    is_start = np.zeros(len(columns[0]), bool)
    is_start[:1] = True
    for values in map(np.asarray, columns):
        is_start[1:] |= values[1:] != values[:-1]
    return is_start


def mark_run_endpoints(is_start: np.ndarray) -> np.ndarray:
    """Returns a mask of the first and last row of each run."""
    return np.asarray(is_start | np.roll(is_start, -1))


def count_tokens(rows: np.ndarray, tokens: np.ndarray, row_count: int) -> csr_array:
    """Returns (row_count, distinct tokens) counts, with columns in order of first appearance."""
    starts = np.flatnonzero(mark_run_starts(rows, tokens))  # counting whole runs is far quicker on dense tracks
    counts = np.diff(starts, append=len(rows)).astype(float)
    columns, vocabulary = pd.factorize(tokens[starts])
    return csr_array((counts, (rows[starts].astype(np.int32), columns.astype(np.int32))), (row_count, len(vocabulary)))


def add_day_quarter(cell_ids: np.ndarray, fixes: pd.DataFrame) -> np.ndarray:
    """Returns a token for each combination of cell and quarter of the day."""
    return np.asarray(4 * cell_ids + (4 * fixes["time"].to_numpy() // SECONDS_PER_DAY % 4).astype(np.int64))


def compute_intervals(fixes: pd.DataFrame, is_start: np.ndarray) -> np.ndarray:
    """Returns the seconds since each fix's previous one, or 0 where `is_start` is true."""
    return np.where(is_start, 0, np.diff(fixes["time"].to_numpy(), prepend=0))


def quantize_log(values: np.ndarray, resolution: int) -> np.ndarray:
    """Returns each value's logarithmic bin, with `resolution` bins for each factor of e."""
    return np.asarray(np.round(resolution * np.log1p(values)).astype(np.int64))


def tokenize_steps(fixes: pd.DataFrame, is_start: np.ndarray, distance_resolution: int) -> np.ndarray:
    """Returns a token for each fix's distance and interval from the previous one.

    In a dense track, their distribution distinguishes devices and modes of transport.
    """
    distance_bins = quantize_log(np.where(is_start, 0, compute_step_distances(fixes)), distance_resolution)
    return np.asarray(1000 * distance_bins + quantize_log(compute_intervals(fixes, is_start), 6))
