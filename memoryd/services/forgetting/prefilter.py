"""A fast prefilter for scanning all texts of a space. It has no false negatives."""

import re
from collections.abc import Iterable, Set

import ahocorasick

from memoryd.core.text import normalize_text
from memoryd.recall.index.terms import Lexicon

_ASCII_SEPARATORS = re.compile(r"[^a-z0-9\x80-\U0010ffff]+")
_ASCII_WORD_TABLE = bytes(
    ord(char.lower() if char.isalnum() else " ") for char in map(chr, range(128))
).ljust(256)
_MAX_CACHED_CHARS = 40  # a longer token is unlikely to recur
_NO_MATCH = frozenset[int](), False


def _split_tokens(text: str) -> list[str]:
    """Split `text` only at positions that no word and no case or accent normalization spans."""
    return (text.encode().translate(_ASCII_WORD_TABLE).decode() if text.isascii() else text).split()


class Prefilter:
    """Caches a result per distinct token, so that most texts are rejected with one set operation."""

    def __init__(self, lexicon: Lexicon, terms: Set[int], phrases: Iterable[str]) -> None:
        """Index `phrases`, which must be normalized.

        The caller may later remove items from `terms`, but not add any.
        """
        self._lexicon, self._terms = lexicon, terms
        self._unmatched_tokens: set[str] = set()
        self._matched_tokens: dict[str, tuple[set[int], bool]] = {}
        self._anchors = ahocorasick.Automaton()
        self._has_unanchored_phrase = False
        for phrase in phrases:
            # In any occurrence of the phrase, its longest word is inside a single token.
            anchor = max(_ASCII_SEPARATORS.split(phrase), key=len)
            self._has_unanchored_phrase |= not anchor
            self._anchors.add_word(anchor, True)
        self._anchors.make_automaton()

    def scan_text(self, text: str) -> tuple[Set[int], bool]:
        """Return exactly the terms that `text` contains, and whether it may contain one of the phrases."""
        tokens = _split_tokens(text)
        if self._unmatched_tokens.issuperset(tokens) and not self._has_unanchored_phrase:
            return _NO_MATCH
        matched_terms, may_contain_phrase = set[int](), self._has_unanchored_phrase
        for token in set(tokens) - self._unmatched_tokens:
            terms, has_anchor = self._matched_tokens.get(token) or self._scan_token(token)
            terms &= self._terms
            matched_terms |= terms
            may_contain_phrase |= has_anchor
            if len(token) > _MAX_CACHED_CHARS:
                continue
            if terms or has_anchor:
                self._matched_tokens[token] = terms, has_anchor
            else:
                self._unmatched_tokens.add(token)
        return matched_terms, may_contain_phrase

    def _scan_token(self, token: str) -> tuple[set[int], bool]:
        terms = set(self._lexicon.extract_terms(token) if self._terms else ())
        return terms, bool(len(self._anchors)) and any(self._anchors.iter(normalize_text(token)))
