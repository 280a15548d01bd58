"""The second format."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

MAX_UTC_OFFSET_SECONDS = 14 * 3600
WATCHED_COLUMNS = ("id", "space", "chat", "role", "name", "content", "external_id", "created_at", "audience")
IS_CLEARED = "coalesce(OLD.fact_processed AND NOT NEW.fact_processed, 1 = 0)"
INSERT_CHANGE = (
    "INSERT INTO message_change (message_id, cleared, at) "
    "SELECT {}, {}, (julianday('now') - 2440587.5) * 86400;"
)


def upgrade() -> None:
    add_columns()
    replace_update_trigger()
    record_naive_time_cutoff()


def add_columns() -> None:
    # ADD COLUMN does not rebuild a SQLite table, so the triggers on `message` remain.
    op.add_column("space", sa.Column("identity", sa.String(), nullable=True))
    op.add_column("space", sa.Column("instructions", sa.String(), nullable=True))
    op.add_column("memo", sa.Column("private", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.create_index("ix_space_identity", "space", ["identity"])
    op.add_column("message", sa.Column("audience", sa.Text(), nullable=True))
    op.add_column("turn", sa.Column("audience", sa.Text(), nullable=True))
    op.add_column("turn", sa.Column("narrowed_audience", sa.Text(), nullable=True))
    op.add_column("memo", sa.Column("audience", sa.Text(), nullable=True))
    op.add_column("turn", sa.Column("story_score", sa.Integer(), nullable=True))


def replace_update_trigger() -> None:
    """Recreate `message_updated`, so that it also queues a change of `audience`."""
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    operator = "IS NOT" if is_sqlite else "IS DISTINCT FROM"
    is_changed = " OR ".join(f"OLD.{column} {operator} NEW.{column}" for column in WATCHED_COLUMNS)
    if is_sqlite:
        op.execute("DROP TRIGGER IF EXISTS message_updated")
        action = f"BEGIN {INSERT_CHANGE.format('OLD.id', 0)} {INSERT_CHANGE.format('NEW.id', IS_CLEARED)} END"
    else:
        op.execute("DROP TRIGGER IF EXISTS message_updated ON message")
        action = "EXECUTE FUNCTION note_message_change()"
    op.execute(
        "CREATE TRIGGER message_updated AFTER UPDATE ON message FOR EACH ROW "
        f"WHEN ({is_changed} OR {IS_CLEARED}) {action}"
    )


def record_naive_time_cutoff() -> None:
    """Record the newest message time, up to which a time without a zone is UTC, as in format 0001."""
    limit = time.time() + MAX_UTC_OFFSET_SECONDS
    query = sa.text("SELECT max(said_at) FROM turn WHERE said_at <= :limit")
    if (newest_time := op.get_bind().scalar(query, {"limit": limit})) is not None:
        state = sa.table("state", sa.column("key"), sa.column("value", sa.JSON))
        op.execute(state.insert().values(key="naive_utc_until", value=newest_time))
