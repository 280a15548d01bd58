"""A conservative token estimate, so that a budget holds for an unknown tokenizer.

Each UTF-8 byte has a cost in hundredths of a token: about one token, the maximum for a byte-level tokenizer,
unless real vocabularies are known to need less. bench/tokens.py checks the costs against real tokenizers.
"""

import json
import string
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

MESSAGE_TOKENS = 5  # the role and the separators of a chat template
REPLY_TOKENS = 3  # the template's opening of the reply
ATTACHMENT_TOKENS = 1600  # an image, audio or file part, whose real cost depends on the model
MAX_CACHED_CHARS = 4000

_COMMON_WORDS_TEXT = (
    b"the and that you your with was were have has had this for it's i'm what they she his her of "
    b"but not are from about been would there their it my when how just like can will who"
)
_COMMON_ENGLISH_WORDS = frozenset(_COMMON_WORDS_TEXT.split())
_ENGLISH_WORD_DISCOUNT = 650


def _build_byte_costs(letter: int, space: int) -> np.ndarray:
    costs = np.full(256, 100)
    costs[list(string.ascii_lowercase.encode())] = letter
    costs[ord(" ")] = space
    # A space merges with the next word, but is a separate token before a digit or a rare character.
    costs[list(string.digits.encode())] = 130
    # A lead byte carries the cost of its whole character.
    costs[0x80:0xC0] = 0
    costs[0xC0:0xE0] = 215
    costs[0xE0:0xF0] = 300
    costs[0xF0:] = 440
    costs[[0xD0, 0xD1]] = 85  # Cyrillic
    costs[[0xCE, 0xCF, 0xD7, 0xD8, 0xD9]] = 135  # Greek, Hebrew, Arabic
    costs[0xE3] = 150  # kana and CJK punctuation
    return costs


_DEFAULT_BYTE_COSTS = _build_byte_costs(letter=59, space=55)
_ENGLISH_BYTE_COSTS = _build_byte_costs(letter=21, space=30)


def count_tokens(text: str) -> int:
    """Estimate the tokens of `text`.

    Each common English word lowers the estimate, since vocabularies favor English.
    """
    data = text.encode(errors="replace")
    byte_counts = np.bincount(np.frombuffer(data, np.uint8), minlength=256)
    discount = _ENGLISH_WORD_DISCOUNT * sum(map(_COMMON_ENGLISH_WORDS.__contains__, data.lower().split()))
    return -(
        -int(max(byte_counts @ _DEFAULT_BYTE_COSTS - discount, byte_counts @ _ENGLISH_BYTE_COSTS)) // 100
    )


def count_tokens_cached(text: str) -> int:
    """Return `count_tokens(text)`.

    Texts up to `MAX_CACHED_CHARS` are cached, because they recur in every request.
    """
    return _count_tokens_lru(text) if len(text) <= MAX_CACHED_CHARS else count_tokens(text)


_count_tokens_lru = lru_cache(maxsize=2048)(count_tokens)


def count_message_tokens(message: Mapping[str, Any]) -> int:
    total = MESSAGE_TOKENS
    for field, value in message.items():
        if field == "content" and isinstance(value, list):
            total += sum(map(_count_part_tokens, value))
        elif field != "role" and value is not None:
            total += count_value_tokens(value)
    return total


def count_value_tokens(value: object) -> int:
    return count_tokens_cached(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _count_part_tokens(part: object) -> int:
    if isinstance(part, dict) and part.get("type") in (
        "image_url",
        "image",
        "input_audio",
        "file",
        "video_url",
    ):
        return ATTACHMENT_TOKENS
    return 1 + count_value_tokens(part.get("text", part) if isinstance(part, dict) else part)
