"""Ingestion of rows from the public `message` table into `turn`. memoryd's own writes use it too."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import batched
from math import inf
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import col, select

from memoryd.core.audience import intersect_audiences
from memoryd.core.types import DEFAULT_SPACE, ExtractionState, Role, TurnState
from memoryd.store.database import Database, LockTimeoutError, SpaceTransaction, iter_chunks
from memoryd.store.erasure import tombstones
from memoryd.store.memos import audiences, memos
from memoryd.store.messages import turns
from memoryd.store.messages.naive_times import NaiveTimeRule
from memoryd.store.messages.rows import (
    MESSAGE_COLUMNS,
    ParsedRow,
    decode_value,
    fetch_raw_rows,
    get_row_space,
    parse_row,
)
from memoryd.store.search.vectors import delete_vectors, enqueue_embeddings
from memoryd.store.tables import MessageChange, MessageRow, Turn, get_table

_BATCH_SIZE = 500
_BACKLOG_AGE_SECONDS = 86_400
_messages, _changes, _turns = get_table(MessageRow), get_table(MessageChange), get_table(Turn)
_QUEUE_STATUS_SQL = (
    "SELECT (SELECT min(id) FROM message_change), (SELECT max(id) FROM turn), "
    "EXISTS (SELECT 1 FROM vectors WHERE model IS NULL)"
)


class QueueStatus(NamedTuple):
    has_pending_rows: bool  # `message_change` is not empty
    newest_turn_id: int
    has_pending_vectors: bool


def get_queue_status(db: Database) -> QueueStatus:
    """Return the state of the ingestion and embedding queues.

    It is polled constantly, so it is one raw query.
    """
    [(first_change_id, newest_turn_id, has_pending_vectors)] = db.execute_raw(_QUEUE_STATUS_SQL)
    return QueueStatus(first_change_id is not None, newest_turn_id or 0, bool(has_pending_vectors))


def ingest_next_batch(db: Database, wait_for_lock: bool = True) -> int:
    """Ingest one batch from `message_change` and return its row count.

    If `wait_for_lock` is False, skip spaces that are locked on PostgreSQL, so that they do not block other
    spaces.
    """
    change_query = sa.select(_changes.c.id, _changes.c.message_id)
    last_change_id = 0
    locked_spaces = set[str | None]()
    while True:
        with db.read() as session:
            batch_query = (
                change_query.where(_changes.c.id > last_change_id).order_by(_changes.c.id).limit(_BATCH_SIZE)
            )
            if not (changes := session.connection().execute(batch_query).all()):
                return 0
            ids, last_change_id = {change.message_id for change in changes}, changes[-1].id
            spaces = {row["id"]: get_row_space(row) for row in fetch_raw_rows(session, ids, "space")}
            spaces.update(session.exec(select(Turn.id, Turn.space).where(col(Turn.id).in_(ids))).all())
        by_space = defaultdict(list)
        for message_id in ids:
            by_space[spaces.get(message_id)].append(message_id)
        row_count = 0
        for space, message_ids in by_space.items():
            if space not in locked_spaces and _try_ingest_space(db, space, message_ids, wait_for_lock):
                row_count += len(message_ids)
            else:
                locked_spaces.add(space)
        if row_count:
            return row_count


def ingest_all_changes(db: Database) -> None:
    while ingest_next_batch(db):
        pass


def _try_ingest_space(db: Database, space: str | None, message_ids: list[int], wait_for_lock: bool) -> bool:
    """Ingest `message_ids` in one transaction; return False on a lock timeout.

    `space` is None for rows inserted and deleted between polls; only their queue entries are removed.
    """
    with suppress(LockTimeoutError), db.transaction(wait_for_lock) as session:
        if space is None:
            is_deleted = ~sa.exists().where(_messages.c.id == _changes.c.message_id)
            session.connection().execute(
                sa.delete(_changes).where(_changes.c.message_id.in_(message_ids), is_deleted)
            )
        else:
            ingest_rows(SpaceTransaction.begin(session, space), message_ids)
        return True
    return False


def ingest_queued_rows(tx: SpaceTransaction, ids: Collection[int]) -> None:
    """Ingest those of `ids` that external programs have changed since the last poll."""
    queued_query = sa.select(_changes.c.message_id).where(_changes.c.message_id.in_(ids))
    if queued_ids := set(tx.execute(queued_query).scalars()):
        ingest_rows(tx, queued_ids)


def ingest_pending_deletes(tx: SpaceTransaction, ids: Collection[int]) -> None:
    """Ingest all queued deletions in the space if one of `ids` is among them.

    Call it before reinserting `ids`; otherwise the rows that were pruned with them would be treated as
    retracted.
    """
    deleted_query = sa.select(_changes.c.message_id).where(
        ~sa.exists().where(_messages.c.id == _changes.c.message_id)
    )
    if tx.execute(deleted_query.where(_changes.c.message_id.in_(ids))).first():
        space_query = deleted_query.join(_turns, _turns.c.id == _changes.c.message_id).where(
            _turns.c.space == tx.space
        )
        for batch in batched(tx.execute(space_query).scalars().all(), _BATCH_SIZE):
            ingest_rows(tx, batch)


def ingest_rows(tx: SpaceTransaction, ids: Collection[int], is_backfill: bool = False) -> None:
    """Update the turns of `tx.space` to match the `message` rows with `ids`. Idempotent."""
    changes = tx.execute(
        sa.select(_changes).where(_changes.c.message_id.in_(ids)).order_by(_changes.c.id.desc())
    ).all()
    changed_at = {change.message_id: change.at for change in changes}
    cleared_ids = {change.message_id for change in changes if change.cleared}
    stored_turns = turns.load_turns(tx.session, ids)
    rows = fetch_raw_rows(tx.session, ids, *MESSAGE_COLUMNS)
    time_rule = NaiveTimeRule.load_rule(tx.session)
    parsed_rows = {
        row["id"]: parse_row(row, stored_turns.get(row["id"]), changed_at.get(row["id"], tx.now), time_rule)
        for row in rows
    }
    contents = {row["id"]: decode_value(row["content"]) or "" for row in rows}
    # A row whose space changed after the caller read it stays queued for the next batch.
    other_space_ids = {
        i
        for i, parsed_row in parsed_rows.items()
        if i not in stored_turns and parsed_row["space"] != tx.space
    }
    other_space_ids |= {turn.id for turn in stored_turns.values() if turn.space != tx.space}
    _apply_deletions(
        tx, [turn for i, turn in stored_turns.items() if i not in parsed_rows and i not in other_space_ids]
    )
    by_space = defaultdict(list)
    for message_id in sorted(parsed_rows.keys() - other_space_ids):
        by_space[parsed_rows[message_id]["space"]].append(parsed_rows[message_id])
    for space, space_rows in by_space.items():
        target = (
            tx if space == tx.space else _move_turns_to_space(tx, [row["id"] for row in space_rows], space)
        )
        _erase_tombstoned_rows(target, space_rows, contents)
        _update_turns(
            target,
            [(stored_turns[row["id"]], row) for row in space_rows if row["id"] in stored_turns],
            cleared_ids,
            is_backfill,
        )
        _insert_turns(target, [row for row in space_rows if row["id"] not in stored_turns], is_backfill)
    for chunk in iter_chunks(change.id for change in changes if change.message_id not in other_space_ids):
        tx.execute(sa.delete(_changes).where(_changes.c.id.in_(chunk)))


def _move_turns_to_space(tx: SpaceTransaction, ids: list[int], space: str) -> SpaceTransaction:
    """Move the turns with `ids` and all others queued for `space`.

    They move at once, because a batched move would break links.
    """
    row_space = sa.func.coalesce(sa.func.nullif(_messages.c.space, ""), DEFAULT_SPACE)
    moved_ids_query = sa.select(_messages.c.id).where(
        _messages.c.id.in_(sa.select(_changes.c.message_id)), row_space == space
    )
    candidates = turns.load_turns(tx.session, {*ids, *tx.execute(moved_ids_query).scalars()}).values()
    turns_to_move = {turn.id: turn for turn in candidates if turn.space == tx.space}
    for chat in {turn.chat for turn in turns_to_move.values()}:
        remaining_turns = [
            turn for turn in turns.list_chat_turns(tx.session, tx.space, chat) if turn.id not in turns_to_move
        ]
        if all(turn.pruned for turn in remaining_turns):  # the whole chat moves, with its pruned turns
            turns_to_move |= {turn.id: turn for turn in remaining_turns}
    return turns.move_turns(tx, list(turns_to_move.values()), space)


def _erase_tombstoned_rows(
    tx: SpaceTransaction, parsed_rows: list[ParsedRow], contents: dict[int, str]
) -> None:
    keys = [
        tombstones.TombstoneKey(
            row["text"], row["said_at"], row["external_id"], contents[row["id"]] if row["text"] else ""
        )
        for row in parsed_rows
    ]
    for index in tombstones.find_forgotten_indexes(tx.session, tx.space, keys):
        parsed_rows[index] |= {
            "text": "",
            "digest": "",
            "name": None,
            "audience": None,
            "state": TurnState.ERASED,
            "work": ExtractionState.DONE,
        }
        tx.execute(sa.delete(_messages).where(_messages.c.id == parsed_rows[index]["id"]))


def _mark_copies(tx: SpaceTransaction, parsed_rows: list[ParsedRow]) -> list[int]:
    """Mark as a copy each of `parsed_rows` whose text and time match a live turn in another chat (a branch).

    A row that matches a pruned turn is a copy too: some programs save a chat by rewriting it. Return the ids
    of those pruned turns.
    """
    live_rows = [parsed_row for parsed_row in parsed_rows if parsed_row["state"] == TurnState.LIVE]
    if not live_rows:
        return []
    times = [parsed_row["said_at"] for parsed_row in live_rows]
    query = sa.select(*_turns.c["id", "digest", "said_at", "chat", "state", "pruned", "role"]).where(
        _turns.c.space == tx.space,
        _turns.c.digest.in_({parsed_row["digest"] for parsed_row in live_rows}),
        _turns.c.said_at.between(min(times), max(times)),
        _turns.c.id.not_in([parsed_row["id"] for parsed_row in live_rows]),
    )
    duplicates = tx.execute(query).all()
    first_chat = {
        (duplicate.digest, duplicate.said_at): duplicate.chat
        for duplicate in duplicates
        if duplicate.state == TurnState.LIVE
    }
    pruned_ids = {
        (duplicate.digest, duplicate.said_at, duplicate.chat, duplicate.role): duplicate.id
        for duplicate in duplicates
        if duplicate.pruned
    }
    replaced_ids = []
    for parsed_row in live_rows:
        message_key = (parsed_row["digest"], parsed_row["said_at"])
        old_id = pruned_ids.pop((*message_key, parsed_row["chat"], parsed_row["role"]), None)
        replaced_ids += [] if old_id is None else [old_id]
        if first_chat.setdefault(message_key, parsed_row["chat"]) != parsed_row["chat"] or old_id is not None:
            parsed_row |= {"state": TurnState.COPY, "work": ExtractionState.DONE}
    return replaced_ids


def _insert_turns(tx: SpaceTransaction, parsed_rows: list[ParsedRow], is_backfill: bool) -> None:
    if not parsed_rows:
        return
    replaced_ids = _mark_copies(tx, parsed_rows)
    for parsed_row in parsed_rows:
        is_backlog = is_backfill or parsed_row["said_at"] < tx.now - _BACKLOG_AGE_SECONDS
        parsed_row |= {"revision": tx.revision, "arrived_at": tx.now, "backlog": is_backlog}
        if is_backfill and parsed_row["work"] == ExtractionState.PENDING:
            parsed_row["work"] = ExtractionState.HELD
    tx.execute(sa.insert(_turns), parsed_rows)
    enqueue_embeddings(tx, "turn", (row["id"] for row in parsed_rows if row["state"] == TurnState.LIVE))
    turns.set_processed(tx, (row["id"] for row in parsed_rows if row["work"] == ExtractionState.DONE), True)
    # The copies inherit the memos of the turns that they replace.
    turns.retract_turns(tx, list(turns.load_turns(tx.session, replaced_ids).values()))


def _is_edited(turn: Turn, parsed_row: ParsedRow) -> bool:
    return (
        turn.state not in turns.VISIBLE_STATES
        or (turn.digest, turn.role, turn.said_at)
        != (parsed_row["digest"], parsed_row["role"], parsed_row["said_at"])
        # Renaming a character affects no memo. Renaming a user changes the subject of their facts.
        or (turn.role == Role.USER and turn.name != parsed_row["name"])
    )


def _update_audiences(tx: SpaceTransaction, pairs: list[tuple[Turn, ParsedRow]]) -> None:
    """Apply each changed audience to the turn and its memos. This needs no new extraction."""
    changed_ids = []
    for turn, parsed_row in pairs:
        if parsed_row["text"] and turn.audience != parsed_row["audience"]:
            turn.audience, turn.revision = parsed_row["audience"], tx.revision
            if turn.narrowed_audience:
                turn.narrowed_audience = intersect_audiences([turn.audience, turn.narrowed_audience])
            changed_ids.append(turn.id)
    audiences.update_audiences(tx, memos.find_citing_memos(tx.session, changed_ids))


def _update_turns(
    tx: SpaceTransaction, pairs: list[tuple[Turn, ParsedRow]], cleared_ids: set[int], is_backfill: bool
) -> None:
    _update_audiences(tx, pairs)
    edited = []
    for turn, parsed_row in pairs:
        turn.pruned = False
        if _is_edited(turn, parsed_row):
            edited.append((turn, parsed_row))
            continue
        if turn.work == ExtractionState.DONE and parsed_row["work"] == ExtractionState.PENDING:
            if turn.id in cleared_ids:
                turns.requeue_turns(tx, [turn])
            else:  # the row was rewritten unchanged
                turns.set_processed(tx, [turn.id], True)
        labels = (parsed_row["chat"], parsed_row["name"], parsed_row["external_id"])
        if (turn.chat, turn.name, turn.external_id) != labels:
            turn.chat, turn.name, turn.external_id = labels
            turn.revision = tx.revision
    if not edited:
        return
    turns.withdraw_derived_memos(tx, [turn for turn, _ in edited], "its source message was edited")
    replaced_ids = _mark_copies(tx, [parsed_row for _, parsed_row in edited])
    for turn, parsed_row in edited:
        if parsed_row["state"] == TurnState.LIVE:
            is_held = turn.work == ExtractionState.HELD or (
                is_backfill and turn.state not in turns.VISIBLE_STATES
            )
            parsed_row["work"] = ExtractionState.HELD if is_held else ExtractionState.PENDING
        turn.sqlmodel_update(
            parsed_row | {"revision": tx.revision, "arrived_at": tx.now, "attempts": 0, "owes": None}
        )
    delete_vectors(tx, "turn", (turn.id for turn, _ in edited))
    enqueue_embeddings(tx, "turn", (turn.id for turn, _ in edited if turn.state == TurnState.LIVE))
    for processed in (True, False):
        turns.set_processed(
            tx, (t.id for t, _ in edited if (t.work == ExtractionState.DONE) == processed), processed
        )
    turns.retract_turns(tx, list(turns.load_turns(tx.session, replaced_ids).values()))


def _apply_deletions(tx: SpaceTransaction, deleted_turns: list[Turn]) -> None:
    """Retract each of `deleted_turns` that follows a surviving row in its chat.

    Mark the others as pruned.
    """
    by_chat = defaultdict(list)
    for turn in deleted_turns:
        if turn.state not in turns.VISIBLE_STATES:
            turns.clear_text(
                tx, [turn], TurnState.ERASED if turn.state == TurnState.ERASED else TurnState.RETRACTED
            )
        elif not turn.pruned:
            by_chat[turn.chat].append(turn)
    retracted = []
    for chat, chat_turns in by_chat.items():
        survivor_query = (
            sa.select(_turns.c.id)
            .join(_messages, _messages.c.id == _turns.c.id)
            .where(
                _turns.c.space == tx.space, _turns.c.chat == chat, _turns.c.state.in_(turns.VISIBLE_STATES)
            )
        )
        # For a swipe the backward search ends at once. For a prune, this avoids one chat scan per row.
        first_survivor_id = (
            tx.execute(survivor_query.with_only_columns(sa.func.min(_turns.c.id))).scalar()
            if chat_turns[2:]
            else -inf
        )
        for turn in chat_turns:
            earlier_query = survivor_query.where(_turns.c.id < turn.id, _turns.c.said_at <= turn.said_at)
            nearest_query = earlier_query.order_by(_turns.c.said_at.desc()).limit(1)
            if (
                first_survivor_id is not None
                and first_survivor_id < turn.id
                and tx.execute(nearest_query).first()
            ):
                retracted.append(turn)
            else:
                turn.pruned = True
    turns.retract_turns(tx, retracted)
