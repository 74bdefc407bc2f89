"""Builds a walk from masks, either with quality checks (for serving) or without (for training and evaluation)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.decode.archives import split_array_frames
from gaitdef.model.decode.files import Parts
from gaitdef.model.decode.frame import Frames
from gaitdef.model.decode.levels import format_label_advice
from gaitdef.model.decode.limits import check_duration
from gaitdef.model.errors import Purpose, WalkError
from gaitdef.model.silhouette import checks
from gaitdef.model.silhouette.frame_filter import check_one_pass, find_isolated_frames, select_usable_frames
from gaitdef.model.silhouette.measures import pack_rows
from gaitdef.model.silhouette.sequence import MaskSequence, align_blocks, read_sequence
from gaitdef.model.silhouette.timing import FrameTiming, correct_padded_timing
from gaitdef.model.silhouette.walk import LONG_GAP, MODEL_FPS, Walk

Masks = NDArray[Any] | Sequence[NDArray[Any]]  # one array, or a frame each, of any sizes


def read_array_walk(
    masks: Masks,
    *,
    fps: float | None = None,
    timestamps: Sequence[float] | None = None,
    purpose: Purpose = "identify",
) -> Walk:
    """Checks masks in memory as the service checks an upload. Raises WalkError with the reason to refuse them."""
    sequence = _build_sequence(masks, trust_size=False)
    return check_sequence(sequence, sequence.clock(fps, timestamps), purpose, {})


def read_unchecked(parts: Parts, *, fps: float | None = None) -> Walk:
    """Decode and align an upload with no quality checks. Only unreadable frames and blank raw frames are dropped."""
    return build_unchecked_walk(read_sequence(parts, trust_size=True), fps)


def convert_masks_to_walk(masks: Masks, *, fps: float | None = None) -> Walk:
    """`read_unchecked` for masks in memory."""
    return build_unchecked_walk(_build_sequence(masks, trust_size=True), fps)


def _build_sequence(masks: Masks, *, trust_size: bool) -> MaskSequence:
    blocks = [split_array_frames(masks)] if isinstance(masks, np.ndarray) else (Frames(mask[None]) for mask in masks)
    return align_blocks(blocks, trust_size=trust_size)


def build_unchecked_walk(sequence: MaskSequence, fps: float | None) -> Walk:
    """Make a walk from a sequence, dropping only unreadable frames and raw frames that show no body."""
    clock = sequence.clock(fps, None)
    kept = ~sequence.unreadable if sequence.bodies is None else np.array([body is not None for body in sequence.bodies])
    if not kept.any():
        raise WalkError("no_person", "Every frame is blank. Send masks with the person white on black.")
    return Walk(sequence.masks[kept], clock.frames[kept], clock.fps)


def check_sequence(sequence: MaskSequence, clock: FrameTiming, purpose: Purpose, reasons: dict[int, str]) -> Walk:
    """Drop a sequence's unusable frames and check the rest. `reasons` records why each was dropped, by index."""
    try:
        return _check_sequence(sequence, clock, purpose, reasons)
    except WalkError as error:
        if len(sequence.labels) > 1 and error.code in ("several_people", "several_walks", "not_a_person"):
            raise WalkError(error.code, f"{error.detail} {format_label_advice(sequence.labels)}") from None
        raise


def _check_sequence(sequence: MaskSequence, clock: FrameTiming, purpose: Purpose, reasons: dict[int, str]) -> Walk:
    rows = pack_rows(sequence.masks)
    kept = select_usable_frames(sequence, rows, clock.frames / clock.fps, reasons)
    dropped = dict(Counter(reasons.values()))
    walk, rows = Walk(sequence.masks[kept], clock.frames[kept], clock.fps), rows[kept]
    if dropped.get("repeated", 0) > 0.1 * len(kept) and not clock.stated:
        walk = correct_padded_timing(walk, rows)
    if (stray := find_isolated_frames(walk)).any():
        dropped["stray"] = int(stray.sum())
        reasons.update(dict.fromkeys(kept[stray].tolist(), "stray"))
        walk, kept = Walk(walk.masks[~stray], walk.frames[~stray], walk.fps), kept[~stray]
    bodies = [body for index in kept.tolist() if (body := sequence.bodies[index])] if sequence.bodies else []
    check_duration(len(walk.timeline()[0]) / MODEL_FPS)
    height = float(np.median([body.box.height for body in bodies])) if bodies else None
    if height is not None:
        checks.check_size(height, purpose)
    walk = replace(walk, dropped=dropped, height=height)
    checks.check_walk(walk, purpose)
    if not sequence.is_tracked:
        check_one_pass(bodies, walk.frames / walk.fps)
    skipped = np.diff(walk.frames) > 1.5
    interpolated = np.diff(walk.frames) / walk.fps <= LONG_GAP
    repaired = {
        "specks": sum(body.specks for body in bodies),
        "short_gaps": int((skipped & interpolated).sum()),
        "long_gaps": int((~walk.clip().joined).sum()),
    }
    walk.repaired.update({reason: count for reason, count in repaired.items() if count})
    return walk
