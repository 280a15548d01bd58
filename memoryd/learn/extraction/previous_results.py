"""Replacement of the memos from an earlier extraction of the same turns, preserving the user's changes."""

from collections.abc import Mapping

from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, RetirementReason
from memoryd.learn.overlap import compute_overlap
from memoryd.learn.protocol import FactDraft, StoredFact
from memoryd.store.database import SpaceTransaction
from memoryd.store.memos import cues, memos
from memoryd.store.messages import turns
from memoryd.store.tables import Memo, Turn

_DUPLICATE_OVERLAP_THRESHOLD = 0.7


class PreviousResults:
    """The memos that cite `batch_turns` before the results of a new extraction are stored."""

    def __init__(self, tx: SpaceTransaction, batch_turns: Mapping[int, Turn]) -> None:
        self._tx, self._turns = tx, batch_turns
        self._memos = memos.find_citing_memos(tx.session, batch_turns)
        self._source_ids = memos.get_cited_turn_ids(tx.session, (memo.id for memo in self._memos))

    def withdraw_replaced_memos(self) -> None:
        """Withdraw the memos that the new extraction replaces: all that the user has not edited or pinned."""
        full_extraction_ids = {turn.id for turn in self._turns.values() if not turn.owes}
        successors = memos.load_memos(
            self._tx.session, {memo.successor_id for memo in self._memos if memo.successor_id}
        )
        user_edited_ids = {memo_id for memo_id, memo in successors.items() if memo.origin == MemoOrigin.USER}
        replaced_memos = [
            memo
            for memo in self._memos
            if memo.is_regenerable
            and memo.successor_id not in user_edited_ids
            and full_extraction_ids.intersection(self._source_ids[memo.id])
        ]
        withdrawn_memos = memos.withdraw_memos(self._tx, replaced_memos, "its messages were read again")
        turns.requeue_remaining_sources(self._tx, withdrawn_memos, self._turns)

    def _find_same_facts(self, fact: Memo, draft: FactDraft) -> list[Memo]:
        """Return the earlier facts that share a source with `draft` and state the same as `fact`."""
        return [
            memo
            for memo in self._memos
            if memo.kind == MemoKind.FACT
            and not set(self._source_ids[memo.id]).isdisjoint(draft.source_ids)
            and compute_overlap(fact.text, memo.text, f"{draft.subject} {memo.subject}")
            >= _DUPLICATE_OVERLAP_THRESHOLD
        ]

    def merge_into_retained(self, fact: Memo, draft: FactDraft) -> bool:
        """Return whether the new `fact` repeats a retained one.

        The retained fact then gets the cues and category that it lacks.
        """
        retained_facts = [
            memo
            for memo in self._find_same_facts(fact, draft)
            if memo.ended not in (RetirementReason.WITHDRAWN, RetirementReason.ERASED)
        ]
        for memo in (memo for memo in retained_facts if not memo.ended):
            new_cues = fact.data.get("cues", [])
            if memo.origin == MemoOrigin.USER:
                new_cues = cues.filter_cues_for_edit(new_cues, fact.text, memo.text)
            cues.set_cues(self._tx, memo, memo.data.get("cues") or new_cues)
            if "category" in fact.data and "category" not in memo.data:
                memo.data, memo.revision = memo.data | {"category": fact.data["category"]}, self._tx.revision
        return bool(retained_facts)

    def should_stay_private(self, fact: Memo, draft: FactDraft) -> bool:
        """Return whether `fact` restates or corrects a private fact, or may replace one from its messages."""
        linked_ids = (f.id for f in (*draft.conflicts, *draft.duplicates) if isinstance(f, StoredFact))
        if any(memo.private for memo in memos.load_memos(self._tx.session, linked_ids).values()):
            return True
        has_private_source = any(
            memo.private and not set(self._source_ids[memo.id]).isdisjoint(draft.source_ids)
            for memo in self._memos
        )
        return has_private_source and all(memo.private for memo in self._find_same_facts(fact, draft))

    def copy_profile_citations(self, added_facts: Mapping[FactDraft, Memo]) -> None:
        """Make each profile line that cites a replaced fact cite its replacement in `added_facts` too.

        A line that the user edited or withdrew would otherwise be generated again.
        """
        links = memos.list_links(self._tx.session, (memo.id for memo in self._memos), LinkRelation.CITED)
        for draft, fact in added_facts.items() if links else ():
            if fact.private:
                continue
            replaced_ids = {memo.id for memo in self._find_same_facts(fact, draft)}
            for line_id in {link.other_id for link in links if link.memo_id in replaced_ids}:
                memos.add_link(self._tx, fact.id, line_id, LinkRelation.CITED)
