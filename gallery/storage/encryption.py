"""Envelope encryption of stored secrets, and keyed hashes for the history.

A random data key encrypts the values. The `data_keys` table holds it once for each master key, encrypted by that master
key. Master keys never enter the database, so neither it nor a backup reveals a value.
"""

import hashlib
import hmac
import os
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken

from gaitdef.gallery.errors import GalleryError
from gaitdef.gallery.storage.schema import data_keys, generate_id

KEY_FILE_NAME = "encryption.key"
_KEY_BYTES = 32


class MasterKey(Protocol):
    def derive_cipher(self, data_key_id: str) -> tuple[str, Fernet]:
        """Returns this master key's id, and the cipher with which it encrypts the data key `data_key_id`."""


@dataclass(frozen=True)
class KeyFile:
    """A master key in the file at `path`, which is generated if it does not exist."""

    path: Path

    def derive_cipher(self, data_key_id: str) -> tuple[str, Fernet]:
        try:
            if not self.path.exists():
                self._generate_file()
            content = self.path.read_bytes()
        except OSError as error:
            raise self._make_error(error.strerror) from error
        if len(content) < _KEY_BYTES:
            raise self._make_error(f"it has {len(content)} bytes, and needs {_KEY_BYTES} or more")
        key = _derive_key(content.strip(), data_key_id)
        return _derive_key(key, "id").hex()[:32], _make_cipher(key)

    def _generate_file(self) -> None:
        temporary_path = self.path.with_name(f"{self.path.name}.partial")
        temporary_path.touch(mode=0o600)
        with temporary_path.open("w") as file:
            print(secrets.token_hex(_KEY_BYTES), file=file, flush=True)
            os.fsync(file.fileno())
        temporary_path.replace(self.path)

    def _make_error(self, cause: str | None) -> GalleryError:
        return GalleryError(
            "bad_encryption_key",
            f"The encryption key file {self.path} cannot be used: {cause}. Check GAITDEF_ENCRYPTION_KEY_FILE. "
            "`openssl rand -hex 32` prints a valid key.",
        )


@dataclass(frozen=True)
class Passphrase:
    """A master key derived from text that replicas share. Its id is constant, so a new passphrase replaces the old."""

    text: str = field(repr=False)

    def derive_cipher(self, data_key_id: str) -> tuple[str, Fernet]:
        key = hashlib.scrypt(self.text.encode(), salt=data_key_id.encode(), n=2**14, r=8, p=5, dklen=_KEY_BYTES)
        return "passphrase", _make_cipher(key)


@dataclass(frozen=True)
class MasterKeys:
    current: Sequence[MasterKey]
    retired: Sequence[MasterKey] = ()  # these decrypt a data key once more, and then lose access to it


class Keyring:
    """The data keys that this process can decrypt. It is empty until `load_keys` is called."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def load_keys(self, db: sa.Connection, master_keys: MasterKeys) -> None:
        """Decrypts the stored data keys, or creates one if none can be decrypted."""
        key_ids = db.scalars(sa.select(data_keys.c.id).distinct().order_by(data_keys.c.id)).all()
        self._keys = [key for key_id in key_ids if (key := _update_data_key(db, key_id, master_keys))]
        if not self._keys:
            self._keys = [secrets.token_bytes(_KEY_BYTES)]
            _update_data_key(db, generate_id(), master_keys, self._keys[0])

    def encrypt_bytes(self, data: bytes) -> bytes:
        return _make_cipher(_derive_key(self._keys[0], "encryption")).encrypt(data)

    def decrypt_bytes(self, token: bytes) -> bytes | None:
        """Returns None if `token` was encrypted with a data key that this process lacks."""
        for key in self._keys:
            with suppress(InvalidToken):
                return _make_cipher(_derive_key(key, "encryption")).decrypt(token)
        return None

    def encrypt_text(self, text: str) -> str:
        return self.encrypt_bytes(text.encode()).decode()

    def decrypt_text(self, token: str) -> str | None:
        data = self.decrypt_bytes(token.encode())
        return None if data is None else data.decode()

    def compute_hmacs(self, text: str) -> list[str]:
        """Returns a keyed hash of `text` for each data key. Store the first, and search for all."""
        return [_derive_key(key, f"hmac/{text}").hex()[:32] for key in self._keys]


def get_keyring(db: sa.Connection) -> Keyring:
    keyring: Keyring = db.get_execution_options()["keyring"]
    return keyring


def _update_data_key(db: sa.Connection, key_id: str, master_keys: MasterKeys, key: bytes | None = None) -> bytes | None:
    """Stores the data key `key_id` under the current master keys, and not the retired ones, and returns it.

    With no `key`, it is decrypted from the table. Returns None, and changes nothing, if that fails.
    """
    current = dict(master_key.derive_cipher(key_id) for master_key in master_keys.current)
    ciphers = dict(master_key.derive_cipher(key_id) for master_key in master_keys.retired) | current
    selected = (data_keys.c.id == key_id) & data_keys.c.master_key_id.in_(ciphers)
    valid_ids = set()
    for row in db.execute(sa.select(data_keys).where(selected)).all():
        with suppress(InvalidToken):
            key = ciphers[row.master_key_id].decrypt(row.encrypted_key)
            valid_ids.add(row.master_key_id)
    if key and valid_ids != current.keys():
        db.execute(data_keys.delete().where(selected))
        for master_key_id, cipher in current.items():
            token = cipher.encrypt(key).decode()
            db.execute(data_keys.insert().values(id=key_id, master_key_id=master_key_id, encrypted_key=token))
    return key


def _derive_key(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def _make_cipher(key: bytes) -> Fernet:
    return Fernet(urlsafe_b64encode(key))
