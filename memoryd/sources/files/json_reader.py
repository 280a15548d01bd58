"""Streaming JSON and JSON Lines parser that yields each object with its line number."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import ijson

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.sources.chat import RawRecord, error_location
from memoryd.sources.files.spool import SpooledList

MAX_RECORD_CHARS = 48 * 2**20
_TOO_LARGE_MESSAGE = f"one record is larger than {MAX_RECORD_CHARS // 2**20} MB."
# Keys of lists that may make up nearly all of a file, and are spooled to disk.
STREAMED_LIST_KEYS = ("messages", "conversations", "chats", "facts", "memories", "results", "data")
# ijson corrupts lone surrogates, which occur when a reply is truncated inside an emoji.
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)

LocatedRecord = tuple[str, RawRecord]


def open_text(binary_stream: IO[bytes], encoding: str | None = None) -> IO[str]:
    """Wrap `binary_stream` as text. Invalid bytes are escaped, so that `encode_utf8` reports their line."""
    return io.TextIOWrapper(binary_stream, encoding or "utf-8-sig", errors="surrogateescape")


def encode_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError:
        raise InvalidInputError("this is not UTF-8 text. Save it as UTF-8, or name its --encoding.") from None


def _estimate_parsed_size(text: str) -> int:
    """Return the length of `text` plus the memory overhead of its lists and objects once parsed."""
    return len(text) + 24 * (text.count("[") + text.count("{"))


def _require_object(value: object) -> RawRecord:
    if not isinstance(value, dict):
        raise InvalidInputError('expected an object such as {"role": "user", "content": "Hello"}.')
    return value


def iter_list_objects(record: RawRecord, key: str) -> Iterator[LocatedRecord]:
    """Yield each object in the list `record[key]`, with its location."""
    items = record.get(key) or []
    if isinstance(items, SpooledList):
        located_items: Iterable[tuple[str, Any]] = items
    elif isinstance(items, list):
        located_items = ((f"{key}[{index}]", item) for index, item in enumerate(items))
    else:
        raise InvalidInputError(f'"{key}" must be a list.')
    for location, item in located_items:
        with error_location(location):
            # A list of facts may be a list of sentences.
            item_record = _require_object(
                {"fact": item} if key in ("facts", "memories") and isinstance(item, str) else item
            )
        yield location, item_record


def parse_json_text(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise limits.build_nesting_error("the JSON") from None
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"not valid JSON at column {error.colno} ({error.msg}).") from None
    except ValueError:
        raise TooLargeError("a number has too many digits.") from None


def read_json_lines(stream: IO[str]) -> Iterator[LocatedRecord]:
    for line_number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS), ""), 1):
        if line.isspace():
            continue
        with error_location(f"line {line_number}"):
            if _estimate_parsed_size(line) >= MAX_RECORD_CHARS:
                raise TooLargeError(_TOO_LARGE_MESSAGE)
            encode_utf8(line)
            # Files that were joined with `cat` keep their byte-order marks.
            record = _require_object(parse_json_text(line.removeprefix("\ufeff")))
        yield f"line {line_number}", record


class _StreamingJsonParser:
    """Feeds ijson one line at a time, so that the current line number is always known."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._line_ended = True
        self._record_chars = 0
        self.line_number = 0
        # Without use_float, an integer of thousands of digits crashes the parser's C code.
        self._events = ijson.basic_parse(self, multiple_values=True, allow_comments=True, use_float=True)

    def read(self, size: int) -> bytes:
        chunk = self._stream.readline(size)
        # Never stop inside an escape.
        while "\\" in chunk[-12:] and not chunk.endswith("\n") and len(chunk) <= MAX_RECORD_CHARS:
            if not (next_chunk := self._stream.readline(max(64, len(chunk) // 8))):
                break
            chunk += next_chunk
        if chunk:
            self.line_number += self._line_ended
            self._line_ended = chunk.endswith("\n")
        self._record_chars += _estimate_parsed_size(chunk.lstrip(" \t"))
        if self._record_chars > MAX_RECORD_CHARS:
            raise TooLargeError(_TOO_LARGE_MESSAGE)
        return encode_utf8(
            _LONE_SURROGATE.sub(lambda match: match[1] or "\ufffd", chunk) if "\\u" in chunk else chunk
        )

    def _parse_value(self, event: str, value: Any, depth: int) -> Any:
        if event != "start_map" and event != "start_array":
            return value
        if depth > limits.REQUEST_NESTING:
            raise limits.build_nesting_error("the JSON")
        if event == "start_array":
            return [
                self._parse_value(*event_pair, depth + 1)
                for event_pair in self._iter_events_until("end_array")
            ]
        fields: RawRecord = {}
        for _, key in self._iter_events_until("end_map"):
            event, value = next(self._events)
            if depth == 1 and event == "start_array" and key in STREAMED_LIST_KEYS:
                fields[key] = spool = SpooledList[tuple[str, Any]]()
                for item in self._iter_array_items():
                    spool.append(item)
            else:
                fields[key] = self._parse_value(event, value, depth + 1)
        return fields

    def _iter_events_until(self, end_event: str) -> Iterator[tuple[str, Any]]:
        for event_pair in self._events:
            if event_pair[0] == end_event:
                return
            yield event_pair

    def _iter_array_items(self) -> Iterator[tuple[str, Any]]:
        for item_number, event_pair in enumerate(self._iter_events_until("end_array"), 1):
            yield f"line {self.line_number} (item {item_number})", self._parse_value(*event_pair, 2)
            self._record_chars = 0

    def iter_values(self) -> Iterator[tuple[str, Any]]:
        try:
            for event, value in self._events:
                if event == "start_array":
                    yield from self._iter_array_items()
                else:
                    yield f"line {self.line_number}", self._parse_value(event, value, 1)
                self._record_chars = 0
        except InvalidInputError as error:
            raise type(error)(f"line {self.line_number}: {error}") from None
        except ijson.JSONError as error:
            # Use only the first line of the error: the others quote the file's content.
            detail = error.args[0]
            reason = (
                detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
            ).splitlines()[0]
            raise InvalidInputError(
                f"line {self.line_number}: not valid JSON ({reason.rstrip('.')})."
            ) from None


def _is_json_lines(stream: IO[str]) -> bool:
    """Return whether the first non-blank line of `stream` is a complete JSON object."""
    lines = iter(lambda: stream.readline(4 * 2**20), "")
    try:
        return isinstance(parse_json_text(next((line for line in lines if line.strip()), "")), dict)
    except InvalidInputError:
        return False
    finally:
        stream.seek(0)


def read_records(stream: IO[str]) -> Iterator[LocatedRecord]:
    """Yield each top-level object of `stream`, and each object of a top-level list."""
    if _is_json_lines(stream):
        yield from read_json_lines(stream)
        return
    for location, value in _StreamingJsonParser(stream).iter_values():
        with error_location(location):
            record = _require_object(value)
        yield location, record
