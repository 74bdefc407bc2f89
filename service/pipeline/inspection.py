"""Operations that use no gallery: embedding a walk, drawing it, and comparing two."""

import asyncio
from collections.abc import Mapping

from gaitdef.gallery.scoring.score import compare_references
from gaitdef.model.errors import Purpose, WalkError
from gaitdef.service.pipeline import drawing, report
from gaitdef.service.pipeline.service import Service
from gaitdef.service.pipeline.stages import EmbeddedWalk, Run, Submission, start_run
from gaitdef.service.schemas.requests import CompareQuery, WalkOptions
from gaitdef.service.schemas.responses import (
    ComparedClip,
    CompareReply,
    EmbeddedPass,
    EmbedReply,
    InspectReply,
    PassReport,
    WalkReport,
)


async def embed_submission(service: Service, submission: Submission) -> EmbedReply:
    async with start_run(service, submission, "embed", WalkOptions) as run:
        walks = await run.embed_walks(one_person=True)
        await run.record(run.event())
    embeddings = {walk.source.number: walk.embedding.tolist() for walk in walks}
    longest = max(walks, key=lambda walk: walk.silhouettes.frames_used)
    return EmbedReply(
        embedding=embeddings[longest.source.number],
        walk=WalkReport.of(longest.silhouettes),
        passes=[
            EmbeddedPass.of(walk_pass, embedding=embeddings.get(walk_pass.number)) for walk_pass in run.video_passes
        ],
        model=service.embedder.fingerprint,
    )


async def inspect_submission(service: Service, submission: Submission, purpose: Purpose) -> InspectReply:
    """Every pass, refused or not, with its picture."""
    async with start_run(service, submission, "inspect", WalkOptions, purpose=purpose) as run:
        await run.embed_walks(one_person=False, allow_empty=True)
        drawn_passes = await service.decoders.run(
            run.job, lambda: drawing.draw_passes(service, run.passes, run.exhibits)
        )
        await run.record(run.event())
        return InspectReply(passes=drawn_passes)


async def compare_submissions(service: Service, pair: Mapping[str, Submission], query: CompareQuery) -> CompareReply:
    runs, walks, clips = dict[str, Run[WalkOptions]](), list[EmbeddedWalk](), dict[str, ComparedClip]()
    for side, submission in pair.items():
        try:
            async with start_run(service, submission, "compare", WalkOptions) as runs[side]:
                embedded = await runs[side].embed_walks(one_person=True)
                walks.append(max(embedded, key=lambda each: each.silhouettes.frames_used))
        except WalkError as refusal:
            raise WalkError(refusal.code, f"Clip {side.upper()}: {refusal.detail}") from None
        clips[side] = await asyncio.to_thread(_describe_clip, runs[side], walks[-1], query.pictures)
    evidence = compare_references(walks[0].reference, walks[1].reference, service.calibration)._asdict()
    event = runs["a"].event(details={"b_digest": clips["b"].input_digest, **evidence})
    await runs["a"].record(event)
    reply = CompareReply(**evidence, a=clips["a"], b=clips["b"], model=event.model, compare_id=event.id)
    if query.report:
        reply.report = await asyncio.to_thread(report.render_comparison_report, runs, reply)
    return reply


def _describe_clip(run: Run[WalkOptions], walk: EmbeddedWalk, with_picture: bool) -> ComparedClip:
    return ComparedClip(
        input_digest=run.event().input_digest,
        walk=WalkReport.of(walk.silhouettes),
        used=PassReport.of(walk.source),
        picture=drawing.draw_passes(run.service, [walk.source])[0].picture if with_picture else None,
    )
