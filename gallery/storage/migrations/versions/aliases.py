"""Add the `aliases` table, for subjects who are merged."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    owner = sa.ForeignKey("subjects.id", ondelete="CASCADE")
    op.create_table(
        "aliases",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("subject_id", sa.String, owner, nullable=False, index=True),
    )
