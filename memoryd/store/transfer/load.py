"""Import of an exported space: its records get new ids and are merged with the existing rows."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import batched, groupby
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.text import hash_text
from memoryd.core.types import (
    UNDATED_BEFORE,
    ExtractionState,
    MemoKind,
    MemoOrigin,
    RetirementReason,
    TurnState,
)
from memoryd.store import end_users
from memoryd.store.database import SpaceTransaction, build_upsert
from memoryd.store.erasure import chat_names, erase, texts
from memoryd.store.memos import memos, runs, sharing
from memoryd.store.messages import window
from memoryd.store.search.vectors import enqueue_embeddings
from memoryd.store.system import spaces, state
from memoryd.store.tables import (
    ForgetMark,
    Link,
    Memo,
    MessageChange,
    MessageRow,
    Run,
    SourceChat,
    Turn,
    get_table,
)
from memoryd.store.transfer import export_records

_CLEARED_STATES = (TurnState.RETRACTED, TurnState.ERASED)


def import_state(session: Session, exported_state: dict[str, Any]) -> None:
    clock, sources = state.UNDATED_CLOCK, state.WATCHED_SOURCES
    for key, value in exported_state.items():
        if key == clock.prefix and isinstance(value, float | int):
            clock.set_value(session, "", max(clock.get_value(session) or 0, value))
        elif (source := key.removeprefix(sources.prefix)) != key and sources.get_value(
            session, source
        ) is None:
            sources.set_value(session, source, value)


def _get_identity_key(memo: Memo | export_records.MemoRecord) -> Hashable:
    """Return the key that identifies `memo` across exports.

    It omits a lore entry's `said_at`, which changes.
    """
    return memo.kind, memo.created_at, memo.kind == MemoKind.LORE or memo.said_at


class _ExistingRowMatcher:
    """Matches records to existing rows by a key that edits do not change. Each row matches at most once."""

    def __init__(self, rows: Iterable[tuple[Hashable, str, int]]) -> None:
        self._by_text: dict[tuple[Hashable, str], deque[int]] = defaultdict(deque)
        self._by_key: dict[Hashable, deque[int]] = defaultdict(deque)
        self._matched_ids: set[int] = set()
        for identity_key, text, row_id in rows:
            self._by_text[identity_key, text].append(row_id)
            self._by_key[identity_key].append(row_id)

    def claim_match(self, identity_key: Hashable, text: str, allow_different_text: bool = True) -> int | None:
        """Return the id of an unmatched row with `identity_key`, preferring one with the same `text`."""
        fallback_ids = (
            self._by_key.get(identity_key) if allow_different_text else self._by_text.get((identity_key, ""))
        )
        for candidate_ids in (self._by_text.get((identity_key, text)), fallback_ids):
            while candidate_ids:
                if (row_id := candidate_ids.popleft()) not in self._matched_ids:
                    self._matched_ids.add(row_id)
                    return row_id
        return None


class SpaceLoader:
    """Imports one space.

    Existing rows take precedence, so a repeated import adds nothing and reverts no change.
    """

    def __init__(
        self, tx: SpaceTransaction, space_record: export_records.SpaceRecord, memo_ids: dict[int, int]
    ) -> None:
        """`memo_ids` maps exported ids to database ids. All spaces of one export use the same dictionary."""
        self._tx, self._space_record = tx, space_record
        self.added_counts = Counter[str]()
        # Maps from exported ids to database ids.
        self._turn_ids: dict[int, int] = {}
        self._memo_ids = memo_ids
        self._externally_linked_ids: set[int] = set()  # new memos with a link that may leave the space
        self._run_ids: dict[int, int] = {}
        self._new_turn_ids: list[int] = []
        self._new_memos: dict[int, int | None] = {}  # memo id -> its successor's exported id
        self._new_runs: dict[int, export_records.RunRecord] = {}
        self._tombstones: list[export_records.TombstoneRecord] = []
        self._forgotten_turn_ids: list[int] = []
        turn_query = select(Turn.chat, Turn.role, Turn.said_at, Turn.external_id, Turn.digest, Turn.id)  # type: ignore[call-overload]
        rows = tx.session.exec(turn_query.where(Turn.space == tx.space).order_by(Turn.id))
        self._existing_turns = _ExistingRowMatcher((tuple(row[:4]), row.digest, row.id) for row in rows)
        # An older export lists these turns under a chat name that has since been erased.
        untitled_query = turn_query.where(Turn.space == tx.space, Turn.state == TurnState.ERASED)
        rows = tx.session.exec(
            untitled_query.where(col(Turn.chat).startswith(chat_names.UNTITLED_PREFIX)).order_by(Turn.id)
        )
        self._untitled_turns = _ExistingRowMatcher((tuple(row[1:4]), "", row.id) for row in rows)
        self._initial_memos = erase.list_all_memos(tx.session, tx.space)
        self._existing_memos = _ExistingRowMatcher(
            (_get_identity_key(m), m.text, m.id) for m in self._initial_memos
        )
        self._existing_entry_ids = {
            m.subject_key: m.id for m in self._initial_memos if m.kind == MemoKind.LORE and not m.ended
        }
        erased_query = select(Turn.id).where(Turn.space == tx.space, Turn.state == TurnState.ERASED)
        self._erased_turn_ids = set(tx.session.exec(erased_query))

    def load_records(self, space_records: Iterator[export_records.ExportRecord]) -> int:
        """Import `space_records`.

        Return the number of messages and memos skipped because they were forgotten.
        """
        writers: dict[str, Any] = {
            "message": self._add_messages,
            "run": self._add_runs,
            "memo": self._add_memos,
            "link": self._add_links,
            "source": self._add_sources,
            "mark": self._tombstones.extend,
        }
        self._import_settings()
        for record_type, group in groupby(space_records, lambda record: record.type):
            for chunk in batched(group, 500):
                writers[record_type](chunk)
        self._resolve_forward_references()
        skipped_count = self._erase_tombstoned_items()
        if self._tombstones:
            rows = [
                tombstone.model_dump(exclude={"type"}) | {"space": self._tx.space}
                for tombstone in self._tombstones
            ]
            self._tx.execute(build_upsert(self._tx.session, ForgetMark).on_conflict_do_nothing(), rows)
        return skipped_count

    def _import_settings(self) -> None:
        tx, exported = self._tx, self._space_record
        if tx.revision > 1:
            current = spaces.get_space(tx.session, tx.space)
            # A prompt that was erased with the whole space is not restored.
            tx.update_space(
                prompt=current.prompt if self._erased_turn_ids else exported.prompt | current.prompt
            )
            return
        values = exported.model_dump(
            exclude={"type", "name", "fork", "profile_current", "ignore_fields", "identity"}
        )
        if tx.space != exported.name:
            # A space imported under another name has no recorder, parent or identity.
            values |= {"recorder": None, "parent": None}
        tx.update_space(**values)
        if tx.space == exported.name:
            self._tx = sharing.set_identity(tx, exported.identity)
        fork = state.ForkState(**exported.fork.model_dump()) if exported.fork else None
        state.set_fork(tx.session, tx.space, fork)
        end_users.set_ignored_fields(tx.session, tx.space, exported.ignore_fields or ())

    def _insert_rows(self, target_table: sa.Table, rows: Sequence[dict[str, Any]]) -> Sequence[int]:
        insert = sa.insert(target_table).returning(target_table.c.id, sort_by_parameter_order=True)
        return self._tx.execute(insert, rows).scalars().all() if rows else []

    def _add_messages(self, batch: list[export_records.MessageRecord]) -> None:
        tx, new_records = self._tx, []
        for record in batch:
            identity_key = (record.chat, record.role, record.said_at, record.external_id)
            # Undated messages from two installations may have the same timestamp by chance.
            is_dated = record.said_at >= UNDATED_BEFORE or not record.text
            existing_id = self._existing_turns.claim_match(
                identity_key, hash_text(record.text) if record.text else "", is_dated
            )
            if (existing_id := existing_id or self._untitled_turns.claim_match(identity_key[1:], "")) is None:
                new_records.append(record)
            else:
                self._turn_ids[record.id] = existing_id
                self._forgotten_turn_ids += (
                    [existing_id] if existing_id in self._erased_turn_ids and record.text else []
                )
        if not new_records:
            return
        rows = [
            record.model_dump(include={"chat", "role", "name", "external_id", "created_at", "audience"})
            | {
                "space": tx.space,
                "content": record.content or record.text,
                "fact_processed": record.work == ExtractionState.DONE,
            }
            for record in new_records
        ]
        ids = self._insert_rows(get_table(MessageRow), rows)
        turns = [
            self._build_turn_row(record, turn_id) for record, turn_id in zip(new_records, ids, strict=True)
        ]
        tx.execute(sa.insert(get_table(Turn)), turns)
        tx.execute(sa.delete(get_table(MessageChange)).where(get_table(MessageChange).c.message_id.in_(ids)))
        erase.delete_rows_without_ingestion(
            tx, [turn["id"] for turn in turns if turn["pruned"] or turn["state"] in _CLEARED_STATES]
        )
        enqueue_embeddings(tx, "turn", (turn["id"] for turn in turns if turn["state"] == TurnState.LIVE))
        self._turn_ids.update(zip((record.id for record in new_records), ids, strict=True))
        self._new_turn_ids += ids
        self.added_counts["message"] += sum(bool(record.text) for record in new_records)

    def _build_turn_row(self, record: export_records.MessageRecord, turn_id: int) -> dict[str, Any]:
        turn = record.model_dump(exclude={"type", "content", "created_at"})
        turn |= {"id": turn_id, "space": self._tx.space, "revision": self._tx.revision}
        turn["digest"] = hash_text(record.text) if record.text else ""
        if record.work == ExtractionState.PENDING:
            # Imported history is sent to an LLM only after the user approves a cost estimate.
            turn |= {"work": ExtractionState.HELD, "backlog": True}
        return turn

    def _add_runs(self, batch: list[export_records.RunRecord]) -> None:
        run_ids_by_time = dict(
            self._tx.session.exec(select(Run.at, Run.id).where(Run.space == self._tx.space)).all()
        )
        self._run_ids |= {
            record.id: run_ids_by_time[record.at] for record in batch if record.at in run_ids_by_time
        }
        new_records = [record for record in batch if record.at not in run_ids_by_time]
        rows = [
            record.model_dump(exclude={"type", "id"}) | {"space": self._tx.space} for record in new_records
        ]
        for record, run_id in zip(new_records, self._insert_rows(get_table(Run), rows), strict=True):
            self._run_ids[record.id], self._new_runs[run_id] = run_id, record

    def _add_memos(self, batch: list[export_records.MemoRecord]) -> None:
        tx, new_records = self._tx, []
        for record in batch:
            existing_id = self._existing_memos.claim_match(_get_identity_key(record), record.text)
            if existing_id is None and record.kind == MemoKind.LORE and record.origin != MemoOrigin.USER:
                existing_id = self._existing_entry_ids.get(memos.to_subject_key(record.subject))  # recomposed
            is_undone = record.run_id in self._run_ids and self._run_ids[record.run_id] not in self._new_runs
            if existing_id is not None:
                self._memo_ids[record.id] = existing_id
            elif not is_undone:
                new_records.append(record)
        ids = self._insert_rows(get_table(Memo), [self._build_memo_row(record) for record in new_records])
        for record, memo_id in zip(new_records, ids, strict=True):
            self._memo_ids[record.id], self._new_memos[memo_id] = memo_id, record.successor_id
        citations = (
            (self._memo_ids[record.id], self._turn_ids.get(turn_id))
            for record in new_records
            for turn_id in record.sources
        )
        memos.add_citations(tx, ((memo_id, turn_id) for memo_id, turn_id in citations if turn_id))
        unerased_records = [record for record in new_records if record.ended != RetirementReason.ERASED]
        enqueue_embeddings(
            tx,
            "memo",
            (self._memo_ids[record.id] for record in unerased_records if record.kind in memos.SEARCHED_KINDS),
        )
        self.added_counts.update(record.kind for record in unerased_records)

    def _build_memo_row(self, record: export_records.MemoRecord) -> dict[str, Any]:
        return record.model_dump(exclude={"type", "id", "sources"}) | {
            "space": self._tx.space,
            "revision": self._tx.revision,
            "subject_key": memos.to_subject_key(record.subject),
            "said_in": self._turn_ids.get(record.said_in, 0),
            "run_id": self._run_ids.get(record.run_id or 0),
            "ended_run_id": self._run_ids.get(record.ended_run_id or 0),
            "successor_id": None,
        }

    def _add_links(self, batch: list[export_records.LinkRecord]) -> None:
        rows = []
        for record in batch:
            endpoint_ids = {
                "memo_id": self._memo_ids.get(record.memo_id),
                "other_id": self._memo_ids.get(record.other_id),
            }
            new_ids = {i for i in endpoint_ids.values() if i is not None and i in self._new_memos}
            if len(new_ids) == 1:
                self._externally_linked_ids |= new_ids
            if all(endpoint_ids.values()) and new_ids:
                rows.append(
                    endpoint_ids
                    | {"relation": record.relation, "run_id": self._run_ids.get(record.run_id or 0)}
                )
        self._insert_rows(get_table(Link), rows)

    def _add_sources(self, batch: list[export_records.SourceChatRecord]) -> None:
        if self._tx.space != self._space_record.name:
            return
        for record in batch:
            data = dict(record.data)
            if record.source == window.FORKS_SOURCE:
                data = {
                    str(self._turn_ids.get(int(turn))): self._turn_ids.get(parent_id)
                    for turn, parent_id in data.items()
                }
            elif prune_state := data.get("tidied"):
                data["tidied"] = [prune_state[0], self._turn_ids.get(prune_state[1], 0)]
            row = record.model_dump(exclude={"type"}) | {"space": self._tx.space, "data": data}
            self._tx.execute(build_upsert(self._tx.session, SourceChat).values(row).on_conflict_do_nothing())

    def _resolve_forward_references(self) -> None:
        """Set the ids that refer to records later in the export."""
        tx, memo_table, run_table = self._tx, get_table(Memo), get_table(Run)
        successors = [
            {"memo": memo_id, "successor_id": self._memo_ids.get(successor)}
            for memo_id, successor in self._new_memos.items()
            if successor
        ]
        if successors:
            tx.execute(sa.update(memo_table).where(memo_table.c.id == sa.bindparam("memo")), successors)
        for run_id, record in self._new_runs.items():
            changes = [
                {
                    "action": change.action,
                    "id": self._memo_ids.get(change.id or 0),
                    "other_id": self._memo_ids.get(change.other_id or 0),
                }
                for change in record.changes
            ]
            tx.execute(sa.update(run_table).where(run_table.c.id == run_id).values(changes=changes))
        sharing.delete_invalid_links(tx, self._externally_linked_ids)
        memos.update_statuses(tx, self._new_memos if self._initial_memos else self._externally_linked_ids)
        if self._space_record.profile_current and not (self._initial_memos or self._space_record.identity):
            tx.update_space(profile_basis=runs.compute_profile_basis(tx.session, tx.space))

    def _erase_tombstoned_items(self) -> int:
        tx = self._tx
        if not tx.session.exec(select(ForgetMark.at).where(ForgetMark.space == tx.space).limit(1)).first():
            return 0
        new_turns = list(texts.stream_message_texts(tx.session, self._new_turn_ids))
        selection = erase.find_tombstoned(
            tx.session, tx.space, new_turns, memos.load_memos(tx.session, self._new_memos).values()
        )
        message_count = sum(bool(turn.text) for turn in new_turns if turn.id in selection.turns)
        selection.turns |= dict.fromkeys(self._forgotten_turn_ids, "was forgotten")
        selection.preserved_memo_ids = {memo.id for memo in self._initial_memos}
        erased_memos = erase.find_dependent_memos(tx.session, tx.space, selection)
        if not erased_memos and not selection.cues and len(selection.turns) == len(self._forgotten_turn_ids):
            return 0
        erase.erase_selection(tx, selection, add_tombstones=False)
        self.added_counts -= Counter(
            [memo.kind for memo in erased_memos if memo.id in self._new_memos] + ["message"] * message_count
        )
        return message_count + len(erased_memos)
