"""Lookup of the later facts to show with text that may state an outdated value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import regex

from memoryd.core.audience import Viewpoint
from memoryd.core.types import MemoKind, MemoOrigin
from memoryd.core.words import UNSPACED_SCRIPT_CHAR, find_words
from memoryd.store.database import Session
from memoryd.store.memos import corrections, doubts, memos
from memoryd.store.memos.corrections import Correction
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.search.prompt import ChangedMemo
from memoryd.store.tables import Memo

_MAX_WORD_MATCH_CORRECTIONS = 3  # limit for corrections matched only by their words
_CONVERSATION_SECONDS = 600  # text this close to a fact is part of the exchange that stated it
_STEM_CHARS = 4
_ISO_DATE = regex.compile(r"\d{4}-\d\d-\d\d")
_UNSPACED_CHAR = regex.compile(UNSPACED_SCRIPT_CHAR)


def _extract_stems(text: str) -> set[str]:
    """Return prefixes of the numbers and longer words in `text`. Most shorter words are function words."""
    words = find_words(text)
    return {w.casefold()[:_STEM_CHARS] for w in words if len(w) > 3 or w.isdigit() or w.istitle()} - {"i"}


@dataclass(frozen=True)
class _IndexedCorrection:
    correction: Correction

    @cached_property
    def value_words(self) -> frozenset[str]:
        """The words that distinguish the old fact from the new.

        These are its proper names if any, otherwise its longer words and numbers.
        """
        old, new = self.correction.old, self.correction.new
        shared_words = set(find_words(f"{new.text} {old.subject}".casefold()))
        distinct_words = [word for word in find_words(old.text)[1:] if word.casefold() not in shared_words]
        names = [word for word in distinct_words if word[0].isupper() and len(word) > 1]
        return frozenset(
            word.casefold() for word in names or [w for w in distinct_words if len(w) > 2 or w.isdigit()]
        )

    @cached_property
    def stems(self) -> set[str]:
        """The stems of the old fact, without its subject and its dates."""
        old = self.correction.old
        return _extract_stems(_ISO_DATE.sub(" ", old.text)) - _extract_stems(old.subject)

    def may_be_stated_in(self, text: str) -> bool:
        """Return whether `text`, a part of the old fact's source or a summary of it, may state that fact."""
        # A script without spaces has no comparable stems.
        return not self.stems.isdisjoint(_extract_stems(text)) or bool(_UNSPACED_CHAR.search(text))

    def is_repeated_in(self, text: str, words: set[str], said_at: float) -> bool:
        """Return whether `text`, with `words` and the time `said_at`, repeats the old value in its old role.

        A name alone does not: "the Leeds marathon" is no statement about a former job in Leeds.
        """
        if not self.value_words <= words:
            return False
        context_stems = self.stems - {word[:_STEM_CHARS] for word in self.value_words}
        return (
            len(self.value_words) > 1
            or not context_stems.isdisjoint(_extract_stems(text))
            or abs(said_at - self.correction.old.said_at) <= _CONVERSATION_SECONDS
        )


class CorrectionIndex:
    """An immutable index of superseded and linked facts, shared between prompts and updated by copying."""

    def __init__(
        self,
        viewpoint: Viewpoint,
        by_old_id: Mapping[int, _IndexedCorrection],
        linked_facts: Mapping[int, Sequence[Memo]],
    ) -> None:
        self._viewpoint, self._by_old_id, self._linked_facts = viewpoint, by_old_id, linked_facts
        self._by_turn: dict[int, list[_IndexedCorrection]] = defaultdict(list)
        self._by_memo: dict[int, list[_IndexedCorrection]] = defaultdict(list)
        self._by_word: dict[str, list[_IndexedCorrection]] = defaultdict(list)
        for entry in self._by_old_id.values():
            for memo_id in entry.correction.memo_ids:
                self._by_memo[memo_id].append(entry)
            for turn_id in entry.correction.turn_ids:
                self._by_turn[turn_id].append(entry)
            if entry.correction.is_certain and entry.value_words:
                self._by_word[max(entry.value_words, key=len)].append(entry)

    @classmethod
    def load_for_space(cls, session: Session, space: str, viewpoint: Viewpoint) -> CorrectionIndex:
        superseded_ids = corrections.get_superseded_fact_ids(session, space)
        linked_ids = doubts.list_linked_ids(session, space)
        return cls(viewpoint, {}, {})._reload_facts(session, superseded_ids, linked_ids)

    def apply_changes(self, session: Session, changed_memos: Sequence[ChangedMemo]) -> CorrectionIndex:
        narrative_ids = [memo.id for memo in changed_memos if memo.kind in corrections.NARRATIVE_KINDS]
        affected_entries = [e for memo_id in narrative_ids for e in self._by_memo.get(memo_id, ())]
        for turn_ids in memos.get_cited_turn_ids(session, narrative_ids).values():
            affected_entries += (e for turn_id in turn_ids for e in self._by_turn.get(turn_id, ()))
        fact_ids = {memo.id for memo in changed_memos if memo.kind == MemoKind.FACT}
        return self._reload_facts(session, {entry.correction.old.id for entry in affected_entries}, fact_ids)

    def _reload_facts(
        self, session: Session, old_ids: set[int], changed_ids: Iterable[int]
    ) -> CorrectionIndex:
        """Reload the corrections of `old_ids`, and all data of the facts connected to `changed_ids`."""
        graph = doubts.DoubtGraph(session, changed_ids, self._viewpoint)
        linked_facts = {i: facts for i, facts in self._linked_facts.items() if i not in graph.facts} | {
            fact_id: facts for fact_id in graph.facts if (facts := graph.list_linked_facts(fact_id))
        }
        later_facts = {i: facts[-1] for i, facts in linked_facts.items() if facts[-1].id != i}
        stale_ids = corrections.expand_with_predecessors(session, old_ids.union(graph.facts))
        reloaded = {
            correction.old.id: _IndexedCorrection(correction)
            for correction in corrections.list_corrections(session, stale_ids, later_facts)
            if self._viewpoint.can_read(correction.new.audience, correction.new.space)
        }
        if not reloaded and stale_ids.isdisjoint([*self._by_old_id, *self._linked_facts]):
            return self
        retained = {old_id: entry for old_id, entry in self._by_old_id.items() if old_id not in stale_ids}
        return CorrectionIndex(self._viewpoint, retained | reloaded, linked_facts)

    def get_linked_facts(self, fact_id: int) -> Sequence[Memo]:
        """Return the fact `fact_id` with its linked facts, oldest first, or () if it has no doubtful link."""
        return self._linked_facts.get(fact_id, ())

    def list_user_corrections(self, turn_id: int) -> list[Memo]:
        """Return the user-written facts that supersede a fact from the message `turn_id`."""
        facts = (e.correction.new for e in self._by_turn.get(turn_id, ()) if e.correction.is_certain)
        return list({fact.id: fact for fact in facts if fact.origin == MemoOrigin.USER}.values())

    def find_corrections(
        self, text: str, said_at: float, *, turn_id: int | None, memo_id: int | None, is_complete: bool
    ) -> list[tuple[Memo, bool]]:
        """Return the facts to append to `text`, oldest first, each with whether it certainly corrects it.

        `text` is from the message `turn_id` or the memo `memo_id`. `is_complete` marks a whole message.
        """
        source_entries = self._by_turn.get(turn_id or 0) or self._by_memo.get(memo_id or 0, [])
        entries = [entry for entry in source_entries if is_complete or entry.may_be_stated_in(text)]
        if self._by_word:
            words = set(find_words(text.casefold()))
            word_matches = {
                entry.correction.new.id: entry
                for word in words & self._by_word.keys()
                for entry in self._by_word[word]
                if entry.is_repeated_in(text, words, said_at)
            }
            entries += (word_matches[i] for i in sorted(word_matches)[-_MAX_WORD_MATCH_CORRECTIONS:])
        new_facts = {entry.correction.new.id: entry.correction.new for entry in entries}
        certain_ids = {entry.correction.new.id for entry in entries if entry.correction.is_certain}
        for fact_id in certain_ids:  # the superseding fact may itself be outdated
            new_facts |= {fact.id: fact for fact in self.get_linked_facts(fact_id)[-1:]}
        facts = sorted(new_facts.values(), key=get_chronological_key)
        return [(fact, fact.id in certain_ids) for fact in facts if fact.text not in text]
