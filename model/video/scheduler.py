"""When and where to run the detector: on square crops around motion that no tracked person accounts for."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.source import Frame, Image
from gaitdef.model.silhouette.align import Box
from gaitdef.model.video.networks import DETECTOR_PIXELS
from gaitdef.model.video.segmenter import BodyPosition

_THUMBNAIL_PIXELS = 256 * 144
LAG_SECONDS = 0.19  # between the frames that are compared, in which a walker's limbs move by their own width
_MIN_CHANGE = 0.04  # as a fraction of the scene's range of brightness
_CODEC_NOISE = 4  # levels of brightness by which a codec alone changes a still picture
_CLOSING_KERNEL = np.ones((9, 5), np.uint8)  # thumbnail pixels over which changes count as one moving region

_MIN_INTERVAL, MAX_INTERVAL = 0.3, 0.9  # seconds between two detections. No usable walk is shorter than the maximum
MIN_PERSON_HEIGHT = 32  # pixels. A moving region that is shorter cannot be a person who is large enough to identify
_CROP_HEIGHTS = 2  # a crop's side, in heights of the region in it. The region may be half a person, or several
_MAX_CROPS = 4  # in one detection, however much of the scene moves
# When the camera moves, or a crowd does, the people in a region are far shorter than the region. They stay in view for
# longer than large people, so it is enough to search such a region with small crops every few seconds.
_FINE_CROP_HEIGHTS, _MIN_FINE_SIDE, _MAX_FINE_CROPS, _FINE_INTERVAL = 0.55, 4 * MIN_PERSON_HEIGHT, 16, 3.5


@dataclass(frozen=True)
class Motion:
    changed: NDArray[np.uint8]  # a thumbnail that is 1 where it changed
    scale: float  # the frame's pixels to one of the thumbnail's
    seconds: float  # the time of the frame in which it was measured

    def is_within(self, box: Box) -> bool:
        window = self.changed[self._get_window(box)]
        return bool(np.count_nonzero(window) > 0.01 * window.size)

    def find_regions(self, excluded: Iterable[Box]) -> list[Box]:
        """A box around each moving region outside the `excluded` boxes."""
        changed = self.changed.copy()
        for box in excluded:
            changed[self._get_window(box)] = 0
        regions = cv2.connectedComponentsWithStats(cv2.morphologyEx(changed, cv2.MORPH_CLOSE, _CLOSING_KERNEL))[2][1:]
        return [
            Box(*(round(self.scale * edge) for edge in (x, y, x + width, y + height)))
            for x, y, width, height, _ in regions.tolist()
            if height > len(_CLOSING_KERNEL) // 2
        ]

    def _get_window(self, box: Box) -> tuple[slice, slice]:
        left, top, right, bottom = (max(round(edge / self.scale), 0) for edge in box)
        return np.s_[top : bottom + 1, left : right + 1]


class MotionDetector:
    def __init__(self) -> None:
        self._history: deque[tuple[float, NDArray[np.uint8]]] = deque()

    def update(self, frame: Frame) -> Motion:
        width, height = frame.region_size
        scale = min(0.5, (_THUMBNAIL_PIXELS / (width * height)) ** 0.5)  # shrinking averages the noise
        thumbnail = np.ascontiguousarray(frame.to_image("gray", scale))
        self._history.append((frame.seconds, thumbnail))
        while len(self._history) > 1 and frame.seconds - self._history[1][0] >= LAG_SECONDS:
            self._history.popleft()
        change = _compute_change(thumbnail, self._history[0][1])
        darkest, brightest = np.percentile(thumbnail[::4, ::4], (0.5, 99.5))
        noise = float(np.median(change[::4, ::4]))  # which includes flicker and changes of exposure
        changed = change > max(_MIN_CHANGE * (brightest - darkest), _CODEC_NOISE) + 3 * noise
        return Motion(changed.view(np.uint8), height / len(thumbnail), frame.seconds)


def _compute_change(current: NDArray[np.uint8], earlier: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The difference between two thumbnails, less what a shake or a pan of the camera explains."""
    shift, _ = cv2.phaseCorrelate(earlier.astype(np.float32), current.astype(np.float32))
    translation = np.array([[1, 0, shift[0]], [0, 1, shift[1]]])
    # Where the earlier picture has nothing to show, the present one is kept, and so counts as unchanged.
    stabilised = cv2.warpAffine(
        earlier, translation, current.shape[::-1], current.copy(), borderMode=cv2.BORDER_TRANSPARENT
    )
    return np.asarray(
        min(cv2.absdiff(current, earlier), cv2.absdiff(current, stabilised), key=lambda change: change.sum())
    )


class DetectionScheduler:
    """Detects where there is motion that no tracklet accounts for, and less often while that finds no one.

    It also detects around tracked people who are moving, since someone may be too close to them to show as motion.
    A crop is given as a `BodyPosition`, whose `height` is the crop's side.
    """

    def __init__(self) -> None:
        self._interval, self._last_seconds = _MIN_INTERVAL, -math.inf
        self._last_tracked_seconds = self._last_fine_seconds = -math.inf
        self._random = np.random.default_rng(0)
        self.moving_bodies: list[BodyPosition] = []  # motion in the latest crops that has the shape of one person

    def select_crops(self, frame: Frame, motion: Motion, known: Sequence[BodyPosition]) -> list[BodyPosition]:
        """The crops to detect in, given the `known` people. If there are any, call `record_result` afterwards."""
        if frame.seconds - self._last_seconds < self._interval:
            return []
        width, height = frame.region_size

        def is_entering(box: Box) -> bool:
            return (box.left <= motion.scale or box.right >= width - motion.scale) and 2 * box.width < box.height

        regions = motion.find_regions(position.to_box(0.6, 1.2) for position in known)
        regions = [box for box in regions if box.height >= MIN_PERSON_HEIGHT and not is_entering(box)]
        tiles = (_tile_region(box, min(_CROP_HEIGHTS * box.height, 1.4 * height)) for box in regions)
        crops = self._sample_crops([crop for tile in tiles for crop in tile], _MAX_CROPS)
        min_height = 0.6 * min((position.height for position in known), default=0)  # of a companion
        upright = (box for box in regions if 0.15 < box.width / box.height < 0.8 and box.height > min_height)
        self.moving_bodies = self._sample_crops(list(map(BodyPosition.from_box, upright)), _MAX_CROPS)
        if self._interval == MAX_INTERVAL and frame.seconds - self._last_fine_seconds >= _FINE_INTERVAL:
            large = [box for box in regions if min(box.height, box.width) * _FINE_CROP_HEIGHTS >= _MIN_FINE_SIDE / 2]
            tiles = (_tile_region(box, max(_FINE_CROP_HEIGHTS * box.height, _MIN_FINE_SIDE)) for box in large)
            crops += self._sample_crops([crop for tile in tiles for crop in tile], _MAX_FINE_CROPS)
            self._last_fine_seconds = frame.seconds if large else self._last_fine_seconds
        if frame.seconds - self._last_tracked_seconds >= MAX_INTERVAL:
            moving = [position for position in known if motion.is_within(position.to_box(0.5, 1))]
            crops += [position._replace(height=_CROP_HEIGHTS * position.height) for position in moving]
            self._last_tracked_seconds = frame.seconds if moving else self._last_tracked_seconds
        self._last_seconds = frame.seconds if crops else self._last_seconds
        return crops

    def record_result(self, *, found_person: bool) -> None:
        self._interval = _MIN_INTERVAL if found_person else min(self._interval + _MIN_INTERVAL, MAX_INTERVAL)

    def _sample_crops(self, crops: list[BodyPosition], max_count: int) -> list[BodyPosition]:
        """The choice is random, so that scenery which always moves cannot always take a person's turn."""
        return [crops[index] for index in sorted(self._random.permutation(len(crops))[:max_count])]


def _tile_region(region: Box, side: float) -> Iterator[BodyPosition]:
    """Crops whose central 60% cover `region`."""
    counts = (max(round(length / (0.6 * side)), 1) for length in (region.width, region.height))
    xs, ys = ((np.arange(count) + 0.5) / count for count in counts)
    for x, y in product(region.left + xs * region.width, region.top + ys * region.height):
        yield BodyPosition(float(x), float(y), side)


def detect_people(detector: Callable[[Image], list[Box]], frame: Frame, crop: BodyPosition) -> list[BodyPosition]:
    """The approximate positions in `frame` of the people whom `detector` finds in `crop`."""
    box = crop.to_box(1, 1)
    if (square := frame.crop_square(box.left, box.top, box.height, DETECTOR_PIXELS)) is None:
        return []
    scale = box.height / DETECTOR_PIXELS
    return [
        BodyPosition(box.left + scale * x, box.top + scale * y, scale * height)
        for x, y, height in map(BodyPosition.from_box, detector(square[0]))
        if scale * height >= MIN_PERSON_HEIGHT
    ]
