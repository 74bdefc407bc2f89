"""Converts a stream's timestamps to times that always rise, and records which intervals could be searched."""

from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple, TypedDict

from gaitdef.model.decode.limits import MAX_RECORDING_HOURS
from gaitdef.model.errors import WalkError

DEFAULT_FPS = 25.0
MIN_FPS = 4.5  # a camera that is set to 5 fps often delivers slightly fewer
PAUSE_SECONDS = 1.0  # a longer interval between two frames is a pause in the recording
_BURST_SECONDS = 0.01  # frames that are closer than this were timestamped on arrival, in one burst
_MAX_BURST_FRAMES = 64  # a longer run of such frames is a high-speed camera's
_REORDER_FRAMES = 8  # how far out of order a timestamp may be
_MIN_GAP_SECONDS = 0.29  # the frames of a shorter gap are interpolated
_MIN_WALK_SECONDS = 0.96
_MAX_GAP_COUNT = 1000


def needs_lookahead(timestamps: list[float]) -> bool:
    """Whether `Timeline.advance` needs more `timestamps`, to see past any reordering and the next two bursts."""
    if len(timestamps) <= _REORDER_FRAMES:
        return True
    burst_size = _count_burst_frames(timestamps)
    return burst_size + _count_burst_frames(timestamps[burst_size:]) >= len(timestamps)


def move_earliest_first(timestamps: list[float]) -> None:
    """Repairs files that are timestamped in storage order. Decoders return frames in display order."""
    nearby = timestamps[: _REORDER_FRAMES + 1]
    index = nearby.index(min(timestamp for timestamp in nearby if timestamp > nearby[0] - PAUSE_SECONDS))
    timestamps[0], timestamps[index] = timestamps[index], timestamps[0]


def _count_burst_frames(timestamps: list[float]) -> int:
    """The number of frames in the burst that `timestamps` starts with. It is 1 for an ordinary frame."""
    for count in range(1, min(len(timestamps), _MAX_BURST_FRAMES + 1)):
        if not 0 <= timestamps[count] - timestamps[count - 1] < _BURST_SECONDS:
            return count
    return len(timestamps) if len(timestamps) <= _MAX_BURST_FRAMES else 1


class Timeline(NamedTuple):
    """The time of a stream's latest frame. Jobs store these fields by name."""

    seconds: float = -1.0  # from the start of the stream; negative before the first frame
    offset: float = 0.0  # added to a timestamp, it gives `seconds`
    interval: float = 1 / DEFAULT_FPS  # the latest interval between frames that was not a pause

    def advance(self, timestamps: list[float], skipped_frames: int = 0) -> Timeline:
        """The timeline at the next frame. `timestamps` holds that frame's, then those of the frames that follow it.

        A burst is spread over the time before its arrival. A timestamp that the following ones contradict is ignored.
        After a clock reset, time continues at `interval`. `skipped_frames` could not be decoded before the first frame.
        """
        burst_size = _count_burst_frames(timestamps)
        burst_end, following = timestamps[burst_size - 1], timestamps[burst_size:]
        next_interval = self._measure_interval(timestamps[burst_size - 1 :])
        if self.seconds < 0:
            is_isolated = burst_size == 1 and all(abs(other - burst_end) > PAUSE_SECONDS for other in following)
            if is_isolated and len(following) > 1 and abs(following[1] - following[0]) <= PAUSE_SECONDS:
                burst_end = self._extrapolate_backward(following)  # in place of a corrupt first timestamp
                next_interval = self._measure_interval([burst_end, *following])
            seconds = skipped_frames * next_interval
            return Timeline(seconds, seconds + (burst_size - 1) * next_interval - burst_end, next_interval)

        elapsed, *later = (round(value + self.offset - self.seconds, 7) for value in (burst_end, *following))
        next_elapsed = min((seconds for seconds in later if seconds > 0), default=None)
        if next_elapsed and not 0 < elapsed <= next_elapsed:  # a corrupt timestamp
            return self._replace(seconds=self.seconds + min(self.interval, next_elapsed / 2))
        if not 0 < elapsed <= MAX_RECORDING_HOURS * 3600:  # a clock reset
            seconds = self.seconds + self.interval
            return self._replace(seconds=seconds, offset=seconds + (burst_size - 1) * self.interval - burst_end)
        step = elapsed / burst_size
        if not following:  # nothing confirms the last timestamp, and the last burst may be incomplete
            step = min(step, self.interval)
        if burst_size > 1 and step > 2 * max(next_interval, self.interval):  # a pause, then a flushed buffer
            return Timeline(self.seconds + elapsed - (burst_size - 1) * next_interval, self.offset, next_interval)
        return Timeline(self.seconds + step, self.offset, step if step <= PAUSE_SECONDS else self.interval)

    def _extrapolate_backward(self, timestamps: list[float]) -> float:
        """The timestamp of the frame before `timestamps`."""
        burst_size = _count_burst_frames(timestamps)
        return timestamps[burst_size - 1] - burst_size * self._measure_interval(timestamps[burst_size - 1 :])

    def _measure_interval(self, timestamps: list[float]) -> float:
        """The mean frame interval from `timestamps[0]` to the next burst's end, if plausible, or else `interval`."""
        burst_size = _count_burst_frames(timestamps[1:])
        interval = (timestamps[burst_size] - timestamps[0]) / max(burst_size, 1)
        return interval if 0 < interval <= PAUSE_SECONDS else self.interval


class Gap(TypedDict):
    start: float
    end: float
    code: str


_GAP_DETAILS = {
    "unreadable_file": "The video is damaged or cut short. Export it again, or check the camera's connection.",
    "invalid_rate": "The video has under 5 frames a second, which is too few to measure gait. Raise the camera's frame "
    "rate or, if the file's timestamps are wrong, give the true rate as `fps`.",
    "no_frames": "The video has no frames for this interval, as when a recorder pauses.",
}


@dataclass
class Coverage:
    """The intervals of a stream that could not be searched, up to `end`. Jobs store these fields by name."""

    end: float = 0
    gaps: list[Gap] = field(default_factory=list)
    intervals: list[float] = field(default_factory=list)  # between the latest few frames

    def add_frame(self, seconds: float, *, is_damaged: bool) -> None:
        if (interval := seconds - self.end) <= 0:
            return
        self.intervals = [*self.intervals[-4:], interval]
        if is_damaged:
            self.extend(seconds, "unreadable_file")
        elif median_low(self.intervals) > 1 / MIN_FPS:
            self.extend(seconds, "invalid_rate")
        else:
            self.extend(seconds, "no_frames" if interval > PAUSE_SECONDS else None)

    def extend(self, seconds: float, gap_code: str | None) -> None:
        """Adds the interval from `end` to `seconds`, as a gap unless `gap_code` is None."""
        start, self.end = round(self.end, 3), seconds
        last = self.gaps[-1] if self.gaps else None
        if gap_code is None:
            if last and last["end"] - last["start"] < _MIN_GAP_SECONDS:
                self.gaps.pop()
        elif last and ((last["end"], last["code"]) == (start, gap_code) or len(self.gaps) == _MAX_GAP_COUNT):
            last["end"] = round(seconds, 3)
        else:
            self.gaps.append(Gap(start=start, end=round(seconds, 3), code=gap_code))

    @property
    def searched_seconds(self) -> float:
        return max(round(round(self.end, 3) - sum(gap["end"] - gap["start"] for gap in self.gaps), 3), 0)

    def get_error(self) -> WalkError | None:
        """The cause of the longest gap, if the gaps leave too little to hold a usable walk."""
        if self.searched_seconds >= _MIN_WALK_SECONDS or not self.gaps:
            return None
        code = max(self.gaps, key=lambda gap: gap["end"] - gap["start"])["code"]
        return WalkError(code, _GAP_DETAILS[code])
