"""Incremental parser that extracts the text and completion state of a relayed reply."""

from typing import Any

from memoryd.core import limits
from memoryd.llm.compatibility import (
    MAX_RESPONSE_BYTES,
    filter_objects,
    get_content_text,
    get_embedded_error,
    get_nested,
    parse_json,
)

_INCOMPLETE_FINISH_REASONS = (
    "error",
    "content_filter",
    "insufficient_system_resource",
    "tool_calls",
    "function_call",
)


class ReplyParser:
    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._buffer = bytearray()
        self._text_parts: list[str] = []
        self._char_count = 0
        self._has_finish_reason = False
        self._is_invalid = False
        self.has_error = False  # the body of a 200 response contained an error
        self.has_ended = False  # the [DONE] event was received

    @property
    def has_text(self) -> bool:
        return bool(self._text_parts)

    def feed_chunk(self, chunk: bytes) -> None:
        self._buffer += chunk
        if self._is_stream and b"\n" in chunk:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                self._parse_line(bytes(line))
        if len(self._buffer) > MAX_RESPONSE_BYTES:
            self._is_invalid = True
            self._buffer.clear()

    def flush_buffer(self) -> None:
        """Parse the buffered data: a stream's last line, or the whole body of a non-streamed reply."""
        remaining, self._buffer = bytes(self._buffer), bytearray()
        if self._is_stream:
            self._parse_line(remaining)
        else:
            self._parse_event(parse_json(remaining), "message")

    def get_text(self) -> str:
        """Return the first choice's text, or "" if the reply failed, is incomplete or calls a tool."""
        self.flush_buffer()
        return (
            "".join(self._text_parts)
            if self._has_finish_reason and not (self._is_invalid or self.has_error)
            else ""
        )

    def _parse_line(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        if field == b"error" or (field == b"event" and value.strip() == b"error"):
            self.has_error = True
        elif field == b"data" and value.strip() == b"[DONE]":
            self.has_ended = True
        elif field == b"data":
            self._parse_event(parse_json(value), "delta")

    def _parse_event(self, event: Any, message_key: str) -> None:
        self.has_error |= bool(get_embedded_error(event))
        for choice in filter_objects(get_nested(event, "choices")):
            if choice.get("index"):
                continue
            if self._char_count < limits.MESSAGE_CHARS and (
                text := get_content_text(get_nested(choice, message_key, "content"))
            ):
                self._text_parts.append(text)
                self._char_count += len(text)
            reason = str(choice.get("finish_reason") or "")
            self._has_finish_reason |= bool(reason)
            self._is_invalid |= reason.startswith(_INCOMPLETE_FINISH_REASONS) or bool(
                get_nested(choice, message_key, "tool_calls")
            )
