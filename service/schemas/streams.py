"""Requests and replies for recordings, cameras, sightings and webhooks."""

from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from gaitdef.service.schemas.accountability import VERDICT_DESCRIPTION, ReviewItem
from gaitdef.service.schemas.requests import Id, Input, Limit, NumberPage, VideoFields, split_list
from gaitdef.service.schemas.responses import Refusal
from gaitdef.service.vocabulary import DEFAULT_BUDGET, DEFAULT_GALLERY, CameraState, Direction, JobState, Verdict


def _make_url_validator(*schemes: str) -> AfterValidator:
    def validate_url(url: str) -> str:
        try:
            parts = urlsplit(url)
            # An @ after the host means that a password's / ? or # ended the host early, so the "host" is a secret.
            is_valid = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:  # whose text may quote the password
            is_valid = False
        if not is_valid or not url.startswith(tuple(f"{scheme}://" for scheme in schemes)):
            prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"it must start with {prefixes} and a host. Percent-encode any / ? # or @ in a password")
        return url

    return AfterValidator(validate_url)


Url = Annotated[str, Field(max_length=2048, pattern=r"^[!-~]+$")]
CameraUrl = Annotated[Url, _make_url_validator("rtsp", "rtsps", "http", "https")]
ShownUrl = Annotated[str, Field(description="Its scheme, host and port alone.")]
Budget = Annotated[float, Field(ge=1e-6, le=1e6, description="The accepted number of false sightings a day.")]
Pixel = Annotated[int, Field(ge=0, lt=2**31)]
Region = tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt]
Line = tuple[Pixel, Pixel, Pixel, Pixel]
IdempotencyKey = Annotated[str, Field(max_length=255, pattern=r"^[ -~]+$")]


class SceneFields(VideoFields):
    """What jobs and cameras share. Positions are in the upright picture's pixels."""

    region: Annotated[Region | None, BeforeValidator(split_list)] = Field(
        None, description="Left, top, right and bottom, in pixels. The rest is not watched."
    )
    line: Annotated[Line | None, BeforeValidator(split_list)] = Field(
        None, description="X1, Y1, X2 and Y2. From its left to its right, as seen from the first point, is `in`."
    )
    budget: Budget = DEFAULT_BUDGET

    @field_validator("region", "line", mode="wrap")
    @classmethod
    def _validate_points(cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        names = "LEFT,TOP,RIGHT,BOTTOM" if info.field_name == "region" else "X1,Y1,X2,Y2"
        try:
            points = handler(value)
        except ValidationError:
            raise ValueError(f"give {names} as four whole numbers of pixels, none of them negative") from None
        if points and info.field_name == "region" and not (points[0] < points[2] and points[1] < points[3]):
            raise ValueError("right must be greater than left, and bottom than top")
        if points and points[:2] == points[2:]:
            raise ValueError("its two points must differ")
        return points


class JobOptions(SceneFields):
    """These may travel in the query, or in the body beside the recording."""

    recorded_at: AwareDatetime | None = Field(None, description="When the recording began, with a time zone.")
    fps: float | None = Field(None, ge=5, le=1000, description="The frame rate. It wins over the file's own times.")
    source: Id | None = Field(None, description="The camera that made the recording.")

    @field_validator("recorded_at")
    @classmethod
    def _validate_year(cls, timestamp: datetime | None) -> datetime | None:
        if timestamp and not 1900 < timestamp.year < 9000:
            raise ValueError("it must lie between the years 1900 and 9000")
        return timestamp


class JobQuery(JobOptions):
    gallery: Id = DEFAULT_GALLERY


class JobsQuery(NumberPage):
    gallery: Id | None = None
    state: JobState | None = None
    source: Id | None = None
    idempotency_key: IdempotencyKey | None = Field(None, description="As this key sent it in `Idempotency-Key`.")


class CameraSettings(SceneFields):
    url: CameraUrl = Field(examples=["rtsp://user:password@door.invalid/1"])
    gallery: Id = DEFAULT_GALLERY


def _remove_defaults(schema: dict[str, Any]) -> None:
    for field_schema in schema["properties"].values():
        field_schema.pop("default", None)


class CameraUpdate(CameraSettings):
    """Any of a camera's settings. Those that are left out keep their values."""

    model_config = ConfigDict(json_schema_extra=_remove_defaults)

    url: CameraUrl = ""


class SightingsFilter(Input):
    gallery: Id | None = Field(None, description="By default `default`, or that of the job or camera.")
    subject: Id | None = None
    job: Id | None = None
    camera: Id | None = None
    source: Id | None = None
    direction: Direction | None = None
    search_id: list[Id] | None = Field(None, max_length=100)
    verdict: Literal[Verdict, "unreviewed"] | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


class SightingsQuery(SightingsFilter):
    limit: Limit = 100
    cursor: str | None = Field(None, pattern=r"^-?[0-9]{1,12}(\.[0-9]{1,20})?(e-[0-9]{1,3})?_[0-9]{1,16}$")


class EventsQuery(Input):
    gallery: Id | None = Field(None, description="By default, all of the key's galleries.")


class NewWebhook(Input):
    url: Annotated[Url, _make_url_validator("http", "https")] = Field(examples=["https://receiver.invalid/gaitdef"])
    galleries: list[Id] | None = Field(None, min_length=1, max_length=100, description="Null for all of the key's.")


class Counts(BaseModel):
    """All that is kept of people who were not named."""

    tracks: int = Field(description="People who were searched for.")
    unusable_tracks: int = Field(description="People who gave no usable pass.")
    last_refusal: Refusal | None = Field(None, description="Why the latest of those was unusable.")
    false_match_target: float | None = Field(description="Derived from the budget and the traffic.")
    expected_false_sightings: float = Field(description="So far, if every track were a stranger's.")
    extrapolated: bool = Field(description="A target, or the gallery's size, was beyond the calibration's data.")


class VideoSettings(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    rotate: int | None = None
    pixel_aspect: float | None = None
    stream: int | None = None


class Gap(BaseModel):
    """An interval of a recording that was not searched."""

    start: float = Field(description="Seconds into the recording.")
    end: float
    code: str = Field(description="`unreadable_file`, `invalid_rate` or `no_frames`.")


class JobItem(Counts, VideoSettings):
    job_id: str
    gallery: str
    state: JobState
    progress: float = Field(description="From 0 to 1.")
    error: Refusal | None = Field(description="Why the job failed.")
    seconds: float = Field(description="How far into the recording the job has read.")
    searched_seconds: float | None = Field(description="How much was searched. Null for a job of release 0.5.0.")
    gaps: list[Gap] = Field(description="What was not searched, and why.")
    remedy: str | None = Field(description="What to check, if the job is done and has no sighting.")
    filename: str | None
    size_bytes: int | None
    fps: float | None
    sightings: int = Field(description="They are stored when the job ends. GET /sightings?job= lists them.")
    repeated_sightings: int = Field(0, description="Passes that another job or a camera had given for this source.")
    source: str | None
    region: Region | None
    line: Line | None
    budget: Budget
    recorded_at: datetime | None
    created_at: datetime
    finished_at: datetime | None


class CameraStatus(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    state: CameraState = "waiting"
    code: str | None = Field(None, description="Why it is stalled or offline, as a stable code.")
    detail: str | None = Field(None, description="Why it is stalled or offline, and the remedy.")
    fps: float = Field(0, description="Frames a second that arrive.")
    shed_fps: float = Field(0, description="Frames a second that are skipped to keep up.")
    lag: float = Field(0, description="Seconds by which watching has fallen behind.")


class CameraItem(CameraStatus, Counts, VideoSettings):
    camera: str
    url: ShownUrl = Field(validation_alias="origin")
    gallery: str
    region: Region | None
    line: Line | None
    budget: Budget
    expected_false_sightings_per_day: float = Field(description="At the present traffic and target.")
    confirmed_sightings: int = Field(description="Among its sightings that are still retained.")
    rejected_sightings: int = Field(description="Likewise. Compare them with the budget times the days of retention.")


class SightingBox(BaseModel):
    """Halfway through the deciding pass, in the upright picture's own pixels."""

    seconds: float = Field(description="On the same clock as `start`.")
    left: int
    top: int
    right: int
    bottom: int


class SightingItem(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    subject: str = Field(examples=["emp-0042"])
    subject_ref: str = Field(description="The person's opaque id, by which an `erasure` event refers to them.")
    name: str | None
    gallery: str
    job: str | None
    camera: str | None
    source: str | None = Field(description="The camera's name, or the job's `source`.")
    direction: Direction | None = Field(description="Null with no `line`, or if they did not cross it, or came back.")
    filename: str | None = Field(description="Of the job's recording.")
    start: float = Field(description="Seconds into the recording, or since the camera last connected.")
    end: float
    at: datetime | None = Field(description="The time of `start`. Null if the recording's time is unknown.")
    box: SightingBox
    false_match_probability: float
    false_match_target: float
    extrapolated: bool
    search_id: str
    verdict: Verdict | None = Field(None, description=VERDICT_DESCRIPTION)
    reviews: list[ReviewItem] = Field(default_factory=list, description="The current review of each candidate.")


class LastSeen(BaseModel):
    """From the person's latest sighting that has a time and is not rejected. Every field is null if there is none."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    at: datetime | None = None
    source: str | None = None
    direction: Direction | None = None
    verdict: Verdict | None = None
    search_id: str | None = None


class Erasure(BaseModel):
    """It names no one. A receiver deletes what it holds under any of these ids, or with `whole_gallery`, all."""

    gallery: str
    whole_gallery: bool = False
    subject_refs: list[str] = []
    search_ids: list[str] = []


class CameraChange(BaseModel):
    camera: str
    gallery: str
    state: CameraState
    detail: str | None


class FeedEvent(BaseModel):
    """The body of a webhook. In the event stream, `type` is the event's name and `data` its data."""

    id: str
    type: Literal["sighting", "review", "sighting_update", "erasure", "job", "camera"]
    timestamp: datetime
    data: SightingItem | Erasure | JobItem | CameraChange


class WebhookItem(BaseModel):
    webhook_id: str
    url: ShownUrl = Field(validation_alias="origin")
    galleries: list[str] | None
    key: str = Field(description="The key that made it. Revoking that key stops it.")
    failure: str | None = Field(description="Why the latest delivery failed, if it did.")
    created_at: datetime


class CreatedWebhook(WebhookItem):
    secret: str = Field(description="For checking signatures. It is shown only this once.")
