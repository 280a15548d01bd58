"""The tables' id sequences, which a copy or a restore must never decrease."""

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.store.database import is_sqlite

_SEQUENCE_TABLES = ("message", "message_change", "memo", "link", "run", "injection")


def get_last_ids(session: Session) -> dict[str, int]:
    """Return the highest id that each table has ever allocated."""
    connection = session.connection()
    max_ids = {
        name: connection.scalar(sa.text(f"SELECT max(id) FROM {name}")) or 0 for name in _SEQUENCE_TABLES
    }
    if is_sqlite(session):
        sequence_values = {
            row.name: row.seq for row in connection.execute(sa.text("SELECT * FROM sqlite_sequence"))
        }
    else:
        sequence_query = sa.text(
            "SELECT pg_sequence_last_value(pg_get_serial_sequence(:name, 'id')::regclass)"
        )
        sequence_values = {
            name: connection.scalar(sequence_query, {"name": name}) for name in _SEQUENCE_TABLES
        }
    return {name: max(max_ids[name], sequence_values.get(name) or 0) for name in _SEQUENCE_TABLES}


def advance_sequences(session: Session, used_ids: dict[str, int]) -> None:
    """Advance each table's sequence, so that new ids are greater than those in `used_ids`."""
    current_ids = get_last_ids(session)
    for name in _SEQUENCE_TABLES:
        values = {"name": name, "last": max(current_ids[name], used_ids[name], 1)}
        if not is_sqlite(session):
            statements = ["SELECT setval(pg_get_serial_sequence(:name, 'id'), :last)"]
        else:
            statements = [
                "DELETE FROM sqlite_sequence WHERE name = :name",
                "INSERT INTO sqlite_sequence VALUES (:name, :last)",
            ]
        for statement in statements:
            session.connection().execute(sa.text(statement), values)
