"""Chooses the probes to keep for review, records verdicts, and enrols the walks that a reviewer confirms."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict, NotFound
from gaitdef.gallery.scoring.decision import Decision
from gaitdef.gallery.storage import catalog, store
from gaitdef.model.errors import WalkError
from gaitdef.model.passes import Pass, select_usable_passes
from gaitdef.model.silhouette import checks
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.pipeline.enrolment import build_new_walk
from gaitdef.service.pipeline.monitoring import screen_new_walk
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import EmbeddedWalk, Submission, attach_embeddings, prepare_inputs, start_run
from gaitdef.service.schemas.accountability import AddedWalk, Review
from gaitdef.service.schemas.requests import WalkOptions
from gaitdef.service.schemas.responses import WalkFlag
from gaitdef.service.storage import audit, probes, reviews
from gaitdef.service.storage.keys import Key


class _ScreenedWalk(NamedTuple):
    walk: store.NewWalk
    flags: list[WalkFlag] | None


def build_probe(search: audit.Event, walk: EmbeddedWalk, decision: Decision, at: float | None) -> probes.Probe | None:
    """Returns the probe of a match, or of an `unknown` whose first candidate is nearer than their cohort.

    No threshold on distance can tell a missed person in a new scene from a stranger in a familiar one. So few are
    refused here, and `probes.keep_probes` keeps only the best of each source.
    """
    if decision.cohort_ratio is None or (search.outcome != "match" and decision.cohort_ratio >= 1):
        return None
    content = probes.ProbeContent(walk.silhouettes.to_bytes(), walk.source.still, walk.silhouettes.height)
    return probes.Probe(search, content, decision.cohort_ratio, at)


def keep_upload_probes(service: Service, gallery: str, new_probes: Sequence[probes.Probe]) -> None:
    with suppress(NotFound), service.database.write() as db:  # the gallery may have been erased since the search
        probes.keep_probes(db, catalog.lock_gallery_id(db, gallery), new_probes)


def review_search(service: Service, search_id: str, review: Review, key: Key) -> tuple[str, AddedWalk | None]:
    """Stores `review` and, with `review.enrol`, the kept walk, or neither. Returns the current review's id too."""
    screened = _screen_kept_walk(service, search_id, review, key) if review.enrol else None
    with _begin_review(service, search_id, may_erase=review.verdict == "rejected") as db:
        search = reviews.lock_search(db, search_id, key)
        candidate = reviews.select_candidate(db, search, review.subject)
        review_id = reviews.record_review(db, search, candidate, review, key)
        if screened and not probes.is_kept(db, search_id):  # it was rejected, or it expired, during the screening
            raise _make_not_kept_error()
        return review_id, screened and _add_walk(db, search, screened, key)


def withdraw_review(service: Service, search_id: str, review_id: str, key: Key) -> None:
    with _begin_review(service, search_id, may_erase=True) as db:
        reviews.withdraw_review(db, reviews.lock_search(db, search_id, key), review_id, key)


def _begin_review(service: Service, search_id: str, *, may_erase: bool) -> AbstractContextManager[sa.Connection]:
    """An erasure may use the disk reserve, so a review is one only if there is something to erase."""
    with service.database.read() as db:
        is_erasure = may_erase and (probes.is_kept(db, search_id) or catalog.find_added_walk(db, search_id))
    return service.galleries.begin_erasure() if is_erasure else service.database.write()


def _screen_kept_walk(service: Service, search_id: str, review: Review, key: Key) -> _ScreenedWalk:
    """Applies enrolment's checks, which are stricter than a search's, and embeds the walk with the current model."""
    with service.database.read() as db:
        search = reviews.find_search(db, search_id, key)
        subject = reviews.select_candidate(db, search, review.subject)["subject"]
        if subject is None:
            raise catalog.create_subject_not_found()
        if (content := probes.find_content(db, search_id)) is None:
            raise _make_not_kept_error()
    walk = Walk.from_bytes(content.masks)
    passes = [Pass(walk.masks, walk.frames / walk.fps, {}, walk)]
    try:
        if content.height is not None:
            checks.check_size(content.height, "enrol")
        checks.check_walk(walk, "enrol")
        embeddings = service.embed.submit(prepare_inputs(service, passes, with_perturbations=True)).result()
        passes, embedded = attach_embeddings(service, passes, embeddings, "enrol")
        select_usable_passes(passes)
    except WalkError as refusal:
        origin = {"gallery": search["gallery"], "source": search["source"], "model": service.embedder.fingerprint}
        event = audit.Event("enrol", key.name, "refused", details={"code": refusal.code}, **origin)
        service.record.submit(event).result()
        raise WalkError(refusal.code, f"{refusal.detail} You can still confirm it without enrolling it.") from None
    new_walk = build_new_walk(service, embedded[0], is_video=content.still is not None)
    return _ScreenedWalk(new_walk, screen_new_walk(service, search["gallery"], subject, new_walk))


async def enrol_confirmed_upload(service: Service, submission: Submission, search_id: str) -> AddedWalk:
    """Enrols the walk of a confirmed search from its upload, for a probe that was not kept."""
    key = submission.key

    def find_confirmation() -> tuple[reviews.Search, str]:
        with service.database.read() as db:
            search = reviews.find_search(db, search_id, key)
            return search, reviews.get_confirmation(db, search_id)["subject"]

    def store_walk(walk: EmbeddedWalk) -> AddedWalk:
        new_walk = build_new_walk(service, walk, is_video=bool(walk.source.detections))
        screened = _ScreenedWalk(new_walk, screen_new_walk(service, search["gallery"], subject, new_walk))
        with service.database.write() as db:
            return _add_walk(db, reviews.lock_search(db, search_id, key), screened, key)

    search, subject = await asyncio.to_thread(find_confirmation)
    async with start_run(service, submission, "enrol", WalkOptions, gallery=search["gallery"], purpose="enrol") as run:
        walks = await run.embed_walks(one_person=True)
        spans = search["details"].get("passes", [(0, math.inf)])  # masks are one pass, and have none listed
        # A pass's ends can move by a few frames between two runs of the tracker, so its midpoint is compared.
        searched = [
            walk
            for walk in walks
            if any(start <= (walk.source.start + walk.source.end) / 2 <= end for start, end in spans)
        ]
        if not searched or run.event().input_digest != search["input_digest"]:
            raise Conflict(
                "different_upload",
                "No usable pass of this upload is one of that search's. Send the same files with the same options, and "
                "the `point` of one of its passes.",
            )
        submission.stop_cancelling()
        return await asyncio.to_thread(store_walk, max(searched, key=lambda walk: walk.silhouettes.frames_used))


def _add_walk(db: sa.Connection, search: reviews.Search, screened: _ScreenedWalk, key: Key) -> AddedWalk:
    """Enrols the walk for the person who is confirmed for `search`. The caller holds `reviews.lock_search`."""
    walk = replace(screened.walk, source=search["source"], reviewer=key.name, search_id=search["id"])
    subject = reviews.get_confirmation(db, search["id"])["subject"]
    stored, is_new, _ = store.add_confirmed_walk(db, search["gallery"], subject, walk)
    if is_new:
        flags = {"flags": [flag.code for flag in screened.flags]} if screened.flags else {}
        origin = {"gallery": search["gallery"], "source": walk.source, "model": walk.fingerprint}
        origin |= {"subject_ref": stored.subject_id, "walk_id": stored.walk_id}
        event = audit.Event("enrol", key.name, "enrolled", details={"by_review": True, **flags}, **origin)
        audit.record_events(db, [event])
    return AddedWalk(**catalog.describe_walk(db, stored.walk_id), duplicate=not is_new, flags=screened.flags)


def _make_not_kept_error() -> Conflict:
    return Conflict(
        "walk_not_kept",
        "This search's walk is not kept, so nothing was changed. Confirm it without `enrol`, and send its upload to "
        "/searches/{search_id}/walk. A gallery keeps walks for its `review_days`.",
    )
