"""Conversion of pydantic's validation errors to parts of a one-line message."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from memoryd.core.text import truncate_text

_MAX_REASON_CHARS = 200  # a reason may quote the input


class FieldError(NamedTuple):
    type: str
    location: tuple[str, ...]
    reason: str  # without a final full stop


def get_first_error(errors: Sequence[Mapping[str, Any]]) -> FieldError:
    """Return the first of `errors`, the result of `errors()` on a pydantic or FastAPI validation error."""
    error = errors[0]
    reason = truncate_text(error["msg"].removeprefix("Value error, ").rstrip("."), _MAX_REASON_CHARS)
    return FieldError(error["type"], tuple(map(str, error["loc"])), reason)
