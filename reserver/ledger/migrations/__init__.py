"""Alembic migrations. Revisions are numbered, so that a newer one is known as such."""
