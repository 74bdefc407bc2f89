"""Transactions and migrations, on SQLite or PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import lock_descriptor
from sqlalchemy.dialects import postgresql, sqlite

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.encryption import Keyring, MasterKeys, get_keyring
from gaitdef.gallery.storage.engines import (
    BUSY_MS,
    build_sqlite_url,
    get_sqlite_path,
    open_engine,
    translate_storage_errors,
)

_PARTIAL_PREFIX = "gaitdef-unfinished-copy-"

RESERVE_BYTES = 8 << 20  # bytes: enough to erase about 100 walks at once
_MIN_FREE_BYTES = 1 << 20  # with less than this, ordinary writes are about to fail

__all__ = ["Database", "build_sqlite_url", "build_upsert", "get_sqlite_path", "insert_if_absent", "reuse_connection"]

_SCRUB_BUSY_MS = 250  # writers wait behind a scrub, so it times out early and is retried
_ESSENTIAL_TIMEOUT_SECONDS = 3600  # for a migration, or the erasure of a large gallery, on PostgreSQL
_FULL_FOR = 10  # seconds for which `is_full` stays true after a write finds the disk full
_MIGRATION_LOCK = int.from_bytes(b"gaitdef")
# The timeout releases a gallery's lock if a replica freezes while holding it.
_BEGIN_POSTGRES = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s'"


@contextmanager
def create_partial_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory. A child process removes it when the block ends or this process is killed."""
    remove_abandoned_directories(parent)
    directory = tempfile.mkdtemp(prefix=_PARTIAL_PREFIX, dir=parent)
    cleanup_command = ["sh", "-c", 'read -r _; rm -rf -- "$1"', "sh", directory]  # `read` returns when its pipe closes
    with (
        _lock_directory(Path(directory)),
        subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True),
    ):
        yield Path(directory)


def remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` that a power failure or a killed container left behind."""
    for directory in parent.glob(f"{_PARTIAL_PREFIX}*"):
        with suppress(OSError), _lock_directory(directory):  # skip one that is locked, deleted, or another user's
            shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if not lock_descriptor(descriptor, blocking=False):
            raise BlockingIOError(f"{directory} is locked by another process.")
        yield
    finally:
        os.close(descriptor)


# Disk space that is reserved next to a SQLite database, so that people can still be erased when the disk is full.
# Even a deletion needs free space, because SQLite first writes the changed pages to its log.


class DiskReserve:
    """The reserve file. Callers must hold the database's write lock to release or refill it."""

    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database}-reserve")

    def disk_is_full(self) -> bool:
        return self._get_free_bytes() < _MIN_FREE_BYTES

    def release(self) -> bool:
        """Free the reserved space if the disk has less than `RESERVE_BYTES` bytes left, and return whether it did."""
        if is_low_on_space := self._get_free_bytes() < RESERVE_BYTES:
            with suppress(FileNotFoundError):
                os.truncate(self._path, 0)
        return is_low_on_space

    def refill(self) -> None:
        """Grow the file back to `RESERVE_BYTES`, or as far as the disk allows."""
        with suppress(OSError), self._path.open("ab") as file:  # after an error, the next erasure tries again
            if (current_size := file.tell()) < (
                target_size := min(RESERVE_BYTES, current_size + self._get_free_bytes())
            ):
                os.fchmod(file.fileno(), 0o600)
                file.write(
                    os.urandom(target_size - current_size)
                )  # zeros would use no space on a file system that compresses

    def _get_free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free


class _ThreadConnections(threading.local):
    def __init__(self) -> None:
        self.connections: dict[sa.Engine, sa.Connection] = {}


_thread_local = _ThreadConnections()


@contextmanager
def reuse_connection(engine: sa.Engine) -> Iterator[sa.Connection]:
    """Yield this thread's connection, reusing it in nested calls.

    If threads each held one connection while waiting for a second, they could exhaust the pool and deadlock.
    """
    with translate_storage_errors():
        if engine in _thread_local.connections:
            yield _thread_local.connections[engine]
            return
        with engine.connect() as connection:
            _thread_local.connections[engine] = connection
            try:
                yield connection
            finally:
                del _thread_local.connections[engine]


class Database:
    """Opens the database and brings its tables up to date. Safe to share between threads and processes.

    Changing subjects, cameras or webhooks needs `master_keys`.
    """

    def __init__(self, url: str, connections: int = 1, master_keys: MasterKeys | None = None) -> None:
        self.path, self.engine = get_sqlite_path(url), open_engine(url, connections)
        self.engine.update_execution_options(keyring=Keyring())
        self._thread_lock, self._reserve = threading.Lock(), DiskReserve(self.path) if self.path else None
        self._full_until = 0.0
        try:
            self._run_migrations(master_keys)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Yield a connection on which each statement sees everything committed before that statement began."""
        with reuse_connection(self.engine) as connection:
            yield connection

    @contextmanager
    def write(self, *, essential: bool = False) -> Iterator[sa.Connection]:
        """Run one transaction, which is on disk by the time the block ends.

        Erasures, revocations and migrations are `essential`. They may use SQLite's disk reserve when the disk is full,
        and they get a longer timeout on PostgreSQL.
        """
        try:
            with (
                self._lock_writes(),
                self._use_reserve() if essential else nullcontext(),
                reuse_connection(self.engine) as db,
            ):
                db.rollback()  # SQLAlchemy counts any earlier read as a transaction
                with _extend_timeout(db) if essential and not self.path else nullcontext(), db.begin():
                    db.exec_driver_sql("BEGIN IMMEDIATE" if self.path else _BEGIN_POSTGRES)
                    yield db
        except GalleryError as error:
            if error.code == "storage_full":
                self._full_until = time.monotonic() + _FULL_FOR
            raise

    def is_full(self) -> bool:
        """Whether the disk is full. A recent `storage_full` error counts, since PostgreSQL's disk cannot be checked."""
        return time.monotonic() < self._full_until or bool(self._reserve and self._reserve.disk_is_full())

    def wipe_deleted_data(self) -> bool:
        """Wipe the files that may still hold deleted data: SQLite's write-ahead log, and any unfinished copy.

        Returns False if a long-running read prevented the log from being emptied.
        """
        if not self.path:
            return True
        remove_abandoned_directories(self.path.parent)
        with self._lock_writes(), self._use_reserve():
            return self._truncate_wal()

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _lock_writes(self) -> Iterator[None]:
        """Serialise SQLite's writers with a file lock. SQLite's own busy handler polls, with sleeps of up to 100 ms."""
        if not self.path:
            yield
            return
        with self._thread_lock:  # so that only other processes poll. A `FileLock` costs four times the CPU of this
            descriptor = os.open(f"{self.path}-lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                lock_descriptor(descriptor, poll_interval=0.001)
                yield
            finally:
                os.close(descriptor)

    @contextmanager
    def _use_reserve(self) -> Iterator[None]:
        if not self._reserve:
            yield
            return
        released = self._reserve.release()
        try:
            yield
        finally:
            if released:
                with suppress(GalleryError):
                    self._truncate_wal()  # the log has grown into the space that the reserve released
            self._reserve.refill()

    def _truncate_wal(self) -> bool:
        with self.read() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_SCRUB_BUSY_MS}")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {BUSY_MS}")

    def _run_migrations(self, master_keys: MasterKeys | None) -> None:
        config = Config()
        config.set_main_option("script_location", "gaitdef.gallery.storage:migrations")
        with self.write(essential=True) as connection:
            if not self.path:  # replicas may start together; on SQLite, the write lock serialises them
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise GalleryError(
                    "database_too_new", "A newer gaitdef wrote this database. Upgrade, or restore an older backup."
                ) from error
            if master_keys:
                get_keyring(connection).load_keys(connection, master_keys)


@contextmanager
def _extend_timeout(connection: sa.Connection) -> Iterator[None]:
    """Extend the connection's timeout for the duration of the block. See `gallery.storage.postgres`."""
    driver: Any = connection.connection.driver_connection
    driver.timeout_seconds = _ESSENTIAL_TIMEOUT_SECONDS
    try:
        yield
    finally:
        driver.timeout_seconds = None


def insert_if_absent(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    return build_upsert(connection, table).on_conflict_do_nothing()


def build_upsert(connection: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT in the connection's dialect, which supports ON CONFLICT clauses."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
