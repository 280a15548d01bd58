"""Validation of proposed lore notes, and resolution of the entry that each belongs to."""

from collections.abc import Collection

from memoryd.core.redaction import has_secret, redact_secrets
from memoryd.core.text import collapse_whitespace, normalize_text, truncate_text
from memoryd.core.types import MemoKind, MemoOrigin, RetirementReason
from memoryd.learn.builtin.ordinary_words import is_ordinary_word
from memoryd.learn.protocol import MAX_NOTE_CHARS, ExtractionBatch, LoreDraft
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import memos
from memoryd.store.tables import Memo

_MAX_KEY_CHARS = 60
_ARTICLES = frozenset(("the", "a", "an", "my", "our", "his", "her", "their"))
_ROLE_WORDS = frozenset(("user", "assistant", "narrator"))


def build_lore_note(
    tx: SpaceTransaction, draft: LoreDraft, batch: ExtractionBatch, origin: MemoOrigin
) -> Memo | None:
    """Build a lore note from `draft`.

    Return None if it has no text or specific key, or its title is a speaker or a secret.
    """
    speakers = {normalize_text(name) for name in batch.speakers} | _ROLE_WORDS
    title = collapse_whitespace(draft.title)
    text = truncate_text(redact_secrets(collapse_whitespace(draft.text)), MAX_NOTE_CHARS)
    source_text = " ".join(message.text for message in batch.messages if message.id in draft.source_ids)
    proposed_keys = {normalize_text(key): key for key in map(collapse_whitespace, [*draft.keys, title])}
    chat_text = "\n".join(message.text for message in (*batch.earlier, *batch.messages))
    keys = [
        key
        for key in proposed_keys.values()
        if _is_specific_key(key, speakers, source_text) and not is_ordinary_word(key, chat_text, draft.frame)
    ]
    if not text or not keys or normalize_text(title) in speakers or has_secret(title):
        return None
    return Memo(
        space=tx.space,
        kind=MemoKind.LORE_NOTE,
        text=text,
        subject=_resolve_entry_title(tx, title, keys),
        frame=draft.frame,
        origin=origin,
        said_at=0,
        data={"keys": keys},
    )


def _is_specific_key(key: str, speakers: Collection[str], source_text: str) -> bool:
    """Return False if `key` would match common words or the name of one of `speakers`."""
    normalized_key = normalize_text(key)
    if not 2 <= len(key) <= _MAX_KEY_CHARS or key.startswith("/") or has_secret(key) or key.isdigit():
        return False
    if any(
        normalized_key == name
        or normalized_key in name.split()
        or (name.startswith(normalized_key) and len(normalized_key) > 2)
        for name in speakers
    ):
        return False
    words = [word for word in key.split() if word.lower() not in _ARTICLES]
    if len(words) != 1:
        return bool(words) and (not key.islower() or any(character.isdigit() for character in key))
    word = words[0]
    if word.upper() == word.lower() or any(character.isdigit() for character in word):
        return True
    # A single word must be a proper name. If the source text uses capitals, a name has one there.
    occurs_in_lowercase = (
        source_text != source_text.lower()
        and word not in source_text
        and f" {word.lower()}" in source_text
        and len(word) < 6
    )
    return not word.islower() and not occurs_in_lowercase


def _resolve_entry_title(tx: SpaceTransaction, title: str, keys: Collection[str]) -> str:
    """Return the title of the existing entry for which `title` is a longer form, short form or alias.

    Otherwise `title`.
    """
    normalized_title = normalize_text(title)
    for key in dict.fromkeys([normalized_title, *map(normalize_text, keys)]):
        for entry in memos.list_by_subject(tx.session, tx.space, MemoKind.LORE, key):
            title_is_key = normalized_title in map(normalize_text, entry.data.get("keys", []))
            if entry.ended != RetirementReason.ERASED and (
                key == normalized_title or title_is_key or normalized_title.startswith(f"{key} the ")
            ):
                return entry.subject
    containing_entries = [
        entry
        for entry in memos.find_lore_by_title(tx.session, tx.space, normalized_title)
        if normalized_title in map(normalize_text, entry.data.get("keys", []))
        and f" {normalized_title} " in f" {entry.subject_key} "
    ]
    return containing_entries[0].subject if len(containing_entries) == 1 else title
