"""Streaming of whole spaces as export records."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel
from sqlmodel import Session

from memoryd.core.types import TurnState
from memoryd.store import end_users
from memoryd.store.erasure import texts
from memoryd.store.memos import memos, runs
from memoryd.store.messages import rows
from memoryd.store.messages.rows import cast_to_raw
from memoryd.store.system import spaces, state
from memoryd.store.tables import ForgetMark, Link, Memo, MessageRow, Run, SourceChat, Turn, get_table
from memoryd.store.transfer import export_records

RecordFields = dict[str, Any]  # one export record, in field order and without null values


def build_header(session: Session, is_full_export: bool) -> RecordFields:
    source_states = state.WATCHED_SOURCES.get_all(session) if is_full_export else {}
    exported_state: dict[str, object] = {
        state.WATCHED_SOURCES.prefix + source: value for source, value in source_states.items()
    }
    if clock := state.UNDATED_CLOCK.get_value(session):
        exported_state[state.UNDATED_CLOCK.prefix] = clock
    return export_records.HeaderRecord(
        version=export_records.EXPORT_VERSION, exported_at=time.time(), state=exported_state
    ).model_dump()


def _make_record_builder(record_class: type[BaseModel]) -> Callable[[Iterable[Any]], RecordFields]:
    """Return a function that builds a `record_class` record from its values in field order.

    It skips validation, because rows are validated on insert.
    """
    field_names, record_type = _get_field_names(record_class), record_class.model_fields["type"].default
    return lambda values: (
        {"type": record_type}
        | {name: value for name, value in zip(field_names, values, strict=True) if value is not None}
    )


def _get_field_names(record_class: type[BaseModel]) -> list[str]:
    return [name for name in record_class.model_fields if name != "type"]


def _select_record_columns(
    record_class: type[BaseModel], source_table: sa.Table, **column_overrides: Any
) -> sa.Select[*tuple[Any, ...]]:
    columns = (
        column_overrides[name] if name in column_overrides else source_table.c[name]
        for name in _get_field_names(record_class)
    )
    return sa.select(*columns).order_by(*source_table.primary_key)


def _stream_table_records(
    session: Session,
    record_class: type[BaseModel],
    source_table: sa.Table,
    space: str,
    **column_overrides: Any,
) -> Iterator[RecordFields]:
    query = _select_record_columns(record_class, source_table, **column_overrides).where(
        source_table.c.space == space
    )
    return map(_make_record_builder(record_class), texts.stream_rows(session, query))


def stream_space_records(session: Session, space: str) -> Iterator[RecordFields]:
    """Yield all export records of `space`, in the order that an import requires."""
    settings = spaces.get_space(session, space)
    space_record = export_records.SpaceRecord.model_validate(settings)
    space_record.profile_current = settings.profile_basis == runs.compute_profile_basis(session, space)
    if fork := state.get_fork(session, space):
        space_record.fork = export_records.ExportedFork.model_validate(fork)
    space_record.ignore_fields = end_users.get_ignored_fields(session, space) or None
    yield space_record.model_dump(exclude_none=True)
    yield from _stream_message_records(session, space)
    for run in _stream_table_records(session, export_records.RunRecord, get_table(Run), space):
        yield export_records.RunRecord.model_validate(run).model_dump(exclude_none=True)
    # The literal is a placeholder that keeps `sources` at its index in the record.
    for chunk in batched(
        _stream_table_records(
            session, export_records.MemoRecord, get_table(Memo), space, sources=sa.literal(0)
        ),
        500,
    ):
        source_ids = memos.get_cited_turn_ids(session, (memo["id"] for memo in chunk))
        yield from (memo | {"sources": source_ids[memo["id"]]} for memo in chunk)
    links, memo_table = get_table(Link), get_table(Memo)
    # A link between two spaces of an identity is listed in both, and imported with the second.
    memo_ids = sa.select(memo_table.c.id).where(memo_table.c.space == space)
    link_query = _select_record_columns(export_records.LinkRecord, links).where(
        links.c.memo_id.in_(memo_ids) | links.c.other_id.in_(memo_ids)
    )
    yield from map(
        _make_record_builder(export_records.LinkRecord),
        texts.stream_rows(session, link_query),
    )
    yield from _stream_table_records(session, export_records.SourceChatRecord, get_table(SourceChat), space)
    yield from _stream_table_records(session, export_records.TombstoneRecord, get_table(ForgetMark), space)


def _stream_message_records(session: Session, space: str) -> Iterator[RecordFields]:
    turn_table, message_table = get_table(Turn), get_table(MessageRow)
    message_columns = {
        "content": texts.select_differing_content(session),
        "created_at": cast_to_raw(session, message_table.c.created_at),
    }
    join_condition = (message_table.c.id == turn_table.c.id) & (turn_table.c.state != TurnState.ERASED)
    query = _select_record_columns(export_records.MessageRecord, turn_table, **message_columns).select_from(
        turn_table.outerjoin(message_table, join_condition)
    )
    for record in map(
        _make_record_builder(export_records.MessageRecord),
        texts.stream_rows(session, query.where(turn_table.c.space == space)),
    ):
        for name in message_columns:
            if name in record:
                record[name] = rows.decode_value(record[name])
                if record[name] is None:
                    del record[name]
        yield record
