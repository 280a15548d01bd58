"""Discovery of a server's context window, and detection of a prompt that the server silently truncated."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from memoryd.core.text import estimate_tokens
from memoryd.llm.compatibility import filter_objects, get_nested
from memoryd.llm.http import is_local
from memoryd.llm.usage import get_cached_tokens, get_reported_tokens

_WINDOW_FIELDS = (("meta", "n_ctx"), ("max_model_len",), ("context_length",), ("context_window",))
_NATIVE_PATHS = ("props", "api/extra/true_max_context_length", "api/ps", "api/v0/models")
_ANY_MODEL = ""

_COMMON_WINDOWS = (2048, 4096, 8192)
_BOUNDARY_TOLERANCE_TOKENS = 2
# A lower `prompt_tokens` is a placeholder, or what remains after an unreported cache hit.
_MIN_TRUNCATED_TOKENS = 256
# Tokenizers do not merge across these pieces: a word, three digits, punctuation, or three CJK characters.
_TOKEN_PIECE = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]{1,3}|[^\w\s]?(?:[^\W\d]|[\u0300-\u1dff'’])+|\d{1,3}|[^\w\s]+"
)
_PIECE_MARGIN = 0.85


async def look_up_windows(base_url: str, get_json: Callable[[str], Awaitable[Any]]) -> dict[str, int]:
    """Return the context windows that the server at `base_url` reports, for `select_window`.

    `get_json` returns the JSON at a relative or absolute URL, or None.
    """
    models = list(filter_objects(get_nested(await get_json("models"), "data")))
    sizes = [(entry.get("id"), get_nested(entry, *field)) for entry in models for field in _WINDOW_FIELDS]
    if len(models) == 1:  # a single-model server accepts any model name
        sizes += [(_ANY_MODEL, size) for _, size in sizes]
    if not any(size for _, size in sizes) and is_local(base_url):
        llama, kobold, ollama, lm_studio = await asyncio.gather(
            *(get_json(f"{base_url.removesuffix('/v1')}/{path}") for path in _NATIVE_PATHS)
        )
        sizes = [
            (_ANY_MODEL, get_nested(llama, "default_generation_settings", "n_ctx")),
            (_ANY_MODEL, get_nested(kobold, "value")),
        ]
        sizes += [
            (entry.get("name"), entry.get("context_length"))
            for entry in filter_objects(get_nested(ollama, "models"))
        ]
        sizes += [
            (entry.get("id"), entry.get("loaded_context_length"))
            for entry in filter_objects(get_nested(lm_studio, "data"))
        ]
    return {str(name): size for name, size in sizes if isinstance(size, int) and size > 0}


def select_window(windows: Mapping[str, int], model: object) -> int | None:
    names = (str(model), f"{model}:latest", _ANY_MODEL)
    return next((windows[name] for name in names if name in windows), None)


def is_window_filled(reply: Any, max_tokens: int, window: int | None) -> bool:
    """Return True if the prompt of `reply` plus `max_tokens` equals `window`, as after KoboldCpp cuts it."""
    total_tokens = get_reported_tokens(reply, "prompt_tokens") + max_tokens
    return window is not None and abs(total_tokens - window) <= _BOUNDARY_TOLERANCE_TOKENS


def is_prompt_truncated(reply: Any, system: str, user: str, max_tokens: int, window: int | None) -> bool:
    """Return True if the usage in `reply` shows that the server dropped part of `system` and `user`.

    `max_tokens` is the limit that was sent, and `window` the size that the server reports, if any.
    """
    estimated_tokens = estimate_tokens(system + user)
    prompt_tokens = get_reported_tokens(reply, "prompt_tokens")
    if prompt_tokens < _MIN_TRUNCATED_TOKENS:
        return window is not None and estimated_tokens > window
    # Some servers omit cached tokens from `prompt_tokens`, and may have cached `system` without saying so.
    if prompt_tokens + get_cached_tokens(reply) < len(_TOKEN_PIECE.findall(user)) * _PIECE_MARGIN:
        return True
    # Ollama cuts the prompt to the window, or to half of it.
    is_below_estimate = prompt_tokens < estimated_tokens * _PIECE_MARGIN
    sizes = [window] if window else _COMMON_WINDOWS if is_below_estimate else []
    return any(
        is_window_filled(reply, max_tokens, size)
        or is_window_filled(reply, 0, size)
        or (is_below_estimate and is_window_filled(reply, 0, size // 2))
        for size in sizes
    )
