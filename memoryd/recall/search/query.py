"""Query parsing: terms, speaker, time period and references to earlier turns."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from memoryd.core.dates.ranges import Period
from memoryd.core.types import Role
from memoryd.recall.index.statements import get_statement_parser
from memoryd.recall.index.terms import Lexicon, tokenize_text
from memoryd.recall.search.dates import PeriodParser

_MAX_EMBEDDED_WORDS = 64
_MAX_WORD_CHARS = 200
MAX_HISTORY_TURNS = 2
_MAX_HISTORY_WORDS = 6
_HISTORY_WEIGHT = 0.5
_MAX_FOLLOW_UP_TERMS = 3
_MAX_SHORT_REMARK_WORDS = 8
_NAME_WEIGHT = 0.2  # a speaker's name usually identifies the author, not the topic
_DATE_WEIGHT = 0.3  # a date usually identifies the message time, not the topic
_VOCATIVE = re.compile(
    r"(?:^|(?<=,) ?|(?<=^hi) |(?<=^hey) |(?<=^hello) )(\w{1,40})(?=[,!?.]|$)", re.IGNORECASE
)


@dataclass(frozen=True)
class ParsedQuery:
    terms: dict[int, float]  # with the weight of each
    query_words: list[str]  # the words to embed
    terms_per_word: list[list[int]]
    speaker_terms: frozenset[int]  # terms of the speakers' names that it mentions
    relation_terms: frozenset[int]  # of its words for relatives and pets
    role: Role | None  # the author's role, implied by "I" or "you"
    period: Period | None
    asks_when: bool
    is_about_chat: bool  # it asks what was said, so that old questions may be the answer
    is_first_person: bool  # apart from "tell me" and the like
    is_personal: bool  # about the chat's participants, which raises relevance
    is_short_remark: bool  # a short remark that is partly small talk
    is_small_talk: bool  # consists only of small talk
    time_filter: Period | None = None  # unlike `period`, it excludes what was said at other times


def _compile_phrases(phrase_lists: Iterable[str]) -> re.Pattern[str]:
    phrases = [phrase.strip() for phrase_list in phrase_lists for phrase in phrase_list.split(",") if phrase]
    return re.compile(rf"\b(?:{'|'.join(phrases) or '(?!)'})\b")


def _select_embedded_words(text: str) -> list[str]:
    """Return the first and last words of `text`.

    A long message tends to start with its topic and end with its question.
    """
    tokens, half = text.split(), _MAX_EMBEDDED_WORDS // 2
    return [word[:_MAX_WORD_CHARS] for word in tokens[:half] + tokens[half:][-half:]]


class QueryParser:
    def __init__(self, lexicon: Lexicon, period_parser: PeriodParser) -> None:
        self._lexicon = lexicon
        self._period_parser = period_parser
        self._when_pattern = _compile_phrases(language.time_questions for language in lexicon.languages)
        self._question_pattern = _compile_phrases(language.question_words for language in lexicon.languages)
        self._about_chat = _compile_phrases(language.about_chat for language in lexicon.languages)
        self._request_objects = _compile_phrases(language.request_objects for language in lexicon.languages)
        self._second_person_pattern = _compile_phrases(
            language.second_person_words for language in lexicon.languages
        )
        self._assistant_reference_pattern = _compile_phrases(
            language.assistant_references for language in lexicon.languages
        )
        self._personal_pattern = _compile_phrases(
            language.personal_patterns or language.first_person_words.replace(" ", ",")
            for language in lexicon.languages
        )
        self._back_reference_pattern = _compile_phrases(
            language.history_references for language in lexicon.languages
        )
        self._weak_back_reference_pattern = _compile_phrases(
            language.weak_history_references for language in lexicon.languages
        )
        self._first_person_forms = lexicon.languages[0].first_person_words.split()[:2]

    def parse_query(
        self,
        query: str,
        history: Sequence[str],
        speaker_terms: Collection[int],
        now: datetime,
        newest_timestamp: float,
    ) -> ParsedQuery:
        query = self._strip_vocative(query, speaker_terms)
        lexicon = self._lexicon
        lowercase_query = query.lower().replace("’", "'")
        tokens = tokenize_text(query)
        query_terms = dict.fromkeys(lexicon.convert_words_to_terms(tokens), 1.0)
        name_terms = frozenset(term for term in query_terms if term in speaker_terms)
        period, date_words = self._period_parser.find_period(query, now, newest_timestamp)
        query_without_date = (
            re.sub(re.escape(date_words), " ", query, count=1, flags=re.IGNORECASE) if period else query
        )
        query_words = _select_embedded_words(query_without_date) or _select_embedded_words(query)
        terms = query_terms | dict.fromkeys(lexicon.extract_terms(date_words), _DATE_WEIGHT)
        if name_terms and len(name_terms) < len(query_terms):
            terms |= dict.fromkeys(name_terms, _NAME_WEIGHT)
            query_words = self._to_first_person(query_words, name_terms)
        topic_terms = self._extract_topic_terms(tokens, name_terms)
        is_personal = bool(
            self._personal_pattern.search(lowercase_query)
            or self._assistant_reference_pattern.search(lowercase_query)
        )
        is_question = "?" in query or "？" in query or bool(self._question_pattern.match(lowercase_query))
        # Such as "why?" or "who is she?".
        is_termless_question = (
            is_question and not query_terms and not self._second_person_pattern.search(lowercase_query)
        )
        is_follow_up = bool(history) and (
            (is_termless_question and len(tokens) <= 2)
            or (
                bool(topic_terms or is_termless_question)
                and self._refers_to_history(lowercase_query, tokens, topic_terms)
            )
        )
        if is_follow_up:
            history_words = self._select_history_words(history)
            terms = dict.fromkeys(lexicon.extract_terms(" ".join(history_words)), _HISTORY_WEIGHT) | terms
            query_words = history_words + query_words
        # "Where should we eat today?" has a period too, but asks nothing about the chat.
        is_past_period = period is not None and period.end <= now.timestamp()
        return ParsedQuery(
            terms=terms,
            query_words=query_words,
            terms_per_word=[lexicon.extract_terms(word) for word in query_words],
            speaker_terms=name_terms,
            relation_terms=frozenset(get_statement_parser(lexicon).get_relation_terms(tokens)),
            role=self._detect_role(lowercase_query, tokens),
            period=period,
            is_about_chat=bool(is_past_period or self._about_chat.search(lowercase_query)),
            asks_when=bool(self._when_pattern.search(lowercase_query)),
            is_first_person=not lexicon.first_person_words.isdisjoint(
                tokenize_text(self._request_objects.sub("", lowercase_query))
            ),
            is_personal=is_personal or bool(name_terms),
            is_short_remark=not (is_question or is_personal)
            and len(tokens) <= _MAX_SHORT_REMARK_WORDS
            and len(topic_terms) < len(query_terms),
            is_small_talk=not (topic_terms or is_follow_up or (is_question and (is_personal or name_terms))),
        )

    def _strip_vocative(self, query: str, speaker_terms: Collection[int]) -> str:
        """Remove a speaker's name that only addresses them, as in "Mira, where do I live?"."""

        def remove_speaker_name(match: re.Match[str]) -> str:
            return (
                ""
                if any(term in speaker_terms for term in self._lexicon.extract_terms(match[1]))
                else match[0]
            )

        stripped_query = _VOCATIVE.sub(remove_speaker_name, query) if speaker_terms else query
        return stripped_query.lstrip(", ") if any(map(str.isalnum, stripped_query)) else query

    def _refers_to_history(self, lowercase_query: str, tokens: list[str], topic_terms: set[int]) -> bool:
        if self._back_reference_pattern.search(lowercase_query):
            return len(topic_terms) <= _MAX_FOLLOW_UP_TERMS
        is_vague = not topic_terms or (
            len(topic_terms) == 1 and self._lexicon.first_person_words.isdisjoint(tokens)
        )
        return is_vague and bool(self._weak_back_reference_pattern.search(lowercase_query))

    def _select_history_words(self, history: Sequence[str]) -> list[str]:
        """Return a few topic words from `history`, proper names first.

        The limit keeps them from outweighing the query.
        """
        tokens = [word for turn in history[-MAX_HISTORY_TURNS:] for word in _select_embedded_words(turn)]
        sentence_start_flags = [True, *(word[-1] in ".!?:*" for word in tokens)]
        proper_names = [
            word
            for word, starts_sentence in zip(tokens, sentence_start_flags, strict=False)
            if word.istitle() and not starts_sentence
        ]
        unique_words = dict.fromkeys(word.strip('.,!?:;*"') for word in proper_names + tokens)
        return [word for word in unique_words if self._extract_topic_terms(tokenize_text(word), frozenset())][
            :_MAX_HISTORY_WORDS
        ]

    def _extract_topic_terms(self, tokens: list[str], name_terms: frozenset[int]) -> set[int]:
        topic_words = (word for word in set(tokens) if not self._lexicon.is_small_talk(word))
        return set(self._lexicon.convert_words_to_terms(topic_words)) - name_terms

    def _detect_role(self, lowercase_query: str, tokens: list[str]) -> Role | None:
        if self._assistant_reference_pattern.search(lowercase_query):
            return Role.ASSISTANT
        return None if self._lexicon.first_person_words.isdisjoint(tokens) else Role.USER

    def _to_first_person(self, query_words: list[str], name_terms: frozenset[int]) -> list[str]:
        """Replace speaker names in `query_words` with "I" or "my".

        A name would match only messages that address that speaker.
        """
        result: list[str] = []
        for word in query_words:
            terms = self._lexicon.extract_terms(word)
            if not terms or not name_terms.issuperset(terms):
                result.append(word)
            elif self._first_person_forms:
                if result[-1:] == self._first_person_forms[:1]:  # the second part of a full name
                    result.pop()
                result.append(self._first_person_forms["'" in word or "’" in word])
        return result
