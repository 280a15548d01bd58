"""Audiences: the characters who witnessed a message, or who know a memo.

An audience is stored as a sorted JSON array of names. None means everyone, and an empty array no character.
Names are compared without regard to case.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from memoryd.core.errors import InvalidInputError
from memoryd.core.input_checks import validate_label
from memoryd.core.text import collapse_whitespace, normalize_text
from memoryd.core.types import Role

type Audience = str | None

NO_CHARACTER = "[]"
MAX_AUDIENCE_NAMES = 200


def encode_audience(names: Iterable[str] | None) -> Audience:
    """Return the stored form of `names`. Raise `InvalidInputError` for a blank or invalid name."""
    if names is None:
        return None
    names_by_key = {normalize_text(name): collapse_whitespace(name) for name in names}
    if len(names_by_key) > MAX_AUDIENCE_NAMES or "" in names_by_key:
        raise InvalidInputError(f"audience must have at most {MAX_AUDIENCE_NAMES} names, none of them blank.")
    for name in names_by_key.values():
        validate_label("audience name", name)
    return json.dumps([names_by_key[key] for key in sorted(names_by_key)], ensure_ascii=False)


def encode_message_audience(names: Iterable[str] | None, role: str, speaker: str | None) -> Audience:
    """Return the stored form of a message's audience `names`. A character always hears its own message."""
    is_character = role == Role.ASSISTANT and speaker and speaker.strip()
    return encode_audience([*names, speaker] if names is not None and speaker and is_character else names)


def decode_audience(audience: Audience) -> list[str] | None:
    return None if audience is None else list(json.loads(audience))


def parse_audience(value: object) -> list[str] | None:
    """Return the names in the untrusted `value`, a list or its JSON text. None and "" mean everyone."""
    try:
        names = (json.loads(value) if value.strip() else None) if isinstance(value, str) else value
    except ValueError, RecursionError:
        names = value
    if names is not None and not (isinstance(names, list) and all(isinstance(n, str) for n in names)):
        raise InvalidInputError('audience must be a JSON array of names, such as ["Mira", "Tom"].')
    return decode_audience(encode_audience(names))


def format_audience(names: list[str] | None) -> str:
    return "everyone" if names is None else ", ".join(names) or "no character"


@lru_cache(1024)
def _get_keys(audience: str) -> frozenset[str]:
    return frozenset(map(normalize_text, json.loads(audience)))


def includes_character(audience: Audience, char: str) -> bool:
    return audience is None or normalize_text(char) in _get_keys(audience)


def covers_audience(audience: Audience, other: Audience) -> bool:
    """Return whether every member of `other` is in `audience`."""
    return audience is None or (other is not None and _get_keys(other) <= _get_keys(audience))


def intersect_audiences(audiences: Iterable[Audience]) -> Audience:
    """Return the audience of the characters who are in all of `audiences`."""
    restricted = sorted({audience for audience in audiences if audience is not None})
    if len(restricted) <= 1:
        return restricted[0] if restricted else None
    return encode_audience(
        name for name in json.loads(restricted[0]) if all(includes_character(a, name) for a in restricted)
    )


class _Record(Protocol):
    @property
    def space(self) -> str: ...

    @property
    def audience(self) -> Audience: ...


@dataclass(frozen=True)
class Viewpoint:
    """The character that a prompt is built for.

    Without `char`, it knows all of its own `space`, and from other spaces only what everyone knows.
    """

    space: str
    char: str | None = None

    def can_read(self, audience: Audience, space: str) -> bool:
        """Return whether a record with `audience` that is stored in `space` may enter the prompt."""
        return (
            includes_character(audience, self.char) if self.char else audience is None or space == self.space
        )

    def filter_records[T: _Record](self, records: Iterable[T]) -> list[T]:
        return [record for record in records if self.can_read(record.audience, record.space)]
