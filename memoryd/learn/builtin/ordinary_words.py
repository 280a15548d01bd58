"""Detection of capitalized words that are not names, for the lore keys of both extractors."""

import re

from memoryd.core.text import fold_characters
from memoryd.core.types import Frame
from memoryd.learn.builtin.language import detect_language

_LABEL = re.compile(r"(?:[A-Za-z]|Mk)\.?\d{1,2}(?:\.\d+)?")  # a version or an index, such as V4 or Q3
_SENTENCE_START = re.compile(r"(?:\A|[.!?…:\n\"“*(—])\W*\Z")
_NUMBER_WORDS = "one|two|three|four|five|six|seven|eight|nine|ten"
_NUMBER = re.compile(rf" (?:\d|[A-HJ-Z]\b|[IVX]{{2,}}\b|(?i:{_NUMBER_WORDS})\b)")
_NUMBER_OR_TITLE = re.compile(
    rf"{_NUMBER_WORDS}|admiral|baron(?:ess)?|captain|colonel|commander|count(?:ess)?|doctor|duchess|duke|"
    r"general|king|lady|lieutenant|lord|master|prince(?:ss)?|professor|queen|sergeant|sir",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r",? (?:my|our|your) |, [a-z]+[!.,]")  # "Halt, stranger!", "Guard your tongue"
_COMPOUND_START = re.compile(r"\b[Tt]he (?:[A-Z][\w-]+ )+\Z")  # "the Observation " before "Deck"
_NEXT_PART = re.compile(r" [A-Z][a-z]")
_CONTEXT_CHARS = 60


def _is_in_compound(word: re.Match[str], preceding_text: str) -> bool:
    """Return whether `word` is part of a longer name after an article, as in "the Observation Deck"."""
    is_first_part = preceding_text.lower().endswith(" the ") and _NEXT_PART.match(word.string, word.end())
    return bool(is_first_part or _COMPOUND_START.search(preceding_text))


def is_ordinary_word(key: str, chat_text: str, frame: Frame) -> bool:
    """Return whether the lore key `key` is a single word that `chat_text` does not use as a name."""
    if _LABEL.fullmatch(key) or (frame == "story" and _NUMBER_OR_TITLE.fullmatch(key)):
        return True
    language = detect_language(chat_text, ())
    if not (key.isalpha() and key.istitle()) or language.cues.get("capital_nouns"):
        return False
    name_count = lowercase_count = other_count = 0
    for match in re.finditer(rf"\b{key}\b", chat_text, re.IGNORECASE):
        preceding_text = chat_text[max(0, match.start() - _CONTEXT_CHARS) : match.start()]
        if match[0].islower():
            lowercase_count += 1
        elif _NUMBER.match(chat_text, match.end()) or _is_in_compound(match, preceding_text):
            other_count += frame == "story"  # in real life these are mostly products: "the Honda Civic"
        elif not _SENTENCE_START.search(preceding_text):
            name_count += 1
        else:
            is_common = fold_characters(key) in language.non_name_words
            other_count += is_common or bool(frame == "story" and _ADDRESS.match(chat_text, match.end()))
    # A user who rarely capitalizes anything writes names in lower case too.
    has_capitals = 2 * len(re.findall(r"(?m)^\W*[A-Z]", chat_text)) > chat_text.count("\n") + 1
    return not name_count and bool(other_count or (lowercase_count and has_capitals and key in chat_text))
