"""Detection of recurring notes: user messages that a frontend injects near the end of each prompt."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from memoryd.core.types import Role
from memoryd.sources.proxy.alignment import WindowEntry
from memoryd.store.messages.window import TurnNode


def _is_next_to_user_message(window: Sequence[WindowEntry], index: int) -> bool:
    return any(
        0 <= neighbor_index < len(window) and window[neighbor_index].role == Role.USER
        for neighbor_index in (index - 1, index + 1)
    )


def find_moved_notes(window: Sequence[WindowEntry], chat: Sequence[TurnNode]) -> Iterator[TurnNode]:
    """Yield the user turns of `chat` that `window` has moved from one user message to another."""
    adjacent_digests = {
        entry.digest
        for first, second in pairwise(window)
        if first.role == second.role == Role.USER
        for entry in (first, second)
    }
    if not adjacent_digests:
        return
    user_digests_by_reply: dict[str, set[str]] = defaultdict(set)  # the user messages before each reply
    user_digests: list[str] = []
    for entry in window:
        if entry.role == Role.USER:
            user_digests.append(entry.digest)
        else:
            user_digests_by_reply[entry.digest].update(user_digests)
            user_digests = []
    first_reply_digest = next((entry.digest for entry in window if entry.role != Role.USER), None)
    nodes = {node.id: node for node in chat}
    for reply in chat:
        if window_digests := user_digests_by_reply.get(reply.digest):
            stored_nodes, node = [], reply
            while node.parent in nodes and (node := nodes[node.parent]).role == Role.USER:
                stored_nodes.append(node)
            # A window may start between two user messages, which does not mean that the first has moved.
            while (
                stored_nodes
                and stored_nodes[-1].parent
                and reply.digest == first_reply_digest
                and stored_nodes[-1].digest not in window_digests
            ):
                stored_nodes.pop()
            if any(node.digest in window_digests for node in stored_nodes):
                yield from (
                    node
                    for node in stored_nodes
                    if node.digest in adjacent_digests and node.digest not in window_digests
                )


def find_group_notes(window: Sequence[WindowEntry], chat: Sequence[TurnNode]) -> Iterator[TurnNode]:
    """Turns stored beside a user's message that the window has between the replies to that message."""
    start = len(chat)
    while start and chat[start - 1].role != Role.USER:
        start -= 1
    user_turns, replies = chat[max(0, start - 2) : start], [node.digest for node in chat[start:]]
    if [node.role for node in user_turns] != [Role.USER, Role.USER] or not replies:
        return
    ending = [entry.digest for entry in window[-len(replies) - 2 :]]
    for note, question in (user_turns, user_turns[::-1]):
        others = [candidate for candidate in ending if candidate != note.digest]
        if others == [question.digest, *replies] and note.digest in ending[2:]:
            yield note


def is_group_chat(chat: Sequence[TurnNode]) -> bool:
    """Whether a reply directly follows another, as when several characters answer one message."""
    reply_ids = {node.id for node in chat if node.role == Role.ASSISTANT}
    return any(node.parent in reply_ids for node in chat if node.role == Role.ASSISTANT)


def find_note_indexes(
    note_digests: Collection[str], window: Sequence[WindowEntry], in_group: bool
) -> set[int]:
    """Return the indexes in `window` of the notes with `note_digests`.

    A text that occurs twice, or has no adjacent user message, counts as written by the user. With `in_group`,
    adjacency is not required, since notes occur between replies.
    """
    digest_counts = Counter(
        entry.digest for entry in window if entry.role == Role.USER and entry.digest in note_digests
    )
    return {
        index
        for index, entry in enumerate(window)
        if entry.role == Role.USER
        and digest_counts[entry.digest] == 1
        and (in_group or _is_next_to_user_message(window, index))
    }


def remove_notes(note_ids: Collection[int], chat: Sequence[TurnNode]) -> list[TurnNode]:
    """Return `chat` without the nodes in `note_ids`, attaching their children to their parents."""
    remaining_nodes, note_parents = [], dict[int | None, int | None]()
    for node in chat:
        if node.parent in note_parents:
            node = node._replace(parent=note_parents[node.parent])
        if node.id in note_ids:
            note_parents[node.id] = node.parent
        else:
            remaining_nodes.append(node)
    return remaining_nodes
