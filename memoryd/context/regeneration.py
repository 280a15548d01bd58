"""Reuse of a search result, so that a regenerated reply gets the same memories as the original.

Storing the original reply changes term statistics, which can reorder close hits. A result is therefore reused
while the only changes are the exchange itself and background extraction.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from memoryd.context.recalled import RecalledLines
from memoryd.context.selection import VisibleMessages
from memoryd.context.snapshot import SpaceSnapshot
from memoryd.core.types import MemoOrigin
from memoryd.store.database import Session
from memoryd.store.search import prompt

_MAX_CHANGED_TURNS = 100


@dataclass(frozen=True)
class CachedSearch:
    recalled: RecalledLines
    versions: dict[str, tuple[str, int]]  # the epoch and revision of each space searched

    @classmethod
    def from_hits(cls, recalled: RecalledLines, snapshots: Mapping[str, SpaceSnapshot]) -> CachedSearch:
        return cls(
            recalled, {name: (snapshot.epoch, snapshot.revision) for name, snapshot in snapshots.items()}
        )

    def is_reusable(
        self, session: Session, snapshots: Mapping[str, SpaceSnapshot], visible_messages: VisibleMessages
    ) -> bool:
        epochs = {name: epoch for name, (epoch, _) in self.versions.items()}
        if epochs != {name: snapshot.epoch for name, snapshot in snapshots.items()}:
            return False
        message_ids = {hit.id for hit in self.recalled.hits if hit.kind == "message"}
        # An excerpt may quote the message before it.
        message_ids.update(filter(None, (line.turn_hit.previous_id for line in self.recalled.lines)))
        memo_ids = {hit.id for hit in self.recalled.hits if hit.kind != "message"}
        has_changed_turns = False
        for name, (_, revision) in self.versions.items():
            turns = prompt.list_changed_turns(session, name, revision, _MAX_CHANGED_TURNS)
            if len(turns) == _MAX_CHANGED_TURNS or any(
                turn_id in message_ids or (text and not visible_messages.contains_turn(turn_id, text))
                for turn_id, text in turns
            ):
                return False
            memos = prompt.list_changed_memos(session, name, revision)
            if any(
                memo.id in memo_ids or memo.origin in (MemoOrigin.USER, MemoOrigin.AGENT) for memo in memos
            ):
                return False
            has_changed_turns |= bool(turns)
        return has_changed_turns
