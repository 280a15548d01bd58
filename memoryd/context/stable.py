"""The memories of the stable block, in order of priority: constraints and instructions, profile, recap."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import tzinfo

from memoryd.context.blocks import (
    InjectedItem,
    InjectionCause,
    KeyedItem,
    MemoryBlock,
    append_corrections,
    count_line_tokens,
    escape_memory_text,
    format_date,
    format_dated_text,
    format_reason,
)
from memoryd.context.snapshot import SpaceSnapshot, get_memo_snapshot
from memoryd.context.temporal import PAST_PLAN_NOTE, TemporalMemories
from memoryd.core.types import MemoKind
from memoryd.store.search.prompt import SourceText
from memoryd.store.tables import Memo

# Fractions of the `memory_tokens` setting. Constraints and user-written text may use the larger.
_BUDGET_FRACTION, _EXTENDED_BUDGET_FRACTION = 1 / 3, 2 / 3
_INSTRUCTION_FRACTION = 1 / 6  # so that extracted instructions cannot displace the whole profile
# The end of a sentence, or of a speaker's last quotation in a recap from the built-in extractor.
_PASSAGE_END = re.compile(r'(?:(?<=[.!?…"]) +|(?<=[。！？]))(?=[^" ])')


class StableMemories:
    """Adds the memories of `snapshots`, whose first is the requested space, to `block`."""

    def __init__(
        self,
        block: MemoryBlock,
        snapshots: Mapping[str, SpaceSnapshot],
        memory_tokens: int,
        zone: tzinfo,
        temporal: TemporalMemories | None,
    ) -> None:
        self._block, self._snapshots, self._temporal = block, snapshots, temporal
        self._added_texts: set[str] = set()  # of the constraints and instructions
        self._memory_tokens, self._zone = memory_tokens, zone
        self.tokens = 0  # the part of `memory_tokens` that is used

    def add_constraints_and_profile(self) -> None:
        """Add the constraints and instructions, then the profile lines that do not repeat one of them."""
        self._add_constraints()
        # Snapshots of one identity have the same lines.
        lines = {line.id: line for snapshot in self._snapshots.values() for line in snapshot.profile}.values()
        # A profile line's timestamp is its generation time, so the profile has one date in its heading.
        profile_date = format_date(max((line.said_at for line in lines), default=0), self._zone)
        self._block.headings["profile"] = f"Profile, as of {profile_date}:"
        for index, line in enumerate(lines):
            fraction = _EXTENDED_BUDGET_FRACTION if line.is_user_controlled else _BUDGET_FRACTION
            if linked_facts := self._get_linked_facts(line):
                self._try_add(self._build_fact_items(linked_facts, "profile", "profile"), fraction)
            elif line.text not in self._added_texts:
                updates = get_memo_snapshot(self._snapshots, line).profile_updates.get(line.id, ())
                text = append_corrections(self._mark_past_plan(line, line.text), updates, self._zone)
                self._try_add([([0, index], _build_item("profile", line, text, "profile"))], fraction)

    def _add_constraints(self) -> None:
        """Add constraints, then instructions, newest first."""
        facts = sorted(
            (fact for snapshot in self._snapshots.values() for fact in snapshot.constraint_facts),
            key=lambda fact: (_is_extracted_instruction(fact), not fact.is_user_controlled, -fact.said_at),
        )
        instruction_tokens = 0
        for fact in facts:
            group = self._get_linked_facts(fact) or [fact]
            items = self._build_fact_items(group, "constraint", "standing")
            token_cost = sum(item.tokens for _, item in items) * _is_extracted_instruction(fact)
            fits = instruction_tokens + token_cost <= self._memory_tokens * _INSTRUCTION_FRACTION
            if fits and self._try_add(items, _EXTENDED_BUDGET_FRACTION):
                self._added_texts.update(memo.text for memo in group)
                instruction_tokens += token_cost

    def _mark_past_plan(self, memo: Memo, text: str) -> str:
        """Append `PAST_PLAN_NOTE` to `text` if `memo` is a past plan or cites only past plans."""
        fact_ids = get_memo_snapshot(self._snapshots, memo).profile_cited_ids.get(memo.id) or [memo.id]
        if (temporal := self._temporal) and all(
            temporal.agenda.is_past_plan(fact_id, temporal.clock.today) for fact_id in fact_ids
        ):
            return f"{text} [{PAST_PLAN_NOTE}]"
        return text

    def _get_linked_facts(self, memo: Memo) -> Sequence[Memo]:
        return get_memo_snapshot(self._snapshots, memo).corrections.get_linked_facts(memo.id)

    def _build_fact_items(self, facts: Sequence[Memo], kind: str, cause: InjectionCause) -> list[KeyedItem]:
        """Return a dated item for each of `facts` that the block lacks. They sort after undated items."""
        return [
            (
                [1, fact.said_at],
                _build_item(
                    kind, fact, self._mark_past_plan(fact, format_dated_text(fact, self._zone)), cause
                ),
            )
            for fact in facts
            if fact.text not in self._added_texts and not self._block.contains_memo(fact.id)
        ]

    def add_recap(
        self, are_visible: Callable[[Sequence[SourceText]], bool], format_line: Callable[[Memo, str], str]
    ) -> None:
        """Add as much of the recap's end as fits, then the newest summaries.

        A memo is skipped if `are_visible` is true of its sources. `format_line` dates and corrects it.
        """
        snapshot = next(iter(self._snapshots.values()))
        for memo in snapshot.recap_memos:
            if are_visible(snapshot.recap_sources.get(memo.id, ())):
                continue
            is_recap = memo.kind == MemoKind.RECAP
            remaining_tokens = self._memory_tokens * _BUDGET_FRACTION - self.tokens
            items = (
                _build_item("recap", memo, format_line(memo, text), "story")
                for text in (_iter_recap_texts(memo) if is_recap else [memo.text])
                if count_line_tokens(text) <= remaining_tokens
            )
            sort_key = [not is_recap, memo.said_at]
            if (
                not any(self._try_add([(sort_key, item)], _BUDGET_FRACTION) for item in items)
                and not is_recap
            ):
                return

    def _try_add(self, keyed_items: Sequence[KeyedItem], budget_fraction: float) -> bool:
        token_cost = sum(item.tokens for _, item in keyed_items)
        fits = self.tokens + token_cost <= self._memory_tokens * budget_fraction
        if is_added := fits and self._block.try_add_all(keyed_items):
            self.tokens += token_cost
        return is_added


def _is_extracted_instruction(fact: Memo) -> bool:
    return fact.data.get("category") == "instruction" and not fact.is_user_controlled


def _iter_recap_texts(recap: Memo) -> Iterator[str]:
    """Yield the text of `recap` with its open threads, then without more and more of its oldest passages."""
    threads = "; ".join(recap.data.get("threads", ()))
    suffix = f"\nOpen threads: {threads}" if threads else ""
    yield recap.text + suffix
    for boundary in _PASSAGE_END.finditer(recap.text):
        if recap.text.count('"', 0, boundary.end()) % 2 == 0:  # not inside a quotation
            yield f"… {recap.text[boundary.end() :]}{suffix}"
    if suffix:
        yield suffix.lstrip()


def _build_item(kind: str, memo: Memo, text: str, cause: InjectionCause) -> InjectedItem:
    text = escape_memory_text(text)
    reason = format_reason(cause, None)
    return InjectedItem(kind, memo.id, memo.space, text, count_line_tokens(text), reason, "stable", cause)
