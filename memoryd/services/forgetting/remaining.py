"""Warnings about the matches in this database that a `forget` request does not erase."""

from collections.abc import Callable, Iterator
from itertools import islice

from memoryd.core.types import MemoKind
from memoryd.recall.index.terms import Lexicon
from memoryd.services.forgetting.matching import TextMatcher
from memoryd.services.forgetting.planner import ErasurePlanner
from memoryd.store.database import Session
from memoryd.store.erasure import chat_names, erase, message_metadata, texts
from memoryd.store.memo_data import get_book_name
from memoryd.store.memos import views, visibility
from memoryd.store.system import spaces
from memoryd.store.tables import Space

_MAX_COMPARED_TURNS = 200


def describe_remaining_matches(
    session: Session,
    planners: list[ErasurePlanner],
    matcher: TextMatcher | None,
    lexicon: Lexicon,
    can_access_space: Callable[[str], bool],
) -> Iterator[str]:
    """Yield one warning per remaining match. `planners` start with that of the requested space."""
    searched_spaces = {planner.space for planner in planners}
    read_spaces = {
        name for space in searched_spaces for name in spaces.get_space(session, space).reads
    } - searched_spaces
    inherited_spaces = {space.name for space in spaces.list_inherited_spaces(session, planners[0].space)}
    source_spaces = {name for planner in planners for name in planner.moved_source_spaces}
    selected_turns = islice(planners[0].stream_selected_turns(), _MAX_COMPARED_TURNS)
    digests = [turn.digest for turn in selected_turns if len(turn.text) > 12]
    for space in (space for space in spaces.list_spaces(session) if can_access_space(space.name)):
        if (
            matcher
            and space.name in read_spaces
            and ErasurePlanner(session, space.name, lexicon).has_match(matcher)
        ):
            yield f"The space {space.name!r}, which this one reads, has matches. Forget them there too."
        elif space.name in source_spaces - searched_spaces:
            yield f"The space {space.name!r}, to which a source message was moved. Forget it there too."
        elif matcher and space.name in inherited_spaces and _has_inherited_match(session, space, matcher):
            yield f"The lore or stored prompt of {space.name!r}, which this space inherits. Change it there."
        elif space.name not in searched_spaces and any(
            erase.find_turns_by_digest(session, space.name, digests)
        ):
            yield f"The space {space.name!r}, which has some of the same messages. Forget them there too."
        if space.name in searched_spaces and matcher and any(map(matcher.is_match, space.prompt.values())):
            yield f"The stored prompt of {space.name!r}. Change it with `memoryd space set`."
        if space.name in searched_spaces and matcher and matcher.is_match(space.instructions or ""):
            yield f"The instructions of {space.name!r}. Change them with `memoryd space set`."
    yield from _describe_identity_matches(session, planners, matcher, lexicon, can_access_space)
    for planner in (planner for planner in planners if can_access_space(planner.space)):
        if planner.has_retained_chat_names:
            yield f"The name of a chat in {planner.space!r}, by which the program that writes it knows it."
        if matcher:
            yield from _describe_matching_identifiers(session, planner, matcher)


def _describe_identity_matches(
    session: Session,
    planners: list[ErasurePlanner],
    matcher: TextMatcher | None,
    lexicon: Lexicon,
    can_access_space: Callable[[str], bool],
) -> Iterator[str]:
    if not all(can_access_space(planner.space) for planner in planners):
        yield "The source messages of shared facts, in spaces that this token does not reach."
    selected_ids = {i for p in planners for i in (*p.selection.turns, *p.selection.trimmed_turns)}
    for name in filter(can_access_space, visibility.list_member_names(session, planners[0].space)):
        search = ErasurePlanner(session, name, lexicon)
        is_searched = matcher and name != planners[0].space and search.has_match(matcher)
        if is_searched and search.selection.turns.keys() - selected_ids:
            yield f"The space {name!r}, of the same identity, has matching messages. Forget them there too."


def _has_inherited_match(session: Session, space: Space, matcher: TextMatcher) -> bool:
    entries = (f"{entry.subject}\n{entry.text}" for entry in views.list_authored_lore(session, space.name))
    return any(map(matcher.is_match, [*space.prompt.values(), *entries]))


def _describe_matching_identifiers(
    session: Session, planner: ErasurePlanner, matcher: TextMatcher
) -> Iterator[str]:
    space = planner.space
    if any(map(matcher.is_match, chat_names.list_file_names(session, space))):
        yield (
            f"The file name of a SillyTavern chat in {space!r}. "
            "Rename the file, or delete it and then forget the chat."
        )
    if matcher.is_match(space):
        yield f"The name of the space {space!r}."
    if any(map(matcher.is_match, message_metadata.list_external_ids(session, space))):
        yield f"The id of a message in {space!r}, by which the program that writes it knows it."
    entries = (
        e
        for e in texts.list_unerased_memos(session, space, [MemoKind.LORE])
        if e.id not in planner.selection.memos
    )
    if any(map(matcher.is_match, {get_book_name(entry.data) or "" for entry in entries})):
        yield f"The name of a lorebook in {space!r}. It is stored with each entry, so forget those by id."
