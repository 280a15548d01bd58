"""Comparison of a source chat with the stored chat: which messages to add, edit and retract.

Removing a message inside or at the end of a chat retracts it. Pruning the oldest messages or emptying the
chat does not, and a partial source never removes anything.
"""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import NamedTuple

from memoryd.sources.chat import SourceCompleteness

TIME_STEP_SECONDS = 0.001  # spacing of messages with equal timestamps, so that one can be inserted
# A chat of up to this many messages that all differ from the stored ones counts as edited, not replaced.
MAX_REWRITTEN_MESSAGES = 2


class DiffEntry(NamedTuple):
    """The fields of a source or stored message that the diff compares."""

    role: str
    digest: str
    external_id: str | None
    time: float | None

    @property
    def content(self) -> tuple[str, str]:
        return self.role, self.digest

    def __repr__(self) -> str:
        """Return a fixed format, since hashes of it are stored in `source_chat` to identify chats."""
        return "Line(role={!r}, digest={!r}, external_id={!r}, time={!r})".format(*self)


@dataclass
class ChatDiff:
    """Indexes into the stored chat (old) and the source chat (new), grouped by type of change."""

    unchanged: dict[int, int] = field(default_factory=dict)  # new -> old
    edited: dict[int, int] = field(default_factory=dict)  # new -> old
    added: list[int] = field(default_factory=list)
    retracted: list[int] = field(default_factory=list)
    pruned: list[int] = field(default_factory=list)
    pruned_count: int = 0  # for the next comparison


def _have_same_time(first: DiffEntry, second: DiffEntry) -> bool:
    return (
        first.time is not None
        and second.time is not None
        and abs(first.time - second.time) < TIME_STEP_SECONDS
    )


def _match_ids(
    old_entries: Sequence[DiffEntry],
    new_entries: Sequence[DiffEntry],
    chat_diff: ChatDiff,
    completeness: SourceCompleteness,
) -> None:
    old_indexes_by_id = {
        entry.external_id: index for index, entry in enumerate(old_entries) if entry.external_id
    }
    for index, entry in enumerate(new_entries):
        if entry.external_id and (old_index := old_indexes_by_id.pop(entry.external_id, None)) is not None:
            # A table may reuse a deleted row's id for a new message with the same text.
            is_id_reused = (
                completeness is SourceCompleteness.PRUNABLE
                and entry.time is not None
                and not _have_same_time(old_entries[old_index], entry)
            )
            (
                chat_diff.edited
                if is_id_reused or old_entries[old_index].content != entry.content
                else chat_diff.unchanged
            )[index] = old_index


def _match_by_content(
    old_entries: Sequence[DiffEntry],
    new_entries: Sequence[DiffEntry],
    chat_diff: ChatDiff,
    *,
    compare_times: bool,
    completeness: SourceCompleteness,
) -> None:
    """Match the remaining entries by content. Each old entry matches once, so repeated messages are kept."""

    def get_key(entry: DiffEntry) -> object:
        return (entry.content, round(entry.time or 0, 3)) if compare_times else entry.content

    unmatched_indexes = [
        index
        for index in range(len(new_entries))
        if index not in chat_diff.unchanged and index not in chat_diff.edited
    ]
    if not unmatched_indexes:
        return
    matched_indexes = {*chat_diff.unchanged.values(), *chat_diff.edited.values()}
    candidates_by_key: dict[object, deque[int]] = defaultdict(deque)
    for index, entry in enumerate(old_entries):
        if index not in matched_indexes:
            candidates_by_key[get_key(entry)].append(index)
    for index in unmatched_indexes:
        entry = new_entries[index]
        # A complete chat may have been stored earlier by a recorder that had no ids or timestamps.
        is_comparable = (entry.time is not None) == compare_times or (
            completeness is SourceCompleteness.COMPLETE and not compare_times
        )
        candidates = candidates_by_key.get(get_key(entry))
        if (
            is_comparable
            and candidates
            and not (entry.external_id and old_entries[candidates[0]].external_id)
        ):
            chat_diff.unchanged[index] = candidates.popleft()


def _match_in_order(
    old_entries: Sequence[DiffEntry], new_entries: Sequence[DiffEntry], chat_diff: ChatDiff
) -> None:
    old_contents = [entry.content for entry in old_entries]
    new_contents = [entry.content for entry in new_entries]
    if new_contents[: len(old_contents)] == old_contents:
        chat_diff.unchanged = {index: index for index in range(len(old_contents))}
        return
    # If the first text occurs several times, the timestamp selects the occurrence.
    first_indexes = {
        (entry.content, round(entry.time or 0)): index
        for index, entry in reversed(list(enumerate(old_entries)))
    }
    start = (
        first_indexes.get((new_entries[0].content, round(new_entries[0].time)), 0)
        if new_entries and new_entries[0].time
        else 0
    )
    if old_contents[start : start + 2] != new_contents[:2]:
        start = 0
    opcodes = SequenceMatcher(None, old_contents[start:], new_contents).get_opcodes()
    for opcode, old_start, old_end, new_start, new_end in opcodes:
        if old_start == 0 and opcode == "replace":
            # Messages missing from the start of the source were pruned, so align the ends of the ranges.
            old_start = max(0, old_end - (new_end - new_start))
        old_indexes = range(start + old_start, start + old_end)
        for old_index, new_index in zip(old_indexes, range(new_start, new_end), strict=False):
            if old_contents[old_index] == new_contents[new_index]:
                chat_diff.unchanged[new_index] = old_index
            elif old_entries[old_index].role == new_entries[new_index].role:
                chat_diff.edited[new_index] = old_index


def count_common_entries(old_entries: Sequence[DiffEntry], new_entries: Sequence[DiffEntry]) -> int:
    """Count the entries in both chats: those with the same content, or the same id and timestamp."""
    entries_by_id = {entry.external_id: entry for entry in old_entries if entry.external_id}
    stored_entries = (entries_by_id.get(entry.external_id or "") for entry in new_entries)
    contents = (
        old_entry.content if old_entry and _have_same_time(old_entry, entry) else entry.content
        for old_entry, entry in zip(stored_entries, new_entries, strict=True)
    )
    return (Counter(contents) & Counter(entry.content for entry in old_entries)).total()


def _get_row_number(entry: DiffEntry) -> int:
    return int(entry.external_id) if entry.external_id and entry.external_id.isdecimal() else 0


def _classify_missing(
    old_entries: Sequence[DiffEntry], chat_diff: ChatDiff, completeness: SourceCompleteness, pruned_count: int
) -> None:
    """Classify each unmatched old entry as retracted or pruned.

    In a prunable source, it is retracted only if an entry older by both time and row number remains.
    """
    matched_indexes = {*chat_diff.unchanged.values(), *chat_diff.edited.values()}
    min_row_number: int | None = None
    for index, entry in enumerate(old_entries):
        row_number = _get_row_number(entry)
        if index in matched_indexes:
            min_row_number = row_number if min_row_number is None else min(row_number, min_row_number)
        elif completeness is SourceCompleteness.COMPLETE or (
            index >= pruned_count and min_row_number is not None and min_row_number <= row_number
        ):
            chat_diff.retracted.append(index)
        else:
            chat_diff.pruned.append(index)


def compare_chats(
    old_entries: Sequence[DiffEntry],
    new_entries: Sequence[DiffEntry],
    completeness: SourceCompleteness,
    pruned_count: int = 0,
) -> ChatDiff:
    """Return the changes from `old_entries` to `new_entries`.

    `pruned_count` is the number of leading old entries already known to be pruned from the source.
    """
    chat_diff = ChatDiff()
    if completeness is not SourceCompleteness.PARTIAL and not any(entry.external_id for entry in new_entries):
        _match_in_order(old_entries, new_entries, chat_diff)
    else:
        _match_ids(old_entries, new_entries, chat_diff, completeness)
        _match_by_content(old_entries, new_entries, chat_diff, compare_times=True, completeness=completeness)
        _match_by_content(old_entries, new_entries, chat_diff, compare_times=False, completeness=completeness)
    reappeared_indexes = {index for index in chat_diff.unchanged.values() if index < pruned_count}
    if pruned_count - 1 in reappeared_indexes or 2 * len(reappeared_indexes) > pruned_count:
        pruned_count = 0  # the source was restored
    if (
        completeness is SourceCompleteness.PRUNABLE
        and not chat_diff.unchanged
        and len(old_entries) - pruned_count > MAX_REWRITTEN_MESSAGES
    ):
        pruned_count = len(old_entries)  # the chat was cleared and began again, perhaps with the same ids
    chat_diff.edited = {
        new_index: old_index for new_index, old_index in chat_diff.edited.items() if old_index >= pruned_count
    }
    chat_diff.added = [
        index
        for index in range(len(new_entries))
        if index not in chat_diff.unchanged and index not in chat_diff.edited
    ]
    if completeness is not SourceCompleteness.PARTIAL and new_entries:
        _classify_missing(old_entries, chat_diff, completeness, pruned_count)
    first_matched_index = min(
        (*chat_diff.unchanged.values(), *chat_diff.edited.values()), default=len(old_entries)
    )
    chat_diff.pruned_count = (
        max(pruned_count, first_matched_index) if completeness is SourceCompleteness.PRUNABLE else 0
    )
    return chat_diff


def _find_longest_nondecreasing(timestamps: Sequence[float | None]) -> set[int]:
    """Return the indexes of the longest non-decreasing subsequence of `timestamps`, to exclude outliers."""
    tail_times: list[float] = []
    tail_indexes: list[int] = []
    predecessors: dict[int, int | None] = {}
    for index, timestamp in enumerate(timestamps):
        if timestamp is not None:
            length = bisect_right(tail_times, timestamp)
            predecessors[index] = tail_indexes[length - 1] if length else None
            tail_times[length : length + 1], tail_indexes[length : length + 1] = [timestamp], [index]
    indexes = set()
    cursor = tail_indexes[-1] if tail_indexes else None
    while cursor is not None:
        indexes.add(cursor)
        cursor = predecessors[cursor]
    return indexes


def assign_ordered_times(timestamps: Sequence[float | None], fixed_times: dict[int, float]) -> list[float]:
    """Return increasing timestamps, as close to `timestamps` as `fixed_times` (by index) allow."""
    preferred_times = [fixed_times.get(index, timestamp) for index, timestamp in enumerate(timestamps)]
    reliable_indexes = _find_longest_nondecreasing(preferred_times)
    upper_bounds = [float("inf")] * (len(timestamps) + 1)
    for index in reversed(range(len(timestamps))):
        upper_bounds[index] = fixed_times.get(index, upper_bounds[index + 1])
    first_index = min(reliable_indexes, default=0)
    previous_time = min(preferred_times[first_index] or 0, upper_bounds[0]) - TIME_STEP_SECONDS * (
        first_index + 1
    )
    ordered_times = []
    for index, timestamp in enumerate(preferred_times):
        if index in fixed_times:
            previous_time = fixed_times[index]
        else:
            preferred_time = (
                timestamp if timestamp is not None and index in reliable_indexes else previous_time
            )
            candidate_time = max(preferred_time, previous_time + TIME_STEP_SECONDS)
            previous_time = (
                candidate_time
                if candidate_time + TIME_STEP_SECONDS / 2 < upper_bounds[index]
                else (previous_time + upper_bounds[index]) / 2
            )
        ordered_times.append(previous_time)
    return ordered_times
