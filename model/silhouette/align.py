"""Find the body in a raw mask, and align it to the 64x44 format that is standard in gait recognition."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import COVERAGE_THRESHOLD, HEIGHT, MIN_BODY_HEIGHT, WIDTH

MIN_COMPONENT_RATIO = 0.05  # connected components smaller than this fraction of the largest are noise
MAX_ASPECT_RATIO = 6.5  # height over width; anything slimmer is a pole or an edge, not a second person
MAX_COMPONENTS = 32


class Box(NamedTuple):
    left: int
    top: int
    right: int  # exclusive, as is bottom
    bottom: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    def gaps(self, other: Box) -> tuple[int, int]:
        """The horizontal and vertical gaps between the boxes, which are negative where they overlap."""
        return (
            max(self.left, other.left) - min(self.right, other.right),
            max(self.top, other.top) - min(self.bottom, other.bottom),
        )

    def union(self, other: Box) -> Box:
        return Box(*map(min, self[:2], other[:2], strict=True), *map(max, self[2:], other[2:], strict=True))


@dataclass(frozen=True)
class Body:
    """One frame's aligned mask, with the facts about the original image that alignment discards."""

    mask: NDArray[np.uint8]  # (64, 44) coverage
    box: Box  # the bounding box in the image
    image: tuple[int, int]  # the image's height and width
    specks: bool  # some components were not part of the body, and were removed
    has_second_person: bool  # the frame shows a second person


def find_body(mask: NDArray[np.uint8]) -> Body | None:
    """The aligned body in an (H, W) mask that is zero on the background, or None if there is none."""
    x, y, width, height = cv2.boundingRect(mask)
    if height < MIN_BODY_HEIGHT:
        return None
    crop = mask[y : y + height, x : x + width]
    image = mask.shape[0], mask.shape[1]
    if cv2.connectedComponents(crop)[0] == 2:  # one component and the background. Statistics take three times as long
        return Body(
            _align_crop(crop > 0), Box(x, y, x + width, y + height), image, specks=False, has_second_person=False
        )
    count, labels, stats, _ = cv2.connectedComponentsWithStats(crop)
    components, box, has_second_person = select_body_components(stats[1:])
    if box.height < MIN_BODY_HEIGHT:
        return None
    window = np.s_[box.top : box.bottom, box.left : box.right]
    specks = len(components) < count - 1
    body = (
        np.logical_or.reduce([labels[window] == component + 1 for component in components])
        if specks
        else crop[window] > 0
    )
    image_box = Box(box.left + x, box.top + y, box.right + x, box.bottom + y)
    return Body(_align_crop(body), image_box, image, specks, has_second_person)


def select_body_components(stats: NDArray[np.generic]) -> tuple[list[int], Box, bool]:
    """Assemble the body from connected components, starting with the largest.

    `stats` holds OpenCV's statistics for each component. Returns the indices of the body's components, their bounding
    box, and whether a remaining component looks like a second person.
    """
    rows = np.asarray(stats, np.int64)
    order = np.argsort(-rows[:, 4], kind="stable")[:MAX_COMPONENTS]
    largest = int(rows[order[0], 4])
    unassigned = {
        component: (Box(x, y, x + width, y + height), area)
        for component, (x, y, width, height, area) in zip(order.tolist(), rows[order].tolist(), strict=True)
        if area >= MIN_COMPONENT_RATIO * largest
    }
    components = [int(order[0])]
    box = unassigned.pop(components[0])[0]
    while adjacent := [
        component
        for component, (other_box, area) in unassigned.items()
        if _is_body_part(box, other_box, area / largest)
    ]:
        for component in adjacent:
            box = box.union(unassigned.pop(component)[0])
        components += adjacent
    has_second_person = any(
        area > largest / 3
        and other_box.height > 0.4 * box.height
        and 1.2 < other_box.height / other_box.width < MAX_ASPECT_RATIO
        for other_box, area in unassigned.values()
    )
    return components, box, has_second_person


def _is_body_part(body: Box, component: Box, area_ratio: float) -> bool:
    gap_x, gap_y = body.gaps(component)
    beside = -gap_y > 0.7 * body.height and -gap_x < 0.5 * min(body.width, component.width)
    if beside and area_ratio > 0.4:  # nearly as tall and of comparable area, so another person and not a limb
        return False
    size = max(body.height, component.height)
    # Reject a small piece that is higher than the body and off to one side, since a head would be directly above it.
    if gap_x > 0 and area_ratio < 0.25 and component.top < body.top:
        return False
    # Allow a large vertical gap, because segmenters can lose whole legs and keep the shoes. Only a small piece above
    # the body has to be close.
    return gap_x < 0.25 * size and gap_y < (0.6 if component.top > body.top or area_ratio > 0.25 else 0.25) * size


def _align_crop(body: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Scale a tight crop to 64 rows, and centre it on the column that splits its area in half."""
    height = len(body)
    body = body[:, : 4 * height]  # no person is wider, and a sliver would scale up without bound
    scale = HEIGHT / height
    # Pad with spare columns so that both axes use exactly the same scale. Rounding the width would make the body jitter
    # from frame to frame.
    padded = np.zeros((height, body.shape[1] + int(1 / scale) + 2), np.uint8)
    np.multiply(body, np.uint8(255), out=padded[:, : body.shape[1]])
    scaled = cv2.resize(
        padded, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    )
    cumulative_area = scaled.sum(0, dtype=np.int32).cumsum()
    left = int(cumulative_area.searchsorted(cumulative_area[-1] / 2, "right")) - WIDTH // 2
    cropped = scaled[:, max(left, 0) : left + WIDTH]
    aligned = np.zeros((HEIGHT, WIDTH), np.uint8)
    aligned[:, max(-left, 0) :][:, : cropped.shape[1]] = cropped
    return aligned


def is_aligned(masks: NDArray[np.uint8]) -> bool:
    """Whether (T, 64, 44 or 64) coverage is already aligned, rather than raw frames that happen to be that size."""
    sample = masks[:: len(masks) // 16 + 1] >= COVERAGE_THRESHOLD
    cumulative_area = sample.sum(1, dtype=np.uint8).cumsum(1)
    centred = np.abs((2 * cumulative_area > cumulative_area[:, -1:]).argmax(1) - masks.shape[2] / 2) <= 2
    full_height = sample[:, :2].any((1, 2)) & sample[:, -2:].any((1, 2))
    return bool(3 * (centred & full_height).sum() >= np.count_nonzero(cumulative_area[:, -1]))


def crop_to_width(masks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    margin = (masks.shape[2] - WIDTH) // 2
    return np.ascontiguousarray(masks[:, :, margin : margin + WIDTH])
