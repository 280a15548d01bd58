"""Parsing and validation of rows of the public `message` table."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Final, NotRequired, TypedDict

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.core import limits
from memoryd.core.audience import Audience, encode_message_audience, parse_audience
from memoryd.core.dates.ranges import get_speaker_zone
from memoryd.core.errors import InvalidInputError
from memoryd.core.legacy_text import find_stored_text
from memoryd.core.parsing import parse_role, parse_time
from memoryd.core.text import hash_text, sanitize_text, strip_reasoning_and_memory
from memoryd.core.types import DEFAULT_CHAT, DEFAULT_SPACE, ExtractionState, Role, TurnState
from memoryd.store.database import is_sqlite
from memoryd.store.messages.naive_times import NaiveTimeRule
from memoryd.store.tables import MessageRow, Turn, get_table

_LABEL_COLUMNS: Final = ("space", "chat", "name", "external_id")
_MINUTE = timedelta(minutes=1)
_messages = get_table(MessageRow)
MESSAGE_COLUMNS = [column.name for column in _messages.c if column.name != "id"]


class ParsedRow(TypedDict):
    """The column values of a turn, as a dictionary for bulk inserts."""

    id: int
    space: str
    chat: str
    name: str | None
    external_id: str | None
    audience: Audience
    role: Role
    text: str
    digest: str
    said_at: float
    utc_offset: int | None
    state: TurnState
    work: ExtractionState
    problem: str | None
    # Set when the turn is stored.
    revision: NotRequired[int]
    arrived_at: NotRequired[float]
    backlog: NotRequired[bool]


def cast_to_raw(session: Session, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Select `column` undecoded, for `decode_value`, because SQLite allows any bytes in any column."""
    return sa.cast(column, sa.LargeBinary if is_sqlite(session) else sa.Text)


def fetch_raw_rows(session: Session, ids: Collection[int], *column_names: str) -> Sequence[sa.RowMapping]:
    """Fetch `column_names` of the rows with `ids` undecoded."""
    columns = (cast_to_raw(session, _messages.c[name]).label(name) for name in column_names)
    return (
        session.connection()
        .execute(sa.select(_messages.c.id, *columns).where(_messages.c.id.in_(ids)))
        .mappings()
        .all()
    )


def decode_value(value: bytes | str | None) -> str | None:
    return (
        sanitize_text(value.decode(errors="replace") if isinstance(value, bytes) else value)
        if value
        else None
    )


def get_row_space(row: sa.RowMapping) -> str:
    return limits.truncate_name(decode_value(row["space"]) or DEFAULT_SPACE)


def parse_row(
    row: sa.RowMapping, stored_turn: Turn | None, changed_at: float, time_rule: NaiveTimeRule
) -> ParsedRow:
    """Convert `row` to the column values of a turn.

    An invalid row gets the state `unreadable` and a `problem`.

    A row without a time keeps that of `stored_turn`, or else gets `changed_at`.
    """
    parsed_row: ParsedRow = {
        "id": row["id"],
        "space": decode_value(row["space"]) or DEFAULT_SPACE,
        "chat": decode_value(row["chat"]) or DEFAULT_CHAT,
        "name": decode_value(row["name"]),
        "external_id": decode_value(row["external_id"]),
        "audience": None,
        "role": Role.SYSTEM,
        "text": "",
        "digest": "",
        "said_at": stored_turn.said_at if stored_turn else changed_at,
        "utc_offset": stored_turn.utc_offset if stored_turn else None,
        "state": TurnState.IGNORED,
        "work": ExtractionState.DONE,
        "problem": None,
    }
    try:
        is_truncated = False
        for column in _LABEL_COLUMNS:
            if (label := parsed_row[column]) and (truncated_label := limits.truncate_name(label)) != label:
                parsed_row[column], is_truncated = truncated_label, True
        if is_truncated:
            raise InvalidInputError(f"its space, chat, name or external_id is over {limits.NAME_LIMIT_TEXT}")
        parsed_row["role"] = parse_role(decode_value(row["role"]))
        parsed_row["audience"] = encode_message_audience(
            parse_audience(decode_value(row["audience"])), parsed_row["role"], parsed_row["name"]
        )
        if created_at := _parse_created_at(decode_value(row["created_at"]), stored_turn, time_rule):
            offset = created_at.utcoffset()
            parsed_row |= {
                "said_at": created_at.timestamp(),
                "utc_offset": offset // _MINUTE if offset else None,
            }
        if parsed_row["role"] not in (Role.SYSTEM, Role.TOOL) and (
            text := _parse_content(row["content"], parsed_row["role"], stored_turn)
        ):
            is_processed = (decode_value(row["fact_processed"]) or "").lower() in ("1", "t", "true")
            parsed_row |= {
                "text": text,
                "digest": hash_text(text),
                "state": TurnState.LIVE,
                "work": ExtractionState.DONE if is_processed else ExtractionState.PENDING,
            }
    except InvalidInputError as error:
        parsed_row |= {"state": TurnState.UNREADABLE, "work": ExtractionState.FAILED, "problem": str(error)}
    return parsed_row


def _parse_created_at(
    value: str | None, stored_turn: Turn | None, time_rule: NaiveTimeRule
) -> datetime | None:
    """Parse `value`. An unchanged one keeps the time of `stored_turn`, even in another configured zone."""
    if stored_turn:
        created_at = parse_time(value, get_speaker_zone(stored_turn.utc_offset, UTC))
        if created_at and created_at.timestamp() == stored_turn.said_at:
            return created_at
    return time_rule.parse_time(value)


def _parse_content(content: bytes | str | None, role: Role, stored_turn: Turn | None) -> str:
    try:
        text = content.decode() if isinstance(content, bytes) else content or ""
    except UnicodeDecodeError:
        raise InvalidInputError("its content is not valid UTF-8") from None
    if len(text) > limits.MESSAGE_CHARS:
        raise InvalidInputError(f"its content is over the limit of {limits.MESSAGE_CHARS:,} characters")
    text = sanitize_text(text)
    return find_stored_text(
        strip_reasoning_and_memory(text, role), text, [stored_turn.digest] if stored_turn else []
    )
