"""Reading of the `usage` object of a chat completion."""

from typing import Any

from memoryd.core.text import estimate_tokens
from memoryd.llm.compatibility import get_nested

_MAX_PLAUSIBLE_TOKENS = 10**8
_CACHE_FIELDS = (
    ("prompt_tokens_details", "cached_tokens"),
    ("prompt_cache_hit_tokens",),
    ("cache_read_input_tokens",),
    ("cache_creation_input_tokens",),
)


def get_reported_tokens(reply: Any, *path: str) -> int:
    """Return the count at `path` in the usage of `reply`, or 0 if it is missing or implausible."""
    count = get_nested(reply, "usage", *path)
    return count if isinstance(count, int) and 0 < count < _MAX_PLAUSIBLE_TOKENS else 0


def get_cached_tokens(reply: Any) -> int:
    return sum(get_reported_tokens(reply, *path) for path in _CACHE_FIELDS)


def get_unlisted_tokens(reply: Any) -> int:
    """Return the tokens that only `total_tokens` includes, which is how Gemini reports reasoning."""
    prompt_tokens = get_reported_tokens(reply, "prompt_tokens")
    listed_tokens = prompt_tokens + get_reported_tokens(reply, "completion_tokens")
    return max(0, get_reported_tokens(reply, "total_tokens") - listed_tokens) if prompt_tokens else 0


def count_billed_tokens(reply: Any, prompt: str) -> tuple[int, int]:
    """Return the prompt and completion tokens of `reply` to `prompt`, estimated if it reports none."""
    message = get_nested(reply, "choices", 0, "message")
    output = "".join(
        str(get_nested(message, field) or "") for field in ("content", "reasoning_content", "reasoning")
    )
    prompt_tokens = get_reported_tokens(reply, "prompt_tokens") or estimate_tokens(prompt)
    completion_tokens = max(
        get_reported_tokens(reply, "completion_tokens"),
        get_reported_tokens(reply, "total_tokens") - prompt_tokens,
    )
    return prompt_tokens, completion_tokens or estimate_tokens(output)
