"""Prediction of the LLM calls and tokens that extracting a set of turns takes."""

import math
from collections import defaultdict
from dataclasses import dataclass

from memoryd.core.blobs import replace_blobs
from memoryd.core.text import estimate_tokens, estimate_tokens_from_size
from memoryd.learn.extraction.batches import MAX_BATCH_TURNS, get_max_extraction_chars
from memoryd.learn.llm_extractor import LABEL_TOKENS
from memoryd.learn.prompts import extraction
from memoryd.store.messages.extraction_queue import TurnSize

_INSTRUCTION_TOKENS = estimate_tokens(extraction.PROMPT.instructions)
_CONTEXT_TOKENS = 100  # the preceding messages, in each call of a chat after its first
_CONSOLIDATION_TOKENS_PER_CHAT_TOKEN = 0.15
_EMPTY_REPLY_TOKENS = 30
_REPLY_TOKENS_PER_CHAT_TOKEN = 0.55  # facts with their cues, lore and summaries


@dataclass
class _OpenBatch:
    token_count: int = 0
    turn_count: int = 0


def _estimate_turn_tokens(turn: TurnSize) -> int:
    if turn.long_text is None:
        return estimate_tokens_from_size(turn.char_count, turn.byte_count) + LABEL_TOKENS
    text = replace_blobs(turn.long_text)
    max_chars = get_max_extraction_chars(text, turn.role, turn.name, turn.frame)
    return estimate_tokens(text[:max_chars]) + LABEL_TOKENS


class CostEstimator:
    """Packs turns into batches of `batch_tokens` as extraction does: a batch never spans two chats."""

    def __init__(self, batch_tokens: int) -> None:
        self._batch_tokens = batch_tokens
        self._open_batches: dict[tuple[str, str], _OpenBatch] = defaultdict(_OpenBatch)
        self._chat_tokens = self.call_count = self.message_count = 0

    def add_turn(self, turn: TurnSize) -> None:
        token_count, batch = _estimate_turn_tokens(turn), self._open_batches[turn.space, turn.chat]
        if not 0 < batch.turn_count < MAX_BATCH_TURNS or batch.token_count + token_count > self._batch_tokens:
            self.call_count += math.ceil(token_count / self._batch_tokens)
            batch.token_count = batch.turn_count = 0
        batch.token_count += token_count
        batch.turn_count += 1
        self._chat_tokens += token_count
        self.message_count += 1

    @property
    def prompt_tokens(self) -> int:
        # Each sentence retrieves a few stored facts, so a short batch has fewer than the limit.
        stored_fact_tokens = min(self._chat_tokens, self.call_count * extraction.STORED_FACT_TOKENS)
        return (
            round(self._chat_tokens * (1 + _CONSOLIDATION_TOKENS_PER_CHAT_TOKEN))
            + stored_fact_tokens
            + self.call_count * _INSTRUCTION_TOKENS
            + (self.call_count - len(self._open_batches)) * _CONTEXT_TOKENS
        )

    @property
    def completion_tokens(self) -> int:
        return round(self._chat_tokens * _REPLY_TOKENS_PER_CHAT_TOKEN) + self.call_count * _EMPTY_REPLY_TOKENS
