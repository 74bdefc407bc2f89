"""The shapes of requests and replies. scripts/client-types writes this file."""

from typing import Any, Literal, NotRequired, TypedDict


class Box(TypedDict):
    seconds: float
    frame: int
    left: int
    top: int
    right: int
    bottom: int
    outline: list[list[list[int]]] | None


class CameraSettings(TypedDict):
    rotate: NotRequired[Literal[0, 90, 180, 270] | None]
    pixel_aspect: NotRequired[float | None]
    stream: NotRequired[int | None]
    region: NotRequired[tuple[int, int, int, int] | None]
    line: NotRequired[tuple[int, int, int, int] | None]
    budget: NotRequired[float]
    url: str
    gallery: NotRequired[str]


class CameraUpdate(TypedDict):
    rotate: NotRequired[Literal[0, 90, 180, 270] | None]
    pixel_aspect: NotRequired[float | None]
    stream: NotRequired[int | None]
    region: NotRequired[tuple[int, int, int, int] | None]
    line: NotRequired[tuple[int, int, int, int] | None]
    budget: NotRequired[float]
    url: NotRequired[str]
    gallery: NotRequired[str]


class Candidate(TypedDict):
    subject: str
    name: str | None
    walk_id: str
    distance: float
    false_match_probability: float | None
    extrapolated: bool


class CandidateItem(TypedDict):
    subject: str | None
    name: str | None


class CreatedKey(TypedDict):
    name: str
    role: Literal["monitor", "identify", "enrol", "admin"]
    galleries: list[str] | None
    key: str


class CreatedWebhook(TypedDict):
    webhook_id: str
    url: str
    galleries: list[str] | None
    key: str
    failure: str | None
    created_at: str
    secret: str


class ErasedWalks(TypedDict):
    erased: list[str]
    subjects: dict[str, str]


class GalleryItem(TypedDict):
    gallery: str
    subjects: int
    walks: int
    walks_to_reembed: int
    false_match_target: float | None
    review_days: float
    created_at: str


class GallerySettings(TypedDict):
    false_match_target: NotRequired[float | None]
    review_days: NotRequired[float]


class Gap(TypedDict):
    start: float
    end: float
    code: str


class KeyItem(TypedDict):
    name: str
    role: Literal["monitor", "identify", "enrol", "admin"]
    galleries: list[str] | None
    created_at: str
    revoked_at: str | None


class LastSeen(TypedDict):
    at: str | None
    source: str | None
    direction: Literal["in", "out"] | None
    verdict: Literal["confirmed", "rejected"] | None
    search_id: str | None


class Merge(TypedDict):
    into: str


class NameSearch(TypedDict):
    limit: NotRequired[int]
    cursor: NotRequired[int | None]
    text: NotRequired[str]


class NewId(TypedDict):
    subject: str


class NewKey(TypedDict):
    name: str
    role: NotRequired[Literal["monitor", "identify", "enrol", "admin"]]
    galleries: NotRequired[list[str] | None]


class NewWebhook(TypedDict):
    url: str
    galleries: NotRequired[list[str] | None]


class PageGalleryItem(TypedDict):
    items: list[GalleryItem]
    next: str | None


class PageKeyItem(TypedDict):
    items: list[KeyItem]
    next: str | None


class Picture(TypedDict):
    png: str
    frames: int
    fps: float


class ProbeItem(TypedDict):
    search_id: str
    subject: str
    name: str | None
    at: str
    source: str | None
    decision: Literal["match", "unknown"]
    expires_at: str


class ProbePicture(TypedDict):
    picture: Picture
    still: str | None


class Refusal(TypedDict):
    code: str
    detail: str


class Review(TypedDict):
    verdict: Literal["confirmed", "rejected"]
    subject: NotRequired[str | None]
    replaces: NotRequired[str | None]
    enrol: NotRequired[bool]


class ReviewItem(TypedDict):
    subject: str | None
    name: str | None
    id: str
    verdict: Literal["confirmed", "rejected"]
    key: str
    at: str
    walk_id: str | None


class SearchItem(TypedDict):
    search_id: str
    verdict: Literal["confirmed", "rejected"] | None
    candidates: list[CandidateItem]
    reviews: list[ReviewItem]


class Session(TypedDict):
    name: str
    role: Literal["monitor", "identify", "enrol", "admin"]
    galleries: list[str] | None
    samples: list[str]


class SightingBox(TypedDict):
    seconds: float
    left: int
    top: int
    right: int
    bottom: int


class SightingItem(TypedDict):
    subject: str
    subject_ref: str
    name: str | None
    gallery: str
    job: str | None
    camera: str | None
    source: str | None
    direction: Literal["in", "out"] | None
    filename: str | None
    start: float
    end: float
    at: str | None
    box: SightingBox
    false_match_probability: float
    false_match_target: float
    extrapolated: bool
    search_id: str
    verdict: Literal["confirmed", "rejected"] | None
    reviews: list[ReviewItem]


class SourceItem(TypedDict):
    source: str
    searches: int
    matched: int
    refused: int
    degraded: int
    stranger_distance: float | None
    match_distance: float | None
    drift: list[Literal["strangers_nearer", "matches_farther", "often_degraded", "often_refused"]] | None


class Status(TypedDict):
    status: str


class SubjectChange(TypedDict):
    name: str | None


class SubjectItem(TypedDict):
    subject: str
    name: str | None
    walks: int


class TrialAdvice(TypedDict):
    code: Literal[
        "too_few_people",
        "strangers_named",
        "people_confused",
        "move_camera",
        "enrol_from_camera",
        "enrol_again",
        "single_clip",
        "budget_too_strict",
        "clips_skipped",
        "sampled_gallery",
        "adapt_model",
        "adapted_model",
    ]
    detail: str
    camera: NotRequired[str | None]
    person: NotRequired[str | None]


class TrialCoverage(TypedDict):
    passes: int
    enrolled: int
    searched: int
    named: int


class TrialRate(TypedDict):
    count: int
    total: int
    share: float
    low: float
    high: float


class WalkFlag(TypedDict):
    code: Literal[
        "resembles_other",
        "resembles_many",
        "unlike_own",
        "degraded",
        "earlier_segmenter",
    ]
    detail: str
    other_subject: str | None
    distance: float | None


class WalkItem(TypedDict):
    walk_id: str
    frames: int
    source: str | None
    segmenter: str | None
    reviewer: str | None
    consent: str | None
    created_at: str
    expires_at: str | None


class WalkReport(TypedDict):
    frames_used: int
    frames_dropped: int
    dropped: dict[str, int]
    repaired: dict[str, int]
    quality: float | None


class WebhookItem(TypedDict):
    webhook_id: str
    url: str
    galleries: list[str] | None
    key: str
    failure: str | None
    created_at: str


class AddedWalk(TypedDict):
    walk_id: str
    frames: int
    source: str | None
    segmenter: str | None
    reviewer: str | None
    consent: str | None
    created_at: str
    expires_at: str | None
    duplicate: bool
    flags: list[WalkFlag] | None


class AuditItem(TypedDict):
    id: str
    at: str
    action: str
    key: str
    outcome: str
    gallery: str | None
    model: str | None
    input_digest: str | None
    source: str | None
    subject_ref: str | None
    subject: str | None
    name: str | None
    relation: Literal["subject", "candidate"] | None
    walk_id: str | None
    search_id: str | None
    verdict: Literal["confirmed", "rejected"] | None
    reviews: list[ReviewItem]
    details: dict[str, Any]


class CameraItem(TypedDict):
    rotate: int | None
    pixel_aspect: float | None
    stream: int | None
    tracks: int
    unusable_tracks: int
    last_refusal: Refusal | None
    false_match_target: float | None
    expected_false_sightings: float
    extrapolated: bool
    state: Literal["waiting", "watching", "stalled", "offline"]
    code: str | None
    detail: str | None
    fps: float
    shed_fps: float
    lag: float
    camera: str
    url: str
    gallery: str
    region: tuple[int, int, int, int] | None
    line: tuple[int, int, int, int] | None
    budget: float
    expected_false_sightings_per_day: float
    confirmed_sightings: int
    rejected_sightings: int


class DrawnPass(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None
    picture: Picture
    boxes: list[Box]
    still: str | None


class EmbeddedPass(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None
    embedding: list[list[float]] | None


class EnrolledPass(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None
    walk_id: str | None
    duplicate: bool


class FlaggedWalk(TypedDict):
    subject: str
    walk_id: str
    source: str | None
    flags: list[WalkFlag]


class FoundSubjects(TypedDict):
    items: list[SubjectItem]
    next: str | None
    total: int


class InspectReply(TypedDict):
    passes: list[DrawnPass]


class JobItem(TypedDict):
    rotate: int | None
    pixel_aspect: float | None
    stream: int | None
    tracks: int
    unusable_tracks: int
    last_refusal: Refusal | None
    false_match_target: float | None
    expected_false_sightings: float
    extrapolated: bool
    job_id: str
    gallery: str
    state: Literal["queued", "running", "done", "failed", "cancelled"]
    progress: float
    error: Refusal | None
    seconds: float
    searched_seconds: float | None
    gaps: list[Gap]
    remedy: str | None
    filename: str | None
    size_bytes: int | None
    fps: float | None
    sightings: int
    repeated_sightings: int
    source: str | None
    region: tuple[int, int, int, int] | None
    line: tuple[int, int, int, int] | None
    budget: float
    recorded_at: str | None
    created_at: str
    finished_at: str | None


class PageAuditItem(TypedDict):
    items: list[AuditItem]
    next: str | None


class PageCameraItem(TypedDict):
    items: list[CameraItem]
    next: str | None


class PageFlaggedWalk(TypedDict):
    items: list[FlaggedWalk]
    next: str | None


class PageJobItem(TypedDict):
    items: list[JobItem]
    next: str | None


class PageSightingItem(TypedDict):
    items: list[SightingItem]
    next: str | None


class PageSourceItem(TypedDict):
    items: list[SourceItem]
    next: str | None


class PageSubjectItem(TypedDict):
    items: list[SubjectItem]
    next: str | None


class PageWalkItem(TypedDict):
    items: list[WalkItem]
    next: str | None


class PageWebhookItem(TypedDict):
    items: list[WebhookItem]
    next: str | None


class PassReport(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None


class PendingReviews(TypedDict):
    items: list[ProbeItem]
    next: str | None
    total: int


class RefusedPass(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None
    boxes: list[Box]


class ReviewReply(TypedDict):
    id: str
    at: str
    action: str
    key: str
    outcome: str
    gallery: str | None
    model: str | None
    input_digest: str | None
    source: str | None
    subject_ref: str | None
    subject: str | None
    name: str | None
    relation: Literal["subject", "candidate"] | None
    walk_id: str | None
    search_id: str | None
    verdict: Literal["confirmed", "rejected"] | None
    reviews: list[ReviewItem]
    details: dict[str, Any]
    enrolment: AddedWalk | None


class SearchedPass(TypedDict):
    number: int
    start: float
    end: float
    point: str | None
    walk: WalkReport | None
    refusal: Refusal | None
    decisive: bool
    agrees: bool


class Track(TypedDict):
    pictures: NotRequired[list[DrawnPass] | None]
    report: NotRequired[str | None]
    walk: WalkReport
    model: str
    decision: Literal["match", "unknown"]
    subject: str | None
    reason: (
        Literal[
            "no_one_close",
            "weak_match",
            "ambiguous",
            "resembles_many",
            "degraded_walk",
            "empty_gallery",
            "uncalibrated",
        ]
        | Literal["different_people"]
        | None
    )
    remedy: str | None
    candidates: list[Candidate]
    false_match_target: float
    extrapolated: bool
    search_id: str
    passes: list[SearchedPass]
    start: float
    end: float
    boxes: list[Box]


class TracksReply(TypedDict):
    pictures: NotRequired[list[DrawnPass] | None]
    report: NotRequired[str | None]
    tracks: list[Track]
    refused: list[RefusedPass]


class TrialBudget(TypedDict):
    budget: float
    false_match_target: float
    named: TrialRate | None
    false_sightings_per_day: float | None
    false_sightings_low: float | None
    false_sightings_high: float | None


class TrialFigures(TypedDict):
    named: TrialRate | None
    misnamed: int
    strangers_named: TrialRate | None
    budgets: list[TrialBudget]


class TrialPair(TypedDict):
    named: TrialRate | None
    misnamed: int
    strangers_named: TrialRate | None
    budgets: list[TrialBudget]
    enrolling: str
    searching: str


class TrialPerson(TypedDict):
    named: TrialRate | None
    misnamed: int
    strangers_named: TrialRate | None
    budgets: list[TrialBudget]
    cameras: dict[str, TrialCoverage]
    confused_with: list[str]


class Problem(TypedDict):
    type: NotRequired[str]
    title: str
    status: int
    code: str
    detail: str
    pictures: NotRequired[list[DrawnPass] | None]


class ComparedClip(TypedDict):
    input_digest: str
    walk: WalkReport
    used: PassReport
    picture: Picture | None


class EmbedReply(TypedDict):
    walk: WalkReport
    model: str
    embedding: list[list[float]]
    passes: list[EmbeddedPass]


class EnrolReply(TypedDict):
    pictures: NotRequired[list[DrawnPass] | None]
    report: NotRequired[str | None]
    walk: WalkReport
    model: str
    walk_id: str
    subject: str
    duplicate: bool
    changed: list[str]
    flags: list[WalkFlag] | None
    passes: list[EnrolledPass]


class SearchReply(TypedDict):
    pictures: NotRequired[list[DrawnPass] | None]
    report: NotRequired[str | None]
    walk: WalkReport
    model: str
    decision: Literal["match", "unknown"]
    subject: str | None
    reason: (
        Literal[
            "no_one_close",
            "weak_match",
            "ambiguous",
            "resembles_many",
            "degraded_walk",
            "empty_gallery",
            "uncalibrated",
        ]
        | Literal["different_people"]
        | None
    )
    remedy: str | None
    candidates: list[Candidate]
    false_match_target: float
    extrapolated: bool
    search_id: str
    passes: list[SearchedPass]


class TrialCamera(TypedDict):
    named: TrialRate | None
    misnamed: int
    strangers_named: TrialRate | None
    budgets: list[TrialBudget]
    people: int
    passes: int
    refused: dict[str, int]
    degraded: int
    from_other_cameras: TrialFigures | None


class TrialResults(TypedDict):
    model: str
    false_match_target: float
    traffic: float
    has_enough_people: bool
    overall: TrialFigures
    cameras: dict[str, TrialCamera]
    pairs: list[TrialPair]
    people: dict[str, TrialPerson]
    advice: list[TrialAdvice]


class CompareReply(TypedDict):
    distance: float
    false_match_probability: float | None
    log10_likelihood_ratio: float | None
    bounded: bool
    verbal: str
    a: ComparedClip
    b: ComparedClip
    model: str
    compare_id: str
    report: NotRequired[str | None]
