"""Finds enrolled people by name, and exports all that is held on one of them as a streamed ZIP."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from anyascii import anyascii
from pydantic import BaseModel
from pydantic_core import to_json

from gaitdef.gallery.storage import catalog
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.schema import embeddings, subjects, templates
from gaitdef.model.silhouette.walk import Walk
from gaitdef.service.schemas.accountability import AuditItem, ExportedProbe
from gaitdef.service.schemas.requests import NameSearch
from gaitdef.service.schemas.responses import FoundSubjects, SubjectItem, WalkItem
from gaitdef.service.schemas.streams import SightingItem
from gaitdef.service.storage import audit, probes, sightings

_NO_LIMIT = 2**31 - 1
# The columns that describe a search's result, which is someone else's if the person was only a candidate.
_RESULT_COLUMNS = ("subject_ref", "subject", "name", "walk_id", "verdict", "input_digest")

_PUNCTUATION = re.compile(r"[^a-z0-9\s]")


class _ChunkBuffer(io.RawIOBase):
    """An unseekable file, so that `zipfile` never goes back to bytes that have been sent."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, chunk: Any) -> int:
        self._chunks.append(bytes(chunk))
        return len(chunk)

    def pop_bytes(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def stream_archive(database: Database, gallery: str, subject: str) -> Iterator[bytes]:
    """Returns the chunks of a ZIP with `person.json` and the files of each walk and probe. It names no one else.

    Raises `NotFound` before the first chunk. No connection is held between chunks, since the client may be slow.
    """
    with database.read() as db:
        gallery_id = catalog.get_state(db, gallery).id
        person = SubjectItem(**catalog.describe_subject(db, gallery_id, subject))
        subject_id = catalog.get_subject_id(db, gallery_id, subject)
        opaque_ids = catalog.list_opaque_ids(db, subject_id)
        walks = [WalkItem(**row) for row in catalog.list_walks(db, subject_id, 0, _NO_LIMIT)]
        kept_probes = [ExportedProbe(**row) for row in probes.list_subject_probes(db, subject_id)]
    sighting_pages = (
        [SightingItem(**_remove_other_reviews(row, subject_id)) for row in rows]
        for rows in sightings.iterate_pages(database, subject_id)
    )
    audit_pages = (
        [AuditItem(**_remove_other_people(row, subject_id, opaque_ids)) for row in rows]
        for rows in audit.iterate_pages(database, audit.Filter(galleries=[gallery], people=opaque_ids))
    )
    header = person.model_dump(exclude={"walks"}) | {"gallery": gallery}
    document = _stream_json(
        header, {"walks": [walks], "probes": [kept_probes], "sightings": sighting_pages, "audit": audit_pages}
    )
    return _stream_zip(document, _read_files(database, walks, kept_probes))


def _stream_zip(document: Iterable[bytes], files: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    buffer = _ChunkBuffer()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("person.json", "w", force_zip64=True) as member:
            for chunk in document:
                member.write(chunk)
                yield buffer.pop_bytes()
        for path, content in files:
            archive.writestr(path, content)
            yield buffer.pop_bytes()
    yield buffer.pop_bytes()


def _stream_json(header: dict[str, Any], lists: Mapping[str, Iterable[Sequence[BaseModel]]]) -> Iterator[bytes]:
    """Yields one JSON object with the fields of `header`, and then each of `lists`, page by page and an item a line."""
    yield to_json(header, indent=1).removesuffix(b"\n}")
    for name, pages in lists.items():
        yield b",\n " + to_json(name) + b": ["
        for index, items in enumerate(pages):
            yield (b",\n  " if index else b"\n  ") + b",\n  ".join(map(to_json, items))
        yield b"\n ]"
    yield b"\n}\n"


def _read_files(
    database: Database, walks: Iterable[WalkItem], kept_probes: Iterable[ExportedProbe]
) -> Iterator[tuple[str, bytes]]:
    """Yields the path and content of each file. It skips a walk or a probe that was erased during the export."""
    for walk in walks:
        with database.read() as db:
            masks = db.scalar(sa.select(templates.c.masks).where(templates.c.walk_id == walk.walk_id))
            vectors = db.execute(
                sa.select(*embeddings.c["fingerprint", "vector"]).where(embeddings.c.walk_id == walk.walk_id)
            )
            arrays = {f"embedding_{fingerprint}": np.frombuffer(vector, "<f2") for fingerprint, vector in vectors}
        if masks:
            yield f"walks/{walk.walk_id}.npz", _encode_npz(masks, arrays)
    for probe in kept_probes:
        with database.read() as db:
            content = probes.find_content(db, probe.search_id)
        # An unconfirmed near miss may be a stranger, so it is kept apart from the rest.
        directory = "probes" if probe.is_confirmed or probe.decision == "match" else "near_misses"
        if content:
            yield f"{directory}/{probe.search_id}.npz", _encode_npz(content.masks, {})
        if content and content.still:
            yield f"{directory}/{probe.search_id}.jpg", content.still


def _encode_npz(encoded_masks: bytes, arrays: dict[str, Any]) -> bytes:
    walk = Walk.from_bytes(encoded_masks)
    np.savez(npz_file := io.BytesIO(), **arrays, masks=walk.masks, seconds=walk.frames / walk.fps)
    return npz_file.getvalue()


def _remove_other_reviews(row: dict[str, Any], subject_id: str) -> dict[str, Any]:
    return row | {"reviews": [review for review in row["reviews"] if review["subject_id"] == subject_id]}


def _remove_other_people(row: dict[str, Any], subject_id: str, opaque_ids: list[str]) -> dict[str, Any]:
    """Where the person was only a candidate, keeps their own distance and none of the search's result."""
    row = _remove_other_reviews(row, subject_id)
    if "candidates" not in row["details"]:
        return row
    own_details = {
        "candidates": [entry for entry in row["details"]["candidates"] if entry["subject_ref"] in opaque_ids]
    }
    if row["relation"] == "subject":
        return row | {"details": row["details"] | own_details}
    return row | dict.fromkeys(_RESULT_COLUMNS) | {"outcome": "candidate", "details": own_details}


def search_people(db: sa.Connection, gallery_id: str, search: NameSearch) -> FoundSubjects:
    """Returns the subjects that contain every word of `search.text`, in order of enrolment. It is a full scan."""
    words, after = _normalise_text(search.text).split(), search.cursor or 0
    if not words:
        total = db.scalar(sa.select(sa.func.count()).where(subjects.c.gallery_id == gallery_id))
        rows = catalog.list_subjects(db, gallery_id, after, search.limit + 1)
        return FoundSubjects.of(rows, search.limit, total=total)
    query = sa.select(*subjects.c["version", "subject", "name"]).where(subjects.c.gallery_id == gallery_id)
    matches = [
        person
        for person in db.execute(query.order_by(subjects.c.version))
        if all(map(_normalise_text(f"{person.subject} {person.name or ''}").replace(" ", "").__contains__, words))
    ]
    page_cursors = [person.version for person in matches if person.version > after][: search.limit + 1]
    rows = catalog.list_subjects(db, gallery_id, after, search.limit + 1, only=page_cursors)
    return FoundSubjects.of(rows, search.limit, total=len(matches))


def _normalise_text(text: str) -> str:
    """Lower-case ASCII with no punctuation, so that "Søren O'Brien" becomes "soren obrien"."""
    return _PUNCTUATION.sub("", anyascii(text).lower())
