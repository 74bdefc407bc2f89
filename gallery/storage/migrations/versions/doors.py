"""Add door lines and directions, jobs' held matches and idempotency keys, and the feed's other events."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("cameras", sa.Column("line", sa.JSON))
    for name in ("region", "line"):
        op.add_column("jobs", sa.Column(name, sa.JSON))
    for name in ("idempotency_digest", "scope"):
        op.add_column("jobs", sa.Column(name, sa.String))
    op.create_index("jobs_by_idempotency", "jobs", ["idempotency_digest"], unique=True)
    op.create_index("jobs_by_source", "jobs", ["gallery_id", "source"])
    op.execute("UPDATE jobs SET scope = key WHERE key IN (SELECT name FROM keys WHERE role = 'identify')")

    op.add_column("sightings", sa.Column("direction", sa.String))
    for name in ("heading", "first_at", "last_at"):
        op.add_column("sightings", sa.Column(name, sa.Double))
    op.create_index("sightings_by_subject", "sightings", ["subject_id", "sort_time", "number"])
    op.create_index("sightings_by_camera", "sightings", ["camera", "sort_time", "number"])
    op.drop_index("ix_sightings_subject_id", "sightings")
    op.execute('UPDATE sightings SET first_at = at, last_at = at + "end" - start')

    op.create_table(
        "held_matches",
        sa.Column("search_id", sa.String, primary_key=True),
        sa.Column("job", sa.String, sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, index=True),
        sa.Column(
            "subject_id", sa.String, sa.ForeignKey("subjects.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("min_target", sa.Double, nullable=False),
        sa.Column("search", sa.JSON, nullable=False),
        sa.Column("sighting", sa.JSON, nullable=False),
    )
    op.create_table(
        "feed",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("gallery", sa.String, nullable=False),
        sa.Column("reference", sa.String),
        sa.Column("data", sa.JSON),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
    )
