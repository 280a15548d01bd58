"""Conversion of text to keyword terms.

A term is the hash of a stem, so that no index contains readable text.
"""

import threading
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache

import regex
from Stemmer import Stemmer

from memoryd.core.words import UNSPACED_SCRIPT_CHAR, find_words
from memoryd.recall.index.languages import Language, get_languages, get_stop_words

_STARTS_UNSPACED = regex.compile(UNSPACED_SCRIPT_CHAR).match
_SINGLE_CHARACTER_WORD = regex.compile(r"[\p{Han}\p{Hangul}]")
_REPEATED_LAST_CHARACTER = regex.compile(r"(.)\1+$")
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}е])\p{Mn}+")


def tokenize_text(text: str) -> list[str]:
    return find_words(unicodedata.normalize("NFKC", text).lower())


def _strip_accents(word: str) -> str:
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFD", word.casefold())))


def _build_word_set(word_lists: Iterable[str]) -> frozenset[str]:
    return frozenset(word for word_list in word_lists for word in word_list.split())


class Lexicon:
    """The combined stop words, stemmers and word lists of the configured languages."""

    def __init__(self, codes: Sequence[str]) -> None:
        self.codes = list(codes)
        self.languages: list[Language] = get_languages(codes)
        self.first_person_words = _build_word_set(language.first_person_words for language in self.languages)
        self.time_words = _build_word_set(language.time_words for language in self.languages)
        self._stop_words = _build_word_set(map(get_stop_words, codes))
        groups = [
            group.split() for language in self.languages for group in language.irregular_forms.split(",")
        ]
        self._base_forms = {form: group[0] for group in groups for form in group}
        self._stemmers = [
            Stemmer(language.name.lower(), maxCacheSize=0)
            for language in self.languages
            if language.has_stemmer
        ]
        self._stemmer_lock = threading.Lock()  # a Stemmer is not thread-safe
        self.get_word_terms = lru_cache(20_000)(self._compute_word_terms)
        self.get_topic_terms = lru_cache(20_000)(self._get_topic_terms)
        self._small_talk = {
            term for language in self.languages for term in self.extract_terms(language.small_talk)
        }

    def extract_terms(self, text: str) -> list[int]:
        return self.convert_words_to_terms(tokenize_text(text))

    def extract_topic_terms(self, text: str) -> frozenset[int]:
        return frozenset(term for word in tokenize_text(text) for term in self.get_topic_terms(word))

    def convert_words_to_terms(self, words: Iterable[str]) -> list[int]:
        return [term for terms in map(self.get_word_terms, words) for term in terms]

    def is_small_talk(self, word: str) -> bool:
        """Return whether `word` has no topical content, ignoring repetitions of its last character."""
        spellings = (word, _REPEATED_LAST_CHARACTER.sub(r"\1", word))
        return not word[0].isalnum() or any(
            self._small_talk.issuperset(self.get_word_terms(s)) for s in spellings
        )

    def _get_topic_terms(self, word: str) -> tuple[int, ...]:
        """Return the terms of `word`, or none if it is small talk."""
        return () if self.is_small_talk(word) else self.get_word_terms(word)

    def _compute_word_terms(self, word: str) -> tuple[int, ...]:
        if _STARTS_UNSPACED(word):
            # Scripts without word separators are indexed as character bigrams.
            pairs = [word[i : i + 2] for i in range(len(word) - 1)]
            stems = [
                s for s in pairs + _SINGLE_CHARACTER_WORD.findall(word) or [word] if s not in self._stop_words
            ]
        elif word in self._stop_words:
            stems = []
        else:
            normalized_word = _strip_accents(self._base_forms.get(word, word))
            with self._stemmer_lock:
                stems = sorted(
                    {stemmer.stemWord(normalized_word) for stemmer in self._stemmers} or {normalized_word}
                )
        return tuple(zlib.crc32(stem.encode()) for stem in stems)
