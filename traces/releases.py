"""Splits one labelled data set into two releases whose true pairing is known, and finds stay points."""

from dataclasses import dataclass

import numba
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from gaitdef.traces import TraceError
from gaitdef.traces.grid import convert_to_cartesian
from gaitdef.traces.tokens import count_tokens, mark_run_starts

_STAY_METRES, _STAY_SECONDS = 200, 20 * 60


@dataclass(frozen=True)
class Releases:
    """`fixes` is sorted by trace and time, and has no user column.

    Traces `n` and `user_count + n` are the same user, which only evaluation may use. A trace may have no fixes.
    """

    fixes: pd.DataFrame
    user_count: int

    def split_validation(self, alternate: bool = False) -> Releases:
        """Splits the first release again, for choosing settings without the second."""
        first_release = self.fixes[self.fixes["trace"] < self.user_count]
        return split_releases(first_release.rename(columns={"trace": "user"}), alternate)

    def count_tokens(self, fixes: pd.DataFrame, tokens: np.ndarray) -> csr_array:
        """Returns (traces, distinct tokens) counts of `tokens`, which has a value for each row of `fixes`."""
        return count_tokens(fixes["trace"].to_numpy(), tokens, 2 * self.user_count)

    def compute_dot_products(self, features: csr_array) -> np.ndarray:
        """Returns (first release, second release) dot products of `features`, which has a row for each trace."""
        return np.asarray((features[: self.user_count] @ features[self.user_count :].T).toarray())


def split_releases(fixes: pd.DataFrame, alternate: bool = False) -> Releases:
    """Assigns the earlier half of each user's units to the first release, or every other unit if `alternate`.

    A unit is a fix or, if there is a `file` column, a whole file, so that no file is in both releases. Files that
    overlap in time are one unit. Users with one unit are dropped.
    """
    is_start = np.ones(len(fixes), bool)
    if "file" in fixes:
        indices = pd.Series(np.arange(len(fixes)))
        last_indices = indices.groupby(fixes["file"].to_numpy()).transform("max").cummax()
        is_start[1:] = (last_indices == indices).to_numpy()[:-1]
    units = pd.DataFrame({"user": fixes["user"].to_numpy()[is_start]})
    unit_counts = units.groupby("user")["user"].transform("size")
    user_indices, users = pd.factorize(units["user"].where(unit_counts > 1))
    if len(users) < 2:
        raise TraceError(
            f"Matching needs 2 or more users with 2 or more {'files' if 'file' in fixes else 'points'}, "
            f"and found {len(users)}. Check --area and the user column."
        )
    ranks = units.groupby("user").cumcount()
    is_second = ranks % 2 if alternate else ranks >= unit_counts // 2
    traces = np.where(user_indices < 0, -1, user_indices + len(users) * is_second)[np.cumsum(is_start) - 1]
    order = np.argsort(traces, kind="stable")[(traces < 0).sum() :]
    fixes = fixes.filter(["time", "lat", "lon", "file"]).assign(trace=traces)
    return Releases(fixes.take(order).reset_index(drop=True), len(users))


def find_stay_points(fixes: pd.DataFrame, key: str) -> pd.DataFrame:
    """Returns the arrival time and mean position of each stay of 20 minutes within 200 m.

    `fixes` is sorted by the column `key` and by time. No stay spans two values of `key`.
    """
    stay_ids = _label_stays(mark_run_starts(fixes[key]), fixes["time"].to_numpy(), convert_to_cartesian(fixes))
    members, stay_ids = fixes[stay_ids >= 0], stay_ids[stay_ids >= 0]
    # Longitudes are averaged as offsets, since a stay can cross the 180th meridian.
    arrival_lon = fixes["lon"].to_numpy()[stay_ids]
    members = members.assign(lon=arrival_lon + (members["lon"] - arrival_lon + 180) % 360 - 180)
    stays: pd.DataFrame = members.groupby(stay_ids).agg({key: "first", "time": "first", "lat": "mean", "lon": "mean"})
    return stays.assign(lon=(stays["lon"] + 180) % 360 - 180).reset_index(drop=True)


@numba.njit(cache=True)  # type: ignore[untyped-decorator]
def _label_stays(is_start: np.ndarray, times: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns, for each fix, the index of the first fix of its stay, or -1."""
    stay_ids, anchor = np.full(len(times), -1), 0
    for index in range(1, len(times) + 1):
        is_same_track = index < len(times) and not is_start[index]
        if is_same_track:
            squared_distance = 0.0
            for axis in range(3):
                squared_distance += (positions[index, axis] - positions[anchor, axis]) ** 2
            if squared_distance <= _STAY_METRES**2:
                continue
        # A GPS receiver records nothing indoors, so a stay lasts until the next fix elsewhere.
        if times[index if is_same_track else index - 1] - times[anchor] >= _STAY_SECONDS:
            stay_ids[anchor:index] = anchor
        anchor = index
    return stay_ids
