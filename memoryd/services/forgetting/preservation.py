"""Selection of the facts that survive an erasure although one of their source messages is erased."""

from collections.abc import Iterator

from memoryd.core.types import MemoKind, MemoOrigin, RetirementReason
from memoryd.learn.builtin.clauses import split_sentences
from memoryd.learn.builtin.statements import strip_attribution
from memoryd.recall.index.terms import Lexicon
from memoryd.services.forgetting.matching import TextMatcher, have_similar_terms
from memoryd.store.database import Session
from memoryd.store.erasure import texts
from memoryd.store.erasure.erase import ErasureSet
from memoryd.store.memos import memos
from memoryd.store.tables import Memo


class UnrelatedFactFinder:
    """Finds the facts of erased turns that are unrelated to `forgotten_facts` and `matcher`."""

    def __init__(
        self,
        session: Session,
        lexicon: Lexicon,
        selection: ErasureSet,
        forgotten_facts: list[Memo],
        matcher: TextMatcher | None,
    ) -> None:
        self._session, self._lexicon, self._selection = session, lexicon, selection
        self._forgotten_facts, self._matcher = forgotten_facts, matcher

    def find_facts(self, turn_ids: set[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield the id of each unrelated fact of `turn_ids`, with its cues that mention a forgotten fact.

        `turn_ids` are the turns that are erased only because of the forgotten facts.
        """
        if not self._forgotten_facts:
            return
        forgotten_term_sets = [self._extract_content_terms(fact) for fact in self._forgotten_facts]
        if self._matcher:
            forgotten_term_sets.append(self._matcher.terms)
        candidate_facts = [
            memo
            for memo in memos.find_citing_memos(self._session, turn_ids)
            if memo.kind == MemoKind.FACT and memo.ended != RetirementReason.WITHDRAWN
        ]
        source_ids = memos.get_cited_turn_ids(self._session, (fact.id for fact in candidate_facts))
        for fact in candidate_facts:
            erased_source_ids = [i for i in source_ids[fact.id] if i in self._selection.turns]
            fact_terms = self._extract_content_terms(fact)
            if (
                not turn_ids.issuperset(erased_source_ids)
                or any(have_similar_terms(fact_terms, terms) for terms in forgotten_term_sets)
                or (fact.origin == MemoOrigin.BUILTIN and self._shares_sentence(fact, erased_source_ids))
            ):
                continue
            # Its cues were written from the same message, so they may mention the forgotten facts.
            forgotten_terms = set[int]().union(*forgotten_term_sets) - fact_terms
            cues = fact.data.get("cues", ())
            yield fact.id, [cue for cue in cues if forgotten_terms & self._extract_terms(cue)]

    def _extract_terms(self, text: str) -> set[int]:
        return set(self._lexicon.extract_terms(text))

    def _extract_content_terms(self, fact: Memo) -> set[int]:
        return self._extract_terms(fact.text) - self._extract_terms(fact.subject)

    def _shares_sentence(self, fact: Memo, erased_source_ids: list[int]) -> bool:
        """Return True if the built-in `fact` quotes terms found only in a forgotten sentence."""
        quoted_terms = self._extract_terms(strip_attribution(fact.text))
        forgotten_term_sets = [self._extract_terms(strip_attribution(f.text)) for f in self._forgotten_facts]
        for turn in texts.stream_message_texts(self._session, erased_source_ids):
            erased_terms, retained_terms = set[int](), set[int]()
            for sentence in split_sentences(turn.text):
                sentence_terms = self._extract_terms(sentence)
                is_match = (self._matcher and self._matcher.is_match(sentence)) or any(
                    have_similar_terms(sentence_terms, terms) for terms in forgotten_term_sets
                )
                (erased_terms if is_match else retained_terms).update(sentence_terms)
            if quoted_terms & (erased_terms - retained_terms):
                return True
        return False
