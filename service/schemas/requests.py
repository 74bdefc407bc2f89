"""Request schemas."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from gaitdef.model.errors import Purpose
from gaitdef.model.request import Point, ReadRequest, VideoOptions
from gaitdef.service.vocabulary import DEFAULT_GALLERY, ID_PATTERN, Role, is_only_dots


def _reject_only_dots(name: str) -> str:
    if is_only_dots(name):
        raise ValueError("it cannot be dots alone")
    return name


Logged = Annotated[str, Field(pattern=ID_PATTERN)]  # the audit log may hold names that an earlier release allowed
Id = Annotated[Logged, AfterValidator(_reject_only_dots)]
Text = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Target = Annotated[float, Field(gt=0, le=0.5, description="The accepted chance, per search, of naming a stranger.")]
_NUMBER_PATTERN = r"[0-9]{1,9}(\.[0-9]{1,20})?"
_REPORT_DESCRIPTION = "Add a report: one HTML file that prints well. It is not kept."
Limit = Annotated[int, Field(ge=1, le=1000)]


def split_list(value: object) -> object:
    """A list may come as repeated values, or as one with commas, in brackets or not."""
    values = [value] if isinstance(value, str) else value
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], str):
        return values[0].strip().removeprefix("[").removesuffix("]").split(",")
    return values


def _parse_integer(value: object) -> object:
    """Pydantic does not convert a query's text to an integer literal."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class Input(BaseModel):
    # A misspelt `gallery` or `expires_at` must not pass silently.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class VideoFields(Input):
    """What a video does not state, or states incorrectly."""

    rotate: Annotated[Literal[0, 90, 180, 270] | None, BeforeValidator(_parse_integer)] = Field(
        None, description="Degrees clockwise, after any rotation that the video states."
    )
    pixel_aspect: float | None = Field(
        None, ge=1 / 8, le=8, description="A stored pixel's width over its height. It replaces the video's own ratio."
    )
    stream: int | None = Field(None, ge=0, lt=16, description="Which video stream to read, from 0.")

    def get_video_options(self) -> VideoOptions:
        return VideoOptions(**self.model_dump(include={"fps", *VideoFields.model_fields}))


class WalkOptions(VideoFields):
    """These may travel in the query, or in the body beside the walk."""

    fps: float | None = Field(None, gt=0, le=1000, description="The frame rate. It wins over the file's own times.")
    timestamps: Annotated[list[float] | None, BeforeValidator(split_list)] = Field(
        None, description="Each frame's time in seconds, separated by commas."
    )
    label: int | None = Field(
        None, ge=0, lt=2**53, description="The person to take from a label map, or the track to take from JSON."
    )
    point: str | None = Field(
        None,
        pattern=rf"^{_NUMBER_PATTERN}, ?{_NUMBER_PATTERN}, ?{_NUMBER_PATTERN}$",
        description="SECONDS,X,Y: take only the person at that place in the upright video.",
    )
    start: float | None = Field(None, ge=0, description="Leave out what comes before this many seconds.")
    end: float | None = Field(None, gt=0, description="Leave out what comes after this many seconds.")
    source: Id | None = Field(None, description="The camera or segmenter.")

    def read_request(self, purpose: Purpose) -> ReadRequest:
        point = Point(*map(float, self.point.split(","))) if self.point else None
        fields = self.model_dump(include={"fps", "timestamps", "label", "start", "end", *VideoFields.model_fields})
        return ReadRequest(purpose=purpose, point=point, **fields)


class EnrolQuery(WalkOptions):
    consent: Text | None = Field(None, description="Your reference to the person's consent.")
    expires_at: AwareDatetime | None = Field(None, description="When to erase the walk, with a time zone.")
    check_history: bool | None = Field(
        None, description="Refuse with 409 if this walk or person was erased, or the id was changed or merged."
    )
    new_subject: bool | None = Field(None, description="Refuse with 409 if the subject already has other walks.")

    @field_validator("expires_at")
    @classmethod
    def _require_future(cls, timestamp: datetime | None) -> datetime | None:
        if timestamp and not datetime.now(UTC) < timestamp < datetime(9999, 1, 1, tzinfo=UTC):
            raise ValueError("it must lie in the future, before the year 9999")
        return timestamp


class EnrolFields(EnrolQuery):
    name: Text | None = Field(None, description="The person's display name. Never in the URL.")


class Showing(Input):
    """What to send back beside the answer, so that an upload need not be sent again to be looked at."""

    pictures: bool = Field(False, description="Draw each pass as the model sees it, in a refusal too.")


class EnrolRequest(EnrolQuery, Showing):
    pass


class CompareQuery(Showing):
    report: bool = Field(False, description=_REPORT_DESCRIPTION)


class SearchQuery(WalkOptions, Showing):
    report: bool = Field(False, description=_REPORT_DESCRIPTION)
    gallery: Id = DEFAULT_GALLERY
    false_match_target: Target | None = None


class IdentifyQuery(SearchQuery):
    top_k: int = Field(5, ge=1, le=100, description="How many candidates to return. It never changes the decision.")


class TracksQuery(IdentifyQuery):
    outlines: bool = Field(False, description="Give each box the outline of the person's silhouette.")


class VerifyQuery(SearchQuery):
    subject: Id


class InspectQuery(WalkOptions):
    purpose: Purpose = Field("identify", description="Whose bar to judge by.")


class NamePage(Input):
    limit: Limit = 100
    cursor: Logged | None = None


class NumberPage(Input):
    limit: Limit = 100
    cursor: int | None = Field(None, ge=0, lt=2**53)


class NameSearch(NumberPage):
    text: str = Field("", max_length=256, description="Words of a name or an id, in any order and any script.")


class ErasedQuery(Input):
    walk_id: list[Id] = Field(min_length=1, max_length=100)


class GallerySettings(Input):
    """Those that are left out keep their values."""

    false_match_target: Target | None = Field(None, description="Null restores the default.", examples=[0.001])
    review_days: float = Field(
        0,
        ge=0,
        le=365,
        strict=True,
        description="For how long to keep matches' and near misses' silhouettes and one still. 0 keeps nothing.",
        examples=[7],
    )


class SubjectChange(Input):
    name: Text | None = Field(examples=["Zoë Åberg"])


class NewId(Input):
    subject: Id = Field(examples=["emp-0043"])


class Merge(Input):
    into: Id = Field(description="The subject who remains.", examples=["emp-0042"])


class NewKey(Input):
    name: Id = Field(examples=["lobby-camera"])
    role: Role = "identify"
    galleries: list[Id] | None = Field(None, min_length=1, max_length=100, description="Null for every gallery.")
