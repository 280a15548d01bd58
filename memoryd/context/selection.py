"""Selection of the memories for one prompt, within token budgets."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import tzinfo

from memoryd.context.activation import ActivatedEntry, CompiledEntry
from memoryd.context.blocks import (
    InjectedItem,
    InjectionCause,
    KeyedItem,
    MemoryBlock,
    Tier,
    count_line_tokens,
    escape_memory_text,
    format_correction,
    format_date,
    format_reason,
    redact_with_cache,
)
from memoryd.context.recalled import RecalledLine, RecalledLines
from memoryd.context.snapshot import SpaceSnapshot
from memoryd.context.stable import StableMemories
from memoryd.context.temporal import PAST_PLAN_NOTE, TemporalMemories
from memoryd.core.blobs import replace_blobs
from memoryd.core.config import Settings
from memoryd.core.dates.ranges import get_speaker_zone
from memoryd.core.text import collapse_whitespace
from memoryd.core.types import MemoKind
from memoryd.recall.engine import Hit
from memoryd.store.search.prompt import SourceText
from memoryd.store.tables import Memo

_ESSENTIAL_LINE_COUNT = 2  # lore leaves room for these, and they may pass the soft limit
_MAX_OMITTED_ITEMS = 5
_MIN_DETAIL_TERMS = 3
_MAX_LEARNED_ENTRIES = 5
_MAX_SEMANTIC_ENTRIES = 2
_LEARNED_LORE_FRACTION = 1 / 6  # of the `memory_tokens` setting
_DATE_TOKENS = 25
_ENTRY_OVERHEAD_TOKENS = 100  # the block's tags and heading, and an entry's date and title
_STABLE_BUDGET_FRACTION = 0.55  # of the token budget of both blocks
# Shorter text is visible only if it equals a whole message: "yes" is a substring of too many.
_MIN_SUBSTRING_CHARS = 20

SourcesByMemoId = dict[int, list[SourceText]]


class VisibleMessages:
    """The messages that are already in the prompt, and the stored replies that a regeneration replaces."""

    def __init__(self, texts: Sequence[str], turn_ids: Collection[int]) -> None:
        texts = [replace_blobs(text) for text in texts]  # as in hits
        self._message_texts = {text.strip() for text in texts}
        self._joined_text = "\n".join(texts)
        self._turn_ids = turn_ids

    def contains_text(self, text: str) -> bool:
        return text in self._message_texts or (
            len(text) >= _MIN_SUBSTRING_CHARS and text in self._joined_text
        )

    def contains_turn(self, turn_id: int, text: str) -> bool:
        return turn_id in self._turn_ids or self.contains_text(text)

    def contains_hit(self, hit: Hit) -> bool:
        if hit.kind == "message":
            return self.contains_turn(hit.id, hit.text)
        return bool(hit.turn_ids) and all(turn_id in self._turn_ids for turn_id in hit.turn_ids)

    def contains_all_sources(self, sources: Sequence[SourceText]) -> bool:
        return bool(sources) and all(
            self.contains_turn(turn_id, replace_blobs(text)) for turn_id, text in sources
        )


@dataclass(frozen=True)
class PromptCandidates:
    """The memories that are eligible for a prompt."""

    snapshots: dict[str, SpaceSnapshot]  # the requested space first, then the spaces that it reads
    activations: Sequence[ActivatedEntry]
    recalled: RecalledLines
    sources: SourcesByMemoId  # of the memos in `activations` and `hits`
    temporal: TemporalMemories | None = None  # None in role-play


class MemorySelector:
    """Selects query-independent memories for the stable block and the others for the dynamic block."""

    def __init__(
        self,
        candidates: PromptCandidates,
        visible_messages: VisibleMessages,
        settings: Settings,
        *,
        token_budget: int,
        lore_tokens: int,
    ) -> None:
        self._candidates = candidates
        self._visible_messages = visible_messages
        self._settings = settings.context
        self._temporal = temporal = candidates.temporal
        self._zone: tzinfo = temporal.clock.zone if temporal else settings.zone
        self._remaining_lore_tokens = lore_tokens
        self._remaining_memory_tokens = settings.context.memory_tokens
        self._remaining_learned_tokens = int(settings.context.memory_tokens * _LEARNED_LORE_FRACTION)
        self.omitted_lore_ids: list[int] = []
        self.stable_block = MemoryBlock(int(token_budget * _STABLE_BUDGET_FRACTION))
        if temporal:
            self.stable_block.set_time_line(temporal.clock.date_line)
        self._fill_stable_block()
        if temporal:
            self._remaining_memory_tokens -= temporal.fill_stable_block(
                self.stable_block, self._settings.memory_tokens
            )
        self.dynamic_block = MemoryBlock(token_budget - self.stable_block.tokens)
        self.omitted_items: list[InjectedItem] = []  # the best that did not fit
        self._stable_text = "\n".join(item.text for item in self.stable_block.items if item.kind != "recap")
        self._agenda_ids: set[int] = set()
        self._line_counts = Counter[str]()  # by kind
        self._added_texts: set[tuple[str, str]] = set()  # with their subjects
        self._added_terms: dict[tuple[str, int], set[int]] = defaultdict(set)  # by kind and source message

    def fill_dynamic_block(self, unused_tokens: int, soft_limit_tokens: int | None) -> None:
        """Fill the dynamic block, adding the `unused_tokens` of the chat window to its budget.

        Only lore and the two best lines may exceed `soft_limit_tokens`.
        """
        self.dynamic_block.token_budget += unused_tokens
        if self._temporal:
            self.dynamic_block.set_time_line(self._temporal.clock.gap_line)
        lines = [line for line in self._candidates.recalled.lines if line.turn_hit.hit.kind != MemoKind.LORE]
        # Lore has priority, but tokens are reserved for facts, provided that the first entry still fits.
        fact_tokens = sum(
            count_line_tokens(line.text) + _DATE_TOKENS for line in lines[:_ESSENTIAL_LINE_COUNT]
        )
        first_entry = next(
            (
                activation.entry
                for activation in self._candidates.activations
                if not activation.entry.always_on
            ),
            None,
        )
        tokens_after_first_entry = self.dynamic_block.token_budget - (
            count_line_tokens(first_entry.text) + _ENTRY_OVERHEAD_TOKENS if first_entry else 0
        )
        reserved_fact_tokens = max(
            0, min(fact_tokens, self.dynamic_block.token_budget // 4, tokens_after_first_entry)
        )
        self.dynamic_block.token_budget -= reserved_fact_tokens
        self._add_lore()
        self.dynamic_block.token_budget += reserved_fact_tokens
        if self._temporal:
            self._add_temporal_memories(self._temporal, [line for line in lines if line.is_listed])
        for line in (line for line in lines if not line.is_listed):
            if soft_limit_tokens is not None and self._line_counts.total() >= _ESSENTIAL_LINE_COUNT:
                self.dynamic_block.token_budget = min(
                    self.dynamic_block.token_budget, soft_limit_tokens + unused_tokens
                )
            if len(self.omitted_items) < _MAX_OMITTED_ITEMS and not self._is_line_redundant(line):
                self._add_line(line)

    @property
    def tokens(self) -> int:
        return self.stable_block.tokens + self.dynamic_block.tokens

    def _fill_stable_block(self) -> None:
        memories = StableMemories(
            self.stable_block,
            self._candidates.snapshots,
            self._remaining_memory_tokens,
            self._zone,
            self._temporal,
        )
        memories.add_constraints_and_profile()
        for activation in self._candidates.activations:
            if activation.entry.always_on:
                self._add_activated_entry(activation)
        memories.add_recap(self._visible_messages.contains_all_sources, self._format_line)
        self._remaining_memory_tokens -= memories.tokens

    def _add_temporal_memories(
        self, temporal: TemporalMemories, listed_lines: Sequence[RecalledLine]
    ) -> None:
        """Add the agenda entries that the turn asks for, and as many of `listed_lines` as fit."""
        block = self.dynamic_block
        self._remaining_memory_tokens -= temporal.fill_turn_block(
            block, self.stable_block, self._settings.memory_tokens
        )
        self._agenda_ids = {
            item.id for item in (*self.stable_block.items, *block.items) if item.kind == "agenda"
        }
        with block.track_completeness(
            list({line.turn_hit.hit.kind for line in listed_lines})
        ) as completeness:
            for line in listed_lines:
                self._add_line(line)
            completeness.is_partial = bool(self.omitted_items) or temporal.is_listing_truncated
            completeness.is_uncertain = temporal.question.asks_for_all
        del self.omitted_items[_MAX_OMITTED_ITEMS:]

    def _is_line_redundant(self, line: RecalledLine) -> bool:
        """Return whether the model reads what `line` says anyway, or its kind has reached its cap."""
        hit = line.turn_hit.hit
        max_count = {MemoKind.FACT: self._settings.facts, "message": self._settings.messages}.get(hit.kind, 1)
        if hit.space not in self._candidates.snapshots or (
            max_count is not None and self._line_counts[hit.kind] >= max_count
        ):
            return True
        if hit.kind == MemoKind.FACT and hit.id in self._agenda_ids:
            return True
        sources = self._candidates.sources.get(hit.id, ()) if hit.kind != "message" else ()
        if hit.kind == MemoKind.SUMMARY:
            return self._visible_messages.contains_all_sources(sources) or any(
                item.id == hit.id for item in self.stable_block.items
            )
        if (hit.subject, line.text) in self._added_texts or self._visible_messages.contains_text(line.text):
            return True
        if any(self._visible_messages.contains_turn(*source) for source in sources):
            return True
        # Of the lines that the stable block holds word for word, only the best is repeated.
        if self._line_counts.total() and line.text in self._stable_text:
            return True
        # A fact's source is added only for its detail, and a fact only if the excerpt of its source lacks it.
        counterpart_kind = MemoKind.FACT if hit.kind == "message" else "message"
        counterpart_terms = [
            terms for turn_id in hit.turn_ids if (terms := self._added_terms.get((counterpart_kind, turn_id)))
        ]
        new_term_count = len(line.topic_terms.difference(*counterpart_terms))
        return bool(counterpart_terms) and new_term_count < (
            _MIN_DETAIL_TERMS if hit.kind == "message" else 1
        )

    def _add_line(self, line: RecalledLine) -> None:
        turn_hit, hit = line.turn_hit, line.turn_hit.hit
        if hit.kind == MemoKind.FACT:
            if self.dynamic_block.contains_memo(hit.id):  # a listing's earlier line brought it
                return
            text = self._format_fact(hit)
        elif hit.kind == "message":
            speaker = collapse_whitespace(hit.subject or (hit.role or "").title())
            text = self._format_line(hit, f"{speaker}: {line.text}")
        else:
            text = self._format_line(hit, line.text)
        cue = line.cue and redact_with_cache(line.cue)
        item = _build_item(
            hit.kind,
            hit,
            text,
            "turn",
            turn_hit.cause,
            key_index=turn_hit.key,
            matched_key=cue,
            score=hit.score,
        )
        linked_facts = self._list_missing_linked_facts(hit) if hit.kind == MemoKind.FACT else []
        keyed_items: list[KeyedItem] = [([hit.said_at], item)]
        keyed_items += (
            ([fact.said_at], _build_item(fact.kind, fact, self._format_fact(fact), "turn", "linked"))
            for fact in linked_facts
        )
        if not self._add_memories(self.dynamic_block, keyed_items):
            self.omitted_items.append(item)
            return
        self._line_counts[hit.kind] += len(keyed_items)
        self._added_texts.update([(hit.subject, line.text)], ((f.subject, f.text) for f in linked_facts))
        for turn_id in hit.turn_ids:
            self._added_terms[hit.kind, turn_id] |= line.topic_terms

    def _add_lore(self) -> None:
        learned_count = 0
        for activation in self._candidates.activations:
            if not activation.entry.always_on and not (
                activation.entry.is_learned and learned_count == _MAX_LEARNED_ENTRIES
            ):
                learned_count += self._add_activated_entry(activation) and activation.entry.is_learned
        activated_ids = {activation.entry.id for activation in self._candidates.activations}
        semantic_count = 0
        for hit in self._iter_hits(MemoKind.LORE):
            entry = self._candidates.snapshots[hit.space].lorebook.entries.get(hit.id)
            if (
                not entry
                or entry.id in activated_ids
                or entry.requires_key_match
                or entry.always_on
                or self._is_entry_redundant(entry)
            ):
                continue
            if semantic_count < _MAX_SEMANTIC_ENTRIES:
                semantic_count += self._add_entry(entry, "relevant", score=hit.score)

    def _add_activated_entry(self, activation: ActivatedEntry) -> bool:
        if self._is_entry_redundant(activation.entry):
            return False
        cause: InjectionCause = (
            "always_on" if activation.entry.always_on else "recursion" if activation.recursive else "key"
        )
        is_added = activation.fits and self._add_entry(activation.entry, cause, activation.key_index)
        if not is_added:
            self.omitted_lore_ids.append(activation.entry.id)
            if not (
                activation.entry.always_on
                or activation.entry.is_learned
                or activation.entry.rules.ignore_budget
            ):
                self._remaining_lore_tokens = 0  # exclude all entries of lower priority
        return is_added

    def _is_entry_redundant(self, entry: CompiledEntry) -> bool:
        are_sources_visible = entry.is_learned and self._visible_messages.contains_all_sources(
            self._candidates.sources.get(entry.id, ())
        )
        return (
            are_sources_visible
            or self._is_already_quoted(entry)
            or (len(entry.text) >= _MIN_SUBSTRING_CHARS and self._visible_messages.contains_text(entry.text))
        )

    def _is_already_quoted(self, entry: CompiledEntry) -> bool:
        """Return whether the dynamic block contains every quotation of `entry`.

        Built-in entries about one event quote the same sentences.
        """
        if not entry.is_quoted or entry.always_on:
            return False
        block_text = "\n".join(item.text for item in self.dynamic_block.items)
        quotations = entry.text.split('"')[1::2]
        return bool(quotations) and all(quotation in block_text for quotation in quotations)

    def _add_entry(
        self,
        entry: CompiledEntry,
        cause: InjectionCause,
        key_index: int | None = None,
        score: float | None = None,
    ) -> bool:
        titled_text = f"{collapse_whitespace(entry.title)}: {entry.text}" if entry.title else entry.text
        matched_key = None if key_index is None else redact_with_cache(entry.rules.keys[key_index])
        tier: Tier = "stable" if entry.always_on else "turn"
        text = self._format_line(entry, titled_text, entry.is_learned)
        item = _build_item(
            "lore", entry, text, tier, cause, key_index=key_index, matched_key=matched_key, score=score
        )
        token_cost = 0 if entry.rules.ignore_budget else item.tokens
        block = self.stable_block if entry.always_on else self.dynamic_block
        if token_cost > self._remaining_lore_tokens:
            return False
        # An entry learned from real life retells facts and messages, so it is paid for from their budget.
        if entry.is_learned and entry.is_real and not entry.always_on:
            if token_cost > self._remaining_learned_tokens or not self._add_memories(
                block, [([entry.rules.order], item)]
            ):
                return False
            self._remaining_learned_tokens -= token_cost
        elif not block.try_add(item, [entry.rules.order]):
            return False
        self._remaining_lore_tokens -= token_cost
        return True

    def _iter_hits(self, kind: str) -> Iterable[Hit]:
        hits = self._candidates.recalled.hits
        return (hit for hit in hits if hit.kind == kind and hit.space in self._candidates.snapshots)

    def _add_memories(self, block: MemoryBlock, keyed_items: Sequence[KeyedItem]) -> bool:
        token_cost = sum(item.tokens for _, item in keyed_items)
        if token_cost > self._remaining_memory_tokens or not block.try_add_all(keyed_items):
            return False
        self._remaining_memory_tokens -= token_cost
        return True

    def _format_date(self, record: Hit | CompiledEntry | Memo) -> str:
        """Return the day of `record` in its speaker's time zone."""
        utc_offset = record.utc_offset if isinstance(record, Hit) else None
        return format_date(record.said_at, get_speaker_zone(utc_offset, self._zone))

    def _list_missing_linked_facts(self, hit: Hit) -> list[Memo]:
        """Return the facts that must be shown with the fact `hit` and are not yet in the dynamic block."""
        linked_facts = self._candidates.snapshots[hit.space].corrections.get_linked_facts(hit.id)
        return [f for f in linked_facts if f.id != hit.id and not self.dynamic_block.contains_memo(f.id)]

    def _format_fact(self, fact: Hit | Memo) -> str:
        frame_suffix = ", in the story" if fact.frame == "story" else ""
        if self._temporal and self._temporal.agenda.is_past_plan(fact.id, self._temporal.clock.today):
            frame_suffix += f", {PAST_PLAN_NOTE}"
        return f"[{self._format_date(fact)}{frame_suffix}] {fact.text}"

    def _format_line(self, record: Hit | CompiledEntry | Memo, text: str, is_learned: bool = True) -> str:
        """Prefix `text` with the date of `record`.

        If `is_learned`, append the facts that may make a value in `text` outdated, and the withdrawn
        facts that it states.
        """
        parts = [f"[{self._format_date(record)}] {text}"]
        if is_learned:
            snapshot = self._candidates.snapshots[record.space]
            is_message = isinstance(record, Hit) and record.kind == "message"
            turn_id, memo_id = (record.id, None) if is_message else (None, record.id)
            is_complete = is_message and record.text in text
            for fact, is_certain in snapshot.corrections.find_corrections(
                text, record.said_at, turn_id=turn_id, memo_id=memo_id, is_complete=is_complete
            ):
                parts.append(format_correction(fact, self._zone, is_certain=is_certain))
            withdrawn_facts = snapshot.withdrawals.find_withdrawn_facts(
                text, turn_id=turn_id, memo_id=memo_id, is_complete=is_complete
            )
            parts += (format_correction(fact, self._zone) for fact in withdrawn_facts)
        return " ".join(parts)


def _build_item(
    kind: str,
    record: Hit | CompiledEntry | Memo,
    text: str,
    tier: Tier,
    cause: InjectionCause,
    *,
    key_index: int | None = None,
    matched_key: str | None = None,
    score: float | None = None,
) -> InjectedItem:
    text = escape_memory_text(text)
    reason = format_reason(cause, matched_key)
    return InjectedItem(
        str(kind),
        record.id,
        record.space,
        text,
        count_line_tokens(text),
        reason,
        tier,
        cause,
        key_index,
        score,
    )
