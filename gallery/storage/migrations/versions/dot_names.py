"""Add a leading underscore to subjects, galleries and keys whose names consist only of dots.

HTTP clients resolve `.` and `..` in a URL's path, so a request to delete such a subject could delete its gallery.
"""

import hashlib
import logging

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_SUBJECTS = sa.table("subjects", *map(sa.column, ("id", "gallery_id", "subject", "digest")))
_GALLERIES = sa.table("galleries", sa.column("name"))
_KEYS = sa.table("keys", sa.column("name"), sa.column("galleries", sa.JSON))


def upgrade() -> None:
    db = op.get_bind()
    for row in db.execute(sa.select(_SUBJECTS).where(sa.func.ltrim(_SUBJECTS.c.subject, ".") == "")).all():
        used_names = set(db.scalars(sa.select(_SUBJECTS.c.subject).where(_SUBJECTS.c.gallery_id == row.gallery_id)))
        name = _make_unique_name("subject", row.subject, used_names)
        digest = hashlib.sha256(f"{row.gallery_id}/{name}".encode()).hexdigest()
        db.execute(_SUBJECTS.update().where(_SUBJECTS.c.id == row.id).values(subject=name, digest=digest))
    _rename_all(db, _KEYS, "key")
    renamed = _rename_all(db, _GALLERIES, "gallery")
    for key, gallery_names in db.execute(sa.select(_KEYS)).all():
        if renamed.keys() & (gallery_names or ()):
            db.execute(
                _KEYS.update()
                .where(_KEYS.c.name == key)
                .values(galleries=[renamed.get(gallery, gallery) for gallery in gallery_names])
            )


def _rename_all(db: sa.Connection, table: sa.TableClause, kind: str) -> dict[str, str]:
    used_names, renamed = set(db.scalars(sa.select(table.c.name))), dict[str, str]()
    for old_name in sorted(name for name in used_names if not name.strip(".")):
        renamed[old_name] = _make_unique_name(kind, old_name, used_names | set(renamed.values()))
        db.execute(table.update().where(table.c.name == old_name).values(name=renamed[old_name]))
    return renamed


def _make_unique_name(kind: str, old_name: str, used_names: set[str]) -> str:
    new_name = old_name
    while new_name in used_names:
        new_name = f"_{new_name}"[:128]
    logging.getLogger("gaitdef").warning(
        "The %s %s is now named %s: a name cannot be dots alone.", kind, old_name, new_name
    )
    return new_name
