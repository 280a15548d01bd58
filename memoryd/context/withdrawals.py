"""Lookup of the withdrawn facts that a message, lore entry, summary or recap still states."""

from collections.abc import Iterable
from dataclasses import dataclass

from memoryd.core.words import find_words
from memoryd.recall.index.statements import split_sentences
from memoryd.recall.index.terms import Lexicon
from memoryd.store.memos.withdrawals import WithdrawnFact
from memoryd.store.tables import Memo

_MAX_FACTS_PER_TEXT = 3
# The fractions of a fact's terms that a text needs if it is derived from the fact's source, and otherwise.
_MIN_DERIVED_COVERAGE, _MIN_COVERAGE = 1 / 3, 2 / 3


@dataclass(frozen=True)
class _IndexedFact:
    withdrawn: WithdrawnFact
    terms: frozenset[int]
    key_terms: frozenset[int]  # of its names and its longest other word

    def is_stated_in_derived(self, terms: set[int]) -> bool:
        return bool(self.key_terms & terms) or len(self.terms & terms) > _MIN_DERIVED_COVERAGE * len(
            self.terms
        )

    def is_stated_in_sentence(self, terms: set[int]) -> bool:
        has_key_terms = len(self.key_terms) > 1 and self.key_terms <= terms
        return has_key_terms or len(self.terms & terms) >= max(1, _MIN_COVERAGE * len(self.terms))


class WithdrawalIndex:
    """An immutable index of `withdrawn_facts`, shared between prompts."""

    def __init__(self, lexicon: Lexicon, withdrawn_facts: Iterable[WithdrawnFact] = ()) -> None:
        self._lexicon = lexicon
        self._entries = [*map(self._index_fact, withdrawn_facts)]

    def _index_fact(self, withdrawn: WithdrawnFact) -> _IndexedFact:
        extract_terms, fact = self._lexicon.extract_terms, withdrawn.fact
        # A built-in fact is a quotation after an attribution.
        statement = quotations[-1] if (quotations := fact.text.split('"')[1::2]) else fact.text
        terms = frozenset(extract_terms(statement)).difference(extract_terms(fact.subject))
        words = [word for word in find_words(statement) if not terms.isdisjoint(extract_terms(word))]
        longest_word = max((word for word in words if not word.istitle()), key=len, default="")
        key_words = [*filter(str.istitle, words), longest_word]
        return _IndexedFact(withdrawn, terms, frozenset(extract_terms(" ".join(key_words))))

    def find_withdrawn_facts(
        self, text: str, *, turn_id: int | None = None, memo_id: int | None = None, is_complete: bool = False
    ) -> list[Memo]:
        """Return the withdrawn facts that `text`, from the message `turn_id` or the memo `memo_id`, states.

        `is_complete` marks a whole message, which states the facts that cite it in whatever words.
        """
        if not self._entries:
            return []
        sentence_terms = [set(self._lexicon.extract_terms(sentence)) for sentence in split_sentences(text)]
        terms = set[int]().union(*sentence_terms)

        def is_stated(entry: _IndexedFact) -> bool:
            is_source = turn_id in entry.withdrawn.turn_ids
            if is_source or memo_id in entry.withdrawn.memo_ids:
                return (is_source and is_complete) or entry.is_stated_in_derived(terms)
            return not entry.terms.isdisjoint(terms) and any(map(entry.is_stated_in_sentence, sentence_terms))

        facts_by_text = {e.withdrawn.fact.text: e.withdrawn.fact for e in self._entries if is_stated(e)}
        return list(facts_by_text.values())[-_MAX_FACTS_PER_TEXT:]
