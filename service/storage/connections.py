"""What cameras and webhooks share: their URLs and secrets are encrypted, and their changes outlive a restore."""

from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import urlsplit

import sqlalchemy as sa

from gaitdef.gallery.storage.carry_over import find_missing_rows
from gaitdef.gallery.storage.database import Database
from gaitdef.gallery.storage.encryption import MasterKeys, get_keyring
from gaitdef.gallery.storage.schema import galleries, generate_id
from gaitdef.service.storage.schema import audit, cameras, webhooks

LOGGED_CAMERA_SETTINGS = ("region", "line", "budget", "video_options")  # from which a restore recovers them
_ENCRYPTED_COLUMNS = {cameras: ("url",), webhooks: ("url", "secret")}
_CONNECTION_ACTIONS = ("set_camera", "remove_camera", "remove_webhook", "erase_gallery")


def open_database(url: str, master_keys: MasterKeys, connections: int = 1) -> Database:
    """Opens and migrates the database, with its keyring loaded and every secret encrypted."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(url, connections, master_keys)))
        with database.write(essential=True) as db:
            encrypt_plaintext_rows(db)
        stack.pop_all()
    return database


def encrypt_plaintext_rows(db: sa.Connection) -> None:
    """Encrypts the values that release 0.5.0 stored in plaintext. The keyring of `db` must be loaded."""
    for table, columns in _ENCRYPTED_COLUMNS.items():
        for row in db.execute(sa.select(table).where(table.c.origin.is_(None))).mappings().all():
            encrypted = {column: get_keyring(db).encrypt_text(row[column]) for column in columns}
            db.execute(table.update().where(table.c.id == row["id"]).values(**encrypted, origin=get_origin(row["url"])))


def get_origin(url: str) -> str:
    """Returns the scheme, host and port of `url`. Its user information, path and query may all hold passwords."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def list_undecryptable(db: sa.Connection) -> dict[str, list[str]]:
    """Returns the names of the cameras, and the ids of the webhooks, whose URLs cannot be decrypted."""
    keyring = get_keyring(db)
    return {
        name.table.name: [
            row[0]
            for row in db.execute(sa.select(name, name.table.c.url).order_by(name))
            if keyring.decrypt_text(row.url) is None
        ]
        for name in (cameras.c.name, webhooks.c.id)
    }


def carry_over_connections(current: sa.Connection, restored: sa.Connection) -> None:
    """Removes the backup's cameras and webhooks that were removed later, and gives the others their latest settings."""
    latest: dict[str, sa.Row[Any] | None] = {}  # by camera name, its last `set_camera` row, or None once it is removed
    url_changed_names = set()
    for rows in find_missing_rows(current, restored, audit, audit.c.action.in_(_CONNECTION_ACTIONS)):
        for row in rows:
            if row.action == "remove_webhook":
                restored.execute(webhooks.delete().where(webhooks.c.id == row.details["removed"]))
            elif row.action == "erase_gallery":
                latest |= {
                    name: None for name, last_row in latest.items() if last_row and last_row.gallery == row.gallery
                }
            else:
                latest[row.source] = row if row.action == "set_camera" else None
                if row.details.get("url_changed", True):
                    url_changed_names.add(row.source)
    for name, last_row in latest.items():
        is_selected = cameras.c.name == name
        gallery_id = last_row and restored.scalar(sa.select(galleries.c.id).where(galleries.c.name == last_row.gallery))
        if not (last_row and gallery_id):
            restored.execute(cameras.delete().where(is_selected))
            continue
        settings = {setting: last_row.details.get(setting) for setting in LOGGED_CAMERA_SETTINGS}
        if address := current.execute(sa.select(*cameras.c["url", "origin"]).where(is_selected)).mappings().first():
            settings |= address
        elif name in url_changed_names:
            settings["url"] = ""  # an earlier restore dropped the new URL, and the old one must not be used
        restored.execute(
            cameras.update().where(is_selected).values(**settings, gallery_id=gallery_id, id=generate_id())
        )
