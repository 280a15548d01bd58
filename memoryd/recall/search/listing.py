"""Listings: all memories of a period, or all that match a topic, instead of the best few."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.core.dates.ranges import Period
from memoryd.core.types import MemoKind, Role
from memoryd.recall.index.space_index import FACT, MESSAGE_KIND, NO_SLOT, ROLES, ItemFlag, SpaceIndex
from memoryd.recall.search import candidates
from memoryd.recall.search.hits import Hit, load_hits, load_memo_hits, load_message_hits
from memoryd.recall.search.rank import Ranking
from memoryd.store.database import Database

MAX_LISTED_ITEMS = 60
_MAX_SUMMARIES = 6
_MIN_SOURCE_FRACTION = 0.8  # of a summary's messages that must be in the period
_MAX_COUNTED_TERMS = 8
_MIN_REPLY_TERMS = 4  # a shorter reply is an acknowledgement
_USER = ROLES.index(Role.USER)


@dataclass(frozen=True)
class Listing:
    hits: list[Hit] = field(default_factory=list)  # by priority, highest first
    is_truncated: bool = False


def find_previous_turn_id(
    index: SpaceIndex, chat_hash: int | None, now: float, excluded_ids: Collection[int]
) -> int | None:
    """Return the id of the last message up to `now`: preferring one in the chat with `chat_hash`."""
    with index.lock:
        if not (messages := candidates.get_searchable_items(index, ["message"])):
            return None
        times = index.get_cached("times", index.items["said_at"].copy)
        mask = messages.mask & (times <= now)
        excluded_slots = index.slots["turn"].get_slots(list(excluded_ids))
        mask[excluded_slots[excluded_slots != NO_SLOT]] = False
        if chat_hash is not None and (in_chat := mask & (index.items["chat"] == chat_hash)).any():
            mask = in_chat
        eligible_times = np.where(mask, times, -np.inf)
        return int(index.items["id"][eligible_times.argmax()]) if mask.any() else None


def list_period(db: Database, indexes: Sequence[SpaceIndex], period: Period) -> Listing:
    """Return a few summaries of `period`, then its messages, with each session's most informative first."""
    summaries, prioritized_ids = list[Hit](), list[tuple[tuple[float, ...], int]]()
    for index in indexes:
        summaries += _list_summaries(db, index, period)
        prioritized_ids += _prioritize_messages(_get_items(index, "message", period))
    ids = [message_id for _, message_id in sorted(prioritized_ids)[:MAX_LISTED_ITEMS]]
    messages = load_message_hits(db, ids)
    space_names = {index.space for index in indexes}
    hits = [*summaries, *(messages[message_id] for message_id in ids if message_id in messages)]
    return Listing([hit for hit in hits if hit.space in space_names], len(prioritized_ids) > len(ids))


def _get_items(index: SpaceIndex, kind: str, period: Period) -> NDArray[Any]:
    with index.lock:
        searchable = candidates.get_searchable_items(index, [kind], period=period)
        return index.items.take(searchable.slots) if searchable else index.items[:0]


def _list_summaries(db: Database, index: SpaceIndex, period: Period) -> list[Hit]:
    """Return up to `_MAX_SUMMARIES` summaries, evenly spread over `period`, that cover little else."""
    items = np.sort(_get_items(index, MemoKind.SUMMARY, period), order="said_at")
    summaries = []
    for hit in load_memo_hits(db, items["id"][:: len(items) // (_MAX_SUMMARIES + 1) + 1].tolist()).values():
        with index.lock:
            slots = index.slots["turn"].get_slots(hit.turn_ids)
            times = index.items["said_at"][slots[slots != NO_SLOT]]
        if np.count_nonzero(times >= period.start) >= _MIN_SOURCE_FRACTION * len(times):
            summaries.append(hit)
    return summaries


def _prioritize_messages(items: NDArray[Any]) -> list[tuple[tuple[float, ...], int]]:
    """Return a sort key and the id of each of the best `items`.

    The user's messages come first, and sessions take turns, so that a long period is covered evenly.
    """
    items = items[(items["role"] == _USER) | (items["statement_terms"] >= _MIN_REPLY_TERMS)]
    is_about_self = (items["cues"] & ItemFlag.ABOUT_SELF.value) > 0
    information = items["statement_terms"].clip(max=_MAX_COUNTED_TERMS) + 3.0 * is_about_self
    is_reply = items["role"] != _USER
    order = np.lexsort((-information, is_reply))[: MAX_LISTED_ITEMS * 30]
    counts, keyed_ids = Counter[int](), list[tuple[tuple[float, ...], int]]()
    for session, message_id, score, from_assistant in zip(
        *(column[order].tolist() for column in (items["sitting"], items["id"], information, is_reply)),
        strict=True,
    ):
        counts[session] += 1
        keyed_ids.append(((from_assistant, counts[session], -score), message_id))
    return keyed_ids


def list_matches(db: Database, ranking: Ranking, spaces: Sequence[str], threshold: float) -> Listing:
    """Return the user's statements in `ranking` whose relevance reaches `threshold`, best first.

    A matching fact is included unless one of its sources is. Equal texts are kept, since each is an occasion.
    """
    items = ranking.items
    is_statement = (items["kind"] == MESSAGE_KIND) & (items["role"] == _USER) & (items["statement_terms"] > 0)
    is_match = ranking.relevance >= threshold
    columns = np.flatnonzero((is_statement | (items["kind"] == FACT)) & is_match)
    order = np.argsort(-ranking.relevance[columns], kind="stable")
    hits = [hit for _, hit in load_hits(db, ranking, spaces, columns[order][: 2 * MAX_LISTED_ITEMS])]
    message_ids = {hit.id for hit in hits if hit.kind == "message"}
    hits = [hit for hit in hits if hit.kind == "message" or message_ids.isdisjoint(hit.turn_ids)]
    return Listing(
        hits[:MAX_LISTED_ITEMS], len(hits) > MAX_LISTED_ITEMS or len(columns) > 2 * MAX_LISTED_ITEMS
    )
