"""Resource limits for one upload. Each is checked from a header, before memory is allocated."""

from dataclasses import dataclass, field
from threading import Lock
from typing import Literal

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.errors import WalkError
from gaitdef.uploads import MAX_BYTES, MAX_ENTRIES

MIB = 1 << 20
MAX_FRAMES = 4_000  # a minute at 60 fps is 3,600
MAX_SECONDS = 160  # 4,000 frames at the model's rate
MAX_FRAME_PIXELS = 4096 * 2304
FFMPEG_MAX_PIXELS = str(MAX_FRAME_PIXELS * 11 // 10)  # its decoders pad their buffers, and count the padding
MAX_PIXELS = 8_000_000_000  # a minute of 1080p at 60 fps is 7.5 billion
MAX_MEMBER_BYTES = 64 * MIB  # an archive member that must be loaded into memory
MAX_EXPANDED_BYTES = 12 * 1024 * MIB  # streamed; a minute of 1080p in 24-bit BMP at 30 fps is 10.4 GiB
MAX_JSON_BYTES = 16 * MIB
MAX_MASKS = 100_000  # of everyone in a JSON file together
MAX_RECORDING_BYTES = 50 * 10**9
MAX_RECORDING_HOURS = 24
MAX_ASPECT = 8  # how far from square a pixel may be
MAX_DETECTIONS = 16_000  # in all frames together: four people in view throughout the longest video

Kind = Literal["masks", "image", "video"]
_SIZE_ADVICE: dict[Kind, str] = {
    "masks": "Scale the masks down or crop them.",
    "image": "If it is a photograph, send a video of the walk instead. If it is a silhouette, make it smaller.",
    "video": "Export the video at 4K or less.",
}


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise WalkError(
            "upload_too_large",
            f"The upload is over {MAX_BYTES // MIB} MiB. Send a shorter or more compressed walk.",
        )


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise WalkError("archive_too_large", f"There are over {MAX_ENTRIES:,} files. Send the frames of one walk only.")


def check_member(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise WalkError(
            "archive_too_large",
            f"A packed file expands to over {MAX_MEMBER_BYTES // MIB} MiB. Send it on its own, or as smaller frames.",
        )


def create_frame_size_error(kind: Kind, size: str = "") -> WalkError:
    return WalkError("frame_too_large", f"A frame is {size}over {MAX_FRAME_PIXELS:,} pixels. {_SIZE_ADVICE[kind]}")


def check_frame(height: int, width: int, kind: Kind = "masks") -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise create_frame_size_error(kind, f"{width}x{height}, ")


def check_aspect(aspect: float) -> None:
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise WalkError(
            "unsupported_format",
            f"The file says that its pixels are {aspect:.3g} times as wide as they are tall. "
            "Save it again with square pixels.",
        )


def check_masks(count: int) -> None:
    if count > MAX_MASKS:
        raise WalkError("walk_too_large", f"The JSON lists over {MAX_MASKS:,} masks. Send one person's walk only.")


def check_frames(count: int, pixels: int = 0) -> None:
    if count > MAX_FRAMES:
        raise WalkError("walk_too_large", f"There are over {MAX_FRAMES:,} frames. A few seconds of walking is enough.")
    if pixels > MAX_PIXELS:
        raise WalkError(
            "walk_too_large", f"The frames hold over {MAX_PIXELS:,} pixels in all. Send fewer, or scale them down."
        )


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise WalkError("walk_too_large", f"The walk lasts over {MAX_SECONDS} s. A few seconds of walking is enough.")


def check_recording(seconds: float) -> None:
    if seconds > MAX_RECORDING_HOURS * 3600 + 60:  # a recorder's file for one day runs over by a few seconds
        raise WalkError("recording_too_large", f"The recording lasts over {MAX_RECORDING_HOURS} hours. Split it.")


def check_detection_count(detection_count: int) -> None:
    if detection_count > MAX_DETECTIONS:
        raise WalkError(
            "walk_too_large",
            f"The video has over {MAX_DETECTIONS:,} moving figures in all its frames. Give `start` and `end`, or "
            "send it in shorter clips.",
        )


@dataclass
class Budget:
    """What this upload has used so far, across all its files."""

    frames: int = 0
    pixels: int = 0
    entries: int = 0
    expanded: int = 0
    probed_bytes: int = 0  # bytes that FFmpeg has been asked to recognise
    images: int = 0  # the number of image names in the upload's file list
    _lock: Lock = field(default_factory=Lock)

    def spend(self, height: int, width: int, frames: int = 1, kind: Kind = "masks") -> None:
        check_frame(height, width, kind)
        checkpoint()
        with self._lock:
            self.frames += frames
            self.pixels += frames * height * width
        check_frames(self.frames, self.pixels)
        if 8 <= self.frames < self.images:  # extrapolate the pixel total, to fail before decoding it all
            check_frames(self.images, self.pixels * self.images // self.frames)

    def expect(self, images: int) -> None:
        self.images += images
        check_frames(self.images)

    def expand(self, size: int) -> None:
        self.entries += 1
        self.expanded += size
        check_entries(self.entries)
        if self.expanded > MAX_EXPANDED_BYTES:
            raise WalkError(
                "archive_too_large",
                f"The archive expands to over {MAX_EXPANDED_BYTES >> 30} GiB. Send a shorter walk, or PNG frames.",
            )
