"""Timestamps as recorders write them, repaired to the times at which the frames were captured."""

import numpy as np
import pytest

from gaitdef.model.decode.timeline import Coverage, Timeline, move_earliest_first, needs_lookahead

INDICES = np.arange(160)
REGULAR = INDICES / 25


def repair_timestamps(timestamps):
    timeline, remaining, window, seconds = Timeline(), list(timestamps), [], []
    while remaining or window:
        while remaining and needs_lookahead(window):
            window.append(remaining.pop(0))
        move_earliest_first(window)
        timeline = timeline.advance(window)
        seconds.append(timeline.seconds)
        del window[0]
    return np.array(seconds)


@pytest.mark.parametrize(
    "timestamps",
    [
        *(INDICES // size * size / 25 + INDICES % size / 1000 for size in (2, 5, 12, 32)),
        np.minimum(INDICES, 12) / 1000 + np.maximum(INDICES - 12, 0) / 25,
        np.where((INDICES > 50) & (INDICES < 62), 62 / 25, REGULAR),
        np.full(160, 7.0),
        np.where(INDICES < 80, REGULAR + 600, REGULAR - 80 / 25),
        (REGULAR - 3) % (2**33 / 90_000),
        (INDICES // 4 * 4 + np.array([2, 1, 3, 0])[INDICES % 4]) / 25,
    ],
    ids=["2", "5", "12", "32", "initial burst", "stall", "constant", "reset", "overflow", "storage order"],
)
def test_regular_frames_get_regular_times(timestamps):
    assert repair_timestamps(timestamps) == pytest.approx(REGULAR, abs=0.002)


@pytest.mark.parametrize("index", [0, 1, 80, 158, 159])
@pytest.mark.parametrize("error_seconds", [-11_930, -3, 3, 11_930])
def test_one_corrupt_timestamp_moves_no_frame(index, error_seconds):
    assert repair_timestamps(REGULAR + error_seconds * (index == INDICES)) == pytest.approx(REGULAR, abs=0.002)


@pytest.mark.parametrize("fps", [1, 5, 30, 240, 1000])
def test_true_timestamps_are_unchanged(fps):
    timestamps = INDICES / fps + 600 * (INDICES >= 80)
    assert repair_timestamps(timestamps + 50) == pytest.approx(timestamps, abs=1e-4)


def test_a_buffer_that_is_flushed_after_a_pause_keeps_the_frame_rate():
    expected = REGULAR + 600 * (INDICES >= 80)
    timestamps = np.where((INDICES >= 80) & (INDICES < 92), expected[92], expected)
    assert repair_timestamps(timestamps) == pytest.approx(expected, abs=0.002)


def test_the_number_of_gaps_is_bounded_and_unsearched_time_is_never_counted():
    coverage = Coverage()
    for index in range(30_000):
        coverage.add_frame(index / 25 + index // 10 * 2, is_damaged=False)
    assert len(coverage.gaps) == 1000 and coverage.searched_seconds <= 30_000 / 25
