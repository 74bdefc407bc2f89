"""The keyword options that several routes share. docs/api.md gives their meanings. None is the same as absent."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, TypedDict

Time = datetime | str


class VideoOptions(TypedDict, total=False):
    rotate: int | None
    pixel_aspect: float | None
    stream: int | None


class WalkOptions(VideoOptions, total=False):
    fps: float | None
    timestamps: list[float] | None
    label: int | None
    point: str | None
    start: float | None
    end: float | None
    source: str | None


class EnrolOptions(WalkOptions, total=False):
    name: str | None
    consent: str | None
    check_history: bool | None
    expires_at: Time | None
    new_subject: bool | None


class SearchOptions(WalkOptions, total=False):
    gallery: str | None
    false_match_target: float | None
    pictures: bool
    report: bool


class JobOptions(VideoOptions, total=False):
    gallery: str | None
    recorded_at: Time | None
    budget: float | None
    fps: float | None
    source: str | None
    region: Sequence[int] | None
    line: Sequence[int] | None


class JobFilter(TypedDict, total=False):
    gallery: str | None
    state: str | None
    source: str | None
    idempotency_key: str | None


class CameraChanges(VideoOptions, total=False):
    """Here None is a value: it clears `region`, `line` or a video option."""

    url: str
    gallery: str
    region: Sequence[int] | None
    line: Sequence[int] | None
    budget: float


class Period(TypedDict, total=False):
    gallery: str | None
    subject: str | None
    since: Time | None
    until: Time | None


class SightingFilter(Period, total=False):
    job: str | None
    camera: str | None
    source: str | None
    direction: Literal["in", "out"] | None
    search_id: list[str] | None
    verdict: Literal["confirmed", "rejected", "unreviewed"] | None


class AuditFilter(Period, total=False):
    relation: Literal["subject", "candidate"] | None
    action: str | None
    key: str | None
    source: str | None
    search_id: str | None


class GalleryChanges(TypedDict, total=False):
    false_match_target: float | None
    review_days: float
