"""The caller's options for reading an upload, a recording or a camera."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gaitdef.model.errors import Purpose, WalkError


class Point(NamedTuple):
    """A time in a video, and a position in its upright picture, in pixels from the top left corner."""

    seconds: float
    x: float
    y: float

    def __str__(self) -> str:
        return f"{self.seconds:g},{self.x:g},{self.y:g}"


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """What a video does not state, or states incorrectly."""

    fps: float | None = None  # replaces the video's timestamps
    rotate: int | None = None  # degrees clockwise, applied after the video's display matrix
    pixel_aspect: float | None = None  # a stored pixel's width over its height. It replaces the video's own ratio
    stream: int | None = None  # the index among the video streams


@dataclass(frozen=True, kw_only=True)
class ReadRequest(VideoOptions):
    purpose: Purpose = "identify"
    timestamps: Sequence[float] | None = None
    label: int | None = None  # the person to take from a label map, or the track to take from JSON
    point: Point | None = None  # the person to take from ordinary video
    start: float | None = None  # seconds from the first frame
    end: float | None = None

    def __post_init__(self) -> None:
        if self.end is not None and self.end <= (self.start or 0):
            raise WalkError("invalid_stretch", "`end` must be later than `start`. Give both in seconds.")

    def reject_video_options(self) -> None:
        """Raises WalkError if an option that applies only to a single video file is set."""
        for name in ("rotate", "pixel_aspect", "stream"):
            if getattr(self, name) is not None:
                raise WalkError("invalid_video_option", f"`{name}` applies only to a video that is sent on its own.")
