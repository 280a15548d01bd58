"""Preselection of the index items for which all ranking signals are computed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.core.dates.ranges import Period
from memoryd.core.types import Role
from memoryd.recall.index.postings import TermMatches
from memoryd.recall.index.space_index import KINDS, MESSAGE_KIND, NO_SLOT, ROLES, SpaceIndex, get_vector_rows
from memoryd.recall.index.vectors import FloatArray, IndexArray, find_smallest_indexes

MAX_FULL_SCORING_ITEMS = 400
SEED_COUNT = 40  # per ranking, before neighboring messages are added
_SCANNED_PER_SEED = 12
_MAX_PERIOD_CANDIDATES = 100
_MAX_EXACT_SEARCH_ITEMS = 2000
_SAMPLE_STRIDE = 32


@dataclass(frozen=True)
class SearchableItems:
    """The index items that pass a search's kind and time filters."""

    mask: NDArray[np.bool_]
    slots: IndexArray
    message_count: int


def get_searchable_items(
    index: SpaceIndex, kinds: Collection[str], as_of: float | None = None, period: Period | None = None
) -> SearchableItems | None:
    def filter_items() -> SearchableItems | None:
        items = index.items
        mask = np.array([kind in kinds for kind in KINDS])[items["kind"]]
        if as_of is None:
            mask &= items["until"] == np.inf
        else:
            mask &= (items["said_at"] <= as_of) & (items["until"] > as_of)
        if period:
            mask &= (items["said_at"] >= period.start) & (items["said_at"] < period.end)
        message_count = int(np.count_nonzero(mask & (items["kind"] == MESSAGE_KIND)))
        return SearchableItems(mask, np.flatnonzero(mask), message_count) if mask.any() else None

    return (
        index.get_cached(frozenset(kinds), filter_items) if as_of is None and not period else filter_items()
    )


def find_top_indexes(scores: NDArray[Any], count: int) -> IndexArray:
    """Return the indexes of the `count` highest `scores`, unordered."""
    return np.argpartition(scores, -count)[-count:] if len(scores) > count else np.arange(len(scores))


class VectorScan:
    """Finds the rows of `index` that are closest to `probe`. All groups share one scan of the sign bits."""

    def __init__(self, index: SpaceIndex, query_vector: FloatArray) -> None:
        self._index, self._probe = index, query_vector

    @cached_property
    def _distances(self) -> NDArray[np.uint32]:
        return self._index.vectors.compute_sign_distances(self._probe)

    def find_nearest(
        self, searchable: SearchableItems, count: int, first_rows_only: bool = False
    ) -> tuple[IndexArray, FloatArray]:
        """Return the slots and products of the `count` closest vector rows in `searchable`.

        `first_rows_only` ignores all but the first row of each item, which excludes the cues of facts.
        """
        vectors = self._index.vectors
        if len(searchable.slots) <= _MAX_EXACT_SEARCH_ITEMS:
            rows = get_vector_rows(self._index.items.take(searchable.slots))
        else:
            rows = find_smallest_indexes(
                self._distances, count * _SCANNED_PER_SEED * len(searchable.mask) // len(searchable.slots)
            )
            rows = rows[searchable.mask[vectors.item_slots[rows]]]
        if first_rows_only:
            rows = rows[rows == self._index.items["first_row"][vectors.item_slots[rows]]]
        products = vectors.compute_dot_products(self._probe[None], rows)[0]
        top = find_top_indexes(products, count)
        return vectors.item_slots[rows[top]].astype(np.intp), products[top]


def split_for_turn(
    index: SpaceIndex, searchable: SearchableItems, seed_count: int
) -> list[tuple[SearchableItems, int]]:
    """Split `group` into memos, the user's statements and other messages, each with its own seed count."""

    def split_group() -> list[SearchableItems]:
        items = index.items
        is_message = items["kind"] == MESSAGE_KIND
        is_statement = is_message & (items["role"] == ROLES.index(Role.USER)) & (items["statement_terms"] > 0)
        masks = (searchable.mask & mask for mask in (~is_message, is_statement, is_message & ~is_statement))
        return [SearchableItems(mask, np.flatnonzero(mask), 0) for mask in masks]

    seed_counts = (seed_count, seed_count * 2, seed_count // 2)
    return list(zip(index.get_cached("turn groups", split_group), seed_counts, strict=True))


def select_candidates(
    index: SpaceIndex,
    searchable: SearchableItems,
    subgroups: Sequence[tuple[SearchableItems, int]],
    matches: TermMatches,
    query_vector: FloatArray | None,
    period: Period | None,
) -> IndexArray:
    """Return the slots of `group` that are scored in full: all of them if it is small.

    Otherwise each of `subgroups` gives its count of best items by keywords and by `probe`, with neighbours.
    """
    if len(searchable.slots) <= MAX_FULL_SCORING_ITEMS:
        return searchable.slots
    totals = np.zeros(len(index.items), np.float32)
    np.add.at(totals, matches.slot, matches.score)
    scan = None if query_vector is None else VectorScan(index, query_vector)
    seed_slots = []
    for subgroup, seed_count in subgroups:
        scores = totals * subgroup.mask
        # The n-th best score of a sample is a lower bound for the n-th best of all, and saves a full sort.
        sample = scores[::_SAMPLE_STRIDE]
        threshold = float(np.sort(sample)[-seed_count]) if len(sample) > seed_count else 0
        strong_slots = np.flatnonzero(scores >= max(threshold, 1e-9))
        seed_slots.append(strong_slots[find_top_indexes(scores[strong_slots], seed_count)])
        if scan:
            seed_slots.append(scan.find_nearest(subgroup, seed_count)[0])
    if period:
        times = index.get_cached("times", index.items["said_at"].copy)
        dated_slots = np.flatnonzero((times >= period.start) & (times < period.end) & searchable.mask)
        seed_slots.append(dated_slots[find_top_indexes(totals[dated_slots], _MAX_PERIOD_CANDIDATES)])
    slots = _add_neighbors(index, np.concatenate(seed_slots))
    return slots[searchable.mask[slots]]


def add_sources(index: SpaceIndex, searchable: SearchableItems, slots: IndexArray) -> IndexArray:
    """Return `slots` with the latest source message of each memo among them."""
    sources = index.items["source"][slots]
    sources = sources[sources != NO_SLOT]
    return np.union1d(slots, sources[searchable.mask[sources]])


def _add_neighbors(index: SpaceIndex, slots: IndexArray) -> IndexArray:
    previous_slots, next_slots = index.items["before"][slots], index.items["after"][slots]
    reply_slots = index.items["after"][next_slots[next_slots != NO_SLOT]]
    sorted_slots = np.sort(np.concatenate([[NO_SLOT], slots, previous_slots, next_slots, reply_slots]))
    unique_slots: IndexArray = sorted_slots[1:][sorted_slots[1:] != sorted_slots[:-1]]
    return unique_slots
