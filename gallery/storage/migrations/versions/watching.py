"""Add the tables for recordings, cameras, sightings and webhooks."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False, unique=True),
        sa.Column("gallery_id", sa.String, sa.ForeignKey("galleries.id", ondelete="CASCADE"), nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("input_digest", sa.String, nullable=False),
        sa.Column("source", sa.String),
        sa.Column("fps", sa.Double),
        sa.Column("recorded_at", sa.Double),
        sa.Column("budget", sa.Double, nullable=False),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("error", sa.JSON),
        sa.Column("run", sa.Integer, nullable=False),
        sa.Column("stalls", sa.Integer, nullable=False),
        sa.Column("position", sa.JSON, nullable=False),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("tally", sa.JSON, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("finished_at", sa.Double),
    )
    op.create_table(
        "cameras",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("gallery_id", sa.String, sa.ForeignKey("galleries.id", ondelete="CASCADE"), nullable=False),
        sa.Column("region", sa.JSON),
        sa.Column("budget", sa.Double, nullable=False),
        sa.Column("status", sa.JSON, nullable=False),
        sa.Column("tally", sa.JSON, nullable=False),
        sa.Column("padding", sa.LargeBinary, nullable=False),
        sa.Column("url", sa.String, nullable=False),
    )
    op.create_table(
        "sightings",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("gallery_id", sa.String, sa.ForeignKey("galleries.id", ondelete="CASCADE"), nullable=False),
        sa.Column(
            "subject_id", sa.String, sa.ForeignKey("subjects.id", ondelete="CASCADE"), nullable=False, index=True
        ),
        sa.Column("search_id", sa.String, nullable=False),
        sa.Column("job", sa.String, index=True),
        sa.Column("camera", sa.String),
        sa.Column("start", sa.Double, nullable=False),
        sa.Column("end", sa.Double, nullable=False),
        sa.Column("at", sa.Double),
        sa.Column("box", sa.JSON, nullable=False),
        sa.Column("false_match_probability", sa.Double, nullable=False),
        sa.Column("false_match_target", sa.Double, nullable=False),
        sa.Column("extrapolated", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
        sa.Index("sightings_in_order", "gallery_id", "number"),
    )
    op.create_table(
        "camera_changes",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("gallery_id", sa.String, sa.ForeignKey("galleries.id", ondelete="CASCADE"), nullable=False),
        sa.Column("camera", sa.String, nullable=False),
        sa.Column("state", sa.String, nullable=False),
        sa.Column("detail", sa.String),
        sa.Column("created_at", sa.Double, nullable=False, index=True),
    )
    counter = op.create_table(
        "counter",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "webhooks",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("galleries", sa.JSON),
        sa.Column("delivered", sa.BigInteger, nullable=False),
        sa.Column("failure", sa.String),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("padding", sa.LargeBinary, nullable=False),
        sa.Column("url", sa.String, nullable=False),
        sa.Column("secret", sa.String, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("duty", sa.String, primary_key=True),
        sa.Column("holder", sa.String, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.bulk_insert(counter, [{"id": 1, "number": 0}])
