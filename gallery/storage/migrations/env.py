"""Alembic's entry point. Runs inside the write transaction that Database opens."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
