"""Packs walks of any length end to end on one timeline, so that one forward pass embeds them all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.mask_format import HEIGHT, WIDTH
from gaitdef.model.network.layers import STEP
from gaitdef.model.silhouette.walk import Clip


class Piece(NamedTuple):
    """A walk, or a chunk of a long one. Steps outside `keep` are context for their neighbours, and are not pooled."""

    walk: int
    frames: slice[int, int, None]
    keep: range
    last: bool

    @property
    def steps(self) -> int:
        """The steps that it takes on the timeline, including one blank step to separate it from the next piece."""
        return (self.frames.stop - self.frames.start) // STEP + 1


class Timeline(NamedTuple):
    """The input of one forward pass.

    The first three arrays are indexed by frame. The others have one row for the masks and one for the deformation
    field.
    """

    masks: NDArray[np.uint8]
    points: NDArray[np.uint8]
    joined: NDArray[np.bool_]
    real: NDArray[np.bool_]  # (2, steps) False between walks
    bounds: NDArray[np.int64]  # (2, 2 * pieces) where each piece's kept steps start and stop
    steps: NDArray[np.int64]  # (2, pieces) the number of steps in the whole walk that each piece comes from


class ReceptiveField(NamedTuple):
    """The temporal receptive field: how many steps on each side a step's output depends on."""

    behind: int
    ahead: int


def split_walk(walk_index: int, frame_count: int, max_steps: int, reach: ReceptiveField) -> Iterator[Piece]:
    """Split a walk into pieces of at most `max_steps` steps. They start on step boundaries, and overlap by `reach`."""
    steps = frame_count // STEP
    piece_count = 1 if steps < max_steps else -(-steps // (max_steps - 1 - sum(reach)))
    for index in range(piece_count):
        start, stop = steps * index // piece_count, steps * (index + 1) // piece_count
        first = max(start - reach.behind, 0)
        end = frame_count if stop + reach.ahead >= steps else (stop + reach.ahead) * STEP
        yield Piece(walk_index, slice(first * STEP, end), range(start - first, stop - first), index == piece_count - 1)


def plan_batches(
    lengths: Sequence[int], max_steps: int, max_pieces: int, reach: ReceptiveField
) -> Iterator[list[Piece]]:
    """Group the walks' pieces into batches of at most `max_pieces` pieces and `max_steps` steps."""
    batch: list[Piece] = []
    used_steps = 0
    for walk, frames in enumerate(lengths):
        for piece in split_walk(walk, frames, max_steps, reach):
            if used_steps + piece.steps > max_steps or len(batch) == max_pieces:
                yield batch
                batch, used_steps = [], 0
            batch.append(piece)
            used_steps += piece.steps
    if batch:
        yield batch


def allocate_timeline(steps: int, pieces: int, points: int) -> Timeline:
    frames = steps * STEP
    return Timeline(
        np.zeros((frames, HEIGHT, WIDTH), np.uint8),
        np.zeros((frames + 1, points, 2), np.uint8),
        np.zeros(frames, np.bool_),
        np.zeros((2, steps), np.bool_),
        np.zeros((2, 2 * pieces), np.int64),
        np.zeros((2, pieces), np.int64),
    )


def fill_timeline(timeline: Timeline, batch: list[Piece], walks: Sequence[Clip]) -> None:
    for array in timeline:
        array.fill(0)
    step = 0
    for index, piece in enumerate(batch):
        walk, offset = walks[piece.walk], step * STEP
        frames = piece.frames.stop - piece.frames.start
        timeline.masks[offset : offset + frames] = walk.masks[piece.frames]
        timeline.points[offset : offset + frames] = walk.points[piece.frames]
        timeline.joined[offset : offset + frames - 1] = walk.joined[piece.frames][: frames - 1]
        for stream in (0, 1):  # the field is one frame shorter than the masks
            steps = (frames - stream) // STEP
            timeline.steps[stream, index] = (len(walk) - stream) // STEP
            timeline.real[stream, step : step + steps] = True
            timeline.bounds[stream, 2 * index] = step + piece.keep.start
            timeline.bounds[stream, 2 * index + 1 :] = step + min(piece.keep.stop, steps)
        step += piece.steps
