"""Condensation of lore notes and summaries.

Source memos are retained, and become current again if the merged memo is withdrawn.
"""

from collections.abc import Sequence

from memoryd.core.audience import intersect_audiences
from memoryd.core.redaction import redact_secrets
from memoryd.core.text import collapse_whitespace, estimate_tokens, split_by_tokens, truncate_text
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, MemoStatus
from memoryd.learn.budget.tokens import take_within_budget
from memoryd.learn.consolidation.run import ConsolidationChange, ConsolidationRun
from memoryd.learn.extraction import batches
from memoryd.learn.protocol import Recap
from memoryd.store.memo_data import MemoData
from memoryd.store.memos import memos, runs, views
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.tables import Memo

_ENTRY_TOKENS = 150
_CONDENSE_THRESHOLD_CHARS = 800
_UNMERGED_SUMMARY_COUNT = 2
_MIN_SUMMARIES_TO_MERGE = 2
_MAX_THREADS, _MAX_THREAD_CHARS = 5, 140


def _take_memos_to_merge(source_memos: Sequence[Memo], token_budget: int) -> Sequence[Memo]:
    """Return the longest prefix of `source_memos` that fits `token_budget`, but at least two memos."""
    return take_within_budget(
        source_memos, lambda memo: estimate_tokens(memo.text) + 5, token_budget, min_count=2
    )


def _truncate_to_budget(text: str, token_budget: int) -> str:
    return next(split_by_tokens(redact_secrets(collapse_whitespace(text)), token_budget), "").strip()


def _merge_memos(
    consolidation: ConsolidationRun,
    source_memos: Sequence[Memo],
    kind: MemoKind,
    subject: str,
    text: str,
    data: MemoData,
) -> Memo | None:
    """Store one memo that replaces `source_memos`.

    Return None if `text` is empty or a source memo has changed.
    """
    latest_memo = max(source_memos, key=get_chronological_key)
    merged_memo = Memo(
        space=consolidation.space,
        kind=kind,
        subject=subject,
        text=text,
        data=data,
        said_at=latest_memo.said_at,
    )
    merged_memo.frame = latest_memo.frame
    merged_memo.audience = intersect_audiences(memo.audience for memo in source_memos)
    merged_memo.origin = consolidation.extractor.origin
    merged_memo.said_in = latest_memo.said_in
    with consolidation.begin_step() as tx:
        if not text or not consolidation.reload_if_unchanged(tx, source_memos):
            return None
        merged_memo.run_id = consolidation.get_or_create_run_id(tx)
        memos.add_memo(tx, merged_memo)
        for source_memo in source_memos:
            memos.add_link(tx, source_memo.id, merged_memo.id, LinkRelation.FOLDED, merged_memo.run_id)
        memos.update_statuses(tx, [merged_memo.id])
        action = "recap" if kind == MemoKind.RECAP else "lore"
        consolidation.changes.append(
            ConsolidationChange(action, merged_memo.id, f"{subject}: {text}" if subject else text)
        )
    return merged_memo


def condense_lore(consolidation: ConsolidationRun) -> None:
    """Merge the notes of each unreviewed, learned lore entry that exceeds `_CONDENSE_THRESHOLD_CHARS`."""
    with consolidation.db.read() as session:
        entries = memos.load_memos(
            session, runs.list_unreviewed_ids(session, consolidation.space, MemoKind.LORE)
        ).values()
    for entry in (entry for entry in entries if entry.origin != MemoOrigin.USER and not entry.pinned):
        while True:
            with consolidation.db.read() as session:
                all_notes = memos.list_by_subject(
                    session, consolidation.space, MemoKind.LORE_NOTE, entry.subject_key
                )
            notes = [note for note in all_notes if note.status == MemoStatus.CURRENT]
            if len(notes) < 2 or sum(len(note.text) for note in notes) <= _CONDENSE_THRESHOLD_CHARS:
                break
            if consolidation.dry_run:
                consolidation.changes.append(ConsolidationChange("lore", entry.id, entry.subject))
                break
            source_memos = _take_memos_to_merge(notes, consolidation.extractor.batch_tokens)
            text = consolidation.extractor.condense_notes(
                entry.subject, [source_memo.text for source_memo in source_memos], _ENTRY_TOKENS
            )
            if not _merge_memos(
                consolidation,
                source_memos,
                MemoKind.LORE_NOTE,
                entry.subject,
                _truncate_to_budget(text, _ENTRY_TOKENS),
                {"keys": []},
            ):
                break
    if entries:
        with consolidation.begin_step() as tx:
            for entry in memos.load_memos(tx.session, (entry.id for entry in entries)).values():
                entry.reviewed = True


def update_recap(consolidation: ConsolidationRun) -> None:
    """Merge all but the newest summaries into the recap. Each audience has its own recap."""
    with consolidation.db.read() as session:
        old_summaries = list(views.list_memos(session, consolidation.space, MemoKind.SUMMARY))[
            _UNMERGED_SUMMARY_COUNT:
        ][::-1]
        recaps = list(views.list_memos(session, consolidation.space, MemoKind.RECAP))
    for audience in dict.fromkeys(summary.audience for summary in old_summaries):
        _merge_into_recap(
            consolidation,
            [summary for summary in old_summaries if summary.audience == audience],
            [recap for recap in recaps if recap.audience == audience],
        )


def _merge_into_recap(consolidation: ConsolidationRun, old_summaries: list[Memo], recaps: list[Memo]) -> None:
    if len(old_summaries) < _MIN_SUMMARIES_TO_MERGE:
        return
    if consolidation.dry_run:
        consolidation.changes.append(ConsolidationChange("recap"))
        return
    token_budget = consolidation.settings.recap_tokens
    while old_summaries:
        source_memos = _take_memos_to_merge(
            old_summaries, consolidation.extractor.batch_tokens - token_budget // 2
        )
        old_summaries = old_summaries[len(source_memos) :]
        previous_recap = (
            Recap(" ".join(m.text for m in recaps[::-1]), recaps[0].data.get("threads", []))
            if recaps
            else None
        )
        recap = consolidation.extractor.build_recap(
            previous_recap,
            [_format_dated_summary(consolidation, source_memo) for source_memo in source_memos],
            token_budget * 3 // 4,
        )
        threads = [
            truncate_text(redact_secrets(collapse_whitespace(thread)), _MAX_THREAD_CHARS)
            for thread in recap.threads[:_MAX_THREADS]
        ]
        while estimate_tokens(" ".join(threads)) > token_budget // 4:
            threads.pop()
        text = _truncate_to_budget(recap.text, token_budget - estimate_tokens(" ".join(threads)))
        if not (
            merged_memo := _merge_memos(
                consolidation, [*recaps, *source_memos], MemoKind.RECAP, "", text, {"threads": threads}
            )
        ):
            return
        recaps = [merged_memo]


def _format_dated_summary(consolidation: ConsolidationRun, summary: Memo) -> str:
    timestamp = batches.to_stored_fact(summary, consolidation.zone).timestamp
    return f"{timestamp:%Y-%m-%d}: {summary.text}" if timestamp else summary.text
