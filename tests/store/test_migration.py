"""Schema migrations match the declared tables, and newer schema versions are rejected."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from memoryd.core.errors import UnavailableError
from tests.helpers.database import get_database
from tests.helpers.extraction import execute_sql

pytestmark = pytest.mark.postgres


def test_migrations_create_declared_tables(memory):
    with get_database(memory).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []


def test_audience_update_is_queued(memory):
    execute_sql(memory, "INSERT INTO message (role, content) VALUES ('user', 'Hello')")
    execute_sql(memory, "DELETE FROM message_change")
    execute_sql(memory, "UPDATE message SET fact_processed = true")
    assert execute_sql(memory, "SELECT count(*) FROM message_change") == [(0,)]
    execute_sql(memory, """UPDATE message SET audience = '["Ilse"]'""")
    assert execute_sql(memory, "SELECT count(*) FROM message_change") == [(2,)]


def test_newer_schema_version_is_rejected(memory, open_memory):
    execute_sql(memory, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UnavailableError, match="Upgrade memoryd"):
        open_memory()
