"""Message text as schema version 0001 normalized it.

That version's tombstones and digests are hashes of this text, and a hash cannot be migrated. These functions
only identify such messages when they are resent; nothing new is stored in this form.
"""

import re
from collections.abc import Container

from memoryd.core.text import hash_text

_LEGACY_HIDDEN_BLOCKS = re.compile(
    r"<(recalled_memory|memory_context)\b[^>]{0,200}>.*?(?:</\1>|\Z)"
    r"|<(think|thinking|reasoning)>.*?</\2>|\A\s*<(?:think|thinking|reasoning)>.*"
    r'|<details\s+type="(?:reasoning|tool_calls|code_interpreter)".*?(?:</details>|\Z)',
    re.DOTALL | re.IGNORECASE,
)


def has_markup(content: str) -> bool:
    """Return False if the legacy text and the current text of `content` cannot differ."""
    return any(character in content for character in "<[◁")


def to_legacy_text(content: str) -> str:
    return (_LEGACY_HIDDEN_BLOCKS.sub("", content) if "<" in content else content).strip()


def list_text_variants(text: str, content: str) -> list[str]:
    """Return `text` and the other texts that may be stored for the raw `content`, longest first."""
    variants = {to_legacy_text(content)}
    before, closing_tag, after = content.partition("</think>")
    if closing_tag and "<think>" not in before:  # the proxy's rule for replies
        variants.add(to_legacy_text(after))
    return sorted(variants - {""} | {text}, key=len, reverse=True)


def find_stored_text(text: str, content: str, stored_digests: Container[str]) -> str:
    """Return the variant of `text` whose digest is in `stored_digests`, or `text` if there is none."""
    variants = list_text_variants(text, content)
    return next(
        (variant for variant in variants if len(variants) > 1 and hash_text(variant) in stored_digests), text
    )
