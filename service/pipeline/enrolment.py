"""Stores an upload's walks for one subject, in one transaction."""

import asyncio
from dataclasses import replace
from typing import Any

from gaitdef.gallery.errors import Conflict
from gaitdef.gallery.scoring import agreement
from gaitdef.gallery.storage import catalog, store
from gaitdef.model.errors import WalkError
from gaitdef.model.passes import describe_choices
from gaitdef.model.silhouette.walk import Walk
from gaitdef.model.video.models import SEGMENTER_NAME
from gaitdef.service.pipeline.monitoring import UPLOADED, screen_new_walk
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import EmbeddedWalk, Run, Submission, start_run
from gaitdef.service.schemas.requests import EnrolFields
from gaitdef.service.schemas.responses import EnrolledPass, EnrolReply, WalkReport
from gaitdef.service.storage import audit

_OUTLIER_ERROR = WalkError(
    "unlike_the_rest", "This pass may be someone else's. If it is not, enrol it with its `point`."
)


async def enrol_submission(service: Service, submission: Submission, gallery: str, subject: str) -> EnrolReply:
    async with start_run(service, submission, "enrol", EnrolFields, gallery=gallery, purpose="enrol") as run:
        embedded = await run.embed_walks(one_person=True)
        submission.stop_cancelling()
        reply = await asyncio.to_thread(_store_walks, run, embedded, gallery, subject)
        run.stopwatch.record_stage("store")
        return reply


def _store_walks(run: Run[EnrolFields], embedded: list[EmbeddedWalk], gallery: str, subject: str) -> EnrolReply:
    service, options = run.service, run.options
    walks, changes = _select_majority_walks(service, embedded), set[str]()
    new_walks = [_apply_options(run, walk) for walk in walks]
    flags = [screen_new_walk(service, gallery, subject, new_walk) for new_walk in new_walks]
    results_by_pass: dict[int, dict[str, Any]] = {}
    with service.database.write() as db:
        for walk, new_walk, walk_flags in zip(walks, new_walks, flags, strict=True):
            stored, is_new, changed = store.enrol_walks(db, gallery, subject, new_walk, options.name)
            changes.update(changed)
            results_by_pass[walk.source.number] = {"walk_id": stored.walk_id, "duplicate": not is_new}
            details = {
                "expires_at": options.expires_at and options.expires_at.isoformat(),
                "changed": changed,
                "flags": [flag.code for flag in walk_flags or []],
            }
            event = run.event(
                outcome="enrolled" if is_new else "duplicate",
                subject_ref=stored.subject_id,
                walk_id=stored.walk_id,
                details={name: value for name, value in details.items() if value},
            )
            audit.record_events(db, [event])
        if options.new_subject:  # checked under the gallery's row lock, which `store.enrol_walks` takes
            walk_count = catalog.describe_subject(db, catalog.get_state(db, gallery).id, subject)["walks"]
            if walk_count > len({result["walk_id"] for result in results_by_pass.values()}):
                raise Conflict("subject_exists", "This id is in use. Choose another id, or omit `new_subject`.")
    passes = [
        EnrolledPass.of(
            walk_pass
            if walk_pass.refusal or walk_pass.number in results_by_pass
            else replace(walk_pass, outcome=_OUTLIER_ERROR),
            **results_by_pass.get(walk_pass.number, {}),
        )
        for walk_pass in run.video_passes
    ]
    distinct_flags = {(flag.code, flag.other_subject): flag for walk_flags in flags for flag in walk_flags or []}
    return EnrolReply(
        walk_id=results_by_pass[walks[0].source.number]["walk_id"],
        subject=subject,
        duplicate=all(result["duplicate"] for result in results_by_pass.values()),
        changed=sorted(changes),
        flags=None if None in flags else list(distinct_flags.values()),
        walk=WalkReport.of(walks[0].silhouettes),
        passes=passes,
        pictures=run.pictures,
        model=service.embedder.fingerprint,
    )


def _select_majority_walks(service: Service, walks: list[EmbeddedWalk]) -> list[EmbeddedWalk]:
    """Returns the majority of `walks` that show one person, so that no passer-by is enrolled under their name."""
    scores = [replace(walk.pass_score, impostor_scale=walk.reference.impostor_scale) for walk in walks]
    if not (majority := agreement.find_majority(scores, service.calibration)):
        raise WalkError(
            "different_people",
            "The passes do not look like one person, so none was enrolled. Choose a person, or send each camera angle "
            f"or outfit on its own. {describe_choices([walk.source for walk in walks])}",
        )
    return [walks[index] for index in majority]


def _apply_options(run: Run[EnrolFields], walk: EmbeddedWalk) -> store.NewWalk:
    options = run.options

    def retimes(stored_masks: bytes) -> bool:
        """Whether to replace the stored frame times. Only an explicit `fps` or `timestamps` does, not a retry."""
        is_stated = options.fps is not None or options.timestamps is not None
        return is_stated and not walk.silhouettes.has_same_timing(Walk.from_bytes(stored_masks))

    return replace(
        build_new_walk(run.service, walk, is_video=bool(walk.source.detections)),
        source=options.source,
        consent=options.consent,
        expires_at=options.expires_at.timestamp() if options.expires_at else None,
        check_history=bool(options.check_history),
        may_hasten_expiry=run.key.has_role("admin"),
        retimes=retimes,
    )


def build_new_walk(service: Service, walk: EmbeddedWalk, *, is_video: bool) -> store.NewWalk:
    return store.NewWalk(
        masks=walk.silhouettes.to_bytes(),
        digest=walk.silhouettes.digest(),
        frames=walk.silhouettes.frames_used,
        fingerprint=service.embedder.fingerprint,
        reference=walk.reference,
        segmenter=SEGMENTER_NAME if is_video else UPLOADED,
    )
