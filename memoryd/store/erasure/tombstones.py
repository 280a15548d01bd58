"""Tombstones (table `forget_mark`): keyed hashes that identify forgotten text if it is ingested again."""

import hmac
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlmodel import Session, col, select

from memoryd.core.legacy_text import list_text_variants
from memoryd.core.parsing import parse_role
from memoryd.core.text import normalize_text, sanitize_text, strip_reasoning_and_memory
from memoryd.core.types import Message
from memoryd.store.database import SpaceTransaction, build_upsert, iter_chunks
from memoryd.store.tables import ForgetMark, Memo, get_table

# A phrase as short as "ok" or "thank you" recurs, so a later occurrence is a new message.
_COMMON_PHRASE_MAX_WORDS, _COMMON_PHRASE_MAX_BYTES = 2, 12


class TombstoneKey(NamedTuple):
    text: str
    said_at: float = 0.0
    external_id: str | None = None
    content: str = ""  # the raw message that `text` was extracted from


def build_tombstone_key(message: Message, said_at: float = 0.0) -> TombstoneKey:
    content = sanitize_text(message.content)
    return TombstoneKey(
        strip_reasoning_and_memory(content, parse_role(message.role)), said_at, message.external_id, content
    )


def _compute_digests(hmac_key: str, tombstone_key: TombstoneKey) -> tuple[str, str]:
    """Return the HMAC of the text alone and the HMAC of the text with its external id."""
    text = normalize_text(tombstone_key.text)
    inputs = (text, f"{tombstone_key.external_id}\0{text}" if tombstone_key.external_id else text)
    text_digest, id_digest = (
        hmac.digest(hmac_key.encode(), value.encode(), "sha256")[:16].hex() for value in inputs
    )
    return text_digest, id_digest


def _list_hmac_keys(session: Session, space: str) -> list[str]:
    """Return the HMAC keys of `space`: one, plus any imported with another installation's tombstones."""
    keys: list[str] = []
    while True:
        next_key_query = select(ForgetMark.key).where(
            ForgetMark.space == space, ForgetMark.key > (keys or [""])[-1]
        )
        if (hmac_key := session.exec(next_key_query.order_by(ForgetMark.key).limit(1)).first()) is None:
            return keys
        keys.append(hmac_key)


def add_tombstones(tx: SpaceTransaction, tombstone_keys: Iterable[TombstoneKey]) -> None:
    hmac_key = next(iter(_list_hmac_keys(tx.session, tx.space)), secrets.token_hex(16))
    digests = {
        digest
        for tombstone_key in tombstone_keys
        if tombstone_key.text
        for digest in _compute_digests(hmac_key, tombstone_key)
    }
    if rows := [{"space": tx.space, "key": hmac_key, "digest": digest, "at": tx.now} for digest in digests]:
        insert = build_upsert(tx.session, ForgetMark)
        upsert_statement = insert.on_conflict_do_update(
            index_elements=["space", "key", "digest"], set_={"at": tx.now}
        )
        tx.execute(upsert_statement, rows)


def copy_tombstones(tx: SpaceTransaction, source_space: str) -> None:
    """Copy the tombstones of `source_space` to `tx.space`, which receives chats from it."""
    tombstone_table = get_table(ForgetMark)
    rows = tx.execute(tombstone_table.select().where(tombstone_table.c.space == source_space)).mappings()
    if copies := [{**row, "space": tx.space} for row in rows]:
        tx.execute(build_upsert(tx.session, ForgetMark).on_conflict_do_nothing(), copies)


def find_forgotten_indexes(session: Session, space: str, tombstone_keys: Sequence[TombstoneKey]) -> set[int]:
    """Return the indexes of the `tombstone_keys` that match a tombstone and must not be stored."""
    indexes = set()
    for hmac_key in _list_hmac_keys(session, space):
        variants = [
            (index, tombstone_key._replace(text=text))
            for index, tombstone_key in enumerate(tombstone_keys)
            for text in list_text_variants(tombstone_key.text, tombstone_key.content)
        ]
        digests = [_compute_digests(hmac_key, tombstone_key) for _, tombstone_key in variants]
        tombstone_times: dict[str, float] = {}
        for chunk in iter_chunks({digest for pair in digests for digest in pair}):
            query = select(ForgetMark.digest, ForgetMark.at).where(
                ForgetMark.space == space, ForgetMark.key == hmac_key
            )
            tombstone_times.update(session.exec(query.where(col(ForgetMark.digest).in_(chunk))).all())
        for (index, tombstone_key), (text_digest, id_digest) in zip(variants, digests, strict=True):
            if text_digest not in tombstone_times:
                continue
            is_same_message = tombstone_key.said_at <= tombstone_times[text_digest] or (
                id_digest != text_digest and id_digest in tombstone_times
            )
            if is_same_message or not _is_common_phrase(tombstone_key.text):
                indexes.add(index)
    return indexes


def build_cue_key(cue: str) -> TombstoneKey:
    """Return the tombstone key of `cue`. Its prefix stops it from matching a message with the same text."""
    return TombstoneKey(f"cue\0{cue}")


def find_forgotten_cues(session: Session, space: str, facts: Iterable[Memo]) -> set[str]:
    """Return the cues of `facts` that match a tombstone."""
    cues = [cue for fact in facts for cue in fact.data.get("cues", ())]
    indexes = find_forgotten_indexes(session, space, list(map(build_cue_key, cues))) if cues else ()
    return {cues[index] for index in indexes}


def _is_common_phrase(text: str) -> bool:
    is_short = (
        len(text.encode()) <= _COMMON_PHRASE_MAX_BYTES and len(text.split()) <= _COMMON_PHRASE_MAX_WORDS
    )
    return is_short and not any(character.isdigit() for character in text)
