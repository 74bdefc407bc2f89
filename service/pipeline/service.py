"""The service's state in one process: the model, the database and the threads between them."""

import asyncio
import hmac
import logging
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, closing
from itertools import accumulate, islice, pairwise

import numpy as np

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.scoring import score
from gaitdef.gallery.scoring.adaptation import Adaptation
from gaitdef.gallery.scoring.calibration import Calibration
from gaitdef.gallery.storage.vectors import round_embedding
from gaitdef.model.concurrency import count_usable_cores
from gaitdef.model.embedder import TRIAL_CLIP, Embedder, EmbeddingBatch
from gaitdef.model.silhouette.walk import Clip, Walk
from gaitdef.model.video.models import VideoModels
from gaitdef.service import metrics
from gaitdef.service.pipeline.calibration import load_adaptation, load_calibration
from gaitdef.service.pipeline.galleries import BackgroundTasks, Galleries
from gaitdef.service.pipeline.scheduling import Batcher, DecoderPool, StreamScheduler
from gaitdef.service.settings import Settings
from gaitdef.service.storage import audit, keys
from gaitdef.service.storage.connections import open_database

# One request's network input: a group for each pass. A group is a walk and, for enrolment, its perturbed copies.
Groups = list[list[Clip]]

_MAX_DECODING_CORES = 4
_TRIAL_TIMEOUT_SECONDS = 1
_AUDIT_BATCH_SIZE = 512
_MIN_KEY_LENGTH = 24
log = logging.getLogger("gaitdef")


class Service:
    calibration: Calibration | None
    adaptation: Adaptation | None

    def __init__(self, settings: Settings, embedder: Embedder) -> None:
        self.settings, self.embedder = settings, embedder
        self.video_models = VideoModels(settings.video_models)
        self._embedder_failed = False  # in its latest forward pass
        with ExitStack() as stack:  # closes in reverse, so each part can finish its work using the earlier ones
            database = open_database(
                settings.database(), keys.select_master_keys(settings), settings.database_connections
            )
            self.database = stack.enter_context(closing(database))
            self._configured_key_digest = self._set_up_key()
            self.record = stack.enter_context(
                closing(Batcher("audit", self._commit_events, _AUDIT_BATCH_SIZE, shared_faults=(GalleryError,)))
            )
            self.embed = stack.enter_context(
                closing(
                    Batcher(
                        "inference", self._embed_requests, embedder.frame_budget, _count_frames, first=self._warm_up
                    )
                )
            )
            self.decoders = stack.enter_context(closing(DecoderPool(min(count_usable_cores(), _MAX_DECODING_CORES))))
            self.stream_scheduler = StreamScheduler(self.decoders)
            self.galleries = Galleries(self.database, embedder.fingerprint, embedder.shape)
            self.background_tasks = stack.enter_context(
                closing(BackgroundTasks(self.database, self.galleries, embedder.fingerprint, self._embed_stored))
            )
            self.close = stack.pop_all().close

    def is_embedder_healthy(self) -> bool:
        """False while the embedder keeps failing, as it does once its GPU is lost. It may block for a second.

        After a failure it embeds a trial clip, so one bad walk does not count, and recovery shows without traffic.
        """
        if self._embedder_failed:
            trial = self.embed.submit([[self.embedder.prepare(TRIAL_CLIP)]])
            wait([trial], _TRIAL_TIMEOUT_SECONDS)
            trial.cancel()
        return not self._embedder_failed

    async def authenticate(self, secret: str) -> keys.Key | None:
        """Queries the database every time, so that a revocation by any process holds for the next request."""
        if self._configured_key_digest and hmac.compare_digest(keys.hash_secret(secret), self._configured_key_digest):
            return keys.Key(keys.ENVIRONMENT, "admin")
        return await asyncio.to_thread(self._find_key, secret)

    def _find_key(self, secret: str) -> keys.Key | None:
        with self.database.read() as db:
            return keys.find_key(db, secret)

    def _set_up_key(self) -> str | None:
        if self.settings.api_key:
            secret = self.settings.api_key.get_secret_value()
            if len(secret) < _MIN_KEY_LENGTH:
                log.warning(
                    "GAITDEF_API_KEY is short enough to guess. Use %d random characters or more.", _MIN_KEY_LENGTH
                )
            with self.database.write(essential=True) as db:
                for name in keys.revoke_local_keys(db, self.settings.key_file, secret):
                    log.info("Revoked the generated admin key %s, because GAITDEF_API_KEY is set.", name)
            return keys.hash_secret(secret)
        with self.database.write(essential=True) as db:  # the service must start on a full disk, so that it can erase
            keys.ensure_local_key(db, self.settings.key_file)
        log.info("The admin key is in %s", self.settings.key_file)
        return None

    def _commit_events(self, events: list[audit.Event]) -> list[audit.Event]:
        with self.database.write() as db:
            audit.record_events(db, events)
        metrics.count_events(events)
        return events

    def _warm_up(self) -> None:
        self.embedder.warm_up()
        self.calibration = load_calibration(self.embedder)
        self.adaptation = load_adaptation(self.embedder, self.calibration)

    def _embed_requests(self, requests: list[Groups]) -> list[list[EmbeddingBatch]]:
        groups = [group for request in requests for group in request]
        metrics.batch_walks.observe(len(groups))
        try:
            batch = self.embedder.measure([walk for group in groups for walk in group])
            embeddings = round_embedding(
                batch.embeddings
            )  # as they are stored, so that a walk lies at distance 0 from its copy
            if not np.isfinite(embeddings).all():
                raise FloatingPointError("the model gave an embedding that is not finite")
        except Exception:
            self._embedder_failed = True
            raise
        self._embedder_failed = False
        bounds = pairwise(accumulate(map(len, groups), initial=0))
        batches = (batch._replace(embeddings=embeddings).select_rows(slice(*ends)) for ends in bounds)
        return [list(islice(batches, len(request))) for request in requests]

    def _embed_stored(self, masks: bytes) -> Callable[[], Reference]:
        """Queues a stored walk for embedding, and returns a function that waits for the result."""
        walk = self.embedder.prepare(Walk.from_bytes(masks).clip())
        future = self.embed.submit([[walk, *self.embedder.perturb_walk(walk)]])
        return lambda: score.build_reference(*future.result()[0], len(walk))


def _count_frames(groups: Groups) -> int:
    return sum(len(walk) for group in groups for walk in group)
