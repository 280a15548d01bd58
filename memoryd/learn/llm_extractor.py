"""The LLM-based extractor, which keeps each call within the model's context window."""

import json
from collections.abc import Callable, Iterator, Sequence

from memoryd.core.text import estimate_tokens
from memoryd.core.types import Json, MemoOrigin
from memoryd.learn.exclusions import is_exclusion
from memoryd.learn.prompts import consolidation, extraction, witnesses
from memoryd.learn.prompts.schema import PromptTemplate
from memoryd.learn.protocol import (
    ExtractionBatch,
    ExtractionResult,
    ProfileLine,
    Recap,
    ReviewDecision,
    StoredFact,
)

# Arguments: the prompt template, its input text and the maximum response tokens.
SendPrompt = Callable[[PromptTemplate, str, int], Json]

# Instructions, stored facts and context messages.
OVERHEAD_TOKENS = 1050
LABEL_TOKENS = 4  # a message's number and speaker
# Of the window after the overhead. The remainder holds a response with one fact per 110 tokens of chat.
_CHAT_FRACTION = 0.6
_MAX_BATCH_TOKENS = 6000  # models miss more in longer batches
_MAX_REPLY_TOKENS = 8000
_MIN_REVIEWED_PAIRS = 12
_MAX_GROUP_SIZE = 10


def compute_batch_tokens(context_tokens: int) -> int:
    return min(_MAX_BATCH_TOKENS, int((context_tokens - OVERHEAD_TOKENS) * _CHAT_FRACTION))


class LlmExtractor:
    origin = MemoOrigin.LLM

    def __init__(self, send_prompt: SendPrompt, get_context_tokens: Callable[[], int]) -> None:
        self._send_prompt, self._get_context_tokens = send_prompt, get_context_tokens

    @property
    def batch_tokens(self) -> int:
        return compute_batch_tokens(self._get_context_tokens())

    def _request_json(self, prompt: PromptTemplate, text: str) -> Json:
        prompt_tokens = estimate_tokens(
            prompt.instructions + json.dumps(prompt.schema, separators=(",", ":")) + text
        )
        # Some servers reject a request whose prompt plus `max_tokens` exceeds the context window.
        available_tokens = self._get_context_tokens() - prompt_tokens * 21 // 20
        response_limit = 800 + 4 * estimate_tokens(text)  # bounds a repetition loop
        return self._send_prompt(
            prompt, text, max(256, min(available_tokens, _MAX_REPLY_TOKENS, response_limit))
        )

    def extract_batch(self, batch: ExtractionBatch) -> ExtractionResult:
        unused_tokens = self.batch_tokens - sum(
            estimate_tokens(message.text) + LABEL_TOKENS for message in batch.messages
        )
        stored_facts = extraction.select_related_facts(
            batch, extraction.STORED_FACT_TOKENS + (unused_tokens > self.batch_tokens // 2) * 120
        )
        return extraction.parse_extraction(
            self._request_json(
                witnesses.extend_prompt(extraction.PROMPT, batch),
                extraction.render_batch(batch, stored_facts, unused_tokens),
            ),
            batch,
            stored_facts,
        )

    def review_pairs(self, pairs: Sequence[tuple[StoredFact, StoredFact, float]]) -> list[ReviewDecision]:
        """Review only the most similar of `pairs`, since extraction has already compared most of them.

        The pairs with one exclusion have a quota of their own.
        """
        sorted_pairs = sorted(pairs, key=lambda pair: -pair[2])
        quota = max(_MIN_REVIEWED_PAIRS, len(sorted_pairs) // 8)
        exclusion_pairs = [
            p for p in sorted_pairs[quota:] if is_exclusion(p[0].text) != is_exclusion(p[1].text)
        ]
        groups = _group_pairs(sorted_pairs[:quota] + exclusion_pairs[:quota])
        return [
            decision
            for request_groups in self._split_into_requests(groups)
            for decision in consolidation.parse_review(
                self._request_json(consolidation.REVIEW_PROMPT, consolidation.render_review(request_groups)),
                request_groups,
            )
        ]

    def _split_into_requests(self, groups: list[list[StoredFact]]) -> Iterator[list[list[StoredFact]]]:
        request_groups: list[list[StoredFact]] = []
        for group in groups:
            if (
                request_groups
                and estimate_tokens(consolidation.render_review([*request_groups, group])) > self.batch_tokens
            ):
                yield request_groups
                request_groups = []
            request_groups.append(group)
        if request_groups:
            yield request_groups

    def build_profile(self, facts: Sequence[StoredFact], token_budget: int) -> list[ProfileLine]:
        if sum(estimate_tokens(fact.text) + 1 for fact in facts) <= token_budget:
            return [ProfileLine(fact.text, [fact.id]) for fact in facts]
        return consolidation.parse_profile(
            self._request_json(
                consolidation.PROFILE_PROMPT, consolidation.render_profile(facts, token_budget)
            ),
            facts,
        )

    def condense_notes(self, title: str, notes: Sequence[str], token_budget: int) -> str:
        return consolidation.parse_text(
            self._request_json(
                consolidation.CONDENSE_PROMPT, consolidation.render_notes(title, notes, token_budget)
            )
        )

    def build_recap(self, previous_recap: Recap | None, summaries: Sequence[str], token_budget: int) -> Recap:
        return consolidation.parse_recap(
            self._request_json(
                consolidation.RECAP_PROMPT,
                consolidation.render_recap(previous_recap, summaries, token_budget),
            )
        )


def _group_pairs(pairs: Sequence[tuple[StoredFact, StoredFact, float]]) -> list[list[StoredFact]]:
    """Group the `pairs` that share a fact, so that its text is sent once."""
    groups: list[set[StoredFact]] = []
    for first, second, _ in pairs:
        overlapping_groups = [group for group in groups if first in group or second in group]
        merged_group = {first, second}.union(*overlapping_groups)
        if len(merged_group) <= _MAX_GROUP_SIZE:
            groups = [group for group in groups if group not in overlapping_groups] + [merged_group]
        elif is_exclusion(first.text) != is_exclusion(second.text) and not any(
            first in group and second in group for group in groups
        ):
            groups.append({first, second})
    sorted_groups = [sorted(group, key=StoredFact.get_sort_key) for group in groups]
    return sorted(sorted_groups, key=lambda group: group[0].id)
