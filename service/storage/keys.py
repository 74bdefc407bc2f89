"""API keys: named, with a role, optionally limited to galleries, stored only as hashes."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from gaitdef.gallery.errors import Conflict, NotFound
from gaitdef.gallery.storage.catalog import Rows
from gaitdef.gallery.storage.database import get_sqlite_path, insert_if_absent
from gaitdef.gallery.storage.encryption import KEY_FILE_NAME, KeyFile, MasterKey, MasterKeys, Passphrase
from gaitdef.service.settings import Settings
from gaitdef.service.storage import audit
from gaitdef.service.storage.schema import keys
from gaitdef.service.vocabulary import ROLES, Role

# Actors in the audit log that are not stored keys. A key's name cannot contain brackets, so none can imitate them.
ENVIRONMENT, COMMAND_LINE, SERVICE = "(environment)", "(command line)", "(service)"

_SELECT_KEY = sa.select(*keys.c["name", "role", "galleries"]).where(
    keys.c.digest == sa.bindparam("digest"), keys.c.revoked_at.is_(None)
)


@dataclass(frozen=True)
class Key:
    name: str
    role: Role
    galleries: list[str] | None = None  # None means all

    def has_role(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def can_access(self, gallery: str) -> bool:
        return self.galleries is None or gallery in self.galleries


def hash_secret(secret: str) -> str:
    """Secrets are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


def find_key(db: sa.Connection, secret: str) -> Key | None:
    row = db.execute(_SELECT_KEY, {"digest": hash_secret(secret)}).first()
    return Key(*row) if row else None


def is_revoked(db: sa.Connection, name: str) -> bool:
    return db.scalar(sa.select(keys.c.revoked_at).where(keys.c.name == name)) is not None


def create_key(db: sa.Connection, key: Key, actor: str) -> str:
    """Create a key and return its secret. Only the hash is stored, so the secret cannot be recovered."""
    secret = _generate_secret()
    if not _register_key(db, key, secret, actor):
        raise Conflict("key_exists", "A key has had that name, and the audit log refers to it. Choose another.")
    return secret


def revoke_key(db: sa.Connection, name: str, actor: str) -> None:
    revoked_at = sa.func.coalesce(keys.c.revoked_at, time.time())
    if not db.execute(keys.update().where(keys.c.name == name).values(revoked_at=revoked_at)).rowcount:
        raise NotFound("key", "List the keys to see their names.")
    audit.record_events(db, [audit.Event("revoke_key", actor, details={"name": name})])


def list_keys(db: sa.Connection, after: str = "", limit: int | None = None) -> Rows:
    columns = keys.c["name", "role", "galleries", "created_at", "revoked_at"]
    query = sa.select(keys.c.name.label("cursor"), *columns).where(keys.c.name > after)
    return db.execute(query.order_by(keys.c.name).limit(limit)).mappings().all()


def ensure_local_key(db: sa.Connection, key_path: Path) -> None:
    """Keep an admin key in `key_path` for the client commands. A revoked one stays until the file is removed."""
    secret = key_path.read_text().strip() if key_path.exists() else ""
    if not secret:
        secret = _generate_secret()
        key_path.touch(mode=0o600)
        key_path.chmod(0o600)
        key_path.write_text(secret + "\n")
    _register_key(db, Key(_make_local_name(hash_secret(secret)), "admin"), secret, SERVICE)


def revoke_local_keys(db: sa.Connection, key_path: Path, configured_secret: str) -> list[str]:
    """Revoke the generated admin keys, other than the configured key `configured_secret`, and return their names.

    The key file is removed too, unless it holds `configured_secret`.
    """
    valid_keys = db.execute(sa.select(*keys.c["name", "digest"]).where(keys.c.revoked_at.is_(None))).all()
    retired = [
        name
        for name, key_digest in valid_keys
        if name == _make_local_name(key_digest) and key_digest != hash_secret(configured_secret)
    ]
    for name in retired:
        revoke_key(db, name, SERVICE)
    if key_path.exists() and key_path.read_text().strip() != configured_secret:
        key_path.unlink()
    return retired


def select_master_keys(settings: Settings) -> MasterKeys:
    """Returns the configured key file, or else the defaults: the generated file, and on PostgreSQL the admin key too.

    Replicas share the admin key but not the data directory. Configuring a key file retires the defaults.
    """
    generated = KeyFile(settings.data_dir / KEY_FILE_NAME)
    shared: list[MasterKey] = []
    if settings.api_key and not get_sqlite_path(settings.database()):
        shared.append(Passphrase(settings.api_key.get_secret_value()))
    if settings.encryption_key_file is None:
        return MasterKeys([generated, *shared])
    retired = [generated, *shared] if generated.path.exists() else shared
    return MasterKeys([KeyFile(settings.encryption_key_file)], retired)


def _make_local_name(key_digest: str) -> str:
    return f"local-{key_digest[:8]}"


def _generate_secret() -> str:
    return "gd_" + secrets.token_urlsafe(32)


def _register_key(db: sa.Connection, key: Key, secret: str, actor: str) -> bool:
    insert = insert_if_absent(db, keys).values(**vars(key), digest=hash_secret(secret), created_at=time.time())
    if not db.scalar(insert.returning(keys.c.name)):
        return False
    audit.record_events(db, [audit.Event("create_key", actor, details=vars(key))])
    return True
