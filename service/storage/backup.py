"""Backups of a SQLite database, and the erasures, revocations and audit rows that a restore carries over."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.carry_over import copy_missing_rows, find_cleared_rows, replay_history
from gaitdef.gallery.storage.database import Database, build_sqlite_url, create_partial_directory, insert_if_absent
from gaitdef.gallery.storage.encryption import KEY_FILE_NAME, KeyFile, MasterKeys, get_keyring
from gaitdef.gallery.storage.schema import data_keys, galleries
from gaitdef.service.storage import feed
from gaitdef.service.storage.connections import carry_over_connections, encrypt_plaintext_rows, open_database
from gaitdef.service.storage.schema import audit, keys, probe_contents, probes
from gaitdef.service.storage.sightings import erase_sightings


class CarryOverResult(NamedTuple):
    erased_walks: int
    revoked_keys: int
    displaced_subjects: list[dict[str, str]]  # people whose id had been given to someone else since the backup


def carry_over(current: sa.Connection, restored: sa.Connection, master_keys: MasterKeys) -> CarryOverResult:
    """Updates `restored` from `current`. Both must have the current schema."""
    for row in current.execute(sa.select(data_keys)).mappings():
        restored.execute(insert_if_absent(restored, data_keys), dict(row))
    get_keyring(restored).load_keys(restored, master_keys)
    encrypt_plaintext_rows(restored)
    carry_over_connections(current, restored)
    # The replaced database may not have delivered its erasures and reviews, so they are published again.
    with feed.publish_erasures(restored):
        erased_count, displaced = replay_history(current, restored)
        last_number = restored.scalar(sa.select(sa.func.max(audit.c.number))) or 0
        copy_missing_rows(current, restored, audit)
    reviewed = sa.select(audit.c.search_id).where(audit.c.number > last_number, audit.c.action == "review")
    feed.publish_sighting_changes(restored, "review", reviewed)
    for search_ids in find_cleared_rows(current, restored, audit.c.sighted_at):
        erase_sightings(restored, search_ids)
    restored.execute(probes.delete())  # a `pg_dump` may hold some that have been rejected since
    for name, review_days in current.execute(sa.select(*galleries.c["name", "review_days"])):
        restored.execute(galleries.update().where(galleries.c.name == name).values(review_days=review_days))
    return CarryOverResult(erased_count, _revoke_keys(current, restored), displaced)


def _revoke_keys(current: sa.Connection, restored: sa.Connection) -> int:
    """Revokes the keys that are revoked in `current`, and returns how many of the backup's keys changed.

    A revoked key that the backup lacks is inserted, under another name if its own is in use. Otherwise the service
    could register it again from `admin.key`, or a later restore could bring it back.
    """
    revoked_count = 0
    for key in current.execute(sa.select(keys).where(keys.c.revoked_at.is_not(None))).mappings():
        is_valid = (keys.c.digest == key["digest"]) & keys.c.revoked_at.is_(None)
        revoked_count += restored.execute(keys.update().where(is_valid).values(revoked_at=key["revoked_at"])).rowcount
        for name in (key["name"], f"{key['name'][:100]}.{key['digest'][:8]}"):
            restored.execute(insert_if_absent(restored, keys), {**key, "name": name})
    return revoked_count


def copy_database(source: Path, target: Path) -> None:
    """Copy a database, which may be in use. The copy is a consistent snapshot, and is created atomically."""
    # Refuse a left-over write-ahead log too, because SQLite would replay it into the new file.
    for path in (target, Path(f"{target}-wal")):
        if path.exists():
            raise GalleryError("already_exists", f"{path} exists and is never overwritten. Move it away first.")
    with _make_verified_copy(source, target.parent) as copy:
        target.hardlink_to(copy)


def replace_database(backup: Path, target: Path, master_keys: MasterKeys | None = None) -> CarryOverResult:
    """Restores `backup` over `target`, which must not be in use, and carries over the changes that must not be undone.

    `master_keys` defaults to the key file beside `target`.
    """
    if backup.exists() and backup.samefile(target):
        raise GalleryError("already_exists", f"{backup} is the database itself. Name a backup of it.")
    master_keys = master_keys or MasterKeys([KeyFile(target.with_name(KEY_FILE_NAME))])
    with _make_verified_copy(backup, target.parent) as copy:
        with _lock_exclusively(target):
            pass  # opening it migrates it, which must not happen under a running service
        with closing(Database(build_sqlite_url(copy))) as restored, restored.write() as restored_db:
            try:
                with (
                    closing(open_database(build_sqlite_url(target), master_keys)) as current,
                    current.read() as db,
                ):
                    summary = carry_over(db, restored_db, master_keys)
            except GalleryError as error:
                if error.code != "database_unavailable":
                    raise
                raise _make_unreadable_error(target, getattr(error.__cause__, "orig", error)) from error
        with _lock_exclusively(target):
            copy.replace(target)
    return summary


@contextmanager
def _make_verified_copy(source: Path, parent_directory: Path) -> Iterator[Path]:
    if not source.is_file():
        raise GalleryError("no_database", f"There is no database at {source}. Check the path and the data directory.")
    with create_partial_directory(parent_directory) as directory:
        (path := directory / "copy.db").touch(mode=0o600)
        try:
            with closing(sqlite3.connect(source)) as original:
                original.execute("SELECT version_num FROM alembic_version, galleries LIMIT 1").fetchall()
                original.execute("VACUUM INTO ?", (str(path),))
            with closing(sqlite3.connect(path, isolation_level=None)) as copy:
                _wipe_probes(copy)
                if copy.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                    raise sqlite3.DatabaseError("the integrity check failed")
        except sqlite3.Error as error:
            raise GalleryError(
                "copy_failed",
                f"{source} was not copied: {error}. It must be a valid gaitdef database, with disk space for a copy.",
            ) from error
        with path.open("rb") as file:
            os.fsync(file.fileno())
        yield path


def _wipe_probes(copy: sqlite3.Connection) -> None:
    """A backup would keep probes past their `review_days`. A journal would hold them too, so none is written."""
    copy.executescript("PRAGMA journal_mode = OFF; PRAGMA secure_delete = ON")
    query = "SELECT name FROM sqlite_schema WHERE name IN (?, ?)"  # an earlier release's database has neither
    for (table,) in copy.execute(query, (probes.name, probe_contents.name)).fetchall():
        copy.execute(f"DELETE FROM {table}")


@contextmanager
def _lock_exclusively(path: Path) -> Iterator[None]:
    """Merges and removes the write-ahead log of the database at `path`, and holds an exclusive lock on it."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as db:
            db.execute("PRAGMA journal_mode = DELETE")  # fails while any other process has the database open
            db.execute("BEGIN EXCLUSIVE")
            yield
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise GalleryError("database_in_use", f"{path} is in use. Stop the service, then restore.") from error
        raise _make_unreadable_error(path, error) from error


def _make_unreadable_error(path: Path, cause: object) -> GalleryError:
    return GalleryError(
        "database_unreadable",
        f"{path} cannot be read ({cause}), so its erasures and revocations cannot be carried over. Move it and "
        "its side files away, restore again, and then repeat those.",
    )
