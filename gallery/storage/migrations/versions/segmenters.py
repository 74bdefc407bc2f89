"""Record what made each walk's silhouettes. It is unknown for the walks that are already stored."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("walks", sa.Column("segmenter", sa.String))
