"""Runs a trial on a gallery's own enrolments. Each walk's `source` is its camera."""

import threading
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict
from gaitdef.gallery.scoring.decision import DEFAULT_TARGET
from gaitdef.gallery.scoring.trial import MAX_CAMERAS, UNTAGGED, SiteTrial, TrialWalk, compare_walks
from gaitdef.gallery.scoring.trial_results import TrialAdvice, TrialResults
from gaitdef.gallery.storage import vectors
from gaitdef.gallery.storage.schema import subjects, walks
from gaitdef.service.pipeline.monitoring import require_calibration
from gaitdef.service.pipeline.service import Service

MAX_WALKS = 1000  # every pair of walks is compared, so a larger gallery is sampled
_MAX_WALKS_PER_PERSON = 50
_SAME_UPLOAD_SECONDS = 0.25  # a video's passes are stored in one transaction, so less than this apart

_lock = threading.Lock()  # a trial takes a core for seconds, so each process runs one at a time


def run_gallery_trial(service: Service, gallery: str, traffic: float) -> TrialResults:
    """Raises Conflict if the gallery has under two people, or if this process is already running a trial."""
    calibration = require_calibration(service)
    if not _lock.acquire(blocking=False):
        raise Conflict("trial_running", "Another trial is running. Try again in a few seconds.")
    try:
        with service.database.read() as db:
            state, index = service.galleries.open(db, gallery)
            trial_walks, walk_count = _build_trial_walks(service, db, _sample_walks(db, state.id)), len(index)
        if len({walk.person for walk in trial_walks}) < 2:
            raise Conflict("too_few_people", "A trial needs two enrolled people or more, and 10 to be of use.")
        has_probe_scales = bool(len(service.embedder.conditions))
        comparisons = compare_walks(trial_walks, calibration, service.adaptation, has_probe_scales=has_probe_scales)
        target = state.false_match_target or DEFAULT_TARGET
        results = SiteTrial(trial_walks, [], comparisons).measure_site(target, traffic)
    finally:
        _lock.release()
    if len(trial_walks) < walk_count:
        detail = (
            f"The trial took {len(trial_walks):,} of the gallery's {walk_count:,} walks. The whole gallery will name "
            "somewhat fewer passes, since a larger gallery has a stricter threshold."
        )
        results.advice.append(TrialAdvice(code="sampled_gallery", detail=detail))
    if service.adaptation:
        detail = "The model is adapted. If it was adapted on these people, the figures between cameras are too good."
        results.advice.append(TrialAdvice(code="adapted_model", detail=detail))
    return results


def _sample_walks(db: sa.Connection, gallery_id: str) -> list[sa.Row[*tuple[Any, ...]]]:
    """The latest walks of a repeatable sample of people, from the commonest sources, in order of person and time."""
    # A subject's opaque id is random, so the first ones are a random sample.
    subject_ids = sa.select(subjects.c.id).where(subjects.c.gallery_id == gallery_id).order_by(subjects.c.id)
    query = sa.select(*walks.c["id", "source", "created_at"], subjects.c.subject).join_from(walks, subjects)
    query = query.where(walks.c.subject_id.in_(subject_ids.limit(MAX_WALKS))).order_by(subjects.c.id, walks.c.version)
    rows: list[sa.Row[*tuple[Any, ...]]] = []
    for _, person_rows in groupby(db.execute(query).all(), key=lambda row: row.subject):
        latest = list(person_rows)[-_MAX_WALKS_PER_PERSON:]
        if len(rows) + len(latest) > MAX_WALKS:
            break
        rows += latest
    sources = dict(Counter(row.source for row in rows).most_common(MAX_CAMERAS))
    return [row for row in rows if row.source in sources]


def _build_trial_walks(
    service: Service, db: sa.Connection, rows: Sequence[sa.Row[*tuple[Any, ...]]]
) -> list[TrialWalk]:
    embedder, trial_walks = service.embedder, []
    references = vectors.fetch_references(db, [row.id for row in rows], embedder.fingerprint, embedder.shape)
    clip, previous_time = "", 0.0
    for row in rows:
        if abs(row.created_at - previous_time) > _SAME_UPLOAD_SECONDS:
            clip = row.id
        previous_time = row.created_at
        if reference := references.get(row.id):  # it is absent if the walk has just been erased
            trial_walks.append(TrialWalk(row.subject, row.source or UNTAGGED, clip, reference, is_enrolled=True))
    return trial_walks
