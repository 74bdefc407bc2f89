"""Keeps this process's indexes synchronised with the database, which any process may have changed."""

import threading
from collections.abc import Collection, Sequence

import numpy as np
import sqlalchemy as sa

from gaitdef.gallery.embedding import Embedding
from gaitdef.gallery.errors import Reembedding
from gaitdef.gallery.index.nearest import Index
from gaitdef.gallery.index.sketch import SKETCH_DTYPE, SKETCH_FORMAT
from gaitdef.gallery.storage import catalog, vectors
from gaitdef.gallery.storage.catalog import GalleryState
from gaitdef.gallery.storage.database import Database, reuse_connection
from gaitdef.gallery.storage.schema import embeddings, removals, walks

_PACKS_PER_TRANSACTION = 8  # enrolments and erasures wait behind each such transaction


class IndexReplicas:
    """The index of each gallery, for one model."""

    def __init__(self, fingerprint: str, shape: tuple[int, int]) -> None:
        self._fingerprint, self._shape = fingerprint, shape
        self._replicas: dict[str, _Replica] = {}

    def get_index(self, db: sa.Connection, gallery: GalleryState) -> Index:
        """The gallery's index, with every change up to `gallery.version`. An up-to-date index costs no query."""
        if self._is_rolled_back(db, gallery):
            self.drop([gallery.id])
        replica = self._replicas.get(gallery.id) or self._replicas.setdefault(
            gallery.id, _Replica(db.engine, gallery.id, self._fingerprint, self._shape)
        )
        replica.apply_changes(db, gallery.version)
        return replica.index

    def get_embedded_version(self, gallery_id: str) -> int:
        """The gallery version up to which every walk is known to have an embedding from this model."""
        replica = self._replicas.get(gallery_id)
        return replica.added_version if replica else 0

    def store_packs(self, database: Database) -> bool:
        """Write a few of each gallery's missing packs, and return True if more may remain."""
        return sum(replica.store_packs(database) for replica in list(self._replicas.values())) > 0

    def get_loaded_ids(self) -> set[str]:
        return set(self._replicas)

    def drop(self, gallery_ids: Collection[str]) -> None:
        for gallery_id in gallery_ids:
            self._replicas.pop(gallery_id, None)

    def _is_rolled_back(self, db: sa.Connection, gallery: GalleryState) -> bool:
        """Whether the database is now at an earlier version than the index, as after a restore or a failover.

        `gallery` may have been read before the index was last updated, so the version is read again to confirm it.
        """
        indexed_version = self.get_embedded_version(gallery.id)
        return gallery.version < indexed_version and catalog.get_version(db, gallery.id) < indexed_version


class _Replica:
    def __init__(self, engine: sa.Engine, gallery_id: str, fingerprint: str, shape: tuple[int, int]) -> None:
        def fetch(walk_ids: Sequence[str]) -> dict[str, Embedding]:
            with reuse_connection(engine) as db:
                return vectors.fetch_embeddings(db, walk_ids, fingerprint, shape)

        self.index = Index(shape, fetch)
        self._gallery_id, self._fingerprint, self._shape = gallery_id, fingerprint, shape
        self._lock = threading.Lock()
        # The gallery version that each task has reached.
        self.added_version = self._removed_version = self._packed_version = 0

    def apply_changes(self, db: sa.Connection, version: int) -> None:
        with self._lock:
            if self._removed_version < version:
                self._apply_removals(db, version)
            while self.added_version < version:
                self._add_span(db, version)

    def store_packs(self, database: Database) -> bool:
        version = self.added_version
        if not self.index.is_large or version == self._packed_version:
            return False
        with database.read() as db:
            missing = vectors.list_missing_packs(db, self._gallery_id, self._pack_key, version)
        if missing:
            with database.write() as db:
                for pack_number in missing[:_PACKS_PER_TRANSACTION]:
                    vectors.save_pack(db, self._gallery_id, self._pack_key, pack_number, self._serialise_sketches)
        if len(missing) <= _PACKS_PER_TRANSACTION:
            self._packed_version = version
        return self._packed_version != version

    @property
    def _pack_key(self) -> str:
        """The key for this replica's packs: the model's fingerprint and the sketch format.

        The format is included because a replica of an earlier release may still write packs during an upgrade.
        """
        return f"{self._fingerprint}/{SKETCH_FORMAT}"

    def _serialise_sketches(self, walk_ids: list[str]) -> bytes:
        return self.index.get_sketches(walk_ids).tobytes()

    def _apply_removals(self, db: sa.Connection, version: int) -> None:
        if self.added_version:
            is_new_removal = removals.c.version.between(self._removed_version + 1, version)
            removed_ids = sa.select(removals.c.walk_id).where(removals.c.gallery_id == self._gallery_id, is_new_removal)
            self.index.remove(db.scalars(removed_ids).all())
        self._removed_version = version

    def _add_span(self, db: sa.Connection, version: int) -> None:
        pack_number = self.added_version // vectors.PACK_SPAN
        end = min((pack_number + 1) * vectors.PACK_SPAN, version)
        is_full_span = end - self.added_version == vectors.PACK_SPAN
        if is_full_span and (pack := vectors.load_pack(db, self._gallery_id, self._pack_key, pack_number)):
            owners, sketches = pack
            self.index.add_sketches(owners, np.frombuffer(sketches, SKETCH_DTYPE))
        else:
            rows = db.execute(
                sa.select(*walks.c["id", "subject_id"], embeddings.c.vector)
                .outerjoin_from(walks, embeddings, vectors.build_fingerprint_join(self._fingerprint))
                .where(walks.c.gallery_id == self._gallery_id, walks.c.version.between(self.added_version + 1, end))
            ).all()
            if any(row.vector is None for row in rows):
                raise Reembedding
            decoded = vectors.decode_embeddings([row.vector for row in rows], self._shape)
            self.index.add([(row.subject_id, row.id, embedding) for row, embedding in zip(rows, decoded, strict=True)])
        self.added_version = end
