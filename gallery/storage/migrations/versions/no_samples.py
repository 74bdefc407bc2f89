"""Stop PostgreSQL's planner from sampling personal columns, because its samples would outlive an erasure."""

from alembic import op

revision = "0003"
down_revision = "0002"

_PERSONAL_COLUMNS = {
    "subjects": ("subject", "name"),
    "templates": ("consent", "masks"),
    "embeddings": ("vector",),
    "packs": ("sketches",),
}


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        for table, columns in _PERSONAL_COLUMNS.items():
            for column in columns:
                op.execute(f"ALTER TABLE {table} ALTER COLUMN {column} SET STATISTICS 0")
