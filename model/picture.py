"""Draws a walk as the network sees it: the aligned body, with arrows for its outline's motion to the next frame."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gaitdef.model.features.field import MAX_DISPLACEMENT, compute_displacements, sample_contour_points
from gaitdef.model.features.registration import Schedule
from gaitdef.model.mask_format import COVERAGE_THRESHOLD, HEIGHT, WIDTH
from gaitdef.model.silhouette.walk import LONG_GAP, MODEL_FPS

Drawn = NDArray[np.uint8]  # (T, height, width) indices into the palette

_ZOOM, _MARGIN, _CAPTION_HEIGHT = 4, 8, 22
_CANVAS_SHAPE = (HEIGHT * _ZOOM + 2 * _MARGIN + _CAPTION_HEIGHT, WIDTH * _ZOOM + 2 * _MARGIN)
_BACKGROUND, _BODY, _ARROW, _DROPPED, _TEXT = range(5)
_PALETTE = bytes.fromhex("111827 64748b fbbf24 dc4c4c e5e7eb")
_MIN_DISPLACEMENT = 0.6  # pixels; less is noise


def draw_frames(
    masks: NDArray[np.uint8], seconds: NDArray[np.float64], dropped: Mapping[int, str], schedule: Schedule
) -> Drawn:
    """Draw each frame. Dropped frames are red, and captioned with the reason."""
    kept = np.array([index for index in range(len(masks)) if index not in dropped], np.intp)
    arrows = {}
    if len(kept) > 1:
        points = torch.from_numpy(
            sample_contour_points((masks[kept] >= COVERAGE_THRESHOLD).view(np.uint8), schedule.points)
        )
        displacements = (
            compute_displacements(points[:-1], points[1:], schedule).clamp(-MAX_DISPLACEMENT, MAX_DISPLACEMENT).numpy()
        )
        joined = np.flatnonzero(np.diff(seconds[kept]) <= LONG_GAP).tolist()
        arrows = {int(kept[pair]): (points[pair, ::2].numpy(), displacements[pair, ::2]) for pair in joined}
    images = np.full((len(masks), *_CANVAS_SHAPE), _BACKGROUND, np.uint8)
    for index, (mask, canvas) in enumerate(zip(masks, images, strict=True)):
        body = cv2.resize(mask, None, fx=_ZOOM, fy=_ZOOM, interpolation=cv2.INTER_LINEAR) >= COVERAGE_THRESHOLD
        canvas[_MARGIN : -_MARGIN - _CAPTION_HEIGHT, _MARGIN:-_MARGIN][body] = _DROPPED if index in dropped else _BODY
        if index in arrows:
            _draw_arrows(canvas, *arrows[index])
        caption = f"{seconds[index]:.2f} s  {dropped.get(index, '').replace('_', ' ')}"
        # Draw the text separately and threshold it, because OpenCV's anti-aliasing would blend palette indices.
        text_mask = np.zeros((_CAPTION_HEIGHT, _CANVAS_SHAPE[1]), np.uint8)
        cv2.putText(text_mask, caption, (_MARGIN, _CAPTION_HEIGHT - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.45, 255)
        canvas[-_CAPTION_HEIGHT:][text_mask >= 100] = _TEXT
    return images


def _draw_arrows(canvas: NDArray[np.uint8], points: NDArray[np.uint8], displacements: NDArray[np.float32]) -> None:
    moving = np.hypot(displacements[:, 0], displacements[:, 1]) >= _MIN_DISPLACEMENT
    tails = (points[moving] + 0.5) * _ZOOM + _MARGIN
    tips = tails + 2 * _ZOOM * displacements[moving]  # twice the length, to be legible
    for tail, tip in zip(np.rint(tails).astype(int).tolist(), np.rint(tips).astype(int).tolist(), strict=True):
        cv2.arrowedLine(canvas, tail, tip, _ARROW, tipLength=0.3)


def compute_frame_rate(seconds: NDArray[np.float64]) -> float:
    return float(1 / np.median(np.diff(seconds))) if len(seconds) > 1 else MODEL_FPS


def encode_sprite_sheet(images: Drawn) -> bytes:
    """A PNG with the frames side by side, which a page can play and pause."""
    file = BytesIO()
    _to_palette_image(np.hstack(list(images))).save(file, "PNG", compress_level=3)
    return file.getvalue()


def encode_animation(passes: Sequence[Drawn], fps: float) -> bytes:
    """A GIF of one pass after another."""
    first, *rest = (_to_palette_image(frame) for images in passes for frame in images)
    file = BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=max(20, round(1000 / fps)), loop=0)
    return file.getvalue()


def _to_palette_image(indices: NDArray[np.uint8]) -> Image.Image:
    image = Image.fromarray(indices)
    image.putpalette(_PALETTE)
    return image
