"""Language-independent word overlap of two texts."""

import regex

from memoryd.core.text import normalize_text

# Unlike `find_words`, this skips digits and short words, and splits Chinese and Japanese by character.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\W\d_]{3,}")
_STEM_LETTERS = 4


def extract_prefix_stems(text: str) -> set[str]:
    return {word[:_STEM_LETTERS] for word in _WORD.findall(normalize_text(text))}


def compute_overlap(first: str, second: str, ignored_text: str = "") -> float:
    """Return the fraction of the shorter text's stems that occur in the other.

    The stems of `ignored_text` are excluded.
    """
    first_stems, second_stems = (
        extract_prefix_stems(text) - extract_prefix_stems(ignored_text) for text in (first, second)
    )
    return (
        len(first_stems & second_stems) / min(len(first_stems), len(second_stems))
        if first_stems and second_stems
        else float(normalize_text(first) == normalize_text(second))
    )
