"""An aligned walk: what reading produces, galleries keep and the network embeds."""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import COVERAGE_THRESHOLD, HEIGHT, WIDTH

Masks = NDArray[np.uint8]  # of 0 and 1
_TICK_TOLERANCE = 0.25  # ticks; a frame this close to a whole tick is used without interpolation
# Optical flow needs 8-bit images. At this scale they can hold signed distances of up to 12 pixels from the outline.
_GREYS_PER_PIXEL = 10

MODEL_FPS = 25.0
LONG_GAP = 0.29  # seconds, about half a step. Frames missing from a shorter gap are interpolated
PREPROCESSING = 2  # increase when alignment, `Walk.clip` or perturbation changes the network's input

_MAGIC, _VERSION = b"GDWK", 1
_HEADER = struct.Struct("<4sHId")  # magic, version, frame count, fps


# Resample frames from any camera to the model's frame rate, interpolating those that are missing.
# Repeating frames instead would add a stutter to every walk from that camera, which makes different people look alike.
# Times are in ticks: one tick is one frame at the model's rate.


def compute_frame_indices(ticks: NDArray[np.float64]) -> NDArray[np.float64]:
    """The fractional frame index of each whole tick, given the frames' times in ticks, starting at 0.

    A whole number selects that frame. 3.5 asks for a frame interpolated halfway between frames 3 and 4.
    """
    whole_ticks = np.arange(round(ticks[-1]) + 1)
    # The margin sends a tie to the earlier frame, whatever the rounding.
    nearest = np.searchsorted((ticks[:-1] + ticks[1:]) / 2 + 1e-3, whole_ticks)
    fractional = np.interp(whole_ticks, ticks, np.arange(len(ticks)))
    gap = np.append(np.diff(ticks), 0)[fractional.astype(np.intp)]
    missing = (gap > 1.01) & (np.abs(ticks[nearest] - whole_ticks) > _TICK_TOLERANCE)
    return np.where(missing, fractional, nearest)


def interpolate_frames(masks: Masks, indices: NDArray[np.float64]) -> Masks:
    """The frames at the fractional indices that `compute_frame_indices` returns, interpolated where needed."""
    fractions, before = np.modf(indices)
    frames = masks[before.astype(np.intp)]
    if gap_indices := np.unique(before[fractions > 0]).astype(np.intp).tolist():
        flow = _create_optical_flow()
        for index in gap_indices:
            ticks = (before == index) & (fractions > 0)
            frames[ticks] = list(_interpolate_masks(masks[index], masks[index + 1], fractions[ticks].tolist(), flow))
    return frames


def _create_optical_flow() -> cv2.DISOpticalFlow:
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow.setFinestScale(0)  # the presets stop at half size or less, where a shin is one pixel wide
    flow.setPatchStride(4)
    flow.setVariationalRefinementIterations(0)
    return flow


def _interpolate_masks(
    first: Masks, second: Masks, fractions: list[float], flow: cv2.DISOpticalFlow
) -> Iterator[Masks]:
    """Interpolate a mask at each fraction in `fractions` of the way from `first` to `second`.

    Both masks' signed distance fields are warped along the optical flow to that moment, and then blended.
    """
    a, b = compute_signed_distance(first), compute_signed_distance(second)
    grey_a, grey_b = (np.clip(128 + _GREYS_PER_PIXEL * distances, 0, 255).astype(np.uint8) for distances in (a, b))
    forward, backward = flow.calc(grey_a, grey_b, None), flow.calc(grey_b, grey_a, None)  # type: ignore[call-overload]
    pixels = np.moveaxis(np.indices(a.shape, np.float32)[::-1], 0, -1)
    for fraction in fractions:
        # Approximate the motion, over the whole gap, of each pixel of the new frame.
        displacement = (1 - fraction) * forward - fraction * backward
        from_a, from_b = (
            cv2.remap(distances, pixels + scale * displacement, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            for distances, scale in ((a, -fraction), (b, 1 - fraction))
        )
        yield ((1 - fraction) * from_a + fraction * from_b > 0).view(np.uint8)


def compute_signed_distance(mask: Masks) -> NDArray[np.float32]:
    """Each pixel's distance from the outline: positive inside the body."""
    inside, outside = (cv2.distanceTransform(region, cv2.DIST_L2, cv2.DIST_MASK_5) for region in (mask, 1 - mask))
    return np.where(mask, inside - 0.5, 0.5 - outside).clip(-len(mask), len(mask)).astype(np.float32)


@dataclass(frozen=True)
class Clip:
    """A walk as the network takes it: thresholded, at the model's frame rate."""

    masks: NDArray[np.uint8]  # (T, 64, 44) of 0 and 1
    joined: NDArray[np.bool_]  # (T - 1,) False where a long gap separates a frame from the next
    # `Embedder.prepare` adds the rest, which the network needs.
    points: NDArray[np.uint8] = field(default_factory=lambda: np.empty((0, 0, 2), np.uint8))  # (T, P, 2) contours
    stride: float | None = None  # in frames

    def __len__(self) -> int:
        return len(self.masks)

    @classmethod
    def of(cls, masks: NDArray[np.uint8]) -> Self:
        """Consecutive frames with no gaps."""
        return cls(masks, np.ones(len(masks) - 1, np.bool_))


@dataclass(frozen=True)
class Walk:
    masks: NDArray[np.uint8]  # (T, 64, 44) coverage from 0 to 255, not yet thresholded
    frames: NDArray[np.float64]  # (T,) rising frame numbers; frame n was seen at n / fps seconds
    fps: float
    # The rest describe how it was read, and are not stored.
    dropped: dict[str, int] = field(default_factory=dict)  # counts of frames left out, by reason
    repaired: dict[str, int] = field(default_factory=dict)  # counts of `specks`, `short_gaps` and `long_gaps`
    height: float | None = None  # the median body's, in the image's own pixels. None for aligned masks
    quality: float | None = None  # from 0 to 1. It is known once a calibrated model has embedded the walk

    @property
    def frames_used(self) -> int:
        return len(self.masks)

    @property
    def frames_dropped(self) -> int:
        return sum(self.dropped.values())

    def interval(self) -> float:
        """The median time between frames, in seconds, ignoring long gaps."""
        steps = np.diff(self.frames) / self.fps
        return float(np.median(steps[steps <= LONG_GAP])) if (steps <= LONG_GAP).any() else 1 / self.fps

    def timeline(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """For each frame of the clip, its fractional index in `masks`; and the clip's `joined` flags."""
        ticks = self.frames * (MODEL_FPS / self.fps)
        ends = [*(np.flatnonzero(np.diff(ticks) > LONG_GAP * MODEL_FPS) + 1), len(ticks)]
        runs = [
            start + compute_frame_indices(ticks[start:end] - ticks[start])
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        indices = np.concatenate(runs)
        joined = np.ones(len(indices) - 1, np.bool_)
        joined[np.cumsum([len(run) for run in runs])[:-1] - 1] = False
        return indices, joined

    def clip(self) -> Clip:
        """The result is cached, because interpolating a slow camera's missing frames is costly."""
        return self._clip

    @cached_property
    def _clip(self) -> Clip:
        indices, joined = self.timeline()
        return Clip(interpolate_frames((self.masks >= COVERAGE_THRESHOLD).view(np.uint8), indices), joined)

    def has_same_timing(self, other: Self) -> bool:
        """Whether another walk with the same silhouettes has the same relative frame times, to a millisecond."""
        own_times, other_times = ((walk.frames - walk.frames[0]) / walk.fps for walk in (self, other))
        return bool(np.allclose(own_times, other_times, rtol=0, atol=1e-3))

    def digest(self) -> str:
        """SHA-256 of the silhouettes alone, so container, frame numbers and rate do not change it."""
        return hashlib.sha256(np.packbits(self.masks >= COVERAGE_THRESHOLD).tobytes()).hexdigest()

    def to_bytes(self) -> bytes:
        """The stored form: the header, then zlib over little-endian float64 frame numbers and the masks."""
        payload = self.frames.astype("<f8").tobytes() + self.masks.tobytes()
        return _HEADER.pack(_MAGIC, _VERSION, len(self.masks), self.fps) + zlib.compress(payload)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError if the bytes are damaged, or were written by a later release."""
        try:
            magic, version, frame_count, fps = _HEADER.unpack_from(data)
            if (magic, version) != (_MAGIC, _VERSION):
                raise ValueError(
                    f"This is not a stored walk of version {_VERSION}. A later release may have written it."
                )
            payload = bytearray(zlib.decompress(data[_HEADER.size :]))
        except (struct.error, zlib.error) as error:
            raise ValueError("The stored walk is damaged. Restore the gallery from a backup.") from error
        masks = np.frombuffer(payload, np.uint8, offset=8 * frame_count).reshape(frame_count, HEIGHT, WIDTH)
        return cls(masks, np.frombuffer(payload, "<f8", frame_count), fps)
