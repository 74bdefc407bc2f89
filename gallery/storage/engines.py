"""Opens connection pools and translates driver errors to `GalleryError`. Transactions must be begun explicitly."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.schema import PAGE_SIZE

BUSY_MS = 30_000
_SQLITE_POOL_SIZE = 16  # kept open; more are opened as needed
_POOL_TIMEOUT_SECONDS = 10
# libpq settings that detect an unreachable server in seconds, where the kernel's defaults take hours. The URL may
# override each of them.
_LIBPQ_DEFAULTS = {
    "application_name": "gaitdef",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_DISK_FULL, _INSUFFICIENT_PRIVILEGE = "53100", "42501"  # SQLSTATE
log = logging.getLogger("gaitdef")


def get_sqlite_path(url: str) -> Path | None:
    """The path of the SQLite file that the URL names, or None for PostgreSQL."""
    parsed = _parse_url(url)
    return Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None


def build_sqlite_url(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def open_engine(url: str, connections: int) -> sa.Engine:
    """Create the engine. `connections` caps the pool for PostgreSQL, whose connection limit all replicas share."""
    # Parameters hold names and masks: keep them out of exceptions, and so out of logs.
    if path := get_sqlite_path(url):
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives its side files the same permissions
        engine = sa.create_engine(url, hide_parameters=True, pool_size=_SQLITE_POOL_SIZE, max_overflow=-1)
        sa.event.listen(engine, "connect", _configure_sqlite)
        return engine
    parsed = _parse_url(url)
    try:
        engine = sa.create_engine(
            parsed.set(drivername="postgresql+psycopg", query={**_LIBPQ_DEFAULTS, **parsed.query}),
            hide_parameters=True,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            pool_timeout=_POOL_TIMEOUT_SECONDS,
            pool_pre_ping=True,
        )
    except ImportError as error:
        detail = "PostgreSQL needs an extra: in the checkout, run pip install '.[postgres]'."
        raise GalleryError("bad_database_url", detail) from error
    sa.event.listen(engine, "do_connect", _connect_postgres)
    return engine


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", None) or getattr(cause, "sqlstate", None)
        if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError) and code != _INSUFFICIENT_PRIVILEGE:
            raise  # these are bugs in our code, so retrying will not help
        if code in (sqlite3.SQLITE_FULL, _DISK_FULL):
            raise GalleryError(
                "storage_full", "The database's disk is full, so nothing was changed. Free some space and retry."
            ) from error
        # Log the cause but hide it from callers, since it names hosts and roles. Log only its first line, since later
        # lines may quote a row.
        log.warning("The database failed: %s", str(cause).partition("\n")[0])
        raise GalleryError(
            "database_unavailable", "The database failed, for a reason given in the log. Check it, then retry."
        ) from error


def _parse_url(url: str) -> sa.URL:
    try:
        parsed = sa.make_url(url)
    except sa.exc.ArgumentError, ValueError:
        parsed = None  # discard the error, which may quote a password
    if parsed and parsed.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return parsed
    if parsed and parsed.drivername == "sqlite" and parsed.database and not (parsed.host or parsed.username):
        return parsed
    raise GalleryError(
        "bad_database_url",
        "The database URL cannot be used. It should look like postgresql://user:password@host/gaitdef "
        "or sqlite:////path/to/gaitdef.db.",
    )


def _connect_postgres(_dialect: object, _record: object, arguments: list[str], options: dict[str, Any]) -> object:
    from gaitdef.gallery.storage.postgres import Connection  # psycopg is an optional extra

    return Connection.connect(*arguments, **options)


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None
    connection.executescript(
        f"""
        PRAGMA busy_timeout = {BUSY_MS};
        PRAGMA page_size = {PAGE_SIZE};
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = FULL;
        PRAGMA foreign_keys = ON;
        PRAGMA secure_delete = ON;
        PRAGMA temp_store = MEMORY;
        """
    )
