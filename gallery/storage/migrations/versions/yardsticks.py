"""Add a magnitude and a yardstick to embeddings. Existing rows have another fingerprint, so they are re-embedded."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("embeddings", sa.Column("magnitude", sa.Double))
    op.add_column("embeddings", sa.Column("yardstick", sa.Double))
