"""Scheduling of extraction and consolidation, in the background and on request."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cached_property, partial

import structlog

from memoryd.core.config import Settings
from memoryd.core.errors import JobFailedError, MemorydError, UnavailableError
from memoryd.core.text import CHARS_PER_TOKEN
from memoryd.core.types import ExtractionState
from memoryd.learn.budget.throttle import BackgroundThrottle
from memoryd.learn.budget.usage import TokenCapReachedError, TokenUsageTracker
from memoryd.learn.checks.extractor import CheckedExtractor
from memoryd.learn.checks.quality import QualityLog
from memoryd.learn.checks.rejections import Rejection
from memoryd.learn.consolidation.run import ConsolidationChange, ConsolidationRun
from memoryd.learn.consolidation.steps import run_consolidation_steps
from memoryd.learn.extraction.runner import (
    ExtractionCounts,
    ExtractionRunner,
    ProbeFailedError,
    check_endpoint,
)
from memoryd.learn.llm_extractor import LlmExtractor
from memoryd.learn.protocol import Extractor
from memoryd.llm.client import (
    ContextOverflowError,
    InvalidResponseError,
    LlmCancelledError,
    LlmClient,
    LlmUnavailableError,
)
from memoryd.llm.http import is_local
from memoryd.recall.engine import Recall
from memoryd.store.database import Database
from memoryd.store.memos import runs
from memoryd.store.messages import extraction_queue, ingestion
from memoryd.store.system import spaces, state
from memoryd.store.system.leases import hold_lease, release_all_leases
from memoryd.store.transfer import fork

log = structlog.get_logger()

# Maximum time spent on one space before switching to another.
_TIME_SLICE_SECONDS = 2
_MAX_PASSES = 3  # extracting one chat can queue turns of another
_BACKFILL_CAP_FRACTION = 0.9  # of the daily cap; the remainder is for new messages and consolidation
_BACKFILL_PAUSED_MESSAGE = "History has used its share of the daily token cap, and resumes tomorrow."


@dataclass
class CompactReport:
    extracted: int = 0
    waiting: int = 0  # in a dry run, the messages that would be extracted first
    changes: dict[str, list[ConsolidationChange]] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)  # the LLM's proposals that failed a check
    problems: dict[str, str] = field(default_factory=dict)  # with the quality of the LLM's responses


def get_consolidation_date(now: datetime, settings: Settings) -> date:
    """Return the date of the latest `nightly_at` up to `now`.

    It uses wall-clock time, so a skipped or repeated hour counts once.
    """
    return now.date() - timedelta(days=now.time() < settings.learn.nightly_at)


class Learner:
    def __init__(self, db: Database, settings: Settings, recall: Recall) -> None:
        self._db, self._settings, self._recall = db, settings, recall
        url, shares_gpu = settings.llm.base_url, settings.llm.shares_gpu
        self.llm = LlmClient(settings.llm) if url else None
        yields_to_chat = bool(url and (is_local(url) if shares_gpu is None else shares_gpu))
        self.throttle = BackgroundThrottle(yields_to_chat, settings.learn.idle_seconds)
        self.usage_tracker = TokenUsageTracker(db, settings, self.throttle)
        self._quality_log = QualityLog(db, settings.llm)
        # Without an LLM, imported history costs no tokens and needs no approval.
        self._eligible_states = (
            (ExtractionState.PENDING,) if url else (ExtractionState.PENDING, ExtractionState.HELD)
        )
        self._manual_request_counts: Counter[str] = Counter()
        self._needs_probe = False

    def extract_due_chats(self) -> None:
        """Extract from each space that has an idle chat or a full batch.

        New messages precede imported history.
        """
        with self._handle_background_errors():
            while self.throttle.can_work and (due_chats := self._list_due_chats()):
                if self._needs_probe:  # a probe is cheaper than bisecting a whole batch
                    check_endpoint(self._get_extractor())
                    self._needs_probe = False
                live_spaces = {chat.space for chat, _ in due_chats if not chat.backlog}
                if not (
                    self._run_time_slice(live_spaces, due_chats)
                    or self._run_time_slice({chat.space for chat, _ in due_chats} - live_spaces, due_chats)
                ):
                    return
            self._recheck_idle_endpoint()

    def retry_now(self) -> bool:
        """End the backoff, so that the next poll calls the LLM. Return whether a backoff was active."""
        was_paused = self.throttle.remaining_backoff_seconds > 0
        self.throttle.reset_backoff()
        return was_paused

    def consolidate_due_spaces(self, now: datetime | None = None) -> None:
        """Run the nightly consolidation in each space where it is due at `now`, including overdue ones."""
        consolidation_date = get_consolidation_date(now or datetime.now(self._settings.zone), self._settings)
        scheduled_timestamp = datetime.combine(
            consolidation_date, self._settings.learn.nightly_at, self._settings.zone
        ).timestamp()
        with self._handle_background_errors():
            while self.throttle.can_work and not self.usage_tracker.is_cap_reached():
                with self._db.read() as session:
                    due_spaces = runs.list_due_spaces(session, consolidation_date, scheduled_timestamp)
                with hold_lease(self._db, due_spaces) as space:
                    if space is None:
                        return
                    self._run_nightly_consolidation(space, consolidation_date, scheduled_timestamp)

    def compact_spaces(
        self, space_filter: extraction_queue.SpaceFilter = None, dry_run: bool = False, capped: bool = False
    ) -> CompactReport:
        """Extract pending turns and consolidate immediately.

        A live chat does not cancel this, and the daily cap applies only if `capped`.
        """
        with suppress(UnavailableError):
            self._recall.load_embedder()
        with self._db.read() as session:
            space_names = [
                space.name
                for space in spaces.list_spaces(session)
                if space_filter is None or space.name in space_filter
            ]
        counts = ExtractionCounts()
        report = CompactReport()
        extractor = self._get_extractor(cancellable=False, capped=capped)
        errors, max_turn_id = [], ingestion.get_queue_status(self._db).newest_turn_id
        try:
            for space in () if dry_run else space_names:
                with self._hold_manual_lease(space):
                    self._extract_all(space, extractor, counts, max_turn_id)
            fork.copy_parent_results(self._db)
            for space in space_names:
                try:
                    with self._hold_manual_lease(space):
                        report.changes[space] = self._consolidate_space(space, extractor, dry_run=dry_run)
                except (InvalidResponseError, ContextOverflowError) as error:
                    errors.append(error)  # continue with the other spaces
        except LlmUnavailableError as error:
            state.set_problem(self._db, "llm", str(error))
            raise
        if errors:
            raise errors[0]
        if counts.failed:
            raise JobFailedError(
                f"{counts.failed} message(s) failed extraction. {counts.last_error} See `memoryd retry`."
            )
        report.extracted, report.problems = counts.extracted, self.find_quality_problems()
        report.rejected = extractor.rejections if isinstance(extractor, CheckedExtractor) else []
        if dry_run:
            with self._db.read() as session:
                state_counts = extraction_queue.count_by_state(session, space_filter)
            report.waiting = state_counts["pending"] - (state_counts["held"] if self.llm else 0)
        return report

    def find_quality_problems(self) -> dict[str, str]:
        return self._quality_log.find_problems() if self.llm else {}

    def release_stale_leases(self) -> None:
        """Release all leases on SQLite, where only one daemon runs. Call it when that daemon starts."""
        if self._db.path:
            release_all_leases(self._db)

    def close(self) -> None:
        self.throttle.stop_event.set()
        self.throttle.cancel_calls()
        if self.llm:
            self.llm.close()

    @cached_property
    def _builtin_extractor(self) -> Extractor:
        from memoryd.learn.builtin import BuiltinExtractor

        return BuiltinExtractor(lambda: self._recall.embedder, self._settings.languages)

    def _get_extractor(self, cancellable: bool = True, capped: bool = True) -> Extractor:
        if not self.llm:
            return self._builtin_extractor
        send_prompt = partial(
            self.usage_tracker.send_prompt, self.llm, cancellable=cancellable, capped=capped
        )
        extractor = LlmExtractor(send_prompt, self.llm.get_context_tokens)
        return CheckedExtractor(
            extractor, lambda: self._recall.embedder, self._settings.languages, self._quality_log
        )

    @contextmanager
    def _handle_background_errors(self) -> Iterator[None]:
        initial_response_count = self.usage_tracker.response_count
        try:
            with suppress(TokenCapReachedError):
                yield
        except LlmCancelledError:
            self.throttle.record_cancellation()
        except LlmUnavailableError as error:
            self._needs_probe |= isinstance(error, ProbeFailedError)
            self.throttle.start_backoff(error.retry_after)
            state.set_problem(self._db, "llm", str(error))
            log.warning("llm_unavailable", cause=str(error))
        except Exception as error:
            # Without a backoff, an error after the LLM's response would repeat the paid call at every poll.
            if self.usage_tracker.response_count > initial_response_count or not isinstance(
                error, MemorydError
            ):
                self.throttle.start_backoff()
            raise

    def _recheck_idle_endpoint(self) -> None:
        """Probe an endpoint that has a recorded problem if no queued message will call it."""
        if not (self.llm and self.throttle.can_work):
            return
        with self._db.read() as session:
            if "llm" not in state.get_problems(session) or extraction_queue.list_queued_chats(
                session, self._eligible_states
            ):
                return
        check_endpoint(self._get_extractor())
        # The backoff keeps growing, since a larger request of the consolidation may still fail.
        state.set_problem(self._db, "llm", None)
        self.throttle.record_progress()

    def _record_success(self) -> None:
        if self.llm:
            self._needs_probe = False
            self.throttle.reset_backoff()
        state.set_problem(self._db, "llm", None)

    def _list_due_chats(self) -> list[tuple[extraction_queue.QueuedChat, bool]]:
        """Return the chats that are due for extraction, each with whether it is idle."""
        if self.usage_tracker.is_cap_reached():
            return []
        with self._db.read() as session:
            chats = extraction_queue.list_queued_chats(session, self._eligible_states)
        is_backfill_paused = any(chat.backlog for chat in chats) and self.usage_tracker.is_cap_reached(
            _BACKFILL_CAP_FRACTION
        )
        state.set_problem(self._db, "history", _BACKFILL_PAUSED_MESSAGE if is_backfill_paused else None)
        if not (chats := [chat for chat in chats if not (is_backfill_paused and chat.backlog)]):
            return []
        full_batch_chars = self._get_extractor().batch_tokens * CHARS_PER_TOKEN
        # An arrival in the future means that the clock was set back.
        idle_flags = [
            abs(time.time() - chat.last_arrived_at) >= self._settings.learn.idle_seconds for chat in chats
        ]
        return [
            (chat, is_idle)
            for chat, is_idle in zip(chats, idle_flags, strict=True)
            if (is_idle or chat.char_count > full_batch_chars) and not self._manual_request_counts[chat.space]
        ]

    def _run_time_slice(
        self, candidate_spaces: set[str], due_chats: list[tuple[extraction_queue.QueuedChat, bool]]
    ) -> bool:
        """Lease one of `candidate_spaces` and extract its `due_chats` for one time slice.

        Return whether any turn was processed.
        """
        counts = ExtractionCounts()
        with hold_lease(self._db, candidate_spaces) as space:
            deadline = time.monotonic() + _TIME_SLICE_SECONDS

            def should_continue() -> bool:
                return (
                    self.throttle.can_work
                    and time.monotonic() < deadline
                    and not self._manual_request_counts[str(space)]
                )

            runner = self._create_runner(self._get_extractor(), counts)
            for chat, is_idle in sorted(
                (d for d in due_chats if d[0].space == space), key=lambda d: d[0].backlog
            ):
                runner.drain_chat(chat, should_continue, full_batches_only=not is_idle)
                if not should_continue():
                    break
        if counts.extracted or counts.failed:
            self.throttle.record_progress()
        if counts.extracted:
            self._record_success()
            fork.copy_parent_results(self._db)
            log.info("extracted", messages=counts.extracted)
        return bool(counts.extracted or counts.failed)

    def _create_runner(self, extractor: Extractor, counts: ExtractionCounts) -> ExtractionRunner:
        return ExtractionRunner(
            self._db,
            self._recall,
            extractor,
            self._settings.zone,
            self._eligible_states,
            counts,
            self._settings.learn.instructions,
        )

    def _extract_all(
        self, space: str, extractor: Extractor, counts: ExtractionCounts, max_turn_id: int
    ) -> None:
        """Extract the pending turns of `space`.

        Turns after `max_turn_id` are left to the poll, so that this terminates for a busy chat.
        """
        initial_count = counts.extracted

        def should_continue() -> bool:
            return not self.throttle.stop_event.is_set()

        for _ in range(_MAX_PASSES):
            with self._db.read() as session:
                chats = extraction_queue.list_queued_chats(session, self._eligible_states, [space])
            for chat in chats:
                self._create_runner(extractor, counts).drain_chat(
                    chat, should_continue, max_turn_id=max_turn_id
                )
            if not should_continue():
                raise UnavailableError("memoryd is stopping. What was extracted so far is kept.")
            if not chats:
                break
        if counts.extracted > initial_count:
            self._record_success()

    @contextmanager
    def _hold_manual_lease(self, space: str) -> Iterator[None]:
        """Wait for the lease on `space` and hold it.

        Background extraction yields the space in the meantime.
        """
        self._manual_request_counts[space] += 1
        try:
            while not self.throttle.stop_event.is_set():
                with hold_lease(self._db, [space]) as leased_space:
                    if leased_space is not None:
                        yield
                        return
                time.sleep(0.1)
            raise UnavailableError("memoryd is stopping. Run the command again when it is back.")
        finally:
            self._manual_request_counts[space] -= 1

    def _run_nightly_consolidation(
        self, space: str, consolidation_date: date, scheduled_timestamp: float
    ) -> None:
        with self._db.read() as session:
            if space not in runs.list_due_spaces(session, consolidation_date, scheduled_timestamp):
                return  # another daemon finished it while this one waited for the lease
        initial_response_count = self.usage_tracker.response_count
        # A retry would get the same invalid response, so the space is skipped until the next nightly run.
        with suppress(InvalidResponseError, ContextOverflowError):
            changes = self._consolidate_space(space, self._get_extractor(), nightly=True)
            log.info("consolidated", changes=len(changes))
        if self.usage_tracker.response_count > initial_response_count:
            self.throttle.record_progress()
        with self._db.write(space) as tx:
            tx.update_space(consolidated_on=consolidation_date.isoformat())

    def _consolidate_space(
        self, space: str, extractor: Extractor, nightly: bool = False, dry_run: bool = False
    ) -> list[ConsolidationChange]:
        settings = self._settings
        consolidation = ConsolidationRun(
            self._db,
            self._recall,
            extractor,
            settings.learn,
            settings.zone,
            space,
            nightly,
            dry_run,
            self.throttle.stop_event,
        )
        initial_response_count = self.usage_tracker.response_count
        run_consolidation_steps(consolidation)
        if self.usage_tracker.response_count > initial_response_count:
            self._record_success()
        return consolidation.changes
