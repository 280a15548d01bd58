"""Lexical matching of the text to forget. Semantic matching is not used, because erasure is irreversible."""

from collections.abc import Iterable

import ahocorasick
import regex

from memoryd.core.errors import InvalidInputError
from memoryd.core.text import normalize_text
from memoryd.core.words import SPACED_SCRIPT_CHAR
from memoryd.recall.index.terms import Lexicon, tokenize_text
from memoryd.services.forgetting.prefilter import Prefilter

_EXTRA_SPAN_WORDS = 12
_MIN_QUOTE_BYTES = 30  # shorter texts recur by chance
_match_inside_word = regex.compile(rf"(?V1)(?<={SPACED_SCRIPT_CHAR})(?={SPACED_SCRIPT_CHAR})").match


class TextMatcher:
    def __init__(self, text: str, lexicon: Lexicon) -> None:
        self._phrase, self._lexicon, word_list = normalize_text(text), lexicon, tokenize_text(text)
        self.terms = set(lexicon.convert_words_to_terms(word_list))
        if not word_list or (not self.terms and len(word_list) < 3):
            raise InvalidInputError("That is too common to forget by search. Give more words, or an id.")
        self._content_word_count = len({word for word in word_list if lexicon.get_word_terms(word)})
        self._max_span_words = 2 * len(word_list) + _EXTRA_SPAN_WORDS
        self._prefilter = Prefilter(lexicon, self.terms, [self._phrase])

    def may_match(self, text: str) -> bool:
        """Run a fast prefilter that returns True for every `text` that matches or is similar."""
        terms, may_contain_phrase = self._prefilter.scan_text(text)
        return may_contain_phrase or 0 < len(terms) == len(self.terms)

    def is_match(self, text: str) -> bool:
        """Return True if `text` has the phrase as whole words, or all its content words close together."""
        return self._contains_phrase(normalize_text(text)) or (
            self._content_word_count > 1
            and self._has_every_term(text)
            and self._contains_terms_within_span(tokenize_text(text))
        )

    def is_similar(self, text: str) -> bool:
        return self._has_every_term(text) or self._phrase in normalize_text(text)

    def _has_every_term(self, text: str) -> bool:
        return 0 < len(self._prefilter.scan_text(text)[0]) == len(self.terms)

    def _contains_phrase(self, text: str) -> bool:
        start = -1
        while (start := text.find(self._phrase, start + 1)) >= 0:
            phrase_end = start + len(self._phrase)
            if not _match_inside_word(text, start) and not _match_inside_word(text, phrase_end):
                return True
        return False

    def _contains_terms_within_span(self, word_list: list[str]) -> bool:
        last_index_by_term: dict[int, int] = {}
        for index, word in enumerate(word_list):
            for term in self.terms.intersection(self._lexicon.get_word_terms(word)):
                last_index_by_term[term] = index
                if (
                    len(last_index_by_term) == len(self.terms)
                    and index - min(last_index_by_term.values()) < self._max_span_words
                ):
                    return True
        return False


class QuoteMatcher:
    """Detects texts that contain one of the given texts in full."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.phrases = {text for text in map(normalize_text, texts) if self.is_distinctive(text)}
        self._automaton = ahocorasick.Automaton()
        for phrase in self.phrases:
            self._automaton.add_word(phrase, True)
        self._automaton.make_automaton()

    @staticmethod
    def is_distinctive(text: str) -> bool:
        return len(text.encode()) >= _MIN_QUOTE_BYTES

    def is_quoted_in(self, text: str) -> bool:
        return bool(text and len(self._automaton)) and any(self._automaton.iter(normalize_text(text)))


def have_similar_terms(first: set[int], second: set[int]) -> bool:
    """Return True if `first` and `second` share more than half of the terms of the smaller set."""
    return 2 * len(first & second) > min(len(first), len(second))
