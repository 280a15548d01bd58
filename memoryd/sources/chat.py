"""The types that every parser yields, and shared validation of their fields."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from enum import Enum, auto
from pathlib import Path
from typing import Any

from memoryd.core import limits
from memoryd.core.audience import parse_audience
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.parsing import parse_role, parse_time
from memoryd.core.text import (
    collapse_whitespace,
    list_part_texts,
    sanitize_text,
    truncate_text,
)
from memoryd.core.types import Frame, MemoOrigin, Message

RawRecord = dict[str, Any]


class SourceCompleteness(Enum):
    """How much of a chat a source contains, which decides what a missing message means."""

    COMPLETE = auto()  # it was retracted
    PRUNABLE = auto()  # it was retracted, unless it was among the oldest
    PARTIAL = auto()  # it may still exist, so nothing changes


@dataclass(slots=True)
class ParsedChat:
    name: str
    messages: list[Message]
    completeness: SourceCompleteness
    space: str | None = None  # the space that the source specifies
    is_ordered: bool = True  # position takes precedence over timestamps, which may be missing or wrong
    has_explicit_name: bool = True  # False when `name` is only a file's name, which other chats may share
    saved_at: float | None = None  # so that an older export cannot undo a newer one
    processed_ids: set[str] = field(default_factory=set)  # ids that the source says need no extraction
    unreadable_ids: set[str] = field(default_factory=set)  # ids left out of `messages`, but not deleted
    user_id: str | None = None  # from a user id column
    live_audience: list[str] | None = None  # for new messages that have no audience and are not backfill


@dataclass(frozen=True, slots=True)
class ImportedFact:
    """A fact read from an imported file."""

    text: str
    space: str | None = None
    subject: str | None = None
    frame: Frame = "real"
    said_at: datetime | None = None
    user_id: str | None = None
    origin: MemoOrigin = MemoOrigin.USER


class UnrecognisedFormatError(InvalidInputError):
    """The file contains no chats or facts. In a directory or zip, such a file is skipped."""


@contextmanager
def error_location(location: str) -> Iterator[None]:
    """Prefix invalid-input errors with `location`. Nested locations are listed outermost first."""
    try:
        yield
    except InvalidInputError as error:
        raise type(error)(f"{location}: {str(error).rstrip('.')}.") from None


def decode_filename(name: str) -> str:
    """Return `name` with bytes that are not valid UTF-8 replaced."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Report I/O and decoding errors as invalid input, and prefix such errors with `path`."""
    with error_location(decode_filename(str(path))):
        try:
            yield
        except OSError as error:
            raise InvalidInputError(f"cannot be read ({error.strerror or error}).") from None
        except UnicodeError:
            raise InvalidInputError("it is not text in that encoding.") from None


def quote_value(value: object) -> str:
    """Quote and truncate `value` for an error message."""
    return repr(truncate_text(collapse_whitespace(str(value)), 40))


def parse_label(value: object) -> str | None:
    """Convert a name or id, given as text or a number, to text. Return None if it is empty."""
    if isinstance(value, dict | list):
        raise InvalidInputError("a name or id must be text or a number.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None else sanitize_text(str(value)).strip()
    if len(text) > limits.NAME_CHARS:
        raise TooLargeError(
            f"the name or id {quote_value(text)} is longer than {limits.NAME_CHARS} characters."
        )
    return text or None


def parse_message_role(value: object) -> str:
    with error_location(f"role {quote_value(value)}"):
        return parse_role(value)


def parse_epoch_seconds(value: object, zone: tzinfo) -> float | None:
    timestamp = parse_time(value, zone)
    return timestamp.timestamp() if timestamp else None


def build_message(
    role: str,
    content: str,
    *,
    name: object = None,
    created_at: datetime | None = None,
    external_id: object = None,
    audience: object = None,
) -> Message:
    if len(content) > limits.MESSAGE_CHARS:
        raise TooLargeError(f"a message is longer than {limits.MESSAGE_CHARS:,} characters.")
    return Message(
        role,
        sanitize_text(content).strip(),
        parse_label(name),
        created_at,
        parse_label(external_id),
        parse_audience(audience),
    )


def get_object_field(record: RawRecord, key: str) -> RawRecord:
    """Return the object at `record[key]`, or an empty one if the field is absent."""
    value = record.get(key)
    if value is not None and not isinstance(value, dict):
        raise InvalidInputError(f'"{key}" must be an object.')
    return value or {}


def extract_content_text(content: object, *block_types: str) -> str:
    """Return the text of `content`, which is a string or a list of strings and typed blocks."""
    if content is None:
        return ""
    if isinstance(content, str | int | float):
        return str(content)
    if not isinstance(content, list):
        raise InvalidInputError("a message's text must be a string or a list of blocks.")
    return "\n\n".join(text for text in list_part_texts(content, *block_types) if text.strip())


def get_path_to_leaf(parents: dict[str, str | None], leaf_id: str | None) -> list[str]:
    """Return the message ids from the root of the tree `parents` down to `leaf_id`."""
    path: dict[str, None] = {}
    while leaf_id is not None and leaf_id in parents and leaf_id not in path:
        path[leaf_id] = None
        leaf_id = parents[leaf_id]
    return list(reversed(path))


def find_newest_leaf(parents: dict[str, str | None], timestamps: dict[str, datetime | None]) -> str | None:
    """Return the id of the leaf with the latest timestamp. On a tie, return the last one listed."""
    parent_ids = set(parents.values())
    leaves = [node for node in reversed(parents) if node not in parent_ids]
    return max(
        leaves, key=lambda node: timestamp.timestamp() if (timestamp := timestamps[node]) else 0, default=None
    )
