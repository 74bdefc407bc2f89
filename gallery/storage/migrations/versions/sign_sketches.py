"""Delete packs in the earlier sketch format. They are only a cache, so each gallery writes its own again."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("DELETE FROM packs")
