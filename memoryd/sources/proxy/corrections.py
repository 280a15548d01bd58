"""Replies that were edited or deleted in the `message` table, whose old text the frontend still resends."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

from memoryd.core.types import Role
from memoryd.sources.proxy.alignment import WindowEntry, find_matches
from memoryd.store.messages.window import TurnNode


def _find_unknown_replies(
    window: Sequence[WindowEntry],
    chat: Sequence[TurnNode],
    parent_ids: Collection[int | None],
    stored_digests: Collection[str],
) -> dict[int | None, int]:
    """By parent id, the window index of a reply to that turn whose digest is not in `stored_digests`."""
    candidates = defaultdict(list)
    for match in find_matches(window, chat) if parent_ids else ():
        if match.node.id in parent_ids and (
            match.is_reliable or match.covers_window_start or match.length > 1
        ):
            candidates[match.node.id].append(match)
    indexes = {
        parent_id: max(parent_matches, key=lambda match: match.sort_key).window_index + 1
        for parent_id, parent_matches in candidates.items()
    }
    return {
        parent_id: index
        for parent_id, index in indexes.items()
        if index < len(window)
        and window[index].role == Role.ASSISTANT
        and window[index].digest not in stored_digests
    }


def match_edited_replies(
    window: Sequence[WindowEntry], chat: Sequence[TurnNode], stored_digests: Collection[str]
) -> list[TurnNode]:
    """`chat`, in which each edited reply has the digest of the window's message at the same position."""
    edited = {node.parent: node for node in chat if node.is_edited and node.role == Role.ASSISTANT}
    indexes = _find_unknown_replies(window, chat, edited, stored_digests)
    digests = {edited[parent_id].id: window[index].digest for parent_id, index in indexes.items()}
    return [node._replace(digest=digests[node.id]) if node.id in digests else node for node in chat]


def find_deleted_replies(
    window: Sequence[WindowEntry],
    chat: Sequence[TurnNode],
    retracted_ids: Collection[int],
    stored_digests: Collection[str],
) -> set[int]:
    """The window indexes of replies that were retracted and, unlike a swiped reply, not replaced."""
    ids = sorted(node.id for node in chat)
    preceding = {ids[index - 1] for turn_id in retracted_ids if (index := bisect_left(ids, turn_id))}
    answered = {node.parent for node in chat if node.role == Role.ASSISTANT}
    unanswered = {node.id for node in chat if node.role == Role.USER and node.id in preceding} - answered
    return set(_find_unknown_replies(window, chat, unanswered, stored_digests).values())
