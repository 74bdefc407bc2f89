"""Add the `mqtt_cursor` table, for the MQTT publisher's position in the feed."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "mqtt_cursor",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("delivered", sa.BigInteger, nullable=False),
    )
