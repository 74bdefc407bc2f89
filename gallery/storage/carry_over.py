"""Replays on a backup the history of the database that it will replace.

Only recorded changes are applied. A walk that is merely absent may be the very loss that the restore is meant to undo.
The restored database inherits the history, so the changes hold through any sequence of restores.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.storage import catalog, store
from gaitdef.gallery.storage.database import insert_if_absent
from gaitdef.gallery.storage.history import BATCH_SIZE, IDENTITY_ACTIONS, clear_details, compute_hmacs, find_walk
from gaitdef.gallery.storage.schema import aliases, compute_subject_digest, galleries, history, subjects, walks

Entry = sa.Row[Any]

_AUDIT = sa.table("audit", sa.column("id"))  # the service's table, to which entries from release 0.5.0 refer


class GalleryReplay:
    """Call `apply_entry` for each entry in order, and then `finish_replay`.

    An opaque id that the backup lacks is linked to the same person's subject there, if there is one.
    """

    def __init__(self, db: sa.Connection, gallery: catalog.GalleryState) -> None:
        self._db, self._gallery, self.erased_walk_count = db, gallery, 0
        self._links: dict[str, str] = {}  # from opaque ids that the backup lacks, to others of the same person
        # The callers' ids are changed last, since an intermediate id may be in use in the backup.
        self._new_ids: dict[str, str] = {}
        self._new_hmacs: dict[str, str] = {}  # both by opaque id

    def apply_entry(self, entry: Entry) -> None:
        if entry.action == "erase_gallery":
            self._erase_gallery(entry)
        elif entry.action == "erase_subject":
            # The subject with the opaque id goes first, and then any other who held the same id.
            while subject := self._get_subject(self._resolve_id(entry.subject_id, entry.subject_hmac, entry.at)):
                self.erased_walk_count += len(store.erase_subject(self._db, self._gallery.name, subject))
        elif entry.action in IDENTITY_ACTIONS:
            self._change_identity(entry)
        elif entry.action in ("erase_walk", "update_walk") and (walk := self._find_walk(entry)):
            if entry.action == "erase_walk":
                [owner] = catalog.find_people(self._db, [walk.subject_id]).values()
                self.erased_walk_count += len(store.erase_subject(self._db, self._gallery.name, owner.subject, walk.id))
            elif entry.details:
                store.set_terms(self._db, walk.id, **entry.details)

    def finish_replay(self) -> dict[str, str]:
        """Stores the links and new ids. Returns the new id of each subject whose id was reassigned, by that id."""
        db, gallery = self._db, self._gallery
        for opaque_id in self._links:
            if self._get_subject(subject_id := self._follow_links(opaque_id)):
                db.execute(insert_if_absent(db, aliases).values(id=opaque_id, subject_id=subject_id))
        new_ids = {
            subject_id: new_subject
            for subject_id, new_subject in self._new_ids.items()
            if self._get_subject(subject_id)
        }
        for subject_id in new_ids:
            store.set_id(db, gallery.id, subject_id, subject_id)
        displaced = {}
        for subject_id, new_subject in new_ids.items():
            if holder := db.scalar(
                sa.select(subjects.c.id).where(subjects.c.digest == compute_subject_digest(gallery.id, new_subject))
            ):
                displaced[new_subject] = f"{new_subject[:100]}.restored-{holder[:8]}"
                store.set_id(db, gallery.id, holder, displaced[new_subject])
            store.set_id(db, gallery.id, subject_id, new_subject)
        return displaced

    def _erase_gallery(self, entry: Entry) -> None:
        is_erased = galleries.c.id == entry.gallery_id
        if entry.gallery_id is None:  # release 0.5.0 logged only the name, so check that the backup has the same origin
            shares_log = sa.exists().where(_AUDIT.c.id == entry.details["first_audit_id"])
            is_erased = (galleries.c.created_at <= entry.at) & shares_log
        if self._db.scalar(sa.select(galleries.c.id).where(galleries.c.id == self._gallery.id, is_erased)):
            self.erased_walk_count += (
                self._db.scalar(sa.select(sa.func.count()).where(walks.c.gallery_id == self._gallery.id)) or 0
            )
            store.erase_gallery(self._db, self._gallery.name)

    def _change_identity(self, entry: Entry) -> None:
        source_id = self._resolve_id(entry.subject_id, entry.subject_hmac, entry.at)
        subject_id = source_id
        if entry.action == "merge":
            subject_id = self._join_subjects(
                source_id, self._resolve_id(entry.successor_id, entry.successor_hmac, entry.at)
            )
        if not self._get_subject(subject_id):
            return
        details, hmac = entry.details or {}, entry.successor_hmac
        if details:
            self._new_ids.pop(subject_id, None)  # so that the order of the ids is that of their latest entries
            self._new_ids[subject_id] = details["subject"]
            hmac = hmac or compute_hmacs(self._db, self._gallery.name, details["subject"])[0]
        if hmac:
            self._new_hmacs[subject_id] = hmac
            self._holders[hmac].append(subject_id)
        if details.get("name") or entry.action == "rename":
            store.set_name(self._db, subject_id, details.get("name"))

    def _join_subjects(self, source_id: str, target_id: str) -> str:
        """Merges two subjects, of whom the backup may lack either or both. Returns the opaque id that remains."""
        if source_id == target_id:
            return target_id
        source, target = self._get_subject(source_id), self._get_subject(target_id)
        if source and target:
            return store.merge_subjects(self._db, self._gallery.name, source, target)
        absent_id, remaining_id = (target_id, source_id) if source else (source_id, target_id)
        self._links[absent_id] = remaining_id
        return remaining_id

    def _find_walk(self, entry: Entry) -> sa.Row[Any] | None:
        walk = self._db.execute(sa.select(walks).where(walks.c.id == entry.walk_id)).first()
        if walk or entry.walk_hmac is None:
            return walk
        subject_id = self._resolve_id(entry.subject_id, entry.subject_hmac, entry.at)
        walk = find_walk(self._db, self._gallery.name, subject_id, entry.walk_hmac)
        return walk if walk and walk.created_at <= entry.at else None

    def _resolve_id(self, opaque_id: str, hmac: str | None, at: float) -> str:
        """Returns the opaque id of the subject for `opaque_id`, or else of whoever held the id `hmac` at time `at`."""
        subject_id = self._follow_links(opaque_id)
        if hmac is None or self._get_subject(subject_id):
            return subject_id
        for holder in reversed(self._holders[hmac]):
            has_earlier_walk = sa.exists().where(walks.c.subject_id == holder, walks.c.created_at <= at)
            if self._has_id(holder, hmac) and self._db.scalar(sa.select(has_earlier_walk)):
                self._links[subject_id] = holder
                return holder
        return subject_id

    def _follow_links(self, opaque_id: str) -> str:
        while opaque_id in self._links:
            opaque_id = self._links[opaque_id]
        return catalog.resolve_aliases(self._db, [opaque_id])[opaque_id]

    def _has_id(self, subject_id: str, hmac: str) -> bool:
        return self._new_hmacs.get(subject_id, hmac) == hmac

    def _get_subject(self, subject_id: str) -> str | None:
        subject: str | None = self._db.scalar(sa.select(subjects.c.subject).where(subjects.c.id == subject_id))
        return subject

    @cached_property
    def _holders(self) -> dict[str, list[str]]:
        """The opaque ids of the subjects who have held each id, by its keyed hash."""
        holders = defaultdict(list)
        for row in self._db.execute(
            sa.select(*subjects.c["id", "subject"]).where(subjects.c.gallery_id == self._gallery.id)
        ):
            for hmac in compute_hmacs(self._db, self._gallery.name, row.subject):
                holders[hmac].append(row.id)
        return holders


def replay_history(current: sa.Connection, restored: sa.Connection) -> tuple[int, list[dict[str, str]]]:
    """Returns the number of walks erased, and the displaced subjects."""
    last_number = restored.scalar(sa.select(sa.func.max(history.c.number))) or 0
    replays = {state.name: GalleryReplay(restored, state) for state in catalog.list_states(restored)}
    for entries in find_missing_rows(current, restored, history):
        for entry in entries:
            if entry.gallery in replays:
                replays[entry.gallery].apply_entry(entry)
    displaced = [
        {"gallery": gallery, "subject": subject, "new_subject": new_subject}
        for gallery, replay in replays.items()
        for subject, new_subject in replay.finish_replay().items()
    ]
    # The replay has recorded its own entries, with the wrong times. The originals replace them.
    restored.execute(history.delete().where(history.c.number > last_number))
    copy_missing_rows(current, restored, history)
    for entry_ids in find_cleared_rows(current, restored, history.c.padding):
        clear_details(restored, history.c.id.in_(entry_ids))
    return sum(replay.erased_walk_count for replay in replays.values()), displaced


def find_missing_rows(
    current: sa.Connection, restored: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]
) -> Iterator[list[sa.Row[Any]]]:
    """Yields, in order and in non-empty batches, the rows of `table` that `current` has and `restored` lacks."""
    query, last_number = sa.select(table).where(*conditions).order_by(table.c.number).limit(BATCH_SIZE), 0
    while rows := current.execute(query.where(table.c.number > last_number)).all():
        last_number = rows[-1].number
        known_ids = set(restored.scalars(sa.select(table.c.id).where(table.c.id.in_([row.id for row in rows]))))
        if missing := [row for row in rows if row.id not in known_ids]:
            yield missing


def copy_missing_rows(current: sa.Connection, restored: sa.Connection, table: sa.Table) -> None:
    """The copies get new values in the first column, `number`."""
    for rows in find_missing_rows(current, restored, table):
        restored.execute(table.insert(), [dict(zip(row._fields[1:], row[1:], strict=True)) for row in rows])


def find_cleared_rows(current: sa.Connection, restored: sa.Connection, column: sa.Column[Any]) -> Iterator[list[str]]:
    """Yields batches of the ids of the rows whose `column` is set in `restored` and null in `current`."""
    row_id = column.table.c.id
    for ids in batched(restored.scalars(sa.select(row_id).where(column.is_not(None))).all(), BATCH_SIZE, strict=False):
        yield list(current.scalars(sa.select(row_id).where(row_id.in_(ids), column.is_(None))))
