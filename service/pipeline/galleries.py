"""One process's view of the galleries: current indexes, expiry and erasure."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from gaitdef.gallery.embedding import Reference
from gaitdef.gallery.errors import GalleryError, NotFound, Reembedding
from gaitdef.gallery.index.nearest import Index
from gaitdef.gallery.index.replica import IndexReplicas
from gaitdef.gallery.storage import catalog, store, vectors
from gaitdef.gallery.storage.catalog import GalleryState
from gaitdef.gallery.storage.database import Database
from gaitdef.service import metrics
from gaitdef.service.storage import audit, feed, probes
from gaitdef.service.storage.keys import SERVICE

log = logging.getLogger("gaitdef")

_INTERVAL_SECONDS = 0.5
_PAUSE_SECONDS = 0.005  # between transactions, for other writers
_BATCH_SIZE = 8  # walks per commit, which bounds the work that a restart repeats and that a live request waits for
_LOG_INTERVAL_SECONDS = 5
PendingReference = Callable[[], Reference]  # blocks until a queued walk is embedded


class Galleries:
    def __init__(self, database: Database, fingerprint: str, shape: tuple[int, int]) -> None:
        self._database = database
        self.replicas = IndexReplicas(fingerprint, shape)
        self._needs_scrub = True  # the last process may have died between an erasure and its scrub
        # As of the last refresh: the indexes of searchable galleries, and the galleries that have walks to re-embed.
        self.indexes: list[Index] = []
        self.behind: list[GalleryState] = []

    def open(self, db: sa.Connection, gallery: str) -> tuple[GalleryState, Index]:
        """The gallery's state and index, with every change committed by any process and with no expired walk."""
        state = self.state(db, gallery)
        return state, self.replicas.get_index(db, state)

    def state(self, db: sa.Connection, gallery: str) -> GalleryState:
        """The gallery's state, after erasing expired walks. Raises if that fails, so expired walks are never shown."""
        state = catalog.get_state(db, gallery)
        return catalog.get_state(db, gallery) if self._erase_expired(state) else state

    @contextmanager
    def begin_erasure(self) -> Iterator[sa.Connection]:
        """A write transaction for erasures. After it commits, the deleted bytes are wiped from the disk."""
        with self._database.write(essential=True) as db, feed.publish_erasures(db):
            yield db
        self._scrub_database()
        self._erase_probes()

    def refresh(self) -> None:
        """Apply expiries and other processes' changes, so that erased walks leave memory even with no searches."""
        if self._needs_scrub:
            self._scrub_database()
        self._erase_probes()
        loaded_ids = self.replicas.get_loaded_ids()
        indexes, reembedding_states = [], []
        with self._database.read() as db:
            states = catalog.list_states(db)
            self.replicas.drop(loaded_ids - {state.id for state in states})
            for state in states:
                with suppress(NotFound):  # deleted meanwhile
                    self._erase_expired(state)
                try:
                    indexes.append(self.replicas.get_index(db, state))
                except Reembedding:
                    reembedding_states.append(state)
        self.indexes, self.behind = indexes, reembedding_states
        metrics.indexed_walks.set(sum(map(len, indexes)))
        metrics.galleries_reembedding.set(len(reembedding_states))

    def _erase_expired(self, state: GalleryState) -> bool:
        now = time.time()
        if state.next_expiry is None or state.next_expiry > now:
            return False
        with self.begin_erasure() as db:
            events = [
                audit.Event("expire", SERVICE, gallery=state.name, subject_ref=walk.subject_id, walk_id=walk.walk_id)
                for walk in store.erase_expired(db, state.name, now)
            ]
            audit.record_events(db, events)
        return True

    def _erase_probes(self) -> None:
        """Wipes the expired and the deleted probes. Each batch is scrubbed, so that it fits in the disk reserve."""
        try:
            with self._database.read() as reader:
                while probes.has_garbage(reader):
                    with self._database.write(essential=True) as db:
                        probes.erase_garbage(db)
                    self._scrub_database()
                    time.sleep(_PAUSE_SECONDS)
        except GalleryError as error:
            log.warning("Some probes are not yet wiped; trying again shortly. %s", error)

    def _scrub_database(self) -> None:
        self._needs_scrub = False
        try:
            if self._database.wipe_deleted_data():
                return
        except GalleryError as error:
            log.warning("Erased data is still in the write-ahead log; trying again shortly. %s", error)
        self._needs_scrub = True


def run_periodically(task: Callable[[], None], stop: threading.Event, interval: float = _INTERVAL_SECONDS) -> None:
    while not stop.is_set():
        try:
            task()
        except GalleryError as error:
            log.warning("A background task will try again. %s", error)
        except Exception:
            log.exception("A background task failed and will try again.")
        stop.wait(interval)


class BackgroundTasks:
    def __init__(
        self, database: Database, galleries: Galleries, fingerprint: str, embed: Callable[[bytes], PendingReference]
    ) -> None:
        self._database, self._galleries, self._fingerprint, self._embed = database, galleries, fingerprint, embed
        self._stopping = threading.Event()
        self._unreadable_walk_ids: set[str] = set()
        galleries.refresh()
        # Fit large indexes now; small ones are searched exhaustively until they are fitted.
        self._fit_indexes([index for index in galleries.indexes if index.is_large])
        self.caught_up = not galleries.behind  # becomes true when the first round of re-embedding ends
        self._threads = [
            threading.Thread(target=run_periodically, args=(task, self._stopping), name="background_tasks", daemon=True)
            for task in (galleries.refresh, self._maintain_indexes, self._reembed_all)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _maintain_indexes(self) -> None:
        self._fit_indexes(self._galleries.indexes)
        while self._galleries.replicas.store_packs(self._database) and not self._stopping.wait(_PAUSE_SECONDS):
            pass

    def _fit_indexes(self, indexes: list[Index]) -> None:
        # Take a connection before fitting: searches that are waiting for the first fit may hold all the others.
        with self._database.read():
            for index in indexes:
                index.refit_shortlist()

    def _reembed_all(self) -> None:
        for gallery in self._galleries.behind:
            self._reembed_gallery(gallery)
        self.caught_up = True

    def _reembed_gallery(self, gallery: GalleryState) -> None:
        embedded_version = self._galleries.replicas.get_embedded_version(gallery.id)
        with self._database.read() as db:
            walk_ids = list(
                set(vectors.list_missing_walks(db, gallery.id, self._fingerprint, embedded_version))
                - self._unreadable_walk_ids
            )
        random.shuffle(walk_ids)  # each process takes its own order and skips finished walks, so they share the work
        last_log_time = 0.0
        for start in range(0, len(walk_ids), _BATCH_SIZE):
            if self._stopping.is_set():
                return
            if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log.info(
                    "Re-embedding gallery %s for the new model: %d of %d walks.", gallery.name, start, len(walk_ids)
                )
            self._reembed_walks(gallery, walk_ids[start : start + _BATCH_SIZE])
        if walk_ids:
            log.info("Finished re-embedding gallery %s.", gallery.name)

    def _reembed_walks(self, gallery: GalleryState, walk_ids: list[str]) -> None:
        queued: dict[str, PendingReference] = {}
        with self._database.read() as db:
            for walk_id in vectors.filter_missing_walks(db, walk_ids, self._fingerprint):
                try:
                    queued[walk_id] = self._embed(catalog.get_masks(db, walk_id))
                except NotFound:
                    continue  # erased meanwhile
                except ValueError:
                    self._unreadable_walk_ids.add(walk_id)
                    log.error(
                        "Walk %s in gallery %s is unreadable. Delete it to open the gallery.", walk_id, gallery.name
                    )
        references = {walk_id: wait_for_reference() for walk_id, wait_for_reference in queued.items()}
        with self._database.write() as db:
            catalog.lock_gallery(db, gallery.id)
            for walk_id, reference in references.items():
                vectors.save_reference(db, walk_id, self._fingerprint, reference)
