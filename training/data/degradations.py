"""Simulated faults in walks. Each is a function from (T, H, W) masks of 0 and 255 to masks of the same kind.

They need a margin around the body, so pass aligned walks through `enlarge_and_pad` first. All are deterministic and
composable.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

Masks = NDArray[np.uint8]
Degradation = Callable[[Masks], Masks]


def enlarge_and_pad(aligned: Masks) -> Masks:
    """Enlarge an aligned walk to 128 pixels tall and add a margin, so that it resembles raw camera masks."""
    levels = (aligned > 0).astype(np.uint8) * 255
    doubled = np.array([cv2.resize(mask, None, fx=2, fy=2) >= 128 for mask in levels], np.uint8) * 255
    return np.pad(doubled, ((0, 0), (20, 20), (36, 36)))


def _apply_per_frame(draw: Callable[..., Masks]) -> Callable[..., Masks]:
    """Turn a function of one mask and its bounding box (x, y, width, height) into a function of a whole walk."""

    def degrade(masks: Masks, **options: float) -> Masks:
        return np.array(
            [draw(mask.copy(), *_find_bounding_box(mask), **options) if mask.any() else mask for mask in masks]
        )

    return degrade


def _find_bounding_box(mask: Masks) -> tuple[int, ...]:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    body = stats[:, 4] >= 0.05 * stats[1:, 4].max()
    body[0] = False
    return tuple(cv2.boundingRect(body[np.asarray(labels, np.int32)].view(np.uint8)))


def _make_disc_kernel(radius: float) -> Masks:
    y, x = np.ogrid[-int(radius + 1) : int(radius + 2), -int(radius + 1) : int(radius + 2)]
    return (np.hypot(x, y) <= radius + 0.3).astype(np.uint8)


@_apply_per_frame
def replace_with_box(mask: Masks, x: int, y: int, width: int, height: int) -> Masks:
    return np.asarray(cv2.rectangle(0 * mask, (x, y, width, height), 255, -1), np.uint8)


@_apply_per_frame
def replace_with_ellipse(mask: Masks, x: int, y: int, width: int, height: int) -> Masks:
    return np.asarray(cv2.ellipse(0 * mask, ((x + width / 2, y + height / 2), (width, height), 0), 255, -1), np.uint8)


@_apply_per_frame
def replace_with_noise(mask: Masks, x: int, y: int, width: int, height: int) -> Masks:
    rng = np.random.default_rng(int(mask.sum()))
    mask[y : y + height, x : x + width] = 255 * (rng.random((height, width)) < 0.5)
    return mask


@_apply_per_frame
def dilate_body(mask: Masks, x: int, y: int, width: int, height: int, share: float) -> Masks:
    """Every edge moves out by half of `share` of the height, so each limb is `share` thicker."""
    return np.asarray(cv2.dilate(mask, _make_disc_kernel(share * height / 2)), np.uint8)


@_apply_per_frame
def erode_body(mask: Masks, x: int, y: int, width: int, height: int, share: float) -> Masks:
    return np.asarray(cv2.erode(mask, _make_disc_kernel(share * height / 2)), np.uint8)


@_apply_per_frame
def occlude_rows(mask: Masks, x: int, y: int, width: int, height: int, above: float = 0, below: float = 0) -> Masks:
    mask[: y + round(above * height)] = 0
    mask[y + height - round(below * height) :] = 0
    return mask


@_apply_per_frame
def add_shadow(mask: Masks, x: int, y: int, width: int, height: int) -> Masks:
    centre = (x + width / 2 + 0.15 * height, y + 0.99 * height)
    return np.asarray(cv2.ellipse(mask, (centre, (0.5 * height, 0.06 * height), 0), 255, -1), np.uint8)


def downscale_masks(masks: Masks, pixels: int) -> Masks:
    scale = pixels / np.median([_find_bounding_box(mask)[3] for mask in masks if mask.any()] or [pixels])
    small = [cv2.resize(mask, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) >= 128 for mask in masks]
    return np.array(small, np.uint8) * 255


def truncate_masks(masks: Masks, frames: int) -> Masks:
    return masks[max(len(masks) - frames, 0) // 2 :][:frames]


def resample_masks(masks: Masks, fps: float) -> Masks:
    """Resample from 25 fps by skipping or repeating frames, as for an upload that does not state its frame rate."""
    return masks.take(np.arange(0, len(masks) - 1e-6, 25 / fps).astype(np.intp), 0)


def repeat_frames(masks: Masks, fps: float) -> Masks:
    """Drop to `fps`, then return to 25 fps by repeating each frame until the next one is due."""
    return resample_masks(resample_masks(masks, fps), 25 * 25 / fps)


def shuffle_frames(masks: Masks) -> Masks:
    return np.random.default_rng(0).permutation(masks)


def freeze_pose(masks: Masks) -> Masks:
    """Repeat one frame for the whole walk: the narrowest pose among the middle 15 frames."""
    pose = min(truncate_masks(masks, 15), key=lambda mask: _find_bounding_box(mask)[2] if mask.any() else np.inf)
    return np.repeat(pose[None], len(masks), 0)


def simulate_standing(masks: Masks) -> Masks:
    """A person standing still: one pose that sways a little and has flickering edges."""
    pose = freeze_pose(masks)[0]
    if not pose.any():
        return freeze_pose(masks)
    _, y, _, height = _find_bounding_box(pose)
    rng, blurred, frames = np.random.default_rng(0), cv2.GaussianBlur(pose, (0, 0), height / 120), []
    for index in range(len(masks)):
        lean = 0.025 * np.sin(index / 7)
        sheared = cv2.warpAffine(blurred, np.array([[1, lean, -lean * (y + height)], [0, 1, 0]]), pose.shape[::-1])
        frames.append(sheared > rng.integers(70, 186, pose.shape, np.uint8))
    return np.array(frames, np.uint8) * 255


DEGRADATIONS: dict[str, Degradation] = {
    **{f"{frames} frames": partial(truncate_masks, frames=frames) for frames in (4, 8, 15, 25)},
    "8 frames looped": lambda masks: np.tile(truncate_masks(masks, 8), (10, 1, 1)),
    **{f"{fps} fps": partial(resample_masks, fps=fps) for fps in (8, 12.5)},
    **{f"{fps} fps by repeats": partial(repeat_frames, fps=fps) for fps in (8, 12.5)},
    "60 fps by repeats": partial(resample_masks, fps=60),
    "boxes": replace_with_box,
    "ellipses": replace_with_ellipse,
    "noise": replace_with_noise,
    **{f"thickened {share:.0%}": partial(dilate_body, share=share) for share in (0.03, 0.06, 0.12)},
    **{f"thinned {share:.0%}": partial(erode_body, share=share) for share in (0.03, 0.06)},
    "frozen": freeze_pose,
    "standing": simulate_standing,
    "shuffled": shuffle_frames,
    "head cut off": partial(occlude_rows, above=0.14),
    "lower quarter hidden": partial(occlude_rows, below=0.25),
    "lower half hidden": partial(occlude_rows, below=0.5),
    "upside down": lambda masks: masks[:, ::-1].copy(),
    "30 pixels tall": partial(downscale_masks, pixels=30),
    "shadow": add_shadow,
}


def degrade_masks(masks: Masks, kind: str) -> Masks:
    """`kind` names one degradation, or several in turn, as in "head cut off + shadow"."""
    for name in kind.split(" + "):
        masks = DEGRADATIONS[name](masks)
    return masks
