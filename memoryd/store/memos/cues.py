"""A fact's cues: phrases that name situations in which it matters. They are indexed, never injected."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import regex

from memoryd.core import limits
from memoryd.core.redaction import PLACEHOLDER, has_secret
from memoryd.core.text import collapse_whitespace, normalize_text, truncate_text
from memoryd.core.types import CONSTRAINT_CATEGORIES, MemoKind, MemoStatus
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.search.vectors import enqueue_embeddings
from memoryd.store.tables import Memo

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\W\p{Han}\p{Hiragana}\p{Katakana}]+")
_MIN_CONTENT_WORD_BYTES = 3  # shorter words are articles and prepositions


def clean_cues(cues: Iterable[str]) -> list[str]:
    """Return the first distinct `cues` that contain no secret, within the count and length limits."""
    cues_by_key: dict[str, str] = {}
    for cue in map(collapse_whitespace, cues):
        if cue and PLACEHOLDER not in cue and not has_secret(cue):
            cues_by_key.setdefault(normalize_text(cue), truncate_text(cue, limits.CUE_CHARS))
    return list(cues_by_key.values())[: limits.CUES_PER_FACT]


def _extract_words(text: str) -> set[str]:
    return set(_WORD.findall(normalize_text(text)))


def filter_cues_for_edit(cues: Sequence[str], old_text: str, new_text: str) -> list[str]:
    """Return those of `cues`, written for `old_text`, that still apply to `new_text`.

    A cue can imply any content word of its fact, so none applies once such a word is removed. If only numbers
    or short words are removed, the cues that contain them are dropped.
    """
    removed_words = _extract_words(old_text) - _extract_words(new_text)
    if any(word.isalpha() and len(word.encode()) >= _MIN_CONTENT_WORD_BYTES for word in removed_words):
        return []
    return [cue for cue in cues if removed_words.isdisjoint(_extract_words(cue))]


def set_cues(tx: SpaceTransaction, fact: Memo, cues: Sequence[str]) -> None:
    """Replace the cues of `fact`, and queue it for indexing if they changed."""
    if list(cues) != fact.data.get("cues", []):
        fact.data, fact.revision = fact.data | {"cues": list(cues)}, tx.revision
        enqueue_embeddings(replace(tx, space=fact.space), "memo", [fact.id])


def inherit_from_duplicates(tx: SpaceTransaction, connected_memos: Iterable[Memo]) -> None:
    """Give each fact that has no cues or category of its own those of the newest duplicate merged into it.

    Inherited values are recomputed with the statuses, so they end when the merge is undone or the duplicate
    is withdrawn. `connected_memos` must include all duplicates of each fact.
    """
    facts = [m for m in connected_memos if m.kind == MemoKind.FACT and m.status != MemoStatus.ERASED]
    duplicates = sorted((f for f in facts if f.status == MemoStatus.MERGED), key=get_chronological_key)
    cues_by_id = {
        f.successor_id: f.data["cues"]
        for f in duplicates
        if f.data.get("cues") and not f.data.get("inherits_cues")
    }
    categories_by_id = {
        f.successor_id: f.data["category"]
        for f in duplicates
        if f.data.get("category") in CONSTRAINT_CATEGORIES and not f.data.get("inherits_category")
    }
    for fact in facts:
        if fact.data.get("inherits_cues") or (fact.id in cues_by_id and not fact.data.get("cues")):
            set_cues(tx, fact, cues_by_id.get(fact.id, []))
            fact.data = fact.data | {"inherits_cues": fact.id in cues_by_id}
        # A category that the user cleared is stored as None, and stays cleared.
        if fact.data.get("inherits_category") or (
            fact.id in categories_by_id and "category" not in fact.data
        ):
            data = fact.data | {"inherits_category": fact.id in categories_by_id}
            data.pop("category", None)
            if fact.id in categories_by_id:
                data["category"] = categories_by_id[fact.id]
            if data != fact.data:
                fact.data, fact.revision = data, tx.revision
