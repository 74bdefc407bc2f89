"""One person in one frame: segmenting a crop around them, and what is kept of their silhouette."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.source import Frame, Image
from gaitdef.model.silhouette.align import Body, Box, find_body
from gaitdef.model.video.networks import SEGMENTER_PIXELS

Colours = NDArray[np.float64]  # (bands, 3): the mean colour of each horizontal band of a body, from the head down
# Returns the (256, 256) mask of the person at the centre of a crop, or None. Several threads may call it at once.
Segmenter = Callable[[Image], NDArray[np.bool_] | None]

SAME_CLOTHES, OTHER_CLOTHES = 12.5, 25  # a colour distance is under the first, or over the second
_CROP_HEIGHTS = 1.4  # a crop's side, in body heights
_STILL_COLUMNS = np.s_[48:-48]  # of a crop
_TRUNK_WIDTH = 0.28  # in body heights
_EDGE_MARGIN = 0.01  # body heights from the frame's edge, within which a body counts as cut by it
_COLOUR_BANDS = 6
MAX_BLACK_LEVEL = 10  # of padding or a privacy mask, after compression


class BodyPosition(NamedTuple):
    """A body's centre and height, in the frame's pixels. Unlike a box's width, these do not vary with the stride."""

    x: float
    y: float
    height: float

    @classmethod
    def from_box(cls, box: Box) -> BodyPosition:
        return cls((box.left + box.right) / 2, (box.top + box.bottom) / 2, box.height)

    def to_box(self, width: float, height: float) -> Box:
        """The box around this position whose `width` and `height` are multiples of the body's height."""
        dx, dy = width * self.height / 2, height * self.height / 2
        return Box(round(self.x - dx), round(self.y - dy), round(self.x + dx), round(self.y + dy))

    def measure_offset(self, other: BodyPosition) -> float:
        """The distance between the two centres, in this body's heights."""
        return math.dist(self[:2], other[:2]) / self.height

    def is_aligned_with(self, other: BodyPosition) -> bool:
        """Whether the centre of `other` lies on this body's midline, so that a crop there gives the same person."""
        return abs(other.x - self.x) < _TRUNK_WIDTH / 3 * self.height and abs(other.y - self.y) < self.height / 4

    def intersects(self, other: BodyPosition) -> bool:
        """Whether the two trunks overlap, so that the segmenter could take either person for the other."""
        return max(self.to_box(_TRUNK_WIDTH, 0.7).gaps(other.to_box(_TRUNK_WIDTH, 0.7))) < 0


@dataclass(frozen=True)
class PersonDetection:
    frame_index: int
    seconds: float
    position: BodyPosition
    body: Body  # aligned, with its box in the frame's pixels
    outline: list[NDArray[np.int32]]  # polygons of (N, 2) points, in the frame's pixels
    colours: Colours
    is_occluded: bool  # black padding or a privacy mask hides part of the body
    still: bytes | None  # a JPEG of the person. A tracklet keeps only a few a second

    @property
    def is_at_side(self) -> bool:
        """Whether the trunk has reached a side of the frame, as it does on the way in or out."""
        trunk = self.position.to_box(_TRUNK_WIDTH, 1)
        return trunk.left <= 0 or trunk.right >= self.body.image[1]

    def measure_overlap(self, other: PersonDetection) -> float:
        """The fraction of the smaller of the two silhouettes that lies on the other."""
        if max(self.body.box.gaps(other.body.box)) > 0:
            return 0
        window = self.body.box.union(other.body.box)
        own_mask, other_mask = self._draw_silhouette(window), other._draw_silhouette(window)
        return float((own_mask & other_mask).sum() / min(own_mask.sum(), other_mask.sum()))

    def _draw_silhouette(self, window: Box) -> NDArray[np.uint8]:
        """The silhouette, dilated by a pixel, in a small image of `window`."""
        canvas, scale = np.zeros((130, 130), np.uint8), 128 / max(window.height, window.width)
        polygons = [((points - window[:2]) * scale).astype(np.int32) for points in self.outline]
        cv2.fillPoly(canvas, polygons, 1)
        cv2.polylines(canvas, polygons, True, 1, 2)
        return canvas


def segment_person(segmenter: Segmenter, frame: Frame, position: BodyPosition) -> PersonDetection | None:
    """The person at about `position` in `frame`, or None if no one is there."""
    side = max(round(_CROP_HEIGHTS * position.height), 1)
    origin, scale = np.rint([position.x - side / 2, position.y - side / 2]).astype(int), side / SEGMENTER_PIXELS
    if (square := frame.crop_square(int(origin[0]), int(origin[1]), side, SEGMENTER_PIXELS)) is None:
        return None
    crop, inside = square
    if (raw_mask := segmenter(crop)) is None or (body := find_body(mask := _remove_side_fragments(raw_mask))) is None:
        return None
    window = np.s_[body.box.top : body.box.bottom, body.box.left : body.box.right]
    silhouette, corner = np.ascontiguousarray(mask[window]), origin + scale * np.array(body.box[:2])
    height = scale * body.box.height
    x = corner[0] + scale * (np.nonzero(silhouette)[1].mean() + 0.5)
    edges = np.r_[corner, origin + scale * np.array(body.box[2:])]
    box = _snap_to_edges(edges, frame.region_size, _EDGE_MARGIN * height + 1)
    contours = cv2.findContours(silhouette, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    polygons = (cv2.approxPolyDP(contour, 1, True)[:, 0] for contour in contours)
    bands = zip(np.array_split(crop[window], _COLOUR_BANDS), np.array_split(silhouette, _COLOUR_BANDS), strict=True)
    return PersonDetection(
        frame.index,
        frame.seconds,
        BodyPosition(float(x), float(corner[1] + height / 2), height),
        replace(body, box=box, image=frame.region_size[::-1], has_second_person=False),
        [np.rint(corner + scale * polygon).astype(np.int32) for polygon in polygons],
        np.array([cv2.mean(pixels, band_mask)[:3] for pixels, band_mask in bands]),
        _touches_black_area(crop, Box(*inside), body.box, scale),
        cv2.imencode(".jpg", crop[:, _STILL_COLUMNS, ::-1], (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes(),
    )


def compute_colour_distance(first: Colours, second: Colours) -> float:
    """The mean difference between two bodies' bands, in levels from 0 to 255."""
    return float(np.abs(first - second).mean())


def _remove_side_fragments(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Keeps the largest run of occupied columns. A detached piece beside a body is usually a companion's limb."""
    column_areas = mask.sum(0)
    runs = np.cumsum(column_areas == 0)
    return np.asarray(mask & (runs == np.bincount(runs, column_areas).argmax()), np.uint8)


def _snap_to_edges(edges: NDArray[np.float64], size: tuple[int, int], margin: float) -> Box:
    """The box, with each of its `edges` that is within `margin` of an image of `size`, or past it, moved on to it."""
    near = np.where(edges[:2] < margin, 0, edges[:2])
    far = np.where(edges[2:] > np.subtract(size, margin), size, edges[2:])
    return Box(*np.rint(np.r_[near, far]).astype(int).tolist())


def _touches_black_area(crop: Image, inside: Box, box: Box, scale: float) -> bool:
    """Whether `box` reaches a straight border between black and the picture. A dark scene has no such border.

    `inside` is the part of `crop` that lies in the frame, and `scale` is the frame's pixels to one of the crop's.
    """
    blur = math.ceil(2 / scale)  # scaling and compression spread the border over two of the frame's lines
    margin = round(_EDGE_MARGIN * box.height) + blur + 1
    rows = np.s_[max(box.top - margin, inside.top) : min(box.bottom + margin, inside.bottom)]
    columns = np.s_[max(box.left - margin, inside.left) : min(box.right + margin, inside.right)]
    # The rows span the crop, so that the background and not the body decides whether one is lit.
    for lines in (crop[rows, inside.left : inside.right, 1], crop[rows, columns, 1].T):
        is_lit = lines > MAX_BLACK_LEVEL
        if is_lit.size and len(lit_lines := np.flatnonzero(is_lit.any(1))):
            first, last = lit_lines[0], lit_lines[-1]
            if first > 0 and is_lit[min(first + blur, last)].mean() > 0.7:
                return True
            if last < len(lines) - 1 and is_lit[max(last - blur, first)].mean() > 0.7:
                return True
    return False
