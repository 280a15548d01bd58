"""Conversion of a ranking to hits.

Loads their text, removes duplicates and inserts corrections before outdated messages.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from memoryd.core.audience import Audience
from memoryd.core.dates.ranges import Period
from memoryd.core.types import MemoKind, MemoStatus
from memoryd.recall.index.space_index import MESSAGE_KIND, ItemFlag
from memoryd.recall.index.vectors import IndexArray
from memoryd.recall.search.rank import Ranking
from memoryd.store.database import Database
from memoryd.store.memos import views
from memoryd.store.search import queries as store

# A fact replaces its source message unless the message scores higher by this margin.
_FACT_MARGIN = 2.5


@dataclass(slots=True)
class Hit:
    kind: str  # fact, message, lore or summary
    id: int
    text: str
    said_at: float
    turn_ids: list[int]
    sources: list[str]  # the same messages, by the caller's own ids where it gave them
    subject: str  # whom a fact is about, a lore entry's title, or a message's speaker
    role: str | None = None
    chat: str | None = None
    frame: str | None = None
    space: str = ""
    audience: Audience = None
    owner_space: str = ""  # differs from `space` for a fact that is shared through an identity
    score: float = 0.0
    cues: Sequence[str] = ()  # of a fact; never shown to a model
    utc_offset: int | None = None  # of the message, or of a memo's latest source
    reasons: Callable[[], dict[str, Any]] = field(default=dict, repr=False, compare=False)

    @property
    def explain(self) -> dict[str, Any]:
        return self.reasons()


def load_message_hits(db: Database, item_ids: list[int]) -> dict[int, Hit]:
    rows = store.fetch_live_turns(db, item_ids)
    return {
        item_id: Hit(
            "message",
            item_id,
            text,
            said_at,
            [item_id],
            [external_id or str(item_id)],
            name or "",
            role,
            chat,
            space=space,
            audience=audience,
            owner_space=space,
            utc_offset=utc_offset,
        )
        for item_id, text, said_at, utc_offset, external_id, name, role, chat, space, audience in rows
    }


def load_memo_hits(db: Database, item_ids: list[int]) -> dict[int, Hit]:
    hits, utc_offsets = {}, {}
    sources_by_memo: dict[int, dict[int, str]] = defaultdict(dict)
    for row in store.fetch_memos_with_sources(db, item_ids):
        (
            item_id,
            kind,
            text,
            said_at,
            subject,
            frame,
            status,
            successor_id,
            space,
            audience,
            data,
            turn_id,
            external_id,
            utc_offset,
            is_latest_source,
        ) = row
        if status not in (MemoStatus.WITHDRAWN, MemoStatus.ERASED):
            hits[item_id] = Hit(kind, item_id, text, said_at, [], [], subject, frame=frame, space=space)
            hits[item_id].audience, hits[item_id].owner_space = audience, space
            hits[item_id].cues = json.loads(data).get("cues", ()) if kind == MemoKind.FACT else ()
        if is_latest_source:
            utc_offsets[item_id] = utc_offset
        if turn_id is not None:
            for memo_id in (item_id, successor_id) if status == MemoStatus.MERGED else (item_id,):
                sources_by_memo[memo_id][turn_id] = external_id or str(turn_id)
    for hit in hits.values():
        hit.utc_offset = utc_offsets.get(hit.id)
        hit.turn_ids = sorted(sources_by_memo[hit.id])
        hit.sources = [sources_by_memo[hit.id][turn_id] for turn_id in hit.turn_ids]
    return hits


def _assign_space(hit: Hit, space: str) -> bool:
    """Attribute `hit`, found through `space`, to it. Return False if its chat has since moved elsewhere."""
    if (hit.kind, hit.frame) == (MemoKind.FACT, "real"):  # may be stored in any space of the identity
        hit.space = space
    return hit.space == space


def load_hits(
    db: Database, ranking: Ranking, spaces: Sequence[str], columns: IndexArray
) -> list[tuple[int, Hit]]:
    """Return the hit of each of the `columns` of `ranking` that is still in its space, with that column."""
    items = ranking.items.take(columns)
    is_message = items["kind"] == MESSAGE_KIND
    messages = load_message_hits(db, items["id"][is_message].tolist())
    memos = load_memo_hits(db, items["id"][~is_message].tolist())
    loaded = []
    for column, item_id, from_messages, score, origin in zip(
        *(columns.tolist(), items["id"].tolist(), is_message.tolist()),
        *(ranking.scores[columns].tolist(), ranking.space_indexes[columns].tolist()),
        strict=True,
    ):
        if (hit := (messages if from_messages else memos).get(item_id)) and _assign_space(
            hit, spaces[origin]
        ):
            hit.score, hit.reasons = score, partial(ranking.explain_score, column)
            loaded.append((column, hit))
    return loaded


class HitCollector:
    """Loads hits in rank order, one page at a time, until the requested count is reached."""

    def __init__(
        self,
        db: Database,
        ranking: Ranking,
        spaces: Sequence[str],
        kinds: Collection[str],
        as_of: float | None,
        period: Period | None,
    ) -> None:
        self._db, self._ranking, self._spaces = db, ranking, spaces
        self._kinds, self._as_of, self._period = kinds, as_of, period
        self._hits: list[Hit] = []
        self._seen_keys: set[tuple[str, str, str]] = set()
        self._corrected_keys: set[tuple[str, str, str]] = set()
        self._covered_turn_ids: dict[str, set[int]] = defaultdict(set)  # by kind of hit

    def collect_hits(self, order: IndexArray, k: int) -> list[Hit]:
        start, page_size = 0, k + 2 if len(self._kinds) == 1 else k * 3 // 2 + 3
        while start < len(order):
            for hit in self._load_page(order[start : start + page_size]):
                self._add_if_new(hit)
                if len(self._hits) == k:
                    return self._hits
            start, page_size = start + page_size, page_size * 2
        return self._hits

    def _load_page(self, positions: IndexArray) -> Iterator[Hit]:
        loaded = load_hits(self._db, self._ranking, self._spaces, positions)
        page, flags = [hit for _, hit in loaded], self._ranking.items["cues"]
        possibly_outdated_ids = [
            hit.id for column, hit in loaded if flags[column] & ItemFlag.RETIRED_FACT.value
        ]
        outdated_ids = store.find_turns_with_superseded_facts(self._db, possibly_outdated_ids)
        facts = {
            turn_id: hit for hit in reversed(page) if hit.kind == MemoKind.FACT for turn_id in hit.turn_ids
        }
        for hit in page:
            if hit.kind == "message":
                if hit.id in outdated_ids:
                    yield from self._iter_corrections(hit)
                if (fact := facts.get(hit.id)) and fact.score > hit.score - _FACT_MARGIN:
                    fact.score = max(fact.score, hit.score)
                    yield fact
            yield hit

    def _iter_corrections(self, outdated_hit: Hit) -> Iterator[Hit]:
        """Yield hits for the facts that supersede those of `outdated_hit`, or for their source messages."""
        if (
            deduplication_key := (outdated_hit.space, outdated_hit.subject, outdated_hit.text)
        ) in self._corrected_keys:
            return
        self._corrected_keys.add(deduplication_key)
        with self._db.read() as session:
            correcting_facts = views.list_correcting_facts(session, outdated_hit.id, self._as_of)
        for fact in correcting_facts:
            if self._period and fact.said_at not in self._period:
                continue
            if MemoKind.FACT in self._kinds:
                hit = load_memo_hits(self._db, [fact.id]).get(fact.id)
            else:
                hit = load_message_hits(self._db, [fact.said_in]).get(fact.said_in)
            if (
                hit
                and _assign_space(hit, outdated_hit.space)
                and (hit.kind, hit.id) != ("message", outdated_hit.id)
            ):
                hit.score = outdated_hit.score
                hit.reasons = partial(_explain_correction, outdated_hit)
                yield hit

    def _add_if_new(self, hit: Hit) -> None:
        deduplication_key = (hit.kind, hit.subject, hit.text)
        counterpart_kind = {"message": "fact", "fact": "message"}.get(hit.kind, "")
        if deduplication_key in self._seen_keys or not self._covered_turn_ids[counterpart_kind].isdisjoint(
            hit.turn_ids
        ):
            return
        self._seen_keys.add(deduplication_key)
        self._covered_turn_ids[hit.kind].update(hit.turn_ids)
        self._hits.append(hit)


def _explain_correction(outdated_hit: Hit) -> dict[str, Any]:
    return outdated_hit.explain | {"corrects": outdated_hit.id}
