"""Turns a database back into one of an earlier schema, so that its migration can be tested."""

import sqlalchemy as sa

_WATCHING_TABLES = ("jobs", "cameras", "sightings", "camera_changes", "counter", "webhooks", "leases")
# What each migration added, newest first.
_COLUMNS_0010 = {
    "audit": ("sighted_at",),
    "sightings": ("sort_time",),
    "cameras": ("origin", "video_options"),
    "webhooks": ("origin", "disabled_at", "retry_at"),
    "jobs": ("video_options", "coverage", "filename", "size_bytes"),
}
_COLUMNS_0011 = {
    "sightings": ("direction", "heading", "first_at", "last_at"),
    "cameras": ("line",),
    "jobs": ("region", "line", "idempotency_digest", "scope"),
}
_INDEXES_0011 = ("jobs_by_idempotency", "jobs_by_source", "sightings_by_subject", "sightings_by_camera")
_UNDO_STATEMENTS = {
    "0013": ["DROP TABLE mqtt_cursor"],
    "0012": [
        *(f"DROP TABLE {table}" for table in ("probes", "probe_contents")),
        *(f"DROP INDEX {index}" for index in ("ix_walks_search_id", "audit_reviews")),
        *(f"ALTER TABLE walks DROP {column}" for column in ("reviewer", "search_id")),
        "ALTER TABLE galleries DROP review_days",
    ],
    "0011": [
        "CREATE INDEX ix_sightings_subject_id ON sightings (subject_id)",
        *(f"DROP TABLE {table}" for table in ("held_matches", "feed")),
        *(f"DROP INDEX {index}" for index in _INDEXES_0011),
        *(f"ALTER TABLE {table} DROP {column}" for table, columns in _COLUMNS_0011.items() for column in columns),
    ],
    "0010": [
        "ALTER TABLE jobs ADD stalls INTEGER NOT NULL DEFAULT 0",
        *(f"DROP TABLE {table}" for table in ("history", "data_keys")),
        *(f"DROP INDEX {index}" for index in ("audit_by_sighting_time", "sightings_by_time", "ix_sightings_search_id")),
        *(f"ALTER TABLE {table} DROP {column}" for table, columns in _COLUMNS_0010.items() for column in columns),
    ],
    "0009": ["DROP TABLE aliases"],
    "0008": [f"DROP TABLE {table}" for table in _WATCHING_TABLES],
    "0007": ["ALTER TABLE walks DROP segmenter"],
    "0005": ["ALTER TABLE embeddings DROP magnitude", "ALTER TABLE embeddings DROP yardstick"],
}


def downgrade_schema(db: sa.Connection, revision: str) -> None:
    for statement in (
        undo_statement
        for migration, statements in _UNDO_STATEMENTS.items()
        if migration > revision
        for undo_statement in statements
    ):
        db.exec_driver_sql(statement)
    db.execute(sa.text("UPDATE alembic_version SET version_num = :revision"), {"revision": revision})
