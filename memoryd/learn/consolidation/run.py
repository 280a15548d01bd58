"""The state that the steps of one consolidation share: its transactions, changes and run id."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import tzinfo

from memoryd.core.config import LearnSettings
from memoryd.learn.protocol import Extractor
from memoryd.llm.client import (
    LlmCancelledError,
)
from memoryd.recall.engine import Recall
from memoryd.store.database import Database, SpaceTransaction
from memoryd.store.memos import memos, runs
from memoryd.store.tables import Memo


@dataclass(frozen=True)
class ConsolidationChange:
    action: str  # merged, superseded, linked, expired, lore, recap or profile
    id: int | None = None
    text: str = ""
    other_id: int | None = None
    other_text: str = ""


class _DryRunRollbackError(Exception):
    pass


@dataclass
class ConsolidationRun:
    """One consolidation of a space. Each step commits separately under the run's id, after its LLM call."""

    db: Database
    recall: Recall
    extractor: Extractor
    settings: LearnSettings
    zone: tzinfo
    space: str
    nightly: bool = False
    dry_run: bool = False
    stop_event: threading.Event = field(default_factory=threading.Event)
    changes: list[ConsolidationChange] = field(default_factory=list)
    _run_id: int | None = None

    def raise_if_stopping(self) -> None:
        if self.stop_event.is_set():
            raise LlmCancelledError("memoryd is stopping.")

    @contextmanager
    def begin_step(self) -> Iterator[SpaceTransaction]:
        """Open a write transaction and record its changes in the run. A dry run rolls it back."""
        change_count = len(self.changes)
        with suppress(_DryRunRollbackError), self.db.write(self.space) as tx:
            yield tx
            if self.dry_run:
                self._run_id = None
                raise _DryRunRollbackError
            if new_changes := self.changes[change_count:]:
                runs.append_changes(
                    tx,
                    self.get_or_create_run_id(tx),
                    (
                        {"action": change.action, "id": change.id, "other_id": change.other_id}
                        for change in new_changes
                    ),
                )

    def get_or_create_run_id(self, tx: SpaceTransaction) -> int:
        """Return the run's id, inserting its row on first use so that a run without changes stores none."""
        if self._run_id is None:
            self._run_id = runs.create_run(tx, self.nightly)
        return self._run_id

    def reload_if_unchanged(self, tx: SpaceTransaction, expected_memos: Sequence[Memo]) -> list[Memo] | None:
        """Reload `expected_memos` in `tx`. Return None if one changed during the LLM call."""
        current_memos = memos.load_memos(tx.session, (memo.id for memo in expected_memos))
        is_unchanged = all(
            m.id in current_memos
            and (current_memos[m.id].revision, current_memos[m.id].space) == (m.revision, m.space)
            for m in expected_memos
        )
        return [current_memos[memo.id] for memo in expected_memos] if is_unchanged else None
