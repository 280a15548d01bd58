"""The order of the consolidation steps, and their error handling."""

from collections.abc import Callable

from memoryd.learn.consolidation import condense, review
from memoryd.learn.consolidation.profile import rewrite_profile
from memoryd.learn.consolidation.run import ConsolidationRun
from memoryd.learn.extraction.runner import raise_if_endpoint_failed
from memoryd.llm.client import ContextOverflowError, InvalidResponseError, LlmUnavailableError
from memoryd.store.system import state

PROBLEM_TOPIC_PREFIX = "consolidation of "


def run_consolidation_steps(consolidation: ConsolidationRun) -> None:
    topic, last_error = PROBLEM_TOPIC_PREFIX + consolidation.space, None
    steps = (review.review_facts, review.expire_facts, rewrite_profile)
    for step in (*steps, condense.condense_lore, condense.update_recap):
        consolidation.raise_if_stopping()
        try:
            _run_step_with_retry(step, consolidation)
        except (InvalidResponseError, ContextOverflowError) as error:
            state.set_problem(consolidation.db, topic, str(error))
            if not consolidation.nightly:
                raise
            last_error = error  # a step that always fails must not block the later steps
    if last_error:
        raise last_error
    if not consolidation.dry_run:
        state.set_problem(consolidation.db, topic, None)


def _run_step_with_retry(step: Callable[[ConsolidationRun], None], consolidation: ConsolidationRun) -> None:
    """Run `step`.

    In a nightly run, a request that fails twice on a working endpoint raises `InvalidResponseError`, so that
    it is not retried all day.
    """
    for is_last_attempt in (False, True):
        try:
            step(consolidation)
            return
        except LlmUnavailableError as error:
            if not consolidation.nightly:
                raise
            raise_if_endpoint_failed(consolidation.extractor, error)
            if is_last_attempt:
                raise InvalidResponseError(str(error)) from None
