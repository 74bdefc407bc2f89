"""Add the probes that are kept for review, and record which review added a walk."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("galleries", sa.Column("review_days", sa.Double, nullable=False, server_default="0"))
    op.add_column("walks", sa.Column("reviewer", sa.String))
    op.add_column("walks", sa.Column("search_id", sa.String))
    op.create_index("ix_walks_search_id", "walks", ["search_id"])
    is_review = sa.text("action = 'review'")
    op.create_index(
        "audit_reviews", "audit", ["action", "sighted_at"], sqlite_where=is_review, postgresql_where=is_review
    )
    op.create_table(
        "probes",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("search_id", sa.String, nullable=False, unique=True),
        sa.Column("gallery_id", sa.String, sa.ForeignKey("galleries.id", ondelete="CASCADE"), nullable=False),
        sa.Column("subject_id", sa.String, sa.ForeignKey("subjects.id", ondelete="CASCADE"), nullable=False),
        sa.Column("source", sa.String),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("is_match", sa.Boolean, nullable=False),
        sa.Column("is_confirmed", sa.Boolean, nullable=False),
        sa.Column("cohort_ratio", sa.Double, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Index("probes_by_subject", "subject_id"),
        sa.Index("probes_by_age", "gallery_id", "created_at"),
        sa.Index("probes_by_key", "gallery_id", "key", "number"),
        sa.Index("probes_by_source", "gallery_id", "key", "source"),
    )
    op.create_table(
        "probe_contents",
        sa.Column("search_id", sa.String, primary_key=True),
        sa.Column("padding", sa.LargeBinary, nullable=False),
        sa.Column("search", sa.JSON, nullable=False),
        sa.Column("height", sa.Double),
        sa.Column("still", sa.LargeBinary),
        sa.Column("masks", sa.LargeBinary, nullable=False),
    )
    if op.get_bind().dialect.name == "postgresql":
        for column in ("search", "height", "still", "masks"):
            op.execute(f"ALTER TABLE probe_contents ALTER COLUMN {column} SET STATISTICS 0")
