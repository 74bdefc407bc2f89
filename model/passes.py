"""A pass: one stretch of walking by one person, with its checked walk or the reason that it was refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gaitdef.model.errors import PassError, Purpose, WalkError
from gaitdef.model.request import Point
from gaitdef.model.silhouette.reading import check_sequence
from gaitdef.model.silhouette.sequence import MaskSequence
from gaitdef.model.silhouette.timing import FrameTiming, resolve_timing
from gaitdef.model.silhouette.walk import Walk

if TYPE_CHECKING:
    from gaitdef.model.video.segmenter import PersonDetection

# No file says that its picture is rotated or stretched unless it also corrects that, so these can only be suggested.
GEOMETRY_ADVICE = (
    "If the picture is on its side, give `rotate`; if its aspect ratio is wrong, so that people look too thin or too "
    "wide, give `pixel_aspect`."
)
NO_PERSON_DETAIL = f"No one is seen walking in the video. Film the whole person, clear of others. {GEOMETRY_ADVICE}"
_OCCLUSION_DETAIL = (
    "A black area, such as a privacy mask or padding, occludes the head or another part of the body. Move the mask or "
    "the camera, so that the whole person is in view."
)
_SHAPE_CODES = ("not_a_person", "masks_too_thin", "masks_too_thick", "not_walking", "too_few_frames")
_MAX_LISTED_PEOPLE = 12  # in a refusal


@dataclass(frozen=True)
class Pass:
    masks: NDArray[np.uint8]  # (T, 64, 44): every frame, dropped or not
    seconds: NDArray[np.float64]  # (T,) from the start of the upload
    dropped: dict[int, str]  # the reason, by frame
    outcome: Walk | WalkError
    number: int = 1  # from 1, in order of start
    metadata: Mapping[str, object] = field(default_factory=dict)  # from the top level of JSON
    # The rest are set only for ordinary video.
    detections: Sequence[PersonDetection] = ()  # (T,)
    track_detections: Sequence[PersonDetection] = ()  # all of this person's, including those where they stand
    track_index: int | None = None  # an upload's passes with the same index are of one person
    same_clothes: frozenset[int] = frozenset()  # the indices of the tracks whose people wear the same colours

    @property
    def walk(self) -> Walk | None:
        return self.outcome if isinstance(self.outcome, Walk) else None

    @property
    def refusal(self) -> WalkError | None:
        return self.outcome if isinstance(self.outcome, WalkError) else None

    @property
    def start(self) -> float:
        return round(float(self.seconds[0]), 3)

    @property
    def end(self) -> float:
        return round(float(self.seconds[-1]), 3)

    @property
    def height(self) -> int | None:
        heights = [detection.position.height for detection in self.detections]
        return round(float(np.median(heights))) if heights else None

    @property
    def point(self) -> Point | None:
        """A point that selects this person: their centre, halfway through the pass."""
        if not self.detections:
            return None
        middle = self.detections[len(self.detections) // 2]
        return Point(round(middle.seconds, 2), round(middle.position.x), round(middle.position.y))

    @property
    def still(self) -> bytes | None:
        """A JPEG of the person near the middle of the pass. None for masks."""
        stills = [detection.still for detection in self.detections if detection.still]
        return stills[len(stills) // 2] if stills else None

    def overlaps(self, other: Pass) -> bool:
        """Whether both are seen at the same time, and so are of two people."""
        return self.start <= other.end and other.start <= self.end


def build_pass(sequence: MaskSequence, clock: FrameTiming, purpose: Purpose) -> Pass:
    dropped: dict[int, str] = {}
    outcome: Walk | WalkError
    try:
        outcome = check_sequence(sequence, clock._replace(frames=clock.frames - clock.frames[0]), purpose, dropped)
    except WalkError as refusal:
        detail = refusal.video_detail if sequence.is_tracked and isinstance(refusal, PassError) else refusal.detail
        outcome = WalkError(refusal.code, detail)  # without the traceback, which holds the upload
    return Pass(sequence.masks, clock.frames / clock.fps, dropped, outcome, metadata=sequence.metadata)


def build_video_pass(detections: Sequence[PersonDetection], purpose: Purpose) -> Pass:
    seconds = np.array([detection.seconds for detection in detections])
    masks = np.array([detection.body.mask for detection in detections])
    try:
        clock = resolve_timing(seconds, None, None, seconds.tolist())
    except WalkError as refusal:  # the frame rate is too low
        return Pass(masks, seconds, {}, WalkError(refusal.code, refusal.detail), detections=detections)
    # A black area cuts a body as the image's edge does, so an occluded body is given an image that ends at its box.
    bodies = [
        replace(detection.body, image=(detection.body.box.bottom, detection.body.box.right))
        if detection.is_occluded
        else detection.body
        for detection in detections
    ]
    sequence = MaskSequence(masks, list(bodies), clock.frames, None, np.zeros(len(masks), np.bool_), is_tracked=True)
    checked = build_pass(sequence, clock, purpose)
    outcome = checked.outcome
    if isinstance(outcome, WalkError) and 2 * sum(detection.is_occluded for detection in detections) > len(masks):
        outcome = WalkError("body_cut_off", _OCCLUSION_DETAIL)
    elif isinstance(outcome, WalkError) and outcome.code in _SHAPE_CODES:
        outcome = WalkError(outcome.code, f"{outcome.detail} {GEOMETRY_ADVICE}")
    return replace(checked, seconds=seconds, outcome=outcome, detections=detections)


def select_usable_passes(passes: Sequence[Pass]) -> list[Pass]:
    """The passes that were accepted. If there is none, raises the refusal of the longest."""
    accepted = [walk_pass for walk_pass in passes if walk_pass.walk]
    if not accepted and (refusal := max(passes, key=lambda walk_pass: len(walk_pass.masks)).refusal):
        raise refusal
    return accepted


def require_one_person(passes: Sequence[Pass]) -> None:
    """A companion counts even if their own pass was refused: they may be the one whom the sender means."""
    for first, second in permutations(passes, 2):
        is_prominent = second.end - second.start >= 1 and (second.height or 0) > 0.6 * (first.height or 0)
        if first.walk and (second.walk or is_prominent) and first.overlaps(second):
            raise WalkError(
                "several_people",
                f"Two people are in view at {max(first.start, second.start):.1f} s. Identify each with /tracks or "
                f"`gaitdef tracks`, or choose one. {describe_choices(passes)}",
            )


def describe_choices(passes: Sequence[Pass]) -> str:
    """A sentence that gives a `point` for each person in a video, preferring those whose passes are usable."""
    best: dict[int | None, Pass] = {}
    for walk_pass in sorted(passes, key=lambda walk_pass: (not walk_pass.walk, -len(walk_pass.masks))):
        best.setdefault(walk_pass.track_index, walk_pass)
    listed = sorted(list(best.values())[:_MAX_LISTED_PEOPLE], key=lambda walk_pass: walk_pass.number)
    points = "; ".join(
        f"point={walk_pass.point} (seen from {walk_pass.start:.1f} to {walk_pass.end:.1f} s)" for walk_pass in listed
    )
    return f"The choices are {points}{'; and more' if len(best) > len(listed) else ''}."
