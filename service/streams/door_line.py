"""Which way a person went: across a door line, and across the picture. Coordinates are the upright picture's."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.source import Region
from gaitdef.model.errors import WalkError
from gaitdef.model.tracking import Track
from gaitdef.service.vocabulary import Direction

_SAMPLE_SECONDS = 0.02
_MARGIN = 0.15  # body heights on each side of the line. Less movement than this may be the tracker's noise
_MIN_HEADING_DISTANCE = 0.25  # body heights


class Path(NamedTuple):
    feet: NDArray[np.float64]  # (T, 2): x and y, every `_SAMPLE_SECONDS`
    heights: NDArray[np.float64]  # (T,)

    @classmethod
    def from_track(cls, track: Track, region_origin: tuple[int, int]) -> Path:
        detections = track[0].track_detections
        seconds = [detection.seconds for detection in detections]
        samples = np.append(np.arange(seconds[0], seconds[-1], _SAMPLE_SECONDS), seconds[-1])
        positions = np.array([detection.position for detection in detections])
        x, y, heights = (np.interp(samples, seconds, column) for column in positions.T)
        return cls(np.stack([x, y + heights / 2], 1) + region_origin, heights)

    def compute_heading(self) -> float | None:
        """The angle from the first position to the last, in radians, or None if they are about the same."""
        dx, dy = self.feet[-1] - self.feet[0]
        return math.atan2(dy, dx) if math.hypot(dx, dy) > _MIN_HEADING_DISTANCE * self.heights.mean() else None


class DoorLine(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float

    def check_region(self, region: Region) -> None:
        """Raises WalkError if the line lies outside `region`, as when it was drawn on a larger stream."""
        left, top, right, bottom = region
        (min_x, max_x), (min_y, max_y) = sorted(self[::2]), sorted(self[1::2])
        if max_x < left or min_x > right or max_y < top or min_y > bottom:
            raise WalkError(
                "invalid_video_option",
                f"`line` lies outside the searched part of the picture, from {left},{top} to {right},{bottom}. "
                "Give it in the pixels of this video's upright picture.",
            )

    def find_direction(self, path: Path) -> Direction | None:
        """The net direction in which the feet crossed the line, while the body covered some part of it.

        Reaching the line, or starting from it, counts too: a door or a recording's end may hide the rest.
        """
        start, vector = np.array(self[:2]), np.subtract(self[2:], self[:2])
        length = float(np.hypot(*vector))
        (dx, dy), offsets = vector / length, path.feet - start
        sides = np.clip(offsets @ (-dy, dx) / path.heights / _MARGIN, -1, 1)  # -1 is left of the line, and 1 right
        feet_along = offsets @ (dx, dy)
        head_along = feet_along - path.heights * dy
        covers_line = (np.maximum(feet_along, head_along) >= 0) & (np.minimum(feet_along, head_along) <= length)
        net_change = np.diff(sides)[covers_line[1:]].sum()
        return "in" if net_change >= 1 else "out" if net_change <= -1 else None
