"""Splitting of text into words, in any script."""

import regex

# Character classes for the `regex` module, in its (?V1) syntax. Korean counts as unspaced, since it attaches
# particles to its words.
UNSPACED_SCRIPT_CHAR = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
SPACED_SCRIPT_CHAR = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED_SCRIPT_CHAR}]"

_WORD = regex.compile(
    rf"(?V1){SPACED_SCRIPT_CHAR}{{1,40}}|{UNSPACED_SCRIPT_CHAR}{{1,200}}|\p{{Emoji_Presentation}}"
)
_ASCII_WORD = regex.compile("[A-Za-z0-9]{1,40}")


def find_words(text: str) -> list[str]:
    """Return the words of `text` as written. An emoji is one word, and so is a run of an unspaced script."""
    return (_ASCII_WORD if text.isascii() else _WORD).findall(text)
