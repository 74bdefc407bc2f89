"""Response schemas."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from gaitdef.gallery.scoring.decision import Reason
from gaitdef.gallery.scoring.monitoring import Code, Sign
from gaitdef.gallery.storage.catalog import Rows
from gaitdef.model.passes import Pass
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.vocabulary import Role

PICTURE_FRAMES = 160  # browsers refuse wider images
MAX_PICTURES = 24
_EXAMPLE_ID = "5f0c2a9e41d84b7aa3c6e1f09b7d2c48"
_PASSES_DESCRIPTION = "Those of an ordinary video. Empty for masks."


def _is_none(value: object) -> bool:
    return value is None


class Page[Item](BaseModel):
    items: list[Item]
    next: str | None = Field(description="Pass as `cursor` for the next page. Null on the last.")

    @classmethod
    def of(cls, rows: Rows | list[dict[str, Any]], limit: int, **more: object) -> Self:
        """`rows` were fetched with a limit of `limit + 1`, which shows whether another page follows."""
        cursor = str(rows[limit - 1]["cursor"]) if len(rows) > limit else None
        return cls.model_validate({"items": [dict(row) for row in rows[:limit]], "next": cursor, **more})


class WalkReport(BaseModel):
    frames_used: int = Field(examples=[78])
    frames_dropped: int = Field(examples=[2])
    dropped: dict[str, int] = Field(description="Frames dropped, by reason.", examples=[{"blank": 2}])
    repaired: dict[str, int] = Field(description="Frames repaired, by reason.", examples=[{}])
    quality: float | None = Field(
        description="From 0 to 1: how well the model can tell this walk from others. Null if it is uncalibrated.",
        examples=[0.94],
    )

    @classmethod
    def of(cls, walk: Walk) -> Self:
        return cls.model_validate(walk, from_attributes=True)


class Refusal(BaseModel):
    code: str = Field(examples=["too_few_frames"])
    detail: str


class PassReport(BaseModel):
    """One stretch of walking by one person."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    number: int
    start: float = Field(description="Seconds from the start of the video.")
    end: float
    point: str | None = Field(description="Pass as `point` to choose this person.", examples=["1.48,320,410"])
    walk: WalkReport | None
    refusal: Refusal | None = Field(description="Why the pass was not used.")

    @classmethod
    def of(cls, source: Pass, **more: Any) -> Self:
        return cls(
            number=source.number,
            start=source.start,
            end=source.end,
            point=source.point and str(source.point),
            walk=WalkReport.of(source.walk) if source.walk else None,
            refusal=Refusal(code=source.refusal.code, detail=source.refusal.detail) if source.refusal else None,
            **more,
        )


class SearchedPass(PassReport):
    decisive: bool = Field(False, description="The candidates and `walk` are this pass's.")
    agrees: bool = Field(False, description="It matches the named person on its own.")


class EmbeddedPass(PassReport):
    embedding: list[list[float]] | None = None


class Box(BaseModel):
    """In the upright video's own pixels."""

    seconds: float
    frame: int = Field(description="Its index in the video, from 0.")
    left: int
    top: int
    right: int
    bottom: int
    outline: list[list[list[int]]] | None = Field(description="Polygons of [x, y] points, if `outlines` was asked for.")


class Picture(BaseModel):
    png: str = Field(description=f"In base64: up to {PICTURE_FRAMES} frames, side by side.")
    frames: int
    fps: float


class DrawnPass(PassReport):
    picture: Picture
    boxes: list[Box]
    still: str | None = Field(description="A data URL of the person, mid-pass. Null for masks and refused passes.")


class Shown(BaseModel):
    """Each of these is there only if the query asked for it."""

    pictures: list[DrawnPass] | None = Field(None, exclude_if=_is_none, description=f"Up to {MAX_PICTURES} passes.")
    report: str | None = Field(None, exclude_if=_is_none, description="An HTML document.")


class WalkReply(BaseModel):
    walk: WalkReport
    model: str = Field(description="The fingerprint of the weights and preprocessing.")


class Candidate(BaseModel):
    subject: str = Field(examples=["emp-0042"])
    name: str | None = Field(examples=["Zoë Åberg"])
    walk_id: str = Field(description="This person's nearest walk.", examples=[_EXAMPLE_ID])
    distance: float = Field(examples=[4.1])
    false_match_probability: float | None = Field(description="The chance that a stranger would score as well.")
    extrapolated: bool = Field(description="That chance, or the gallery's size, is beyond the calibration's data.")


class SearchReply(WalkReply, Shown):
    decision: Literal["match", "unknown"]
    subject: str | None = Field(examples=["emp-0042"])
    reason: Reason | None = Field(description="Why the decision is `unknown`.", examples=[None])
    remedy: str | None = Field(description="What to do about an `unknown`, for a person to read.", examples=[None])
    candidates: list[Candidate] = Field(description="One per person, nearest first. Not names: see `decision`.")
    false_match_target: float = Field(examples=[0.01])
    extrapolated: bool = Field(description="The target, or the gallery's size, is beyond the calibration's data.")
    search_id: str = Field(examples=[_EXAMPLE_ID])
    passes: list[SearchedPass] = Field(description=_PASSES_DESCRIPTION)


class RefusedPass(PassReport):
    boxes: list[Box]


class Track(SearchReply):
    start: float
    end: float
    boxes: list[Box] = Field(description="One for each frame of its passes. Empty if the upload was masks.")


class TracksReply(Shown):
    tracks: list[Track] = Field(description="One for each person, in order of appearance.")
    refused: list[RefusedPass] = Field(description="Passes that could not be used.")


class InspectReply(BaseModel):
    passes: list[DrawnPass]


class EmbedReply(WalkReply):
    embedding: list[list[float]] = Field(description="One row per strip.", examples=[[[0.12, -0.4], [0.9, 0.03]]])
    passes: list[EmbeddedPass] = Field(description=_PASSES_DESCRIPTION)


class ComparedClip(BaseModel):
    input_digest: str = Field(description="SHA-256 of the uploaded bytes.")
    walk: WalkReport
    used: PassReport = Field(description="The pass that was compared: the longest that is usable.")
    picture: Picture | None = Field(description="Of that pass, if `pictures` was asked for.")


class CompareReply(BaseModel):
    distance: float = Field(examples=[0.62])
    false_match_probability: float | None = Field(description="As for a gallery of one. Null if uncalibrated.")
    log10_likelihood_ratio: float | None = Field(
        description="Above 0, the distance is likelier for one person than for two. Null if uncalibrated."
    )
    bounded: bool = Field(description="The ratio is at the limit of what the calibration's data can support.")
    verbal: str = Field(description="The ratio in words.", examples=["Moderate support for the same person"])
    a: ComparedClip
    b: ComparedClip
    model: str
    compare_id: str = Field(description="Its row in the audit log.", examples=[_EXAMPLE_ID])
    report: str | None = Field(None, exclude_if=_is_none, description="An HTML document, if it was asked for.")


class WalkFlag(BaseModel):
    code: Code
    detail: str = Field(description="The likely cause and the remedy, for a person.")
    other_subject: str | None = Field(description="Whom the walk resembles.")
    distance: float | None


class EnrolledPass(PassReport):
    walk_id: str | None = None
    duplicate: bool = False


class EnrolReply(WalkReply, Shown):
    walk_id: str = Field(examples=[_EXAMPLE_ID])
    subject: str = Field(examples=["emp-0042"])
    duplicate: bool = Field(description="The subject had this walk already.", examples=[False])
    changed: list[str] = Field(description="The details of such a walk that this request replaced.", examples=[[]])
    flags: list[WalkFlag] | None = Field(description="Reasons to look at the walk. Null if it could not be screened.")
    passes: list[EnrolledPass] = Field(description=_PASSES_DESCRIPTION)


class FlaggedWalk(BaseModel):
    subject: str = Field(examples=["emp-0042"])
    walk_id: str = Field(examples=[_EXAMPLE_ID])
    source: str | None
    flags: list[WalkFlag]


class SourceItem(BaseModel):
    source: str = Field(examples=["lobby"])
    searches: int = Field(description="Its latest searches with this model, on which the rest is based.")
    matched: int
    refused: int
    degraded: int
    stranger_distance: float | None = Field(description="Median, over what the calibration expects. Under 1 is risky.")
    match_distance: float | None = Field(description="Median, over the calibration's between a person's walks.")
    drift: list[Sign] | None = Field(description="Empty if all is well. Null until there are enough searches.")


class GalleryItem(BaseModel):
    gallery: str = Field(examples=["default"])
    subjects: int
    walks: int
    walks_to_reembed: int = Field(description="The gallery answers searches once this is 0.")
    false_match_target: float | None
    review_days: float = Field(description="For how long matches and near misses are kept for review.")
    created_at: datetime


class SubjectItem(BaseModel):
    subject: str = Field(examples=["emp-0042"])
    name: str | None
    walks: int


class FoundSubjects(Page[SubjectItem]):
    total: int = Field(description="On all pages.")


class WalkItem(BaseModel):
    walk_id: str
    frames: int
    source: str | None
    segmenter: str | None = Field(description="What made the silhouettes: `upload`, a model, or null if unrecorded.")
    reviewer: str | None = Field(description="The key whose review added the walk. Null if it was enrolled directly.")
    consent: str | None
    created_at: datetime
    expires_at: datetime | None


class ErasedWalks(BaseModel):
    erased: list[str] = Field(examples=[[_EXAMPLE_ID]])
    subjects: dict[str, str] = Field(description="By walk id, the current subject of each walk that is still enrolled.")


class KeyItem(BaseModel):
    name: str
    role: Role
    galleries: list[str] | None
    created_at: datetime
    revoked_at: datetime | None


class CreatedKey(BaseModel):
    name: str
    role: Role
    galleries: list[str] | None
    key: str = Field(description="The secret. It is shown only this once.")


class Status(BaseModel):
    status: str = Field(examples=["ok"])
