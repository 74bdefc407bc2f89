"""Cells, trips, stay points and splits, on synthetic fixes."""

import numpy as np
import pandas as pd
import pytest

from gaitdef.traces import TraceError
from gaitdef.traces.grid import Area, compute_cell_ids, compute_step_distances, convert_to_cartesian, snap_to_grid
from gaitdef.traces.releases import find_stay_points, split_releases
from gaitdef.traces.trips import compute_trip_ids, select_fixes, split_trips

WHOLE_EARTH = Area.parse("all")


def make_fixes(hours, **columns):
    return pd.DataFrame({"user": 0, "time": 3600.0 * np.array(hours), "lat": 10.0, "lon": 0.0} | columns)


def group_by_trace(releases, column):
    return releases.fixes.groupby("trace")[column].agg(list).tolist()


@pytest.mark.parametrize("cell_size", [10, 100, 50_000])
def test_snapping_moves_fixes_within_a_square_cell_at_any_latitude(cell_size):
    rng = np.random.default_rng(0)
    fixes = pd.DataFrame({"lat": rng.uniform(-80, 80, 5000), "lon": rng.uniform(-179, 179, 5000)})
    snapped = snap_to_grid(fixes, cell_size)
    distances = np.linalg.norm(convert_to_cartesian(snapped) - convert_to_cartesian(fixes), axis=1)
    assert distances.max() == pytest.approx(cell_size / 2**0.5, rel=0.03)
    assert (compute_cell_ids(snapped, cell_size) == compute_cell_ids(fixes, cell_size)).all()


def test_areas_distances_and_stay_points_cross_the_180th_meridian():
    fixes = make_fixes([0, 1, 1.1], lat=0.0, lon=[179.9996, -179.9998, 0])
    assert Area.parse("-1,1,179,-179").contains(fixes).tolist() == [True, True, False]
    assert compute_step_distances(fixes)[1] == pytest.approx(66.7, abs=0.1)
    assert find_stay_points(fixes, "user")["lon"].tolist() == pytest.approx([179.9999])


@pytest.mark.parametrize("text", ["1,2,3", "2,1,3,4", "a,b,c,d", "116,117,39,40", "1,2,nan,4"])
def test_invalid_area_is_rejected(text):
    with pytest.raises(TraceError, match="SOUTH,NORTH"):
        Area.parse(text)


def test_trips_end_at_six_hour_gaps_and_local_midnight():
    assert compute_trip_ids(make_fixes([1, 6.9, 12.9, 23, 25])).tolist() == [0, 0, 1, 2, 3]
    assert compute_trip_ids(make_fixes([15, 17, 23, 25], lon=120.0)).tolist() == [0, 1, 2, 2]


def test_all_users_share_one_time_zone():
    fixes = make_fixes([1, 1, 1], user=[0, 1, 2], lon=[7.4, 7.6, 7.7])  # on both sides of a zone boundary
    assert select_fixes(fixes, WHOLE_EARTH, 1, keep_copies=True)[0]["time"].tolist() == [7200] * 3


def test_trip_column_is_scoped_by_user_and_ordered_by_time():
    fixes = make_fixes([1, 50, 99, 1], user=[0, 0, 0, 1], trip=[9, 9, 2, 9])
    assert compute_trip_ids(fixes).tolist() == [0, 0, 1, 2]


def test_copies_and_users_with_few_trips_are_dropped(make_source):
    fixes = make_source(user_count=3, day_count=12).fixes
    fixes = pd.concat([fixes, fixes[:24].assign(user=3)], ignore_index=True)  # three of user 0's days
    selected, counts = select_fixes(fixes, WHOLE_EARTH, 10, keep_copies=False)
    assert (set(selected["user"]), counts["copies_dropped"]) == ({1, 2}, 6)
    selected, counts = select_fixes(fixes, WHOLE_EARTH, 10, keep_copies=True)
    assert (set(selected["user"]), counts["copies_kept"]) == ({0, 1, 2}, 6)


def test_test_trips_come_last_and_are_excluded_from_validation(make_source):
    fixes = make_source(user_count=2, day_count=15).fixes
    trips = split_trips(fixes.assign(trip=compute_trip_ids(fixes)))
    assert trips.is_training.tolist() == ([True] * 12 + [False] * 3) * 2
    test_fixes = trips.fixes[~trips.is_training[trips.fixes["trip"]]]
    validation = trips.split_validation()
    assert validation.is_training.tolist() == ([True] * 9 + [False] * 3) * 2
    assert validation.fixes["time"].max() < test_fixes["time"].min()


@pytest.mark.parametrize(
    ("alternate", "expected"), [(False, [[1, 2], [1], [3, 90], [2]]), (True, [[1, 3], [1], [2, 90], [2]])]
)
def test_releases_halve_each_users_fixes_by_count(alternate, expected):
    fixes = make_fixes([1, 2, 3, 90, 1, 1, 2], user=[0, 0, 0, 0, 1, 2, 2])
    releases = split_releases(fixes.assign(time=fixes["time"] / 3600), alternate)
    assert group_by_trace(releases, "time") == expected
    assert "user" not in releases.fixes


@pytest.mark.parametrize(
    ("alternate", "expected"),
    [(False, [[0], [5], [1, 2, 1, 2, 3, 3], [6, 6]]), (True, [[0, 3, 3], [5], [1, 2, 1, 2], [6, 6]])],
)
def test_releases_never_split_a_file_or_files_that_overlap_in_time(alternate, expected):
    fixes = make_fixes(range(12), user=[0] * 7 + [1] * 2 + [2] * 3, file=[0, 1, 2, 1, 2, 3, 3, 4, 4, 5, 6, 6])
    assert group_by_trace(split_releases(fixes, alternate), "file") == expected


def test_validation_releases_contain_only_the_first_release(make_source):
    releases = split_releases(make_source().fixes)
    first_release = releases.fixes[releases.fixes["trace"] < releases.user_count]
    assert sorted(releases.split_validation().fixes["time"]) == sorted(first_release["time"])


def test_stay_point_requires_twenty_minutes_within_200_metres():
    fixes = make_fixes([0, 0.2, 0.4, 0.5, 0.6, 9], lat=[10, 10.001, 10.01, 10.02, 10.03, 10.03], user=[0] * 5 + [1])
    assert find_stay_points(fixes, "user").to_numpy().tolist() == [pytest.approx([0, 0, 10.0005, 0])]
