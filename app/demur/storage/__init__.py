"""The database connection, its migrations and its backups."""
