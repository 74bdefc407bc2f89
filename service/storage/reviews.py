"""Recording and withdrawing reviews. Each is an audit row, and a candidate's latest row is their current review."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict, GalleryError, NotFound
from gaitdef.gallery.storage import catalog, store
from gaitdef.gallery.storage.schema import galleries
from gaitdef.service.schemas.accountability import Review
from gaitdef.service.storage import audit, feed, probes
from gaitdef.service.storage.keys import Key
from gaitdef.service.storage.schema import audit as audit_table

Search = Mapping[Any, Any]  # the columns of a search's audit row


def find_search(db: sa.Connection, search_id: str, key: Key) -> Search:
    """Returns the search's audit row or, for a near miss that has none yet, the row that a review would add."""
    search: Search | None = db.execute(_select_search(search_id)).mappings().first()
    if search is None and (near_miss := probes.find_near_miss(db, search_id)):
        search = vars(near_miss)
    if search is None or not key.can_access(search["gallery"]):
        raise _make_search_not_found()
    return search


def lock_search(db: sa.Connection, search_id: str, key: Key) -> Search:
    """Returns the search's audit row, after adding it if need be. Changes to its gallery wait for this transaction."""
    gallery = find_search(db, search_id, key)["gallery"]
    db.execute(sa.select(galleries.c.id).where(galleries.c.name == gallery).with_for_update(key_share=True))
    query = _select_search(search_id).with_for_update()
    if search := db.execute(query).mappings().first():
        return search
    if (near_miss := probes.find_near_miss(db, search_id)) is None:
        raise _make_search_not_found()
    audit.record_events(db, [replace(near_miss, sighted_at=time.time())])  # so that it is redacted as a sighting is
    return db.execute(query).mappings().one()


def _select_search(search_id: str) -> sa.Select[Any]:
    return sa.select(audit_table).where(audit_table.c.id == search_id, audit_table.c.action.in_(audit.SEARCHES))


def _make_search_not_found() -> NotFound:
    return NotFound("search", "Use the search_id of a search, a sighting or a pending review.")


def list_candidates(db: sa.Connection, search: Search) -> list[dict[str, Any]]:
    """Returns each candidate's `subject_ref` in the search, and their current `subject_id`, `subject` and `name`."""
    refs = [candidate["subject_ref"] for candidate in search["details"].get("candidates", [])]
    subject_ids = catalog.resolve_aliases(db, refs)
    people = audit.find_unexpired_people(db, subject_ids.values())
    return [
        {"subject_ref": ref, "subject_id": subject_ids[ref], "subject": None, "name": None}
        | people.get(subject_ids[ref], {})
        for ref in refs
    ]


def select_candidate(db: sa.Connection, search: Search, subject: str | None) -> dict[str, Any]:
    """Returns the candidate whose id is `subject`, or if that is None, the first."""
    for candidate in list_candidates(db, search):
        if subject in (None, candidate["subject"]):
            return candidate
    raise GalleryError("not_a_candidate", "That search has no such candidate. Review one that it returned.")


def get_confirmation(db: sa.Connection, search_id: str) -> dict[str, Any]:
    """Returns the search's confirming review. Raises `Conflict` if it has none of a person who is still enrolled."""
    for review in audit.find_current_reviews(db, [search_id])[search_id].values():
        if review["verdict"] == "confirmed" and review["subject"] is not None:
            return review
    raise Conflict("not_confirmed", "No enrolled person is confirmed for this search. Confirm a candidate first.")


def record_review(db: sa.Connection, search: Search, candidate: dict[str, Any], review: Review, key: Key) -> str:
    """Stores `review` of `candidate`, unless they have that verdict already. Returns the current review's id."""
    reviews = audit.find_current_reviews(db, [search["id"]])[search["id"]]
    current = reviews.pop(candidate["subject_id"], None)
    if current and current["verdict"] == review.verdict:
        return str(current["id"])
    if "replaces" in review.model_fields_set:
        is_expected = review.replaces == (current and current["id"])
    else:
        is_expected = current is None or current["key"] == key.name
    if not is_expected:
        raise _make_conflict(current)
    if review.verdict == "confirmed" and any(
        other_review["verdict"] == "confirmed" for other_review in reviews.values()
    ):
        raise Conflict("already_confirmed", "Someone else is confirmed for this search. Reject them first.")
    # After a merge, one person may have a review under each of their opaque ids.
    subject_ref = current["subject_ref"] if current else candidate["subject_ref"]
    for merged_ref in sorted(current["subject_refs"] - {subject_ref}) if current else ():
        _record_outcome(db, search, merged_ref, audit.WITHDRAWN, key)
    review_id = _record_outcome(db, search, subject_ref, review.verdict, key)
    _apply_verdicts(db, search, key)
    return review_id


def withdraw_review(db: sa.Connection, search: Search, review_id: str, key: Key) -> None:
    """Leaves the candidate of `review_id` unreviewed. Raises `Conflict` if a later review has replaced that one."""
    selection = audit.Filter(equal={"id": review_id, "action": "review", "search_id": search["id"]})
    if not (rows := audit.list_rows(db, selection, None, 1)):
        raise NotFound("review", "Use an id from the search's `reviews`.")
    if current := audit.find_current_reviews(db, [search["id"]])[search["id"]].get(rows[0]["subject_id"]):
        if current["id"] != review_id:
            raise _make_conflict(current)
        for subject_ref in sorted(current["subject_refs"]):
            _record_outcome(db, search, subject_ref, audit.WITHDRAWN, key)
        _apply_verdicts(db, search, key)


def _apply_verdicts(db: sa.Connection, search: Search, key: Key) -> None:
    """Updates the search's probe, and the walk that a review enrolled from it, to agree with the current reviews.

    A probe belongs to the confirmed candidate, or else to the first. It is erased if that person is rejected.
    """
    reviews = audit.find_current_reviews(db, [search["id"]])[search["id"]]
    confirmed_ids = [subject_id for subject_id, review in reviews.items() if review["verdict"] == "confirmed"]
    owner_id = confirmed_ids[0] if confirmed_ids else list_candidates(db, search)[0]["subject_id"]
    if catalog.find_people(db, [owner_id]) and (confirmed_ids or owner_id not in reviews):
        probes.assign_probe(db, search["id"], owner_id, is_confirmed=bool(confirmed_ids))
    else:
        probes.erase_probes(db, [search["id"]])
    if (walk := catalog.find_added_walk(db, search["id"])) and walk.subject_id not in confirmed_ids:
        _erase_added_walk(db, search["gallery"], walk.subject_id, walk.id, key)


def _erase_added_walk(db: sa.Connection, gallery: str, subject_id: str, walk_id: str, key: Key) -> None:
    if not key.has_role("enrol"):
        raise GalleryError(
            "role_forbidden", "This review enrolled a walk, so changing it needs a key with the enrol role."
        )
    if len(catalog.list_walks(db, subject_id, 0, 2)) == 1:
        raise Conflict(
            "last_walk",
            "The walk that this review enrolled is the person's last, so nothing was changed. Enrol another walk "
            "first, or erase the person.",
        )
    store.erase_subject(db, gallery, catalog.find_people(db, [subject_id])[subject_id].subject, walk_id)
    event = audit.Event("erase_walk", key.name, gallery=gallery, subject_ref=subject_id, walk_id=walk_id)
    audit.record_events(db, [event])


def _record_outcome(db: sa.Connection, search: Search, subject_ref: str, outcome: str, key: Key) -> str:
    inherited = {column: search[column] for column in ("gallery", "sighted_at")}
    event = audit.Event("review", key.name, outcome, subject_ref=subject_ref, search_id=search["id"], **inherited)
    audit.record_events(db, [event])
    feed.publish_sighting_changes(db, "review", [search["id"]])
    return event.id


def _make_conflict(current: dict[str, Any] | None) -> Conflict:
    if current is None:
        return Conflict("review_conflict", "That review has been withdrawn. To decide again, set `replaces` to null.")
    return Conflict(
        "review_conflict",
        f"The key {current['key']} has {current['verdict']} this candidate, so nothing was changed. "
        f"To overrule that, name its review, {current['id']}, in `replaces`.",
    )
