"""Groups fixes into trips, filters users and duplicate trajectories, and splits trips into training and test sets."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gaitdef.traces import TraceError
from gaitdef.traces.grid import Area, compute_cell_ids
from gaitdef.traces.times import SECONDS_PER_DAY
from gaitdef.traces.tokens import mark_run_starts

_TRIP_GAP_SECONDS = 6 * 3600
_TRAINING_FRACTION = 0.8


def _estimate_local_time(time: pd.Series, lon: pd.Series | float) -> np.ndarray:
    """Shifts `time` by the solar time zone of `lon`, so that day boundaries fall at night."""
    return np.asarray(time + 3600 * np.round(lon / 15))


def compute_trip_ids(fixes: pd.DataFrame) -> np.ndarray:
    """Returns each fix's trip, numbered from 0 by user and start time."""
    if "trip" in fixes:
        return np.asarray(fixes.groupby(["user", "trip"], sort=False).ngroup())
    time = _estimate_local_time(fixes["time"], fixes["lon"].groupby(fixes["user"]).transform("median"))
    follows_gap = np.diff(time, prepend=time[0]) >= _TRIP_GAP_SECONDS
    return np.asarray(np.cumsum(mark_run_starts(fixes["user"], np.floor(time / SECONDS_PER_DAY)) | follows_gap) - 1)


def _mark_copies(fixes: pd.DataFrame, trajectory_ids: np.ndarray) -> np.ndarray:
    """Returns a mask of the fixes in raw trajectories that are identical to another user's."""
    digests, users = np.zeros(trajectory_ids.max() + 1, np.uint64), np.full(trajectory_ids.max() + 1, -1)
    np.add.at(
        digests, trajectory_ids, pd.util.hash_pandas_object(fixes[["time", "lat", "lon"]], index=False).to_numpy()
    )
    users[trajectory_ids] = fixes["user"]
    is_shared = pd.Series(users).groupby(digests).transform("nunique").to_numpy() > 1
    # Require three or more fixes, since two people who are together can share one or two check-ins.
    return np.asarray((is_shared & (np.bincount(trajectory_ids) > 2))[trajectory_ids])


def select_fixes(
    fixes: pd.DataFrame, area: Area, min_trajectories: int, keep_copies: bool
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Returns the fixes in `area` of users with at least `min_trajectories`, and counts of those that were dropped.

    The result has a `trip` column, and is in local time. A raw trajectory is a Geolife file, or otherwise a trip.
    """
    # Use one time zone for all users, because a zone for each user would leak their identity to the methods.
    fixes = fixes.assign(trip=compute_trip_ids(fixes), time=_estimate_local_time(fixes["time"], fixes["lon"].median()))
    trajectory_ids = fixes["file" if "file" in fixes else "trip"].to_numpy()
    is_copy = _mark_copies(fixes, trajectory_ids)
    is_kept = np.ones(len(fixes), bool) if keep_copies else ~is_copy
    is_start = is_kept & mark_run_starts(trajectory_ids)
    trajectory_counts = pd.Series(trajectory_ids[is_start]).groupby(fixes["user"].to_numpy()[is_start]).nunique()
    in_area = area.contains(fixes).to_numpy()
    counts = {
        "users_read": fixes["user"].nunique(),
        "copies_kept" if keep_copies else "copies_dropped": len(pd.unique(trajectory_ids[is_copy])),
        "outside_area": int((~in_area).sum()),
    }
    is_kept &= in_area & fixes["user"].isin(trajectory_counts.index[trajectory_counts >= min_trajectories]).to_numpy()
    return fixes[is_kept].reset_index(drop=True), counts


@dataclass(frozen=True)
class Trips:
    """`fixes` is sorted by trip and time. `users` and `is_training` have a value for each trip."""

    fixes: pd.DataFrame
    users: np.ndarray
    is_training: np.ndarray

    @property
    def user_count(self) -> int:
        return int(self.users.max()) + 1

    def compute_paths(self, cell_size: float) -> list[np.ndarray]:
        """Returns each trip's cells with repeats collapsed. Cells are numbered from 0 in the order of their ids."""
        cells = pd.factorize(compute_cell_ids(self.fixes, cell_size), sort=True)[0]
        is_kept = mark_run_starts(self.fixes["trip"], cells)
        return np.split(cells[is_kept], np.flatnonzero(mark_run_starts(self.fixes["trip"])[is_kept])[1:])

    def split_validation(self) -> Trips:
        """Splits the training trips again, for choosing settings without the test trips."""
        return split_trips(self.fixes[self.is_training[self.fixes["trip"]]])


def split_trips(fixes: pd.DataFrame) -> Trips:
    """Marks each user's first 80% of trips for training. A user with one trip cannot be tested, and is dropped."""
    trip_counts = fixes[mark_run_starts(fixes["trip"])].groupby("user")["trip"].nunique()
    testable_users = trip_counts.index[trip_counts > 1]
    if len(testable_users) < 2:
        raise TraceError(
            f"Linking needs 2 or more users with enough trips, and found {len(testable_users)}. "
            "Check --area and the user column, or lower --min-trips."
        )
    fixes = fixes[fixes["user"].isin(testable_users)].sort_values("trip", kind="stable", ignore_index=True)
    is_start = mark_run_starts(fixes["trip"])
    users = pd.factorize(fixes["user"][is_start])[0]
    ranks = pd.Series(users).groupby(users).cumcount().to_numpy()
    is_training = ranks < np.floor(_TRAINING_FRACTION * np.bincount(users)[users] + 1e-9)
    return Trips(fixes.assign(trip=np.cumsum(is_start) - 1), users, is_training)
