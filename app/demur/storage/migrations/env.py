"""Alembic runs this file, with the connection that `upgrade` gave it."""

from alembic import context

from demur.storage.database import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
