"""Extraction of pending turns in batches, with bisection to isolate a message that fails."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import tzinfo

import structlog

from memoryd.core.errors import MemorydError
from memoryd.core.redaction import redact_secrets
from memoryd.core.text import estimate_tokens, split_by_tokens
from memoryd.core.types import ExtractionState
from memoryd.learn.extraction import batches
from memoryd.learn.extraction.batches import PreparedBatch
from memoryd.learn.extraction.commit import BatchCommit, reload_if_unchanged
from memoryd.learn.prompts.extraction import UnusableFactsError
from memoryd.learn.protocol import ExtractionBatch, ExtractionResult, Extractor
from memoryd.llm.client import ContextOverflowError, InvalidResponseError, LlmError, LlmUnavailableError
from memoryd.recall.engine import Recall
from memoryd.store.database import Database
from memoryd.store.messages import extraction_queue
from memoryd.store.system import spaces
from memoryd.store.tables import Space, Turn

log = structlog.get_logger()

MAX_ATTEMPTS = 2
_MIN_CHUNK_TOKENS = 200


class ProbeFailedError(LlmUnavailableError):
    """The endpoint responds and charges tokens, but even its response to the probe message is invalid."""


def check_endpoint(extractor: Extractor) -> None:
    """Send a probe message, to distinguish endpoint failures from input failures.

    Raise `ProbeFailedError` if the response is unusable.
    """
    try:
        extractor.extract_batch(ExtractionBatch.from_text("Hello."))
    except UnusableFactsError:
        return  # a small model may invent facts about a greeting and still read real messages
    except ContextOverflowError as error:
        raise ProbeFailedError(
            f"{error} Raise llm.context_tokens, or turn off the model's reasoning."
        ) from None
    except InvalidResponseError as error:
        raise ProbeFailedError(str(error)) from None


def raise_if_endpoint_failed(extractor: Extractor, error: LlmUnavailableError) -> None:
    """Return only if the input caused `error`: its type allows that, and the endpoint passes a probe."""
    if not error.may_be_input_error:
        raise error
    check_endpoint(extractor)


@contextmanager
def _translate_extractor_crash() -> Iterator[None]:
    """Convert an unexpected exception to `InvalidResponseError`.

    The message is then isolated, and extraction continues in its space.
    """
    try:
        yield
    except MemorydError:
        raise
    except Exception as error:
        log.exception("extractor_crashed")
        raise InvalidResponseError(f"Extraction raised an unexpected {type(error).__name__}.") from error


@dataclass
class ExtractionCounts:
    extracted: int = 0
    failed: int = 0
    last_error: str | None = None  # error message of the last failed turn


@dataclass
class ExtractionRunner:
    db: Database
    recall: Recall
    extractor: Extractor
    zone: tzinfo
    eligible_states: Sequence[ExtractionState]
    counts: ExtractionCounts
    default_instructions: str

    def drain_chat(
        self,
        chat: extraction_queue.QueuedChat,
        should_continue: Callable[[], bool],
        full_batches_only: bool = False,
        max_turn_id: float = math.inf,
    ) -> None:
        """Extract the pending turns of `chat` in order.

        Continue while `should_continue()` is true and a turn with an id up to `max_turn_id` is pending.
        """
        while True:
            with self.db.read() as session:
                space = spaces.get_effective_space(session, chat.space)
                pending_turns = extraction_queue.list_next_turns(
                    session, chat, self.eligible_states, batches.MAX_BATCH_TURNS + 1
                )
            token_budget = self.extractor.batch_tokens - estimate_tokens(self._get_instructions(space))
            batch = batches.take_batch_turns(pending_turns[: batches.MAX_BATCH_TURNS], space, token_budget)
            if all(turn.id > max_turn_id for turn in pending_turns) or (
                full_batches_only and len(batch) == len(pending_turns)
            ):
                return
            self._process_turns(space, batch)
            if not should_continue():
                return

    def _get_instructions(self, space: Space) -> str:
        return redact_secrets(space.instructions or self.default_instructions)

    def _process_turns(self, space: Space, turns: Sequence[Turn]) -> bool:
        """Extract and commit `turns`, bisecting on failure.

        Return False, leaving them pending, if they changed concurrently.
        """
        prepared_batch = batches.prepare_batch(self.db, self.recall, self.zone, space, turns)
        batch = replace(prepared_batch.batch, instructions=self._get_instructions(space))
        if turns[0].attempts:
            # The rejected input may be a context message or a stored fact, so the last attempt omits both.
            batch = replace(batch, context=[], lore_titles=[], related=lambda texts, _: [[] for _ in texts])
        try:
            with _translate_extractor_crash():
                result = self._run_extractor(batch, self.extractor.batch_tokens)
        except (ContextOverflowError, InvalidResponseError, LlmUnavailableError) as error:
            if isinstance(error, LlmUnavailableError):
                raise_if_endpoint_failed(self.extractor, error)
            elif len(turns) == 1:
                check_endpoint(self.extractor)
            if len(turns) == 1:
                return self._record_failed_attempt(prepared_batch, error)
            midpoint = len(turns) // 2
            return self._process_turns(space, turns[:midpoint]) and self._process_turns(
                space, turns[midpoint:]
            )
        with self.db.write(space.name) as tx:
            if current_turns := reload_if_unchanged(tx, prepared_batch):
                BatchCommit(tx, prepared_batch, current_turns, self.extractor.origin, self.zone).store_result(
                    result
                )
        if current_turns:
            self.counts.extracted += len(current_turns)
            log.debug("batch_extracted", messages=len(current_turns), facts=len(result.facts))
        return bool(current_turns)

    def _run_extractor(self, batch: ExtractionBatch, chunk_tokens: int) -> ExtractionResult:
        """Run the extractor on `batch`.

        A single message over `chunk_tokens` is split, and the results of its chunks are combined.
        """
        if len(batch.messages) > 1:
            return self.extractor.extract_batch(batch)
        message, result = batch.messages[0], ExtractionResult()
        for chunk in split_by_tokens(message.text, chunk_tokens):
            chunk_batch = replace(batch, messages=[replace(message, text=chunk)])
            try:
                chunk_result = self.extractor.extract_batch(chunk_batch)
            except ContextOverflowError:
                if (half_tokens := estimate_tokens(chunk) // 2) < _MIN_CHUNK_TOKENS:
                    raise
                chunk_result = self._run_extractor(chunk_batch, half_tokens + 20)
            result = ExtractionResult(
                result.facts + chunk_result.facts,
                result.lore + chunk_result.lore,
                f"{result.summary} {chunk_result.summary}".strip(),
                {
                    turn_id: [name for name in names if name in result.witnesses.get(turn_id, names)]
                    for turn_id, names in (result.witnesses | chunk_result.witnesses).items()
                },
            )
        return result

    def _record_failed_attempt(self, prepared_batch: PreparedBatch, error: LlmError) -> bool:
        """Count a failed attempt, then retry, or mark the turn as failed after `MAX_ATTEMPTS`.

        Return False if it changed concurrently.
        """
        with self.db.write(prepared_batch.space.name) as tx:
            for turn in (current_turns := reload_if_unchanged(tx, prepared_batch)) or []:
                turn.attempts += 1
                if turn.attempts >= MAX_ATTEMPTS:
                    turn.work, turn.problem = ExtractionState.FAILED, str(error)
                    self.counts.failed, self.counts.last_error = self.counts.failed + 1, str(error)
                    log.warning("message_set_aside", id=turn.id, cause=str(error))
        if current_turns and current_turns[0].work != ExtractionState.FAILED:
            return self._process_turns(prepared_batch.space, current_turns)
        return bool(current_turns)
