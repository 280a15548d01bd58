"""The first format."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# Plain triggers, so that any stock client can write `message`. Setting fact_processed is no change.
WATCHED = ("id", "space", "chat", "role", "name", "content", "external_id", "created_at")
CLEARED = "coalesce(OLD.fact_processed AND NOT NEW.fact_processed, 1 = 0)"
NOTE = "INSERT INTO message_change (message_id, cleared, at) SELECT {}, {}, "

# A turn outlives its row, so a new row under its id would pass for an edit of it, or for its move to another
# space. So automatic ids pass every turn's, even after a reset, and a chosen id that is taken is refused.
TAKEN = "this id belongs to another message that memoryd remembers: leave the id out, or use UPDATE"
HOLDER = "SELECT 1 FROM turn WHERE turn.id = NEW.id"
OTHER_SPACE = "turn.space <> coalesce(nullif(NEW.space, ''), 'default')"
# A deleted row may be put back. A retracted turn has no text, which any content holds.
OTHER_WORDS = (
    "NOT EXISTS (SELECT 1 FROM message WHERE id = NEW.id) "
    "AND {position}(coalesce(NEW.content, ''), turn.text) = 0 "
    "AND NOT coalesce(turn.external_id = NEW.external_id AND turn.chat = NEW.chat, 1 = 0)"
)


def upgrade() -> None:
    create_tables()
    if op.get_bind().dialect.name == "sqlite":
        create_sqlite_triggers()
        guard_sqlite_ids()
    else:
        create_postgres_triggers()
        guard_postgres_ids()


def create_sqlite_triggers() -> None:
    note = NOTE + "(julianday('now') - 2440587.5) * 86400;"
    old, new = note.format("OLD.id", 0), note.format("NEW.id", 0)
    changed = " OR ".join(f"OLD.{column} IS NOT NEW.{column}" for column in WATCHED)
    op.execute(f"CREATE TRIGGER message_inserted AFTER INSERT ON message BEGIN {new} END")
    op.execute(f"CREATE TRIGGER message_deleted AFTER DELETE ON message BEGIN {old} END")
    op.execute(
        f"CREATE TRIGGER message_updated AFTER UPDATE ON message "
        f"WHEN {changed} OR {CLEARED} BEGIN {old} {note.format('NEW.id', CLEARED)} END"
    )


def guard_sqlite_ids() -> None:
    last = "(SELECT max(id) FROM turn)"
    # A trigger cannot set the counter, but a row that comes and goes does.
    op.execute(
        f"CREATE TRIGGER message_counted BEFORE INSERT ON message "
        f"WHEN {last} > coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'message'), 0) "
        f"AND {last} > coalesce((SELECT max(id) FROM message), 0) "
        f"BEGIN INSERT INTO message (id) VALUES ({last} + 1); DELETE FROM message WHERE id = {last} + 1; END"
    )
    # Before an insert, -1 stands for an automatic id. Only after one can REPLACE be told from an upsert.
    for name, event, condition in (
        ("words", "BEFORE INSERT", "NEW.id <> -1 AND " + OTHER_WORDS.format(position="instr")),
        ("space", "AFTER INSERT", OTHER_SPACE),
        ("id", "BEFORE UPDATE OF id", "NEW.id <> OLD.id"),
    ):
        op.execute(
            f"CREATE TRIGGER message_keeps_{name} {event} ON message WHEN EXISTS ({HOLDER} AND {condition}) "
            f"BEGIN SELECT RAISE(ABORT, '{TAKEN}'); END"
        )


def create_postgres_function(name: str, returns: str, body: str) -> None:
    """It runs as its owner, so that a program needs rights on `message` alone."""
    schema = op.get_bind().scalar(sa.text("SELECT quote_ident(current_schema())"))
    op.execute(
        f"CREATE FUNCTION {name}() RETURNS {returns} LANGUAGE plpgsql SECURITY DEFINER "
        f"SET search_path = {schema}, pg_temp AS $$ BEGIN {body} END $$"
    )


def create_postgres_triggers() -> None:
    note = NOTE + "extract(epoch FROM clock_timestamp())"
    changed = " OR ".join(f"OLD.{column} IS DISTINCT FROM NEW.{column}" for column in WATCHED)
    create_postgres_function(
        "note_message_change",
        "trigger",
        f"IF TG_OP = 'TRUNCATE' THEN {note.format('id', 'false')} FROM message ORDER BY id; END IF; "
        f"IF TG_OP IN ('UPDATE', 'DELETE') THEN {note.format('OLD.id', 'false')}; END IF; "
        f"IF TG_OP IN ('UPDATE', 'INSERT') THEN {note.format('NEW.id', CLEARED)}; END IF; RETURN NULL;",
    )
    call = "EXECUTE FUNCTION note_message_change()"
    op.execute(f"CREATE TRIGGER message_emptied BEFORE TRUNCATE ON message {call}")
    op.execute(
        f"CREATE TRIGGER message_added_or_deleted AFTER INSERT OR DELETE ON message FOR EACH ROW {call}"
    )
    op.execute(
        f"CREATE TRIGGER message_updated AFTER UPDATE ON message FOR EACH ROW "
        f"WHEN ({changed} OR {CLEARED}) {call}"
    )


def guard_postgres_ids() -> None:
    create_postgres_function(
        "next_message_id",
        "bigint",
        "PERFORM setval('message_id_seq', last) "
        "FROM greatest((SELECT max(id) FROM turn), (SELECT max(id) FROM message)) AS last "
        "WHERE last > coalesce(pg_sequence_last_value('message_id_seq'), 0); "
        "RETURN nextval('message_id_seq');",
    )
    op.execute("ALTER TABLE message ALTER id SET DEFAULT next_message_id()")
    create_postgres_function(
        "refuse_taken_id",
        "trigger",
        f"IF EXISTS ({HOLDER} AND CASE TG_WHEN || TG_OP "
        f"WHEN 'BEFOREINSERT' THEN {OTHER_WORDS.format(position='strpos')} "
        f"WHEN 'AFTERINSERT' THEN {OTHER_SPACE} ELSE NEW.id <> OLD.id END) "
        f"THEN RAISE unique_violation USING MESSAGE = '{TAKEN}'; END IF; RETURN NEW;",
    )
    for name, event in (("words", "BEFORE INSERT"), ("space", "AFTER INSERT"), ("id", "BEFORE UPDATE OF id")):
        op.execute(
            f"CREATE TRIGGER message_keeps_{name} {event} ON message "
            "FOR EACH ROW EXECUTE FUNCTION refuse_taken_id()"
        )


def create_tables() -> None:
    op.create_table(
        "evidence",
        sa.Column("memo_id", ID, nullable=False),
        sa.Column("turn_id", ID, nullable=False),
        sa.PrimaryKeyConstraint("memo_id", "turn_id"),
    )
    op.create_index("ix_evidence_turn_id", "evidence", ["turn_id"])
    op.create_table(
        "forget_mark",
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("space", "key", "digest"),
    )
    op.create_table(
        "injection",
        sa.Column("id", ID, nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("route", sa.String(), nullable=False),
        sa.Column("record", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_injection_space", "injection", ["space"])
    op.create_table(
        "link",
        sa.Column("id", ID, nullable=False),
        sa.Column("memo_id", ID, nullable=False),
        sa.Column("other_id", ID, nullable=False),
        sa.Column("relation", sa.String(), nullable=False),
        sa.Column("run_id", ID, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_link_memo_id", "link", ["memo_id"])
    op.create_index("ix_link_other_id", "link", ["other_id"])
    op.create_index("ix_link_run_id", "link", ["run_id"])
    op.create_table(
        "memo",
        sa.Column("id", ID, nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("text", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("subject_key", sa.String(), nullable=False),
        sa.Column("frame", sa.String(), nullable=False),
        sa.Column("origin", sa.String(), nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("said_at", sa.Float(), nullable=False),
        sa.Column("said_in", ID, nullable=False),
        sa.Column("users_word", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("expires_at", sa.Float(), nullable=True),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.Column("reviewed", sa.Boolean(), nullable=False),
        sa.Column("run_id", ID, nullable=True),
        sa.Column("ended", sa.String(), nullable=True),
        sa.Column("ended_run_id", ID, nullable=True),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("successor_id", ID, nullable=True),
        sa.Column("retired_at", sa.Float(), nullable=True),
        sa.Column("reason", sa.String(), nullable=True),
        sa.Column("revision", ID, nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_memo_ended_run_id", "memo", ["ended_run_id"])
    op.create_index("ix_memo_run_id", "memo", ["run_id"])
    op.create_index("ix_memo_successor_id", "memo", ["successor_id"])
    op.create_index("memo_listing", "memo", ["space", "kind", "status", "said_at"])
    op.create_index("memo_revision", "memo", ["space", "revision"])
    op.create_index("memo_subject", "memo", ["space", "kind", "subject_key"])
    op.create_index("memo_unreviewed", "memo", ["space", "reviewed"])
    op.create_table(
        "message",
        sa.Column("id", ID, nullable=False),
        sa.Column("space", sa.Text(), server_default="default", nullable=True),
        sa.Column("chat", sa.Text(), server_default="main", nullable=True),
        sa.Column("role", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("content", sa.Text(), nullable=True),
        sa.Column("external_id", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Text(), nullable=True),
        sa.Column("fact_processed", sa.Boolean(), server_default=sa.false(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "message_change",
        sa.Column("id", ID, nullable=False),
        sa.Column("message_id", ID, nullable=False),
        sa.Column("cleared", sa.Boolean(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_message_change_message_id", "message_change", ["message_id"])
    op.create_table(
        "run",
        sa.Column("id", ID, nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("nightly", sa.Boolean(), nullable=False),
        sa.Column("changes", sa.JSON(), nullable=False),
        sa.Column("undone", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_run_space", "run", ["space"])
    op.create_table(
        "source_chat",
        sa.Column("source", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("chat", sa.String(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("source", "key"),
    )
    op.create_index("ix_source_chat_space", "source_chat", ["space"])
    op.create_table(
        "space",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("revision", ID, nullable=False),
        sa.Column("epoch", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("frame", sa.String(), nullable=False),
        sa.Column("reads", sa.JSON(), nullable=False),
        sa.Column("prompt", sa.JSON(), nullable=False),
        sa.Column("parent", sa.String(), nullable=True),
        sa.Column("recorder", sa.String(), nullable=True),
        sa.Column("consolidated_on", sa.String(), nullable=True),
        sa.Column("profile_basis", sa.String(), nullable=False),
        sa.Column("served_at", sa.Float(), nullable=False),
        sa.Column("lease_owner", sa.String(), nullable=True),
        sa.Column("lease_until", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "state",
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "token",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("spaces", sa.JSON(), nullable=False),
        sa.Column("prefix", sa.String(), nullable=True),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "turn",
        sa.Column("id", ID, autoincrement=False, nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("chat", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=True),
        sa.Column("text", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("external_id", sa.String(), nullable=True),
        sa.Column("said_at", sa.Float(), nullable=False),
        sa.Column("utc_offset", sa.Integer(), nullable=True),
        sa.Column("arrived_at", sa.Float(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("pruned", sa.Boolean(), nullable=False),
        sa.Column("revision", ID, nullable=False),
        sa.Column("work", sa.String(), nullable=False),
        sa.Column("backlog", sa.Boolean(), nullable=False),
        sa.Column("extractor", sa.String(), nullable=True),
        sa.Column("owes", sa.String(), nullable=True),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("problem", sa.String(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("turn_digest", "turn", ["space", "digest"])
    op.create_index("turn_external", "turn", ["space", "external_id", "chat"])
    op.create_index("turn_order", "turn", ["space", "chat", "said_at", "id"])
    op.create_index("turn_revision", "turn", ["space", "revision"])
    op.create_index("turn_work", "turn", ["work", "space", "chat", "backlog", "said_at", "id"])
    op.create_table(
        "usage",
        sa.Column("day", sa.String(), nullable=False),
        sa.Column("job", sa.String(), nullable=False),
        sa.Column("calls", sa.Integer(), nullable=False),
        sa.Column("prompt_tokens", ID, nullable=False),
        sa.Column("completion_tokens", ID, nullable=False),
        sa.PrimaryKeyConstraint("day", "job"),
    )
    op.create_table(
        "vectors",
        sa.Column("of", sa.String(), nullable=False),
        sa.Column("item_id", ID, nullable=False),
        sa.Column("space", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=True),
        sa.Column("data", sa.LargeBinary(), nullable=True),
        sa.Column("revision", ID, nullable=False),
        sa.PrimaryKeyConstraint("of", "item_id"),
    )
    op.create_index("vectors_revision", "vectors", ["space", "revision"])
    op.create_index("vectors_waiting", "vectors", ["model", "of", "item_id"])
