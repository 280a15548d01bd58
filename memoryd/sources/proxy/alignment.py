"""Alignment of a window of messages that have no ids with a stored chat."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from memoryd.core.types import Role
from memoryd.store.messages.window import TurnNode

_MAX_GAP = 3  # a match may skip this many edited, hidden or injected messages
_MAX_REPEATS = 16  # only this many of the latest turns with the same text are tried
_DISTINCTIVE_CHARS = 120  # a reply of this length is unlikely to be identical in two chats


class WindowEntry(NamedTuple):
    """The role, digest and length of one message in the window."""

    role: str
    digest: str
    char_count: int


@dataclass(frozen=True, slots=True)
class WindowMatch:
    """A match of the window's message at `window_index` with the stored `node`."""

    window_index: int
    node: TurnNode
    length: int  # matched messages, this one included
    user_message_count: int  # matched messages with the role `user`
    consecutive_count: int  # trailing matched messages with no gap between them
    is_from_start: bool  # the run begins at the first message of both the window and the chat
    is_distinctive: bool
    is_leaf: bool  # `node` has no children
    replies: tuple[TurnNode, ...]  # assistant children of `node` that are leaves, which a swipe would replace

    @property
    def covers_window_start(self) -> bool:
        """Whether every message from the start of the window up to this one matches."""
        return self.consecutive_count == self.window_index + 1

    @property
    def is_reliable(self) -> bool:
        """Whether the preceding turn also matches, there is none, or the text is distinctive.

        One short message, such as "yes", is not sufficient evidence.
        """
        return (
            self.consecutive_count > 1
            or self.is_distinctive
            or (self.window_index == 0 and self.node.parent is None)
        )

    @property
    def is_same_chat(self) -> bool:
        """Whether the match identifies the chat, rather than a shared opening or a common phrase."""
        if self.is_leaf:
            return (
                self.covers_window_start
                or self.is_distinctive
                or (self.user_message_count > 0 and self.length > 1)
            )
        if not self.is_reliable:
            return False
        # A shared greeting is one assistant message, which has no reply to replace.
        return self.user_message_count > 1 or (
            bool(self.replies)
            and self.user_message_count > 0
            and (self.covers_window_start or self.length > 2)
        )

    @property
    def sort_key(self) -> tuple[int, bool, bool, int, bool, int, int]:
        """If a repeated reply matches at two indexes, the match that skips no message ranks higher."""
        return (
            self.length,
            self.is_leaf,
            bool(self.replies),
            self.consecutive_count,
            self.is_from_start,
            self.window_index,
            self.node.id,
        )


def find_matches(window: Sequence[WindowEntry], chat: Sequence[TurnNode]) -> Iterator[WindowMatch]:
    """Yield a match for each message in `window` and node in `chat` with the same role and digest.

    Each match extends the longest chain of earlier matches.
    """
    nodes = {node.id: node for node in chat}
    children: dict[int | None, list[TurnNode]] = defaultdict(list)
    nodes_by_content: dict[tuple[str, str], list[TurnNode]] = defaultdict(list)
    for node in chat:
        children[node.parent].append(node)
        nodes_by_content[node.role, node.digest].append(node)

    def iter_ancestors(node: TurnNode) -> Iterator[TurnNode]:
        while node.parent in nodes:
            node = nodes[node.parent]
            yield node

    matches: dict[tuple[int, int], WindowMatch] = {}
    for index, entry in enumerate(window):
        for node in nodes_by_content[entry.role, entry.digest][-_MAX_REPEATS:]:
            previous_matches = (
                matches.get((index - distance, ancestor.id))
                for ancestor in islice(iter_ancestors(node), _MAX_GAP)
                for distance in range(1, _MAX_GAP + 1)
            )
            longest_match = max(filter(None, previous_matches), key=lambda match: match.length, default=None)
            adjacent_match = matches.get((index - 1, node.parent or 0))
            replies = (child for child in children[node.id] if child.role == Role.ASSISTANT)
            matches[index, node.id] = match = WindowMatch(
                index,
                node,
                length=1 + (longest_match.length if longest_match else 0),
                user_message_count=(entry.role == Role.USER)
                + (longest_match.user_message_count if longest_match else 0),
                consecutive_count=1 + (adjacent_match.consecutive_count if adjacent_match else 0),
                is_from_start=adjacent_match.is_from_start
                if adjacent_match
                else index == 0 and node.parent is None,
                is_distinctive=entry.char_count >= _DISTINCTIVE_CHARS
                and entry.role == Role.ASSISTANT
                and index > 0,
                is_leaf=not children[node.id],
                replies=tuple(reply for reply in replies if not children[reply.id]),
            )
            yield match
