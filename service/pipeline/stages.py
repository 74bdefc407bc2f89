"""The stages that every use of a walk shares: read it, embed it, and record the outcome."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ValidationError

from gaitdef.gallery.embedding import Embedding, Reference
from gaitdef.gallery.errors import Conflict, NotFound, Reembedding
from gaitdef.gallery.scoring import score
from gaitdef.gallery.scoring.agreement import PassScore
from gaitdef.gallery.storage.schema import generate_id
from gaitdef.model.embedder import EmbeddingBatch
from gaitdef.model.errors import Purpose, WalkError
from gaitdef.model.passes import Pass, require_one_person, select_usable_passes
from gaitdef.model.silhouette.walk import Walk
from gaitdef.model.upload import read_passes
from gaitdef.service.pipeline import drawing
from gaitdef.service.pipeline.calibration import apply_quality_check
from gaitdef.service.pipeline.scheduling import Job, Stopwatch
from gaitdef.service.pipeline.service import Groups, Service
from gaitdef.service.schemas.requests import WalkOptions
from gaitdef.service.schemas.responses import MAX_PICTURES, DrawnPass
from gaitdef.service.storage.audit import Event
from gaitdef.service.storage.keys import Key

_DECODER_OPTIONS = {"fps", "timestamps"}
_NOT_FROM_JSON = {
    "label",
    "point",
    "start",
    "end",
    "rotate",
    "pixel_aspect",
    "stream",
}  # files use these keys for their own purposes
_QUERY_ONLY = ("gallery", "top_k", "false_match_target")
_MIN_SIMILARITY, _PREFIX_LENGTH, _MAX_KEY_LENGTH, _MAX_LENGTH_DIFFERENCE = 0.8, 5, 40, 2

_PERTURBED_ACTIONS = ("enrol", "compare")
_MAX_BACKLOG_FRAMES = 8192  # queued for the network. Past that, walks wait as uploads, which are far smaller


class InvalidOptions(Exception):
    """Each item of `faults` has a `loc` and a `msg`, as Pydantic's do."""

    def __init__(self, faults: list[dict[str, Any]]) -> None:
        super().__init__("The options are not valid.")
        self.faults = faults


def validate_options[Form: BaseModel](options_type: type[Form], values: Mapping[str, object]) -> Form:
    try:
        return options_type.model_validate(values)
    except ValidationError as error:
        raise InvalidOptions(
            [{"loc": field_error["loc"], "msg": field_error["msg"]} for field_error in error.errors()]
        ) from None


def extract_json_options(document: Mapping[str, object], options: Collection[str]) -> dict[str, object]:
    """Extract the values of `options` from the top level of the upload's JSON.

    COCO files have keys of their own, so an unknown key is refused only if it looks like a misspelt or misplaced
    option.
    """
    options = set(options) - _NOT_FROM_JSON
    for key, value in document.items():
        # Only `timestamps` takes a list, so other lists and objects, such as `names` or `sources`, are not misspelt
        # options.
        candidates = ["timestamps"] if isinstance(value, list | dict) else [*options, *_QUERY_ONLY]
        if key not in options and (
            intended_option := next((name for name in candidates if _is_misspelling(key, name)), None)
        ):
            hint = (
                f"Give `{intended_option}` in the URL"
                if intended_option in _QUERY_ONLY
                else f"Write `{intended_option}`"
            )
            raise InvalidOptions([{"loc": (key,), "msg": f"the JSON takes no such option. {hint}, or remove it"}])
    return {name: document[name] for name in options - _DECODER_OPTIONS if document.get(name) is not None}


def _is_misspelling(key: str, option: str) -> bool:
    """Whether `key` and `option` differ only by case, punctuation, letter order, a letter or two, or a suffix."""
    key_letters, option_letters = (
        "".join(filter(str.isalnum, text[:_MAX_KEY_LENGTH].lower())) for text in (key, option)
    )
    extra_length = len(key_letters) - len(option_letters)
    return (
        sorted(key_letters) == sorted(option_letters)
        or (
            abs(extra_length) <= _MAX_LENGTH_DIFFERENCE  # `subject` is not a misspelling of `new_subject`
            and SequenceMatcher(None, key_letters, option_letters).ratio() >= _MIN_SIMILARITY
        )
        or (key_letters[:_PREFIX_LENGTH] == option_letters[:_PREFIX_LENGTH] and extra_length <= _MAX_LENGTH_DIFFERENCE)
    )


@dataclass(frozen=True)
class Submission:
    """An upload, and who sent it."""

    key: Key
    parts: list[tuple[str, bytes]]  # file name and content. The list is emptied once it has been read
    options: Mapping[str, object]  # as they were given, not yet validated
    stopwatch: Stopwatch
    # Called before anything is stored or recorded. The sender may cancel the run until then, but not afterwards.
    stop_cancelling: Callable[[], None]
    pictures: list[DrawnPass] | None = None  # a list asks for pictures, and is filled as soon as the upload is read
    wants_report: bool = False


@dataclass(frozen=True)
class EmbeddedWalk:
    """A pass that was accepted, with the network's output."""

    source: Pass
    silhouettes: Walk  # `source.walk`, which is never None here
    measured: EmbeddingBatch  # the walk, and then its perturbed copies if it is to be enrolled or compared

    @property
    def embedding(self) -> Embedding:
        embedding: Embedding = self.measured.embeddings[0]
        return embedding

    @property
    def magnitude(self) -> float:
        return float(self.measured.magnitudes[0])

    @cached_property
    def reference(self) -> Reference:
        return score.build_reference(*self.measured, len(self.silhouettes.timeline()[0]))

    @property
    def impostor_scale(self) -> float | None:
        """A probe's impostor scale. It is None if the model needs perturbed copies, which a probe does not get."""
        return None if self.measured.residuals is None else self.reference.impostor_scale

    @property
    def pass_score(self) -> PassScore:
        source = self.source
        pass_score = PassScore(self.embedding, self.magnitude, self.impostor_scale, start=source.start, end=source.end)
        return replace(pass_score, tracklet=source.track_index, same_clothes=source.same_clothes)


def prepare_inputs(service: Service, passes: Sequence[Pass], *, with_perturbations: bool = False) -> Groups:
    """The network's input for each of `passes` that was accepted."""
    walks = (service.embedder.prepare(walk_pass.walk.clip()) for walk_pass in passes if walk_pass.walk)
    return [[walk, *service.embedder.perturb_walk(walk)] if with_perturbations else [walk] for walk in walks]


def attach_embeddings(
    service: Service, passes: Sequence[Pass], embeddings: Sequence[EmbeddingBatch], purpose: Purpose
) -> tuple[list[Pass], list[EmbeddedWalk]]:
    """Pairs the accepted `passes` with their `embeddings`. Returns all the passes, graded, and those still accepted."""
    graded_passes, walks = list(passes), []
    indices = [index for index, walk_pass in enumerate(passes) if walk_pass.walk]
    for index, batch in zip(indices, embeddings, strict=True):
        walk_pass = apply_quality_check(passes[index], float(batch.magnitudes[0]), service.calibration, purpose)
        graded_passes[index] = walk_pass
        if walk_pass.walk:
            walks.append(EmbeddedWalk(walk_pass, walk_pass.walk, batch))
    return graded_passes, walks


class Run[Options: WalkOptions]:
    """The state of one submission as it is processed. `start_run` creates it."""

    options: Options  # known once the upload has been read
    passes: list[Pass]  # accepted or refused; known at the same time

    def __init__(
        self,
        service: Service,
        submission: Submission,
        job: Job,
        event: Event,
        options_type: type[Options],
        purpose: Purpose,
    ) -> None:
        self.service, self.key, self.stopwatch, self.job = service, submission.key, submission.stopwatch, job
        self.pictures = submission.pictures
        self.exhibits: dict[int, drawing.Exhibit] = {}  # by the pass's number
        self.filenames = [filename for filename, _ in submission.parts if filename]  # for a report; never stored
        self._submission, self._event, self._options_type, self._purpose = submission, event, options_type, purpose

    @property
    def video_passes(self) -> list[Pass]:
        """The passes that a reply lists. An upload of masks has none."""
        return [walk_pass for walk_pass in self.passes if walk_pass.detections]

    async def embed_walks(self, *, one_person: bool, allow_empty: bool = False) -> list[EmbeddedWalk]:
        """Reads the upload, and embeds its accepted passes.

        Raises WalkError if there is none, unless `allow_empty`; or with `one_person`, if two people overlap in time.
        """
        passes, inputs = await self.service.decoders.run(self.job, lambda: self._read_upload(one_person))
        embeddings = await self.service.embed(inputs) if inputs else []
        self.stopwatch.record_stage("embed")
        self.passes, walks = attach_embeddings(self.service, passes, embeddings, self._purpose)
        if not (walks or allow_empty):  # raises, preferring the refusal of a pass that failed only on its quality
            embedded = [after for before, after in zip(passes, self.passes, strict=True) if before.walk]
            select_usable_passes(embedded or passes)
        return walks

    def event(self, **fields: Any) -> Event:
        """Returns a new audit event with this run's key and input digest, updated with `fields`."""
        return replace(self._event, **{"id": generate_id(), **fields})

    async def record(self, *events: Event) -> None:
        """Returns once the rows are on disk."""
        self._submission.stop_cancelling()
        await asyncio.gather(*map(self.service.record, events))
        self.stopwatch.record_stage("audit")

    def _read_upload(self, one_person: bool) -> tuple[list[Pass], Groups]:
        parts, raw_options = self._submission.parts, self._submission.options
        self.stopwatch.record_stage("wait")
        options = validate_options(self._options_type, raw_options)
        self._event = replace(self._event, input_digest=_compute_digest(parts), source=options.source)
        request = options.read_request(self._purpose)
        passes = read_passes(parts, request, self.service.video_models)
        if self._submission.wants_report or self.pictures is not None or self._event.action == "inspect":
            self.exhibits = drawing.draw_exhibits(passes)
        if self.pictures is not None:
            self.pictures += drawing.draw_passes(self.service, passes[:MAX_PICTURES], self.exhibits)
        parts.clear()
        self.options = validate_options(
            self._options_type,
            {**extract_json_options(passes[0].metadata, self._options_type.model_fields), **raw_options},
        )
        self._event = replace(self._event, source=self.options.source)
        self.stopwatch.record_stage("read")
        if one_person:
            require_one_person(passes)
        inputs = prepare_inputs(self.service, passes, with_perturbations=self._event.action in _PERTURBED_ACTIONS)
        self.stopwatch.record_stage("prepare")
        self.service.decoders.wait_until(
            self.job, lambda: self.service.embed.compute_backlog(inputs) <= _MAX_BACKLOG_FRAMES
        )
        self.stopwatch.record_stage("wait")
        return passes, inputs


@asynccontextmanager
async def start_run[Options: WalkOptions](
    service: Service,
    submission: Submission,
    action: str,
    options_type: type[Options],
    *,
    gallery: str | None = None,
    purpose: Purpose = "identify",
) -> AsyncIterator[Run[Options]]:
    """Starts a run whose options have this `options_type`. A refusal inside the block is recorded in the audit log."""
    event = Event(action, submission.key.name, gallery=gallery, model=service.embedder.fingerprint)
    with service.decoders.job(submission.key.name, sum(len(content) for _, content in submission.parts)) as job:
        run = Run(service, submission, job, event, options_type, purpose)
        try:
            yield run
        except (WalkError, NotFound, Conflict, Reembedding) as error:
            await run.record(run.event(outcome="refused", details={"code": error.code}))
            raise


def _compute_digest(parts: list[tuple[str, bytes]]) -> str:
    """For one file, this is what sha256sum prints."""
    digest = hashlib.sha256()
    for _, content in parts:
        digest.update(content)
    return digest.hexdigest()
