"""Text utilities shared by all layers."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

from memoryd.core.markup import BlockFormat, remove_blocks
from memoryd.core.reasoning import strip_reasoning
from memoryd.core.types import Role

MEMORY_TAG = "recalled_memory"
CHARS_PER_TOKEN = 4  # an estimate for ASCII text

_MEMORY_FORMATS = tuple(
    BlockFormat(rf"<{tag}\b[^>]{{0,200}}>", f"</{tag}>", may_be_unclosed=True)
    for tag in (MEMORY_TAG, "memory_context")
)
_INVALID_CHARACTERS = re.compile("[\0\ud800-\udfff]")
_FOLDING_TABLE = {
    code: unicodedata.normalize("NFD", chr(code))[0].lower()
    for code in range(0x41, 0x250)
    if chr(code).isalpha()
} | {code: chr(code).lower() for code in range(0x400, 0x430)}
_FOLDING_TABLE[ord("’")] = "'"


def strip_reasoning_and_memory(content: str, role: str = Role.ASSISTANT) -> str:
    """Remove injected memory from `content`, and reasoning blocks too unless `role` is the user."""
    return remove_blocks(content if role == Role.USER else strip_reasoning(content), _MEMORY_FORMATS).strip()


def sanitize_text(text: str) -> str:
    """Replace NUL and surrogate code points, which the databases reject, with U+FFFD."""
    return _INVALID_CHARACTERS.sub("\ufffd", text)


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def normalize_text(text: str) -> str:
    """Return `text` in NFKC, case-folded and with collapsed whitespace, for comparison."""
    return collapse_whitespace(unicodedata.normalize("NFKC", text).casefold())


def fold_characters(text: str) -> str:
    """Lowercase `text` and strip its accents character by character, so that offsets are preserved."""
    return text.lower() if text.isascii() else text.translate(_FOLDING_TABLE)


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def estimate_tokens(text: str) -> int:
    return estimate_tokens_from_size(len(text), len(text.encode(errors="replace")))


def estimate_tokens_from_size(char_count: int, byte_count: int) -> int:
    """Estimate a token count: one per `CHARS_PER_TOKEN` characters, plus one per two extra UTF-8 bytes."""
    return math.ceil(char_count / CHARS_PER_TOKEN) + math.ceil((byte_count - char_count) / 2)


def truncate_text(text: str, max_chars: int) -> str:
    """Truncate `text` to `max_chars`, including an ellipsis, at a word boundary if possible."""
    if len(text) <= max_chars:
        return text
    head = text[: max_chars - 1]
    space_index = head.rfind(" ")
    return (head[:space_index] if space_index > max_chars // 2 else head).rstrip() + "…"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` and its noun, such as "1,200 entries". `plural` defaults to the regular form."""
    plural = plural or re.sub("(?<=[^aeiou])y$", "ie", singular) + "s"
    return f"{count:,} {singular if count == 1 else plural}"


def list_part_texts(parts: Iterable[object], *extra_types: str) -> list[str]:
    """Return the texts in `parts`, a message's content array.

    Accepts strings, and objects whose type is "text" or one of `extra_types`.
    """
    text_types = ("text", *extra_types)
    texts = (
        part.get("text")
        if isinstance(part, dict) and normalize_text(str(part.get("type"))) in text_types
        else part
        for part in parts
    )
    return [text for text in texts if isinstance(text, str)]


def truncate_middle(text: str, max_chars: int) -> str:
    """Truncate `text` to `max_chars` by replacing its middle with an ellipsis."""
    if len(text) <= max_chars:
        return text
    half = (max_chars - 3) // 2
    return f"{text[:half]}\n…\n{text[-half:]}"


def split_by_tokens(text: str, max_tokens: int) -> Iterator[str]:
    """Split `text` into chunks of at most `max_tokens`, at word boundaries if possible."""
    start = 0
    while start < len(text):
        chunk = text[start : start + max_tokens * CHARS_PER_TOKEN]
        while (token_count := estimate_tokens(chunk)) > max_tokens and len(chunk) > 1:
            chunk = chunk[: max(1, len(chunk) * max_tokens // token_count)]
        if start + len(chunk) < len(text) and (space_index := chunk.rfind(" ")) > len(chunk) // 2:
            chunk = chunk[: space_index + 1]
        start += len(chunk)
        yield chunk
