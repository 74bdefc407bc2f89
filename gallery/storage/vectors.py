"""Stored embeddings, keyed by walk and by the fingerprint of the model that made them."""

from collections.abc import Callable, Iterable, Sequence

import faiss
import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from gaitdef.gallery.embedding import Embedding, Reference
from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import insert_if_absent
from gaitdef.gallery.storage.schema import embeddings, packs, walks

_STORED_DTYPE = "<f2"  # the network computes in 16 bits too
_SELECTION = (
    embeddings.c.fingerprint == sa.bindparam("fingerprint"),
    embeddings.c.walk_id.in_(sa.bindparam("ids", expanding=True)),
)
_SELECT_VECTORS = sa.select(*embeddings.c["walk_id", "vector"]).where(*_SELECTION)
_SELECT_IMPOSTOR_SCALES = sa.select(*embeddings.c["walk_id", "yardstick"]).where(*_SELECTION)
_SELECT_REFERENCES = sa.select(*embeddings.c["walk_id", "vector", "magnitude", "yardstick"]).where(*_SELECTION)
_FETCH_BATCH_SIZE = 1000

PACK_SPAN = 256  # gallery versions in a pack; changing it needs a migration that empties the table

_MATCHES_KEY = (packs.c.gallery_id == sa.bindparam("gallery")) & (packs.c.fingerprint == sa.bindparam("model"))
_SELECT_PACK = sa.select(*packs.c["owners", "sketches"]).where(_MATCHES_KEY, packs.c.number == sa.bindparam("number"))


def round_embedding(embedding: Embedding) -> Embedding:
    """The embedding rounded to its stored precision. Values too large for float16 become infinite."""
    with np.errstate(over="ignore"):
        return embedding.astype(_STORED_DTYPE).astype(np.float32)


def save_reference(db: sa.Connection, walk_id: str, fingerprint: str, reference: Reference) -> None:
    """Store a walk's reference. The caller must hold the gallery's lock (see `catalog.lock_gallery`).

    Does nothing if the walk has been erased, or if another process has already stored its reference.
    """
    embedding, magnitude, impostor_scale = reference
    if not np.isfinite(round_embedding(embedding)).all():
        raise ValueError("an embedding must be finite")
    if db.scalar(sa.select(walks.c.id).where(walks.c.id == walk_id)):
        row = {"walk_id": walk_id, "fingerprint": fingerprint, "vector": encode_embedding(embedding)}
        db.execute(insert_if_absent(db, embeddings), {**row, "magnitude": magnitude, "yardstick": impostor_scale})


def fetch_embeddings(
    db: sa.Connection, walk_ids: Sequence[str], fingerprint: str, shape: tuple[int, int]
) -> dict[str, Embedding]:
    """Embeddings by walk id, omitting walks that are no longer enrolled."""
    embeddings_by_id: dict[str, Embedding] = {}
    for start in range(0, len(walk_ids), _FETCH_BATCH_SIZE):
        rows = db.execute(
            _SELECT_VECTORS, {"fingerprint": fingerprint, "ids": walk_ids[start : start + _FETCH_BATCH_SIZE]}
        ).all()
        embeddings_by_id.update(
            zip([row[0] for row in rows], decode_embeddings([row[1] for row in rows], shape), strict=True)
        )
    return embeddings_by_id


def fetch_references(
    db: sa.Connection, walk_ids: Sequence[str], fingerprint: str, shape: tuple[int, int]
) -> dict[str, Reference]:
    """References by walk id, omitting walks that are no longer enrolled."""
    rows = db.execute(_SELECT_REFERENCES, {"fingerprint": fingerprint, "ids": walk_ids})
    return {row[0]: Reference(decode_embeddings([row[1]], shape)[0], row[2], row[3]) for row in rows}


def fetch_impostor_scales(db: sa.Connection, walk_ids: Sequence[str], fingerprint: str) -> dict[str, float]:
    """Impostor scales by walk id, omitting walks that are no longer enrolled."""
    return {
        row[0]: row[1] for row in db.execute(_SELECT_IMPOSTOR_SCALES, {"fingerprint": fingerprint, "ids": walk_ids})
    }


def encode_embedding(embedding: Embedding) -> bytes:
    return embedding.astype(_STORED_DTYPE).tobytes()


def decode_embeddings(vectors: Sequence[bytes], shape: tuple[int, int]) -> NDArray[np.float32]:
    """Decode stored vectors to (N, strips, dim) float32. FAISS converts float16 five times as fast as NumPy."""
    codec = faiss.ScalarQuantizer(shape[0] * shape[1], faiss.ScalarQuantizer.QT_fp16)
    codes = np.frombuffer(b"".join(vectors), np.uint8).reshape(len(vectors), codec.code_size)
    faiss.omp_set_num_threads(1)
    return codec.decode(codes).reshape(len(vectors), *shape)


def build_fingerprint_join(fingerprint: str) -> sa.ColumnElement[bool]:
    """The condition that joins a walk to its embedding from one model."""
    return (embeddings.c.walk_id == walks.c.id) & (embeddings.c.fingerprint == fingerprint)


def list_missing_walks(db: sa.Connection, gallery_id: str, fingerprint: str, after: int) -> list[str]:
    """The ids of the walks enrolled after version `after` that have no embedding from this model."""
    return list(
        db.scalars(sa.select(walks.c.id).where(_is_enrolled_after(gallery_id, after), _lacks_embedding(fingerprint)))
    )


def count_missing(db: sa.Connection, gallery_id: str, fingerprint: str, after: int) -> int:
    return (
        db.scalar(
            sa.select(sa.func.count(walks.c.id)).where(
                _is_enrolled_after(gallery_id, after), _lacks_embedding(fingerprint)
            )
        )
        or 0
    )


def filter_missing_walks(db: sa.Connection, walk_ids: list[str], fingerprint: str) -> list[str]:
    return list(db.scalars(sa.select(walks.c.id).where(walks.c.id.in_(walk_ids), _lacks_embedding(fingerprint))))


def _is_enrolled_after(gallery_id: str, version: int) -> sa.ColumnElement[bool]:
    return (walks.c.gallery_id == gallery_id) & (walks.c.version > version)


def _lacks_embedding(fingerprint: str) -> sa.ColumnElement[bool]:
    return ~sa.exists().where(build_fingerprint_join(fingerprint))


# Packs: stored sketches, which let a large gallery load without reading its embeddings.
# A pack holds the walks of `PACK_SPAN` consecutive gallery versions. It is only a cache: erasing a walk deletes its
# pack in the same transaction, and any process that finds a pack missing writes it again.


def load_pack(
    db: sa.Connection, gallery_id: str, pack_key: str, number: int
) -> tuple[list[tuple[str, str]], bytes] | None:
    """A pack's (subject id, walk id) pairs and their sketches, or None if it is not stored.

    `pack_key` identifies the model and the sketch format.
    """
    row = db.execute(_SELECT_PACK, {"gallery": gallery_id, "model": pack_key, "number": number}).first()
    if row is None:
        return None
    ids = row.owners.split()
    return list(zip(ids[::2], ids[1::2], strict=True)), row.sketches


def list_missing_packs(db: sa.Connection, gallery_id: str, pack_key: str, version: int) -> list[int]:
    """The numbers of the packs that are not stored, among those whose span is complete at `version`."""
    stored_numbers = db.scalars(
        sa.select(packs.c.number).where(_MATCHES_KEY), {"gallery": gallery_id, "model": pack_key}
    )
    return sorted(set(range(version // PACK_SPAN)).difference(stored_numbers))


def save_pack(
    db: sa.Connection, gallery_id: str, pack_key: str, number: int, get_sketches: Callable[[list[str]], bytes]
) -> None:
    """Store one pack. `get_sketches` must be able to supply the sketch of every walk in its span.

    The walks are listed from the database under the gallery's lock, so an erased walk is never written back.
    """
    if not catalog.lock_gallery(db, gallery_id):
        return
    span = walks.c.version.between(number * PACK_SPAN + 1, (number + 1) * PACK_SPAN)
    rows = db.execute(sa.select(*walks.c["subject_id", "id"]).where(walks.c.gallery_id == gallery_id, span)).all()
    content = {
        "owners": " ".join(opaque_id for row in rows for opaque_id in row),
        "sketches": get_sketches([row.id for row in rows]),
    }
    db.execute(
        insert_if_absent(db, packs),
        {"gallery_id": gallery_id, "fingerprint": pack_key, "number": number, **content},
    )


def erase_packs(db: sa.Connection, gallery_id: str, versions: Iterable[int]) -> None:
    """Delete the packs, of every model, that hold the walks enrolled at these versions."""
    db.execute(
        packs.delete().where(packs.c.gallery_id == gallery_id, packs.c.number == sa.bindparam("span")),
        [{"span": number} for number in {(version - 1) // PACK_SPAN for version in versions}],
    )
