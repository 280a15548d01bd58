"""The parts of a prompt that depend on the time of the turn: the date, the agenda and listings."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from memoryd.context.agenda import Agenda, AgendaEntry
from memoryd.context.blocks import (
    InjectedItem,
    InjectionCause,
    MemoryBlock,
    Tier,
    count_line_tokens,
    escape_memory_text,
    format_correction,
    format_reason,
)
from memoryd.context.clock import TurnClock
from memoryd.context.recalled import RecalledLine, RecalledLines, build_lines
from memoryd.context.snapshot import SpaceSnapshot, get_memo_snapshot
from memoryd.core.audience import Viewpoint
from memoryd.core.dates.ranges import DateRange, Period
from memoryd.core.types import MemoKind
from memoryd.recall.engine import Recall
from memoryd.recall.search.dates import TimeQuestion
from memoryd.recall.search.turn_search import TurnHit, TurnHits
from memoryd.store.database import Database

_UPCOMING_DAYS, _ANNIVERSARY_DAYS = 3, 7  # after today, in the stable block
_MAX_FOLLOW_UPS = 2
_MAX_UNLISTED_LINES = 4  # ordinary hits that follow a listing
# Fractions of the `memory_tokens` setting.
_STABLE_FRACTION, _TURN_FRACTION = 1 / 5, 1 / 3
# An event is often mentioned a day or two later.
_LATE_MENTION_SECONDS = 2 * 86_400
_RELATIVE_DAYS = {-1: "yesterday, ", 0: "today, ", 1: "tomorrow, "}
PAST_PLAN_NOTE = "a plan; outcome unknown"


@dataclass(frozen=True)
class TemporalMemories:
    clock: TurnClock
    snapshots: Mapping[str, SpaceSnapshot]
    agenda: Agenda
    question: TimeQuestion
    listed_lines: Sequence[RecalledLine] = ()  # the answer to `question`, by priority
    is_listing_truncated: bool = False
    exclusive_period: Period | None = None  # other recalled memories must be from this period

    def fill_stable_block(self, block: MemoryBlock, memory_tokens: int) -> int:
        """Add the next few days' entries and the latest past plans to `block`. Return their tokens."""
        today = self.clock.today
        upcoming = [
            entry
            for entry in self.agenda.list_upcoming(DateRange(today, today + timedelta(_ANNIVERSARY_DAYS)))
            if entry.schedule.precision != "month"
            and (entry.schedule.recurrence == "yearly" or (entry.days.first - today).days <= _UPCOMING_DAYS)
        ]
        # A habit on another day is the first to be left out.
        entries = sorted(
            [*upcoming, *self.agenda.list_follow_ups(today)[:_MAX_FOLLOW_UPS]],
            key=lambda entry: entry.schedule.recurrence == "weekly" and entry.days.first != today,
        )
        return self._add_entries(block, entries, "stable", "agenda", int(memory_tokens * _STABLE_FRACTION))

    def fill_turn_block(self, block: MemoryBlock, stable_block: MemoryBlock, memory_tokens: int) -> int:
        """Add the entries of the period in the question that `stable_block` lacks. Return their tokens."""
        stable_texts = {item.text for item in stable_block.items}
        entries = [
            entry for entry in self._iter_period_entries() if self._format_entry(entry) not in stable_texts
        ]
        return self._add_entries(block, entries, "turn", "period", int(memory_tokens * _TURN_FRACTION))

    def merge_lines(self, recalled: RecalledLines, visible_ids: Collection[int]) -> RecalledLines:
        """Return the listed lines that are not among `visible_ids`, then the best few of `recalled`.

        A message that the client sent is listed all the same, since it has no date in the window.
        """
        if not self.listed_lines:
            return recalled
        listed_hits = [line.turn_hit.hit for line in self.listed_lines]
        listed_keys = {(hit.kind, hit.id) for hit in listed_hits}
        lines = [
            line
            for line, hit in zip(self.listed_lines, listed_hits, strict=True)
            if not (hit.turn_ids and all(turn_id in visible_ids for turn_id in hit.turn_ids))
        ]
        other_lines = [
            line
            for line, hit in zip(recalled.lines, recalled.hits, strict=True)
            if (hit.kind, hit.id) not in listed_keys
            and hit.kind in ("message", MemoKind.FACT)
            and (not self.exclusive_period or hit.said_at in self.exclusive_period)
        ]
        return replace(recalled, lines=lines + other_lines[:_MAX_UNLISTED_LINES])

    def _iter_period_entries(self) -> Iterator[AgendaEntry]:
        if days := self.question.future_days:
            entries = self.agenda.list_upcoming(days)
            is_long = days.last - days.first > timedelta(14)
            for entry in sorted(entries, key=lambda entry: is_long and entry.schedule.recurrence == "weekly"):
                if entry.schedule.precision != "month" or days.last - days.first > timedelta(7):
                    yield entry
        elif days := self.question.past_days:
            period = days.to_period(self.clock.zone)
            for entry in self.agenda.list_occurrences(days):
                is_within = days.first <= entry.days.first and entry.days.last <= days.last
                # What was said in the period is in the listing.
                if is_within and not entry.schedule.recurrence and entry.fact.said_at not in period:
                    yield entry

    def _format_entry(self, entry: AgendaEntry) -> str:
        today, label = self.clock.today, entry.label
        if entry.schedule.precision == "day":
            if str(entry.days.first) in entry.fact.text:
                label = label.replace(f" {entry.days.first}", "")
            label = _RELATIVE_DAYS.get((entry.days.first - today).days, "") + label
        if entry.is_single_plan and entry.days.last < today:
            label += f", {PAST_PLAN_NOTE}"
        text = f"[{label}] {entry.fact.text}"
        snapshot = get_memo_snapshot(self.snapshots, entry.fact)
        for fact in snapshot.corrections.get_linked_facts(entry.fact.id)[-1:]:
            if fact.id != entry.fact.id:
                text += f" {format_correction(fact, self.clock.zone, is_certain=False)}"
        return escape_memory_text(text)

    def _add_entries(
        self,
        block: MemoryBlock,
        entries: Sequence[AgendaEntry],
        tier: Tier,
        cause: InjectionCause,
        max_tokens: int,
    ) -> int:
        """Add those of `entries` that fit in `max_tokens`, and mark the heading if some do not."""
        if any(entry.is_single_plan and entry.days.last < self.clock.today for entry in entries):
            block.headings["agenda"] = "Agenda; you may ask how a past plan went:"
        token_count, reason = 0, format_reason(cause, None)
        with block.track_completeness(["agenda"]) as completeness:
            for entry in entries:
                text, fact = self._format_entry(entry), entry.fact
                item = InjectedItem(
                    "agenda", fact.id, fact.space, text, count_line_tokens(text), reason, tier, cause
                )
                if token_count + item.tokens <= max_tokens and block.try_add(item, entry.sort_key):
                    token_count += item.tokens
                else:
                    completeness.is_partial = True
        return token_count


def load_temporal_memories(
    db: Database,
    recall: Recall,
    snapshots: Mapping[str, SpaceSnapshot],
    viewpoint: Viewpoint,
    clock: TurnClock,
    text: str,
) -> TemporalMemories:
    """Interpret the turn `text` at `clock`."""
    agenda = Agenda.merge_agendas([snapshot.agenda for snapshot in snapshots.values()])
    question = recall.period_parser.parse_time_question(text, clock.today)
    if not (question.past_days or question.asks_for_all):
        return TemporalMemories(clock, snapshots, agenda, question)
    space = viewpoint.space
    period = question.past_days.to_period(clock.zone) if question.past_days else None
    topic_terms = recall.lexicon.extract_topic_terms(question.topic)
    listing = recall.list_matches(space, question.topic, period) if topic_terms else None
    exclusive_period = period
    if period and not (listing and (listing.hits or question.asks_for_all)):
        listing = recall.list_period(space, period)
        # Nothing in the period matches the topic, so the answer may have been given at another time.
        exclusive_period = None if topic_terms else period
    elif period:
        exclusive_period = Period(period.start, period.end + _LATE_MENTION_SECONDS)
    if not listing:
        return TemporalMemories(clock, snapshots, agenda, question)
    turn_hits = [TurnHit(hit, "period" if period else "list", None, None) for hit in listing.hits]
    lines = build_lines(db, recall.lexicon, TurnHits(turn_hits, query_terms=topic_terms), viewpoint).lines
    return TemporalMemories(clock, snapshots, agenda, question, lines, listing.is_truncated, exclusive_period)
