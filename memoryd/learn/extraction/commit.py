"""Validation of an extraction result, and its storage in one transaction with `fact_processed`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo

from memoryd.core import limits
from memoryd.core.audience import encode_audience, intersect_audiences
from memoryd.core.redaction import has_secret, redact_secrets
from memoryd.core.text import collapse_whitespace, normalize_text, truncate_text
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus, Role
from memoryd.learn.builtin.frames import list_fictional_ids
from memoryd.learn.extraction.batches import PreparedBatch, get_speaker_name
from memoryd.learn.extraction.fact_data import build_fact_data, compute_expiry
from memoryd.learn.extraction.lore_notes import build_lore_note
from memoryd.learn.extraction.previous_results import PreviousResults
from memoryd.learn.guards import RetirementLimit, can_link
from memoryd.learn.protocol import UNNAMED_USER, ExtractionResult, FactDraft, StoredFact
from memoryd.store.database import SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.memos import audiences, doubts, memos
from memoryd.store.messages import extraction_queue, ingestion, turns
from memoryd.store.system import spaces
from memoryd.store.tables import Memo, Turn

_MAX_SUMMARY_CHARS = 600
_MAX_DOUBTS_PER_FACT = 3


def reload_if_unchanged(tx: SpaceTransaction, prepared_batch: PreparedBatch) -> list[Turn] | None:
    """Reload the turns of `prepared_batch`.

    Return None if a turn changed or the space's epoch advanced since it was prepared.
    """
    turn_ids = [turn.id for turn in (*prepared_batch.turns, *prepared_batch.context)]
    ingestion.ingest_queued_rows(tx, turn_ids)
    current_turns = turns.load_turns(tx.session, turn_ids)
    is_unchanged = (
        spaces.get_space(tx.session, tx.space).epoch == prepared_batch.space.epoch
        and all(
            (current_turns[t.id].digest, current_turns[t.id].witnesses) == (t.digest, t.witnesses)
            for t in prepared_batch.context
        )
        and all(
            (current_turns[t.id].revision, current_turns[t.id].work, current_turns[t.id].owes)
            == (t.revision, t.work, t.owes)
            for t in prepared_batch.turns
        )
    )
    return [current_turns[turn.id] for turn in prepared_batch.turns] if is_unchanged else None


class BatchCommit:
    def __init__(
        self,
        tx: SpaceTransaction,
        prepared_batch: PreparedBatch,
        current_turns: Sequence[Turn],
        origin: MemoOrigin,
        zone: tzinfo,
    ) -> None:
        self._tx, self._batch, self._origin, self._zone = tx, prepared_batch.batch, origin, zone
        self._turns, self._context_turns = {turn.id: turn for turn in current_turns}, prepared_batch.context
        self._fictional_ids = list_fictional_ids(self._batch)

    def store_result(self, result: ExtractionResult) -> None:
        tx = self._tx
        for turn_id, names in result.witnesses.items():
            turn = self._turns[turn_id]
            audiences.narrow_turns(tx, [turn], intersect_audiences([turn.witnesses, encode_audience(names)]))
        previous_results = PreviousResults(tx, self._turns)
        previous_results.withdraw_replaced_memos()
        retirement_limit = RetirementLimit(tx.session, tx.space)
        facts = {draft: fact for draft in result.facts if (fact := self._build_fact(draft))}
        forgotten_cues = tombstones.find_forgotten_cues(tx.session, tx.space, facts.values())
        for fact in facts.values():
            if cues := fact.data.get("cues"):
                fact.data["cues"] = [cue for cue in cues if cue not in forgotten_cues]
        facts = {d: fact for d, fact in facts.items() if not previous_results.merge_into_retained(fact, d)}
        for draft, fact in facts.items():
            fact.private = previous_results.should_stay_private(fact, draft)
        new_memos = [(fact, self._get_cited_turns(draft.source_ids)) for draft, fact in facts.items()]
        for lore in result.lore:
            if self._is_kind_required(MemoKind.LORE_NOTE, sources := self._get_source_turns(lore.source_ids)):
                lore.frame = "story" if self._is_fiction(sources) else lore.frame
                note = build_lore_note(tx, lore, self._batch, self._origin)
                new_memos += [(note, self._get_cited_turns(lore.source_ids))] if note else []
        if result.summary and self._is_kind_required(
            MemoKind.SUMMARY, batch_turns := list(self._turns.values())
        ):
            new_memos.append((self._build_summary(result, batch_turns), batch_turns))
        tombstoned_indexes = tombstones.find_forgotten_indexes(
            tx.session, tx.space, [tombstones.TombstoneKey(memo.text) for memo, _ in new_memos]
        )
        added_memos = memos.add_memos(
            tx, [pair for index, pair in enumerate(new_memos) if index not in tombstoned_indexes]
        )
        added_facts = {draft: fact for draft, fact in facts.items() if fact.id}
        self._link_facts(added_facts, retirement_limit)
        previous_results.copy_profile_citations(added_facts)
        memos.update_statuses(tx, (memo.id for memo in added_memos))
        for message in self._batch.messages:
            self._turns[message.id].story_score = message.story_score
        extraction_queue.mark_extracted(tx, list(self._turns.values()), self._origin)

    def _get_source_turns(self, turn_ids: Sequence[int]) -> list[Turn]:
        return [self._turns[turn_id] for turn_id in dict.fromkeys(turn_ids) if turn_id in self._turns]

    @staticmethod
    def _is_kind_required(kind: MemoKind, sources: Sequence[Turn]) -> bool:
        return any(turn.owes_kind(kind) for turn in sources)

    def _get_cited_turns(self, turn_ids: Sequence[int]) -> list[Turn]:
        """Return the turns with `turn_ids`, from the batch and from its context."""
        return self._get_source_turns(turn_ids) + [t for t in self._context_turns if t.id in turn_ids]

    def _is_fiction(self, sources: Sequence[Turn]) -> bool:
        return all(turn.id in self._fictional_ids for turn in sources)

    def _build_fact(self, draft: FactDraft) -> Memo | None:
        """Build a fact from `draft`. Return None if it is invalid or contains a secret."""
        text, sources = collapse_whitespace(draft.text), self._get_source_turns(draft.source_ids)
        if not 0 < len(text) <= limits.FACT_CHARS or has_secret(text) or "[secret]" in text:
            return None
        if not self._is_kind_required(MemoKind.FACT, sources):
            return None
        user_turns = [turn for turn in sources if turn.role == Role.USER]
        if draft.category and not user_turns:
            return None  # only the user can set a constraint or accept a proposal
        subject = self._normalize_subject(draft, sources)
        if draft.category in ("instruction", "decision") and subject not in map(get_speaker_name, user_turns):
            subject = get_speaker_name(user_turns[0])
        frame = "story" if self._is_fiction(user_turns or sources) else draft.frame
        if any(turn.role != Role.USER and get_speaker_name(turn) == subject for turn in sources):
            frame = "story"  # a character's statement about itself is fiction
        elif self._batch.frame == "real":
            frame = "real"
        if frame == "real" and not user_turns:
            return None  # a real fact requires a user message as a source
        fact = Memo(
            space=self._tx.space, kind=MemoKind.FACT, text=text, subject=subject, frame=frame, said_at=0
        )
        latest_turn = max(sources, key=lambda turn: turn.said_at)
        local_time = latest_turn.get_local_time(self._zone)
        fact.origin = self._origin
        fact.data = build_fact_data(draft, frame, local_time.date() if local_time else None)
        if draft.duration == "passing" and frame == "real":
            fact.expires_at = compute_expiry(draft, latest_turn.said_at, self._zone)
        return fact

    def _normalize_subject(self, draft: FactDraft, sources: Sequence[Turn]) -> str:
        """Return the subject of `draft` in the speaker's canonical spelling.

        Facts supersede only within a subject.
        """
        subject = truncate_text(collapse_whitespace(draft.subject), 80)
        if normalize_text(subject) in ("", "user", "the user", "i", "me"):
            return next((get_speaker_name(turn) for turn in sources if turn.role == Role.USER), UNNAMED_USER)
        return next(
            (
                name
                for name in sorted(self._batch.speakers)
                if normalize_text(name) == normalize_text(subject)
            ),
            subject,
        )

    def _build_summary(self, result: ExtractionResult, batch_turns: Sequence[Turn]) -> Memo:
        is_story = sum(fact.frame == "story" for fact in result.facts) * 2 > len(result.facts)
        return Memo(
            space=self._tx.space,
            kind=MemoKind.SUMMARY,
            text=truncate_text(redact_secrets(collapse_whitespace(result.summary)), _MAX_SUMMARY_CHARS),
            subject=batch_turns[0].chat,
            frame="story" if is_story or self._is_fiction(batch_turns) else "real",
            origin=self._origin,
            said_at=0,
            data={"from": batch_turns[0].said_at},
        )

    def _link_facts(self, facts: Mapping[FactDraft, Memo], retirement_limit: RetirementLimit) -> None:
        referenced_ids = {
            other.id
            for d in facts
            for other in (*d.conflicts, *d.duplicates, *d.doubts)
            if isinstance(other, StoredFact)
        }
        stored_facts = memos.load_memos(self._tx.session, referenced_ids)

        def iter_linkable_ids(
            fact: Memo, others: Iterable[StoredFact | FactDraft], relation: LinkRelation
        ) -> Iterator[int]:
            other_memos = (
                stored_facts.get(other.id) if isinstance(other, StoredFact) else facts.get(other)
                for other in others
            )
            return (
                m.id
                for m in other_memos
                if m and m.status != MemoStatus.ERASED and can_link(fact, m, relation)
            )

        drafts_by_text: dict[str, list[FactDraft]] = defaultdict(list)
        for draft, fact in facts.items():
            conflicting_ids = dict.fromkeys(iter_linkable_ids(fact, draft.conflicts, LinkRelation.CONFLICTS))
            duplicate_ids = iter_linkable_ids(
                fact, [*draft.duplicates, *drafts_by_text[fact.text]], LinkRelation.SAME
            )
            drafts_by_text[fact.text].append(draft)
            # Link at most one duplicate: linking two would merge them with each other.
            if other_id := next(
                (other_id for other_id in duplicate_ids if other_id not in conflicting_ids), None
            ):
                memos.add_link(self._tx, fact.id, other_id, LinkRelation.SAME)
            doubtful_ids = dict.fromkeys(iter_linkable_ids(fact, draft.doubts, LinkRelation.DOUBTFUL))
            if retirement_limit.try_consume(len(conflicting_ids.keys() & stored_facts.keys())):
                for other_id in conflicting_ids:
                    memos.add_link(self._tx, fact.id, other_id, LinkRelation.CONFLICTS)
            else:
                doubtful_ids |= dict.fromkeys(iter_linkable_ids(fact, draft.conflicts, LinkRelation.DOUBTFUL))
            for other_id in list(doubtful_ids)[:_MAX_DOUBTS_PER_FACT]:
                doubts.add_doubtful_link(self._tx, fact, self._tx.session.get_one(Memo, other_id))
