"""From embedded walks to a name or `unknown`, for uploads, jobs and cameras; and the routes' replies."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from gaitdef.gallery.embedding import Embedding, Floats
from gaitdef.gallery.errors import GalleryError, NotFound
from gaitdef.gallery.index.nearest import Metric, Neighbour, NeighbourSearch
from gaitdef.gallery.scoring import agreement
from gaitdef.gallery.scoring.agreement import PassScore
from gaitdef.gallery.scoring.decision import (
    DEFAULT_TARGET,
    REMEDIES,
    Conclusion,
    Decision,
    combine_decisions,
    decide_match,
)
from gaitdef.gallery.scoring.monitoring import RECORDED_DISTANCE_COUNT, SearchScores, summarise_search
from gaitdef.gallery.scoring.score import combine_scales
from gaitdef.gallery.storage import catalog, schema, vectors
from gaitdef.model.passes import GEOMETRY_ADVICE, Pass
from gaitdef.service.pipeline import drawing, reviewing
from gaitdef.service.pipeline.report import render_search_report
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import EmbeddedWalk, Run, Submission, start_run
from gaitdef.service.schemas.requests import IdentifyQuery, TracksQuery, VerifyQuery, WalkOptions
from gaitdef.service.schemas.responses import (
    Candidate,
    RefusedPass,
    SearchedPass,
    SearchReply,
    Shown,
    Track,
    TracksReply,
    WalkReport,
)
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.probes import Probe
from gaitdef.service.vocabulary import DEFAULT_GALLERY

Query = IdentifyQuery | VerifyQuery
_MAX_ATTEMPTS = 8
_SELECT_SOURCES = sa.select(*schema.walks.c["id", "source"]).where(
    schema.walks.c.id.in_(sa.bindparam("ids", expanding=True))
)
_DISTANCE_REASONS = ("no_one_close", "weak_match", "degraded_walk")  # which a stretched picture can cause


# Search a gallery for one embedding and decide on the candidates. Runs on a worker thread.


@dataclass(frozen=True)
class SearchResult:
    """One pass, its candidates, and the decision that it would get on its own."""

    walk: EmbeddedWalk
    decision: Decision
    target: float
    extrapolated: bool
    candidates: list[Candidate]
    details: dict[str, Any]  # for the audit log, which names no one
    gallery: catalog.GalleryState | None  # None for a default gallery that does not exist yet

    @property
    def pass_score(self) -> PassScore:
        pass_score = replace(self.walk.pass_score, is_named=self.decision.match is not None)
        if not self.candidates:
            return pass_score
        nearest = self.candidates[0]
        return replace(
            pass_score, nearest_subject=nearest.subject, false_match_probability=nearest.false_match_probability
        )


def search_gallery(service: Service, query: Query, walk: EmbeddedWalk, source: str | None) -> SearchResult:
    """`source` names the probe's camera, which matters only to a model that is adapted to it."""
    if service.adaptation:
        [source] = service.adaptation.verify_sources(walk.embedding[None], [source])
    adaptation = service.adaptation if service.adaptation and service.adaptation.get_pairs(source) else None
    walk_sources: dict[str, str | None] = {}

    def compute_adapted_distances(walk_ids: Sequence[str], embeddings: Floats) -> Floats:
        assert adaptation
        stored_sources = {row.id: row.source for row in db.execute(_SELECT_SOURCES, {"ids": walk_ids})}
        sources = adaptation.verify_sources(embeddings, list(map(stored_sources.get, walk_ids)))
        walk_sources.update(zip(walk_ids, sources, strict=True))
        return adaptation.compute_distances(walk.embedding, source, embeddings, sources)

    metric = compute_adapted_distances if adaptation else None
    with service.database.read() as db:
        for _ in range(_MAX_ATTEMPTS):  # retry if an enrolment or erasure commits between these reads
            search, gallery = _find_nearest(service, db, query, walk.embedding, metric)
            if isinstance(query, IdentifyQuery):
                reported = search.neighbours[: query.top_k]
            elif search.claimed:
                reported = [search.claimed]
            else:
                continue
            walk_ids = list({person.walk_id for person in (*reported, *search.neighbours[:RECORDED_DISTANCE_COUNT])})
            people = catalog.find_people(db, [person.subject_id for person in reported])
            enrolled_scales = vectors.fetch_impostor_scales(db, walk_ids, service.embedder.fingerprint)
            if len(people) == len(reported) and len(enrolled_scales) == len(walk_ids):
                break
        else:
            raise GalleryError("gallery_changing", "The nearest people kept changing during the search. Retry it.")
    scales = combine_scales(
        np.array([enrolled_scales[walk_id] for walk_id in walk_ids], np.float32), walk.impostor_scale
    )
    if adaptation:
        scales = adaptation.adapt_scales(scales, source, list(map(walk_sources.get, walk_ids)))
    impostor_scales = dict(zip(walk_ids, scales.tolist(), strict=True))
    calibration = service.calibration
    target = query.false_match_target or (gallery.false_match_target if gallery else None) or DEFAULT_TARGET
    decision = decide_match(search, walk.magnitude, impostor_scales, calibration, target, reported[1:])

    def is_extrapolated(probability: float | None) -> bool:
        if calibration is None or probability is None:
            return False
        # An adaptation is fitted on too few people to measure any usual target.
        is_adapted = adaptation is not None and any(
            walk_sources.get(person.walk_id) in adaptation.get_pairs(source) for person in reported[:1]
        )
        return is_adapted or not calibration.is_in_range(probability, search.people, search.walks)

    candidates = [
        Candidate(
            subject=people[person.subject_id].subject,
            name=people[person.subject_id].name,
            walk_id=person.walk_id,
            distance=person.distance,
            false_match_probability=decision.probabilities.get(person.subject_id),
            extrapolated=is_extrapolated(decision.probabilities.get(person.subject_id)),
        )
        for person in reported
    ]
    details = _build_audit_details(summarise_search(search, impostor_scales, decision), reported, decision, target)
    return SearchResult(walk, decision, target, is_extrapolated(target), candidates, details, gallery)


def _build_audit_details(
    scores: SearchScores, reported: list[Neighbour], decision: Decision, target: float
) -> dict[str, Any]:
    return {
        "reason": decision.reason,
        "false_match_target": target,
        "false_match_probability": decision.probabilities.get(reported[0].subject_id) if reported else None,
        "candidates": [
            {"subject_ref": person.subject_id, "distance": round(person.distance, 4)} for person in reported
        ],
        "scores": vars(scores),
    }


def _find_nearest(
    service: Service, db: sa.Connection, query: Query, probe: Embedding, metric: Metric | None
) -> tuple[NeighbourSearch, catalog.GalleryState | None]:
    try:
        state, index = service.galleries.open(db, query.gallery)
    except NotFound:
        # Treat a missing default gallery as empty, as on a new installation. Any other name is probably a typing
        # mistake.
        if query.gallery == DEFAULT_GALLERY and isinstance(query, IdentifyQuery):
            return NeighbourSearch([], people=0, walks=0), None
        raise
    if isinstance(query, IdentifyQuery):
        return index.search(probe, query.top_k, metric=metric), state
    claim = catalog.get_subject_id(db, state.id, query.subject)
    return index.search(probe, claim=claim, metric=metric), state


class Identification(NamedTuple):
    """The decision for one person."""

    event: Event  # its row for the audit log, which is not yet stored
    searches: list[SearchResult]  # one for each of the person's passes
    conclusion: Conclusion

    def build_probe(self, at: float | None = None) -> Probe | None:
        """What to keep for review, if anything. `at` is the Unix time of the walk."""
        best = self.searches[self.conclusion.best]
        is_kept = best.gallery and best.gallery.review_days
        return reviewing.build_probe(self.event, best.walk, best.decision, at) if is_kept else None


def identify_walks(
    service: Service,
    query: Query,
    walks: Sequence[EmbeddedWalk],
    create_event: Callable[[], Event],
    *,
    group_by_person: bool = False,
) -> list[Identification]:
    """Searches for each of `walks`. Returns one decision for all or, with `group_by_person`, one per person.

    The `source` of the events from `create_event` is taken as the camera of `walks`.
    """
    source = create_event().source
    all_searches, results = [search_gallery(service, query, walk, source) for walk in walks], []
    scores = [result.pass_score for result in all_searches]
    for indices in (
        agreement.group_into_tracks(scores, service.calibration) if group_by_person else [list(range(len(walks)))]
    ):
        searches = [all_searches[index] for index in indices]
        conclusion = combine_decisions(
            [scores[index] for index in indices],
            [result.decision for result in searches],
            service.calibration,
            searches[0].target,
            is_grouped=group_by_person,
        )
        results.append(Identification(_complete_event(create_event(), searches, conclusion), searches, conclusion))
    return results


async def identify_submission(service: Service, submission: Submission, query: Query) -> SearchReply:
    """One answer for an upload that shows one person. A `VerifyQuery` asks only about the person whom it claims."""
    action = "identify" if isinstance(query, IdentifyQuery) else "verify"
    async with start_run(service, submission, action, WalkOptions, gallery=query.gallery) as run:
        [result] = await _identify_upload(run, query, group_by_person=False)
        reply = _build_reply(result, run.video_passes)
        return await _attach_pictures(run, query, reply, [reply])


async def identify_tracks(service: Service, submission: Submission, query: TracksQuery) -> TracksReply:
    """An answer, and a row in the audit log, for each person in a video."""
    async with start_run(service, submission, "identify", WalkOptions, gallery=query.gallery) as run:
        results = await _identify_upload(run, query, group_by_person=True)
        tracks = [_build_track(result, query.outlines) for result in results]
        refused = [
            RefusedPass.of(walk_pass, boxes=drawing.list_boxes(walk_pass, query.outlines))
            for walk_pass in run.passes
            if walk_pass.refusal
        ]
        return await _attach_pictures(run, query, TracksReply(tracks=tracks, refused=refused), tracks)


async def _identify_upload(run: Run[WalkOptions], query: Query, *, group_by_person: bool) -> list[Identification]:
    walks = await run.embed_walks(one_person=not group_by_person)
    results = await asyncio.to_thread(
        identify_walks, run.service, query, walks, run.event, group_by_person=group_by_person
    )
    run.stopwatch.record_stage("search")
    await run.record(*(result.event for result in results))  # no answer is sent before its row is on disk
    if probes := [probe for result in results if (probe := result.build_probe())]:
        await asyncio.to_thread(reviewing.keep_upload_probes, run.service, query.gallery, probes)
    return results


async def _attach_pictures[Reply: Shown](
    run: Run[WalkOptions], query: Query, reply: Reply, results: Sequence[SearchReply]
) -> Reply:
    """Adds the pictures and the report, if `query` asks for them."""
    report = await asyncio.to_thread(render_search_report, run, query.gallery, results) if query.report else None
    return reply.model_copy(update={"pictures": run.pictures, "report": report})


def _complete_event(event: Event, searches: Sequence[SearchResult], conclusion: Conclusion) -> Event:
    probability, match = next(iter(conclusion.probabilities), None), conclusion.match
    details = {**searches[conclusion.best].details, "reason": conclusion.reason, "false_match_probability": probability}
    if passes := _list_video_passes(searches):
        details["passes"] = [[walk_pass.start, walk_pass.end] for walk_pass in passes]
    event = replace(event, outcome="match" if match else "unknown", details=details, search_id=event.id)
    return replace(event, subject_ref=match.subject_id, walk_id=match.walk_id) if match else event


def _build_reply(result: Identification, listed_passes: Sequence[Pass]) -> SearchReply:
    event, searches, conclusion = result
    best, match, reason = searches[conclusion.best], conclusion.match, conclusion.reason
    candidates = best.candidates
    if conclusion.probabilities:
        pairs = zip(candidates, conclusion.probabilities, strict=True)
        candidates = [candidate.model_copy(update={"false_match_probability": value}) for candidate, value in pairs]
    agreeing_numbers = {search.walk.source.number for search in searches if match and search.decision.match}
    remedy = REMEDIES[reason] if reason else None
    return SearchReply(
        decision="match" if match else "unknown",
        subject=candidates[0].subject if match else None,
        reason=reason,
        remedy=f"{remedy} {GEOMETRY_ADVICE}" if listed_passes and reason in _DISTANCE_REASONS else remedy,
        candidates=candidates,
        false_match_target=best.target,
        extrapolated=best.extrapolated,
        walk=WalkReport.of(best.walk.silhouettes),
        passes=[
            SearchedPass.of(
                walk_pass, decisive=walk_pass is best.walk.source, agrees=walk_pass.number in agreeing_numbers
            )
            for walk_pass in listed_passes
        ],
        model=event.model,
        search_id=event.id,
    )


def _build_track(result: Identification, with_outlines: bool) -> Track:
    passes = _list_video_passes(result.searches)
    return Track(
        **dict(_build_reply(result, passes)),
        start=result.searches[0].walk.source.start,
        end=result.searches[-1].walk.source.end,
        boxes=[box for walk_pass in passes for box in drawing.list_boxes(walk_pass, with_outlines)],
    )


def _list_video_passes(searches: Sequence[SearchResult]) -> list[Pass]:
    return [result.walk.source for result in searches if result.walk.source.detections]
