"""Cost estimation and approval of messages that are not sent to the LLM until the user accepts."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from memoryd.core.config import MIN_CONTEXT_TOKENS
from memoryd.core.errors import InvalidInputError
from memoryd.learn.budget.estimate import CostEstimator
from memoryd.learn.llm_extractor import compute_batch_tokens
from memoryd.llm.client import LlmClient
from memoryd.store.database import Database
from memoryd.store.messages import extraction_queue

# Imported history; messages processed by the built-in extractor; all extracted messages; failed messages.
BacklogSelection = Literal["held", "builtin", "extracted", "failed"]
_SELECTION_FILTERS = {
    "held": extraction_queue.IS_HELD,
    "builtin": extraction_queue.IS_EXTRACTED_BY_BUILTIN,
    "extracted": extraction_queue.IS_EXTRACTED,
    "failed": extraction_queue.IS_FAILED,
}


@dataclass(frozen=True)
class BacklogEstimate:
    messages: int
    calls: int
    prompt_tokens: int
    completion_tokens: int
    free: bool  # no LLM is configured, so no approval is required


class Backlog:
    """Selects messages by `spaces`, `which`, `turn_ids` and time.

    The time range is the last `days`, or from `since` to `until`.
    """

    def __init__(self, db: Database, llm: LlmClient | None) -> None:
        self._db, self._llm = db, llm

    def _build_filters(
        self,
        which: BacklogSelection,
        turn_ids: Collection[int] | None,
        days: float | None,
        since: float | None,
        until: float | None,
    ) -> list[extraction_queue.TurnFilter]:
        if days is not None:
            if since is not None:
                raise InvalidInputError("`days` and `since` both set the start of the period. Give only one.")
            since = time.time() - days * 86_400
        if since is not None and until is not None and since > until:
            raise InvalidInputError("The period is empty: its start is after `until`.")
        if which == "extracted" and not self._llm:
            which = "builtin"  # the built-in extractor must not replace an LLM's results
        condition = _SELECTION_FILTERS[which] & extraction_queue.match_period(since, until)
        return [condition & id_filter for id_filter in extraction_queue.build_id_filters(turn_ids)]

    def estimate_cost(
        self,
        spaces: extraction_queue.SpaceFilter,
        days: float | None = None,
        which: BacklogSelection = "held",
        turn_ids: Collection[int] | None = None,
        since: float | None = None,
        until: float | None = None,
    ) -> BacklogEstimate:
        """Estimate the LLM calls and tokens for extracting the selected messages."""
        conditions = self._build_filters(which, turn_ids, days, since, until)
        if self._llm:
            self._llm.refresh_window()
        estimator = CostEstimator(
            compute_batch_tokens(self._llm.get_context_tokens() if self._llm else MIN_CONTEXT_TOKENS)
        )
        with self._db.read() as session:
            for condition in conditions:
                for turn in extraction_queue.stream_turn_sizes(session, condition, spaces):
                    estimator.add_turn(turn)
        if not self._llm:
            return BacklogEstimate(estimator.message_count, 0, 0, 0, free=True)
        return BacklogEstimate(
            estimator.message_count,
            estimator.call_count,
            estimator.prompt_tokens,
            estimator.completion_tokens,
            free=False,
        )

    def approve_messages(
        self,
        spaces: extraction_queue.SpaceFilter,
        days: float | None = None,
        which: BacklogSelection = "held",
        turn_ids: Collection[int] | None = None,
        since: float | None = None,
        until: float | None = None,
    ) -> int:
        """Queue the selected messages for extraction. Return their count."""
        if which == "builtin" and not self._llm:
            raise InvalidInputError("No LLM is configured to redo the work with. Run `memoryd init` first.")
        conditions = self._build_filters(which, turn_ids, days, since, until)
        with self._db.transaction() as session:
            return sum(extraction_queue.release_turns(session, condition, spaces) for condition in conditions)
