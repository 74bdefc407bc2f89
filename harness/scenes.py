"""Synthetic walkers in colour, filmed by a fixed camera, and stand-ins for the networks that would find them."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model import synthetic
from gaitdef.model.silhouette.align import Box
from gaitdef.model.synthetic import IMAGE_HEIGHT, IMAGE_WIDTH
from gaitdef.model.video.models import Networks

WIDTH = 400
_SPEED = 4.5  # pixels a frame
_MARGIN_PIXELS = 45
CROSSING = round((WIDTH + 2 * _MARGIN_PIXELS) / _SPEED)  # frames


class Crossing(NamedTuple):
    """One walk from side to side."""

    person: int
    take: int = 0
    start: int = 0  # the frame
    rightwards: bool = False


def render_scene(crossings: Sequence[Crossing]) -> NDArray[np.uint8]:
    """(frames, 240, 400, 3) RGB at 25 fps: a wall, a pavement, the walkers and some grain."""
    rng = np.random.default_rng(3)
    ground = np.where(np.arange(IMAGE_HEIGHT)[:, None, None] < 170, (196, 184, 166), (150, 152, 156))
    texture = cv2.resize(rng.normal(0, 9, (30, 50)), (WIDTH, IMAGE_HEIGHT), interpolation=cv2.INTER_CUBIC)
    empty = ground + texture[..., None] + rng.normal(0, 1.5, (7, IMAGE_HEIGHT, WIDTH, 1))
    length = max((crossing.start for crossing in crossings), default=0) + CROSSING
    frames: NDArray[np.uint8] = empty.astype(np.uint8)[np.arange(length) % len(empty)]
    for crossing in crossings:
        top, trousers = np.random.default_rng([4, crossing.person]).integers(10, 110, (2, 3))
        clothes = (
            np.where(np.arange(IMAGE_HEIGHT)[:, None, None] < 135, top, trousers).repeat(WIDTH, 1).astype(np.uint8)
        )
        for index, mask in enumerate(
            synthetic.render_walk(crossing.person, frames=CROSSING, take=crossing.take, travel=0)
        ):
            shift = np.array(
                [[1, 0, round(WIDTH + _MARGIN_PIXELS - _SPEED * index - IMAGE_WIDTH / 2)], [0, 1, 0]], np.float32
            )
            shifted = cv2.warpAffine(mask, shift, (WIDTH, IMAGE_HEIGHT), flags=cv2.INTER_NEAREST)
            cv2.copyTo(
                clothes, cv2.flip(shifted, 1) if crossing.rightwards else shifted, frames[crossing.start + index]
            )
    return frames


def _find_dark_regions(image: NDArray[np.uint8]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The labels and statistics of the regions that are darker than the scene, as the walkers' clothes are."""
    brightest = np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])  # far faster than max(-1)
    lit = brightest[brightest > 2]  # not a crop's black padding
    is_dark = (brightest > 2) & (brightest < 0.68 * np.percentile(lit, 70)) if lit.size else brightest > 2
    _, labels, stats, _ = cv2.connectedComponentsWithStats(
        cv2.morphologyEx(is_dark.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    )
    return labels, stats


def _detect_people(image: NDArray[np.uint8]) -> list[Box]:
    regions = _find_dark_regions(image)[1][1:].tolist()
    return [Box(x, y, x + width, y + height) for x, y, width, height, _ in regions if height > max(width, 20)]


def _segment_person(crop: NDArray[np.uint8]) -> NDArray[np.bool_] | None:
    labels, _ = _find_dark_regions(crop)
    central = np.bincount(labels[96:160, 92:164].ravel())[1:]  # wide enough for one frame's walking at 5 fps
    return labels == 1 + central.argmax() if central.sum() > 400 else None


# The real networks take only some drawn walkers for people. These find every one, by colour.
STUB_NETWORKS = Networks(_detect_people, _segment_person)
