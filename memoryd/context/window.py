"""The sliding window over OpenAI-style messages."""

from collections.abc import Sequence
from typing import Any

from memoryd.context.tokens import count_message_tokens
from memoryd.core.cache import LRUCache
from memoryd.core.text import hash_text
from memoryd.llm import compatibility

ChatMessage = dict[str, Any]

# The fraction of the window's budget in use after it slides, so that the next turns only append to it.
_FILL_RATIO_AFTER_SLIDE = 0.65


def get_message_text(message: ChatMessage) -> str:
    return compatibility.get_content_text(message.get("content"))


def add_message_text(message: ChatMessage, text: str, *, prepend: bool) -> ChatMessage:
    """Return a copy of `message` with `text` before its content if `prepend`, otherwise after it."""
    content = message.get("content")
    if isinstance(content, list):
        part = {"type": "text", "text": text}
        return message | {"content": [part, *content] if prepend else [*content, part]}
    texts = [text, get_message_text(message)] if prepend else [get_message_text(message), text]
    return message | {"content": "\n\n".join(filter(None, texts))}


def split_system_messages(messages: Sequence[ChatMessage]) -> tuple[list[ChatMessage], list[ChatMessage]]:
    """Split `messages` into the leading system messages and the remaining chat."""
    count = next(
        (
            index
            for index, message in enumerate(messages)
            if message.get("role") not in ("system", "developer")
        ),
        len(messages),
    )
    return list(messages[:count]), list(messages[count:])


def find_last_user_index(chat: Sequence[ChatMessage]) -> int | None:
    return next((index for index in reversed(range(len(chat))) if chat[index].get("role") == "user"), None)


class SlidingWindow:
    """The start indexes from which the remainder of a chat fits in `token_budget`."""

    def __init__(self, chat: Sequence[ChatMessage], token_budget: int, scope: str) -> None:
        self._chat, self._token_budget, self._scope = chat, token_budget, scope
        self.tokens_by_start: dict[int, int] = {} if chat else {0: 0}  # from each possible start to the end
        total_tokens = 0
        for index in reversed(range(len(chat))):
            total_tokens += count_message_tokens(chat[index])
            # A tool result never starts the window, which would separate it from its call.
            if index == 0 or chat[index].get("role") not in ("tool", "function"):
                if total_tokens > token_budget and self.tokens_by_start:
                    break
                self.tokens_by_start[index] = total_tokens
        # Some chat templates require a user message first.
        user_starts = [index for index in self.tokens_by_start if chat and chat[index].get("role") == "user"]
        self._starts = user_starts or list(self.tokens_by_start)[:1]  # newest first
        self.latest_start = self._starts[0]

    def list_start_candidates(
        self, stable_tokens: int, memory_tokens: int, anchors: LRUCache[str, bool]
    ) -> list[int]:
        """Return the start indexes to try, in order.

        They are the current one, the next slide, and one that leaves `memory_tokens` free.
        """
        slid_start = self._find_earliest_start(
            int((self._token_budget - stable_tokens) * _FILL_RATIO_AFTER_SLIDE)
        )
        memory_start = self._find_earliest_start(self._token_budget - memory_tokens)
        usable_starts = (index for index in self._starts if index <= max(slid_start, memory_start))
        anchored_start = next(
            (index for index in usable_starts if anchors.get(self.compute_anchor(index))), None
        )
        current_start = (
            anchored_start if anchored_start is not None else 0 if 0 in self.tokens_by_start else slid_start
        )
        return sorted(
            {
                index
                for index in (current_start, slid_start, max(slid_start, memory_start))
                if index >= current_start
            }
        )

    def compute_anchor(self, start: int) -> str:
        """Identify `start` by a content hash, since the proxy has no chat id.

        It covers three messages, since short ones repeat.
        """
        return hash_text("\0".join([self._scope, *map(get_message_text, self._chat[start : start + 3])]))

    def _find_earliest_start(self, max_tokens: int) -> int:
        return min(
            (index for index in self._starts if self.tokens_by_start[index] <= max_tokens),
            default=self.latest_start,
        )
