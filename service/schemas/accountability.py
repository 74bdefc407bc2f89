"""Requests and replies for the audit log and for reviews."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, model_validator

from gaitdef.service.schemas.requests import Id, Input, Logged, NumberPage, Text
from gaitdef.service.schemas.responses import Page, Picture, WalkFlag, WalkItem
from gaitdef.service.vocabulary import DEFAULT_GALLERY, Relation, Verdict

VERDICT_DESCRIPTION = "About the person whom the search named, or else its first candidate. Null if unreviewed."


class AuditFilter(Input):
    gallery: Logged | None = None
    action: Id | None = None
    key: Text | None = None
    source: Logged | None = None
    search_id: Id | None = None
    subject: Id | None = Field(None, description="Rows about this person of `gallery`, even as a claim or a candidate.")
    relation: Relation | None = Field(None, description="With `subject`: only the rows that have this `relation`.")
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


class AuditQuery(AuditFilter, NumberPage):
    pass


class Review(Input):
    verdict: Verdict
    subject: Id | None = Field(None, description="The candidate meant. By default, the first.")
    replaces: Id | None = Field(
        None,
        description="The id of the candidate's current review, or null if they have none. If it is left out, only a "
        "review by the same key is replaced.",
    )
    enrol: bool = Field(
        False, description="With `confirmed`: add the kept walk to the candidate, under their consent and expiry."
    )

    @model_validator(mode="after")
    def _require_confirmation(self) -> Self:
        if self.enrol and self.verdict != "confirmed":
            raise ValueError("`enrol` needs the verdict `confirmed`")
        return self


class PendingQuery(NumberPage):
    gallery: Id = DEFAULT_GALLERY
    subject: Id | None = None
    source: Id | None = None
    decision: Literal["match", "unknown"] | None = None


class ProbeItem(BaseModel):
    search_id: str
    subject: str = Field(description="The person who was named or, for a near miss, only the nearest.")
    name: str | None
    at: datetime = Field(description="When the person walked if that is known, and otherwise when it was searched.")
    source: str | None
    decision: Literal["match", "unknown"] = Field(description="`unknown` is a near miss, which may be a stranger.")
    expires_at: datetime = Field(description="When the silhouettes and the still will be erased.")


class ExportedProbe(ProbeItem):
    is_confirmed: bool


class PendingReviews(Page[ProbeItem]):
    total: int = Field(description="On all pages.")


class ProbePicture(BaseModel):
    picture: Picture
    still: str | None = Field(description="A data URL of the person, mid-pass. Null if the probe came as masks.")


class AddedWalk(WalkItem):
    duplicate: bool = Field(description="The subject had this walk already, and it was left unchanged.")
    flags: list[WalkFlag] | None = Field(description="Reasons to look at the walk. Null if it could not be screened.")


class CandidateItem(BaseModel):
    subject: str | None = Field(description="Null once the person is erased.")
    name: str | None


class ReviewItem(CandidateItem):
    id: str
    verdict: Verdict
    key: str = Field(description="Who decided.")
    at: datetime
    walk_id: str | None = Field(description="The walk that this confirmation enrolled, which withdrawing it erases.")


class SearchItem(BaseModel):
    search_id: str
    verdict: Verdict | None = Field(description=VERDICT_DESCRIPTION)
    candidates: list[CandidateItem] = Field(description="In the search's order, with their current ids and names.")
    reviews: list[ReviewItem] = Field(description="The current review of each candidate.")


class AuditItem(BaseModel):
    id: str
    at: datetime
    action: str = Field(examples=["identify"])
    key: str = Field(examples=["lobby-camera"])
    outcome: str = Field(examples=["match"])
    gallery: str | None
    model: str | None
    input_digest: str | None
    source: str | None
    subject_ref: str | None = Field(description="An opaque id, which outlives erasure.")
    subject: str | None = Field(description="Null once the person is erased.")
    name: str | None
    relation: Relation | None = Field(
        description="Whether the person of the `subject` filter is the row's subject, or only one of its candidates."
    )
    walk_id: str | None
    search_id: str | None
    verdict: Verdict | None = Field(description=VERDICT_DESCRIPTION)
    reviews: list[ReviewItem] = Field(description="For a search, the current review of each candidate.")
    details: dict[str, Any]


class ReviewReply(AuditItem):
    enrolment: AddedWalk | None = Field(description="The result of `enrol`. Null without it.")
