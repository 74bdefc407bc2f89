"""Screens enrolled walks, and reports each source's drift."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.errors import Conflict, NotFound, Reembedding
from gaitdef.gallery.index.nearest import Index
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.scoring.monitoring import Code, SearchScores, assess_drift, flag_walk
from gaitdef.gallery.storage import catalog, vectors
from gaitdef.gallery.storage.store import NewWalk
from gaitdef.model.video.models import SEGMENTER_NAME
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.responses import FlaggedWalk, Page, WalkFlag
from gaitdef.service.storage.audit import SEARCHES, has_video_searches
from gaitdef.service.storage.schema import audit

UPLOADED = "upload"  # the segmenter that is recorded for a walk that came as masks
_OWN_WALKS = 128  # how many of the subject's latest walks a walk is compared with
_DETAILS: dict[Code, str] = {
    "resembles_other": "It is nearer to another subject than chance explains. Check that they are not one person.",
    "resembles_many": "It is near to many subjects, so it may attract strangers. Check its masks, or enrol another.",
    "unlike_own": "It is no nearer to this subject's other walks than a stranger's might be. Check whose it is; "
    "a new camera angle or a coat can do this too.",
    "degraded": "Its quality is low, so its person will often be missed. Check that the masks show one whole person, "
    "and enrol a better walk if you can.",
    "earlier_segmenter": "This gallery is searched with video, but the walk's silhouettes were not made by the present "
    "segmenter, so its person will be missed more often. Enrol them again from video.",
}

DRIFT_WINDOW = 200  # how many of a source's latest searches are evaluated
_UNRELATED_TO_SOURCE = {"gallery_not_found", "subject_not_found", "gallery_reembedding"}


def require_calibration(service: Service) -> Calibration:
    if service.calibration:
        return service.calibration
    raise Conflict("model_uncalibrated", "The model has no calibration to judge by. Run `gaitdef calibrate`.")


def screen_new_walk(service: Service, gallery: str, subject: str, walk: NewWalk) -> list[WalkFlag] | None:
    """The new walk's flags, or None if the model is uncalibrated or the gallery is being re-embedded."""
    if service.calibration is None:
        return None
    with service.database.read() as db:
        try:
            state, index = service.galleries.open(db, gallery)
            gallery_id = state.id
        except NotFound:
            gallery_id, index = "", Index(service.embedder.shape)
        except Reembedding:
            return None
        return _build_flags(service, db, gallery_id, index, subject, walk.digest, walk.reference)


def scan_gallery(service: Service, gallery: str, after: int, limit: int) -> Page[FlaggedWalk]:
    require_calibration(service)
    model, flagged = service.embedder, []
    with service.database.read() as db:
        state, index = service.galleries.open(db, gallery)
        rows = catalog.list_all_walks(db, state.id, after, limit + 1)
        stored = vectors.fetch_references(db, [row["walk_id"] for row in rows[:limit]], model.fingerprint, model.shape)
        has_video = has_video_searches(db, gallery)
        for row in rows[:limit]:
            if (walk := stored.get(row["walk_id"])) is None:
                continue  # enrolled or erased just now
            flags = _build_flags(service, db, state.id, index, row["subject"], row["digest"], walk)
            is_earlier = has_video and row["segmenter"] != UPLOADED
            if is_earlier and not catalog.has_walk_by(db, row["subject_id"], SEGMENTER_NAME):
                detail = _DETAILS["earlier_segmenter"]
                flags.append(WalkFlag(code="earlier_segmenter", detail=detail, other_subject=None, distance=None))
            if flags:
                flagged.append(FlaggedWalk.model_validate({**row, "flags": flags}))
    return Page(items=flagged, next=str(rows[limit - 1]["cursor"]) if len(rows) > limit else None)


def _build_flags(
    service: Service, db: sa.Connection, gallery_id: str, index: Index, subject: str, digest: str, walk: Reference
) -> list[WalkFlag]:
    owner = None
    with suppress(NotFound):
        owner = catalog.get_subject_id(db, gallery_id, subject)
    own_embeddings = map(index.get_embedding, catalog.list_other_walks(db, gallery_id, subject, digest, _OWN_WALKS))
    other_people = index.search(walk.embedding, exclude=owner)
    own = [embedding for embedding in own_embeddings if embedding is not None]
    flags = flag_walk(walk, own, other_people, require_calibration(service))
    others = catalog.find_people(db, [flag.subject_id for flag in flags if flag.subject_id])
    return [
        WalkFlag(
            code=flag.code,
            detail=_DETAILS[flag.code],
            other_subject=others[flag.subject_id].subject if flag.subject_id else None,
            distance=flag.distance,
        )
        for flag in flags
        if flag.subject_id is None or flag.subject_id in others
    ]


# Drift for each source. It is computed from the audit log, so every worker reports the same figures.


def list_sources(service: Service, gallery: str, after: str, limit: int) -> list[dict[str, Any]]:
    """Every source that has sent a walk to the gallery."""
    calibration, items = require_calibration(service), list[dict[str, Any]]()
    is_in_gallery = audit.c.gallery == gallery
    with service.database.read() as db:
        catalog.get_state(db, gallery)
        # Find each next source with one index look-up, because DISTINCT would read the whole log.
        next_source_query = sa.select(sa.func.min(audit.c.source)).where(
            is_in_gallery, audit.c.source > sa.bindparam("after")
        )
        while len(items) < limit and (source := db.scalar(next_source_query, {"after": after})):
            latest_details = db.scalars(
                sa.select(audit.c.details)
                .where(
                    is_in_gallery,
                    audit.c.source == source,
                    audit.c.action.in_(SEARCHES),
                    audit.c.model == calibration.model,
                )
                .order_by(audit.c.number.desc())
                .limit(DRIFT_WINDOW)
            ).all()
            scores = [SearchScores(**details["scores"]) for details in latest_details if "scores" in details]
            refusal_count = sum(
                "code" in details and details["code"] not in _UNRELATED_TO_SOURCE for details in latest_details
            )
            items.append({"cursor": source, "source": source, **vars(assess_drift(scores, refusal_count, calibration))})
            after = source
    return items
