"""Add the history, the data keys, and the columns of release 0.6.0."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_UNSAMPLED_COLUMNS = {
    "cameras": ("url",),
    "webhooks": ("url", "secret"),
    "jobs": ("filename",),
    "history": ("details",),
}


def upgrade() -> None:
    _create_tables()
    _add_columns()
    _date_sightings()
    _derive_erasures()
    _derive_identities()
    if op.get_bind().dialect.name == "postgresql":
        for table, columns in _UNSAMPLED_COLUMNS.items():
            for column in columns:
                op.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET STATISTICS 0")
                if table != "history":  # setting the type, even to itself, deletes the samples that pg_stats holds
                    op.execute(f"ALTER TABLE {table} ALTER COLUMN {column} TYPE varchar")


def _create_tables() -> None:
    op.create_table(
        "history",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("action", sa.String, nullable=False),
        sa.Column("gallery", sa.String, nullable=False),
        sa.Column("gallery_id", sa.String),
        sa.Column("subject_id", sa.String, index=True),
        sa.Column("subject_hmac", sa.String, index=True),
        sa.Column("successor_id", sa.String),
        sa.Column("successor_hmac", sa.String, index=True),
        sa.Column("walk_id", sa.String, index=True),
        sa.Column("walk_hmac", sa.String, index=True),
        sa.Column("padding", sa.LargeBinary),
        sa.Column("details", sa.JSON),
        sa.Index("history_by_action", "gallery", "action", "number"),
    )
    op.create_table(
        "data_keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("master_key_id", sa.String, primary_key=True),
        sa.Column("encrypted_key", sa.String, nullable=False),
    )


def _add_columns() -> None:
    op.add_column("audit", sa.Column("sighted_at", sa.Double))
    op.create_index("audit_by_sighting_time", "audit", ["sighted_at"])
    op.add_column("sightings", sa.Column("sort_time", sa.Double, nullable=False, server_default="0"))
    op.create_index("sightings_by_time", "sightings", ["gallery_id", "sort_time", "number"])
    op.create_index("ix_sightings_search_id", "sightings", ["search_id"])
    op.add_column("cameras", sa.Column("origin", sa.String))
    op.add_column("cameras", sa.Column("video_options", sa.JSON))
    op.add_column("webhooks", sa.Column("origin", sa.String))
    op.add_column("webhooks", sa.Column("disabled_at", sa.Double))
    op.add_column("webhooks", sa.Column("retry_at", sa.Double))
    op.add_column("jobs", sa.Column("video_options", sa.JSON))
    op.add_column("jobs", sa.Column("coverage", sa.JSON))
    op.add_column("jobs", sa.Column("filename", sa.String))
    op.add_column("jobs", sa.Column("size_bytes", sa.BigInteger))
    op.drop_column("jobs", "stalls")


def _date_sightings() -> None:
    """Fills `sightings.sort_time`, and `audit.sighted_at` even where the sighting has been deleted."""
    op.execute(
        "UPDATE sightings SET sort_time = "
        "coalesce(at, start + (SELECT created_at FROM jobs WHERE jobs.id = sightings.job), created_at)"
    )
    audit = sa.table("audit", *map(sa.column, ("action", "at", "sighted_at")), sa.column("details", sa.JSON))
    origin = sa.func.coalesce(audit.c.details["job"].as_string(), audit.c.details["camera"].as_string())
    op.execute(audit.update().where(audit.c.action == "identify", origin.is_not(None)).values(sighted_at=audit.c.at))
    op.execute(
        "UPDATE audit SET sighted_at = (SELECT sighted_at FROM audit AS searches WHERE searches.id = audit.search_id) "
        "WHERE action = 'review'"
    )


def _derive_erasures() -> None:
    """Rebuilds the erasures so far. Entry ids are derived too, so that a database and its backups agree on them."""
    op.execute(
        "INSERT INTO history (id, at, action, gallery, subject_id) "
        "SELECT id, at, action, gallery, subject_ref FROM audit WHERE action = 'erase_subject' ORDER BY number"
    )
    # `removals` also lists the duplicates that a merge dropped. Those were enrolled under an alias, and not erased.
    op.execute(
        """
        INSERT INTO history (id, at, action, gallery, walk_id)
        SELECT 'walk-' || walk_id, 0, 'erase_walk', min(gallery), walk_id FROM (
            SELECT name AS gallery, walk_id FROM removals JOIN galleries ON galleries.id = gallery_id
            WHERE NOT EXISTS (SELECT 1 FROM walks WHERE walks.id = walk_id)
            EXCEPT SELECT gallery, walk_id FROM audit JOIN aliases ON aliases.id = subject_ref WHERE action = 'enrol'
            UNION SELECT gallery, walk_id FROM audit WHERE action IN ('erase_walk', 'expire')
        ) AS erased GROUP BY walk_id
        """
    )
    erased_galleries = sa.text(
        "SELECT id, at, action, gallery, "
        "(SELECT id FROM audit AS own WHERE own.gallery = audit.gallery ORDER BY number LIMIT 1) AS first_audit_id "
        "FROM audit WHERE action = 'erase_gallery' ORDER BY number"
    )
    _insert_entries(erased_galleries, ("first_audit_id",))


def _derive_identities() -> None:
    """Adds an entry for each merge so far, and for each person's latest change of id or name."""
    identities = sa.text(
        """
        SELECT changes.*, subjects.gallery_id, galleries.name AS gallery, subjects.subject, subjects.name FROM (
            SELECT 'merge-' || id AS id, 0 AS at, 'merge' AS action, id AS subject_id, subject_id AS successor_id
            FROM aliases
            UNION ALL SELECT id, at, 'rename', subject_ref, subject_ref FROM audit WHERE number IN (
                SELECT max(number) FROM audit WHERE action IN ('change_id', 'rename_subject') GROUP BY subject_ref
            )
        ) AS changes
        JOIN subjects ON subjects.id = successor_id JOIN galleries ON galleries.id = subjects.gallery_id
        ORDER BY at
        """
    )
    _insert_entries(identities, ("subject", "name"))


def _insert_entries(query: sa.TextClause, detail_columns: tuple[str, ...]) -> None:
    """Inserts each row of `query` into `history`, with its `detail_columns` moved into `details`."""
    db = op.get_bind()
    history = sa.Table("history", sa.MetaData(), autoload_with=db)
    for entry in map(dict, db.execute(query).mappings().all()):
        details = {column: entry.pop(column) for column in detail_columns}
        db.execute(history.insert().values(**entry, padding=bytes(4096), details=details))
