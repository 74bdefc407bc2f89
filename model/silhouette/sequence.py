"""Decode and align an upload as a stream, keeping only each frame's 64x44 mask and a few facts about it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.decode.files import Parts, decode_files
from gaitdef.model.decode.frame import Frames, Metadata, Timing, UnrelatedFileError
from gaitdef.model.decode.levels import compute_coverage, create_missing_label_error
from gaitdef.model.decode.limits import check_frame
from gaitdef.model.decode.names import get_suffix, infer_frame_numbers, select_frame_files
from gaitdef.model.errors import WalkError
from gaitdef.model.mask_format import ALIGNED_SHAPES, COVERAGE_THRESHOLD, HEIGHT, WIDTH
from gaitdef.model.silhouette.align import Body, crop_to_width, find_body, is_aligned
from gaitdef.model.silhouette.timing import FrameTiming, interpolate_times, resolve_timing

# What one frame holds: a body, nothing, or a small mask that is kept as it is because the walk may be aligned already.
FrameContent = Body | NDArray[np.uint8] | None


@dataclass
class _FileBuffer:
    """Accumulates one file's frames while it is decoded."""

    name: str
    contents: list[FrameContent] = field(default_factory=list)
    seconds: list[float | None] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    unreadable: bool = False
    timing: Timing = field(default_factory=Timing)
    labels: set[int] = field(default_factory=set)
    metadata: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class MaskSequence:
    """Every frame of an upload, in order, before anything is dropped."""

    masks: NDArray[np.uint8]  # (T, 64, 44); zero where there is no body
    bodies: list[Body | None] | None  # None if the input was already aligned
    numbers: NDArray[np.float64]  # (T,) rising from 0
    seconds: NDArray[np.float64] | None  # (T,) if the file has timestamps
    unreadable: NDArray[np.bool_]  # (T,)
    timing: Timing = field(default_factory=Timing)  # as stated beside the masks
    labels: frozenset[int] = frozenset()  # of a label map from which no one was picked
    metadata: Mapping[str, object] = field(default_factory=dict)  # see `Metadata`
    is_tracked: bool = False  # it is one person whom the tracker followed through ordinary video

    def clock(self, fps: float | None, timestamps: Sequence[float] | None) -> FrameTiming:
        """The frames' timing. `fps` and `timestamps` override the timing in the file."""
        stated = self.timing if fps is None and timestamps is None else Timing(fps, timestamps)
        return resolve_timing(self.numbers, self.seconds, *stated)

    def part(self, frames: slice) -> MaskSequence:
        return replace(
            self,
            masks=self.masks[frames],
            bodies=self.bodies and self.bodies[frames],
            numbers=self.numbers[frames],
            seconds=None if self.seconds is None else self.seconds[frames],
            unreadable=self.unreadable[frames],
        )


def read_sequence(parts: Parts, *, trust_size: bool = False, label: int | None = None) -> MaskSequence:
    """The walk in an upload of masks. Unrelated files are skipped."""
    files: list[_FileBuffer] = []
    errors: list[WalkError] = []
    readable_count = max_frame_count = photograph_count = 0
    timing = Timing()
    for name, frames in decode_files(parts, label):
        file = _FileBuffer(name)
        try:
            _extend_file(file, frames, label)
        except UnrelatedFileError as error:
            errors.append(error)
            continue
        except WalkError as error:
            photograph_count += error.code == "not_masks"  # one may be a thumbnail, or a damaged frame
            if error.code not in ("unreadable_file", "not_masks") or len(file.contents) > 1 or photograph_count > 3:
                raise
            errors.insert(0, error)
            file = _FileBuffer(name, [None], [None], [None], unreadable=True)
        if file.timing != Timing() and timing.timestamps is None:  # timestamps take precedence over a rate
            timing = file.timing
        if not file.contents:
            continue
        files.append(file)
        readable_count += not file.unreadable
        max_frame_count = max(max_frame_count, len(file.contents))
        if readable_count > 1 and max_frame_count > 1:
            raise WalkError(
                "several_walks", "The upload holds a whole walk in one file, and other masks too. Send one at a time."
            )
    if not readable_count:
        raise errors[0] if errors else WalkError("empty_upload", "The upload holds no frames. Send one walk's masks.")
    # A damaged file counts as a missing frame only if it has the same extension as the readable frames.
    extensions = {get_suffix(file.name) for file in files if not file.unreadable}
    files = [file for file in files if get_suffix(file.name) in extensions]
    if (
        len(files) > 1 and max_frame_count > 1
    ):  # beside a whole walk in one file, a damaged file of its kind is a second walk
        raise errors[0]
    if len(files) > 1:
        files = [files[index] for index in select_frame_files([file.name for file in files])]
    return replace(_build_sequence(files, trust_size=trust_size, label=label), timing=timing)


def _build_sequence(files: list[_FileBuffer], *, trust_size: bool, label: int | None) -> MaskSequence:
    sequence = _assemble_sequence(files, trust_size=trust_size)
    labels = frozenset(label for file in files for label in file.labels)
    if label is not None and label not in labels:
        raise create_missing_label_error(label, labels)
    return replace(sequence, metadata=files[0].metadata, labels=labels if label is None else frozenset())


def align_blocks(blocks: Iterable[Frames], *, trust_size: bool = False, label: int | None = None) -> MaskSequence:
    """The sequence of one video's or array's frames."""
    file = _FileBuffer("")
    _extend_file(file, blocks, label)
    return _build_sequence([file], trust_size=trust_size, label=label)


def _extend_file(file: _FileBuffer, blocks: Iterable[Frames | Timing | Metadata], label: int | None) -> None:
    for block in blocks:
        checkpoint()
        if isinstance(block, Metadata):
            file.metadata = block.fields
            continue
        if isinstance(block, Timing):
            file.timing = block
            continue
        if block.is_chosen and label is not None:
            file.labels.add(label)
        file.contents += _extract_contents(block, label, file.labels)
        file.seconds += [block.seconds] * len(block.pixels)
        file.names += [block.name] * len(block.pixels)


def _extract_contents(block: Frames, label: int | None, labels: set[int]) -> Iterator[FrameContent]:
    """Yield each frame's content, and add the labels found in `block` to `labels`."""
    if block.pixels.shape[1:3] in ALIGNED_SHAPES and block.aspect == 1:
        block_coverage = compute_coverage(block, label)
        labels.update(block_coverage.labels)
        yield from block_coverage.marked
        return
    for pixels in block.pixels:
        block_coverage = compute_coverage(block._replace(pixels=pixels[None]), label)
        labels.update(block_coverage.labels)
        body = _threshold_body(_resize_to_square_pixels(block_coverage.marked[0], block.aspect))
        yield replace(body, has_second_person=True) if body and block_coverage.has_second_person else body


def _resize_to_square_pixels(levels: NDArray[np.uint8], aspect: float) -> NDArray[np.uint8]:
    """Only the width changes, so that the person is as many pixels tall as the camera saw."""
    if aspect == 1:
        return levels
    size = (max(round(levels.shape[1] * aspect), 1), len(levels))
    check_frame(size[1], size[0], "video")
    return np.asarray(cv2.resize(levels, size, interpolation=cv2.INTER_LINEAR if aspect > 1 else cv2.INTER_AREA))


def _threshold_body(levels: NDArray[np.uint8]) -> Body | None:
    return find_body(np.asarray(cv2.threshold(levels, COVERAGE_THRESHOLD - 1, 255, cv2.THRESH_BINARY)[1]))


def _assemble_sequence(files: list[_FileBuffer], *, trust_size: bool) -> MaskSequence:
    """Put the frames in order. With `trust_size`, 64x44 frames count as aligned whatever they show."""
    contents = [item for file in files for item in file.contents]
    if not contents:
        raise WalkError("empty_upload", "The file holds no frames. Send one walk's masks.")
    unreadable = np.repeat([file.unreadable for file in files], [len(file.contents) for file in files])
    names = [file.name for file in files] if len(files) > 1 else files[0].names
    numbers = (
        np.arange(len(contents), dtype=np.float64) if None in names else infer_frame_numbers([str(n) for n in names])
    )
    order = np.argsort(numbers, kind="stable")
    contents = [contents[index] for index in order.tolist()]
    seconds = interpolate_times(files[0].seconds) if len(files) == 1 else None
    return MaskSequence(*_align_contents(contents, trust_size), numbers[order], seconds, unreadable[order])


def _align_contents(
    contents: list[FrameContent], trust_size: bool
) -> tuple[NDArray[np.uint8], list[Body | None] | None]:
    shapes = {item.shape if isinstance(item, np.ndarray) else None for item in contents if item is not None}
    if len(shapes) == 1 and (shape := shapes.pop()):
        blank = np.zeros(shape, np.uint8)
        masks = np.array([blank if item is None else item for item in contents], np.uint8)
        if (trust_size and shape == (HEIGHT, WIDTH)) or is_aligned(masks):
            return crop_to_width(masks), None
    bodies = [_threshold_body(item) if isinstance(item, np.ndarray) else item for item in contents]
    blank = np.zeros((HEIGHT, WIDTH), np.uint8)
    return np.array([body.mask if body else blank for body in bodies]), bodies
