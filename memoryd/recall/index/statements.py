"""Separates what a message states from its questions, requests and pleasantries."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from memoryd.core.sentences import SENTENCE_BOUNDARY
from memoryd.recall.index.terms import Lexicon, tokenize_text

# The number of a list item stays with the item's text.
_SENTENCE_BOUNDARY = re.compile(rf"(?<!\b\d\.){SENTENCE_BOUNDARY}")
# A remark on the other person ("I love your attitude") is a statement only with this many topic terms.
_MIN_TERMS_OF_REMARK = 4
_MIN_TERMS_OF_ASSERTION = 2


def split_sentences(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_BOUNDARY.split(text) if (sentence := part.strip())]


class Sentence(NamedTuple):
    text: str
    topic_terms: frozenset[int]  # without stop words, small talk and speakers' names
    is_first_person: bool
    is_statement: bool
    starts_with_pronoun: bool


class Relative(NamedTuple):
    """The terms of "sister" and "Ingrid" in "my sister Ingrid"."""

    relation_term: int
    name_term: int


def _join_patterns(lists: Iterable[str]) -> str:
    return (
        "|".join(pattern.strip() for patterns in lists for pattern in patterns.split(",") if pattern)
        or "(?!)"
    )


class StatementParser:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        languages = lexicon.languages
        self._request = re.compile(
            rf"(?:{_join_patterns(one.requests for one in languages)})\b", re.IGNORECASE
        )
        self._assertion = re.compile(
            rf"\b(?:{_join_patterns(one.assertions for one in languages)})\b", re.IGNORECASE
        )
        self._retraction = re.compile(
            rf"\b(?:{_join_patterns(one.retractions for one in languages)})\b", re.IGNORECASE
        )
        self._subordinators = frozenset(word for one in languages for word in one.subordinators.split())
        self._second_person = frozenset(word for one in languages for word in one.second_person.split())
        self._pronouns = frozenset(word for one in languages for word in one.pronouns.split())
        relation_groups = [group.split() for one in languages for group in one.relations.split(",") if group]
        # Synonyms such as "dog" and "puppy" share the term of the first.
        self._relation_terms = {
            word: terms[0]
            for group in relation_groups
            if (terms := lexicon.extract_terms(group[0]))
            for word in group
        }
        self.synonym_terms = {
            self._relation_terms[group[0]]: lexicon.convert_words_to_terms(group)
            for group in relation_groups
            if group[0] in self._relation_terms
        }
        relation = "|".join(self._relation_terms) or "(?!)"
        naming = _join_patterns(one.naming for one in languages)
        name = r"[A-ZÀ-Þ][a-zß-ÿ]{1,30}"
        self._relation_then_name = re.compile(
            rf"\b((?i:{relation}))(?:,? (?:{naming}))?,? ({name})\b(?!['’]m)"
        )
        self._name_then_relation = re.compile(rf"\b({name})(?:,| is| \() ?(?:my|our) (?:\w+ )?({relation})\b")

    def parse_sentences(self, text: str, speaker_terms: Collection[int]) -> list[Sentence]:
        """Split `text` into sentences. `speaker_terms` are the terms of the speakers' names."""
        sentences = []
        for sentence in split_sentences(text):
            sentence_words = tokenize_text(sentence)
            topic_terms = self.get_topic_terms(sentence_words, speaker_terms)
            is_second_person = not self._second_person.isdisjoint(sentence_words)
            is_question = sentence.rstrip('"”)*!')[-1:] in "?？" or bool(self._request.match(sentence))
            is_statement = not is_question and len(topic_terms) >= (
                _MIN_TERMS_OF_REMARK if is_second_person else 1
            )
            is_first_person = not self._lexicon.first_person_words.isdisjoint(sentence_words)
            if is_first_person and not is_statement and len(topic_terms) >= _MIN_TERMS_OF_ASSERTION:
                is_statement = self._has_assertion(sentence)
            starts_with_pronoun = not self._pronouns.isdisjoint(sentence_words[:1])
            sentences.append(
                Sentence(sentence, topic_terms, is_first_person, is_statement, starts_with_pronoun)
            )
        return sentences

    def is_retraction(self, sentence: str) -> bool:
        """Return whether `sentence` withdraws or reverses the one before it, as "Not anymore" does."""
        return bool(self._retraction.search(sentence))

    def _has_assertion(self, sentence: str) -> bool:
        """Return whether `sentence` has a clause such as "I'm vegan" in "I'm vegan, so where can I eat?"."""
        return any(
            self._subordinators.isdisjoint(tokenize_text(sentence[max(0, start - 20) : start])[-1:])
            for start in map(re.Match.start, self._assertion.finditer(sentence))
        )

    def get_topic_terms(self, text_words: Iterable[str], speaker_terms: Collection[int]) -> frozenset[int]:
        terms = chain.from_iterable(map(self._lexicon.get_topic_terms, text_words))
        return frozenset(terms).difference(speaker_terms)

    def get_relation_terms(self, text_words: Iterable[str]) -> set[int]:
        """Return the terms of the words for relatives and pets among `text_words`."""
        return {self._relation_terms[word] for word in text_words if word in self._relation_terms}

    def find_relative(self, text: str, speaker_terms: Collection[int]) -> Relative | None:
        """Return the first relative or pet that `text` names, unless the name is a speaker's."""
        pairs = [
            *self._relation_then_name.findall(text),
            *((relation, name) for name, relation in self._name_then_relation.findall(text)),
        ]
        for relation, name in pairs:
            name_terms = self._lexicon.get_topic_terms(tokenize_text(name)[0])
            relation_term = self._relation_terms.get(relation.lower())
            if relation_term and name_terms and name_terms[0] not in speaker_terms:
                return Relative(relation_term, name_terms[0])
        return None


@lru_cache(2)
def get_statement_parser(lexicon: Lexicon) -> StatementParser:
    return StatementParser(lexicon)
