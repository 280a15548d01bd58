"""Prompt assembly: static tier, stable block, sliding chat window and dynamic block, in that order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice

from memoryd.context.activation import ActivatedEntry
from memoryd.context.blocks import InjectedItem
from memoryd.context.clock import read_clock
from memoryd.context.day_markers import DayMarkers
from memoryd.context.injections import InjectionLog, LoggedPrompt
from memoryd.context.messages import (
    annotate_stored_message,
    append_system_text,
    build_static_tier,
    get_macro_names,
    load_stored_chat,
    to_chat_messages,
)
from memoryd.context.recalled import RecalledLines, build_lines, can_read_hit
from memoryd.context.regeneration import CachedSearch
from memoryd.context.selection import MemorySelector, PromptCandidates, VisibleMessages
from memoryd.context.snapshot import SnapshotCache, SpaceSnapshot
from memoryd.context.temporal import TemporalMemories, load_temporal_memories
from memoryd.context.tokens import REPLY_TOKENS, count_message_tokens
from memoryd.context.window import (
    ChatMessage,
    SlidingWindow,
    add_message_text,
    find_last_user_index,
    get_message_text,
    split_system_messages,
)
from memoryd.core.audience import Viewpoint
from memoryd.core.blobs import replace_blobs
from memoryd.core.cache import LRUCache
from memoryd.core.config import Settings
from memoryd.core.errors import TooLargeError
from memoryd.core.space_names import get_base_space
from memoryd.core.text import MEMORY_TAG, sanitize_text, strip_reasoning_and_memory, truncate_middle
from memoryd.core.types import MemoKind, Role
from memoryd.recall.engine import Hit, Recall
from memoryd.recall.search.turn_search import TurnHit, TurnHits
from memoryd.store.database import Database, Session
from memoryd.store.search import prompt
from memoryd.store.system import spaces

_MAX_QUERY_CHARS = 4000  # the middle is removed, since a question usually precedes or follows pasted content
_INHERITED_HIT_COUNT = 20
_QUERY_HISTORY_MESSAGES = 2
# Of the budget: the dynamic block is never cached, and a large one slides the window.
_SOFT_LIMIT_FRACTION = 1 / 8


@dataclass(frozen=True)
class PromptRequest:
    space: str
    messages: Sequence[ChatMessage]  # OpenAI style; never changed in place
    budget_tokens: int | None = None  # for the whole prompt; None only injects, and trims nothing
    reserved_tokens: int = 0  # part of the budget used by other content, such as tool definitions
    stored_static: bool = True  # add the space's system prompt, scenario, card and persona
    static: Mapping[str, str] = field(default_factory=dict)  # overrides those, and "char" and "user"
    stored_chat: bool = False  # if only the new message is sent, fill the window from the store
    chat: str | None = None
    char_space: str | None = None  # a space that only the speaking character reads
    regenerate: bool = True  # a stored exchange that begins with the same message is being redone
    blocks_only: bool = False  # the caller places the blocks, and the budget is for them alone
    query: str | None = None  # the search query; default: the last user message
    route: str | None = None  # the client's label in the injection log; None for a preview
    now: datetime | None = None  # default: the clock
    extract_user_text: Callable[[str], str] = str  # removes what a frontend added to a user message


@dataclass(frozen=True)
class AssembledPrompt:
    messages: list[ChatMessage]
    stable_block: str
    turn_block: str
    injected: list[InjectedItem]
    tokens: dict[str, int]  # static, stable, window, turn and total
    budget_tokens: int | None
    dropped_messages: int  # count of client messages outside the window
    lore_left_out: list[int]  # ids of activated entries that exceeded the budget
    left_out: list[InjectedItem]  # the best other memories that did not fit


def contains_memory_block(messages: Sequence[ChatMessage]) -> bool:
    """Return whether `messages` already contain a memoryd block."""
    texts = map(get_message_text, messages)
    return any(f"<{MEMORY_TAG}>\n" in text and f"\n</{MEMORY_TAG}>" in text for text in texts)


@dataclass(frozen=True)
class _PromptInputs:
    """A request with the data loaded for it, before the window is selected."""

    request: PromptRequest
    viewpoint: Viewpoint
    system_messages: list[ChatMessage]
    chat: list[ChatMessage]
    stored_messages: list[prompt.StoredMessage]  # the start of `chat`
    exchange_ids: set[int]
    snapshots: dict[str, SpaceSnapshot]
    inherited_spaces: list[str]  # the keys of `snapshots` that contribute only their authored lore
    activations: list[ActivatedEntry]
    lore_tokens: int
    query: str
    history: list[str]
    is_story: bool
    temporal: TemporalMemories | None = None
    day_markers: DayMarkers = field(default_factory=DayMarkers)


class PromptAssembler:
    def __init__(self, db: Database, settings: Settings, recall: Recall) -> None:
        self._db, self._settings, self._recall = db, settings, recall
        self._snapshots = SnapshotCache(settings, recall.lexicon)
        self._anchors: LRUCache[str, bool] = LRUCache(4096)  # hashes of recent window starts
        self._searches: LRUCache[tuple[object, ...], CachedSearch] = LRUCache(64)
        self._log = InjectionLog(db)

    def assemble_prompt(self, request: PromptRequest) -> AssembledPrompt:
        """Build the prompt for `request`.

        Raise `TooLargeError` if the static tier and the newest message exceed its budget.
        """
        with self._db.read() as session:
            inputs = self._load_inputs(session, request)
        if not inputs.is_story:  # role-play has fictional dates
            inputs = self._add_time(inputs)
        if request.budget_tokens is None or request.blocks_only:
            token_budget = (
                request.budget_tokens or self._settings.context.memory_tokens + 2 * inputs.lore_tokens
            )
            start, selector = 0, self._select_memories(inputs, 0, token_budget)
            window_tokens = 0 if request.blocks_only else _count_window_tokens(inputs, 0)
        else:
            start, window_tokens, selector = self._fit_window(inputs, request.budget_tokens)
        result = _render_prompt(inputs, start, window_tokens, selector)
        if request.route:
            self._log.enqueue_record(
                request.space, request.route, result.budget_tokens, result.tokens, result.injected
            )
        return result

    def list_recent_prompts(self, space: str, limit: int = 20) -> list[LoggedPrompt]:
        """Return the last `limit` logged prompts of `space`, newest first."""
        self._log.flush()
        return self._log.list_latest(space, limit)

    def close(self) -> None:
        self._log.close()

    def _load_inputs(self, session: Session, request: PromptRequest) -> _PromptInputs:
        space = spaces.get_effective_space(session, request.space)
        parts = {**space.prompt, **request.static}
        viewpoint = Viewpoint(space.name, parts.get("char", "").strip() or None)
        system_messages, client_messages = split_system_messages(request.messages)
        if request.stored_static and not request.blocks_only:
            system_messages = build_static_tier(system_messages, parts)
        last_user_index = find_last_user_index(client_messages)
        last_message = (
            client_messages[-1 if last_user_index is None else last_user_index] if client_messages else {}
        )
        user_text = _get_visible_text(last_message, request)
        exchange_ids = prompt.find_last_exchange_ids(session, space.name, user_text) if user_text else set()
        if not request.regenerate and len(exchange_ids) > 1:
            exchange_ids = set()
        stored_messages: list[prompt.StoredMessage] = []
        if (
            request.stored_chat
            and request.budget_tokens
            and not request.blocks_only
            and (last_user_index == 0 or not client_messages)
        ):
            stored_messages = load_stored_chat(
                session, viewpoint, request.chat, request.budget_tokens, exchange_ids
            )
        readable_spaces = [
            space,
            *(spaces.get_space(session, name) for name in (*space.reads, request.char_space) if name),
        ]
        snapshots = {
            readable_space.name: self._snapshots.get_snapshot(
                session, readable_space, viewpoint, *get_macro_names(parts)
            )
            for readable_space in readable_spaces
        }
        inherited_snapshots = {
            other.name: self._snapshots.get_lore_snapshot(session, other, viewpoint, *get_macro_names(parts))
            for other in spaces.list_inherited_spaces(session, space.name)
            if other.name not in snapshots
        }
        snapshots |= inherited_snapshots
        stored_messages = [
            annotate_stored_message(message, snapshots[space.name], self._settings.zone)
            for message in stored_messages
        ]
        chat = [*to_chat_messages(stored_messages), *client_messages]
        earlier_messages = chat[
            : len(stored_messages)
            + (len(client_messages) - 1 if last_user_index is None else last_user_index)
        ]
        history = [
            truncate_middle(replace_blobs(_get_visible_text(message, request)), _MAX_QUERY_CHARS)
            for message in _get_last_dialogue(earlier_messages, _QUERY_HISTORY_MESSAGES)
        ]
        query = request.query or user_text
        if not query and history and get_message_text(last_message):
            query = history[-1]  # the frontend generated all of `last_message`
        budget = self._settings.context.budget_tokens
        if request.budget_tokens and not request.blocks_only:
            budget = request.budget_tokens
        lore_tokens = budget * self._settings.lore.budget_percent // 100
        return _PromptInputs(
            request=request,
            viewpoint=viewpoint,
            system_messages=system_messages,
            chat=chat,
            stored_messages=stored_messages,
            exchange_ids=exchange_ids,
            snapshots=snapshots,
            inherited_spaces=list(inherited_snapshots),
            activations=_activate_lore(snapshots, chat, request, parts, lore_tokens),
            lore_tokens=lore_tokens,
            query=truncate_middle(replace_blobs(sanitize_text(query)), _MAX_QUERY_CHARS),
            history=history,
            is_story=space.frame == "story"
            or (space.frame == "auto" and prompt.is_story_chat(session, space.name, request.chat)),
        )

    def _add_time(self, inputs: _PromptInputs) -> _PromptInputs:
        db, recall, request = self._db, self._recall, inputs.request
        clock = read_clock(
            db, recall, self._settings, request.space, request.now, request.chat, inputs.exchange_ids
        )
        return replace(
            inputs,
            temporal=load_temporal_memories(
                db, recall, inputs.snapshots, inputs.viewpoint, clock, inputs.query
            ),
            day_markers=DayMarkers.from_messages(inputs.stored_messages, clock),
        )

    def _fit_window(self, inputs: _PromptInputs, budget: int) -> tuple[int, int, MemorySelector]:
        """Return the window's start index, its tokens and the selected memories.

        The window slides only if both exceed `budget`.
        """
        fixed_tokens = inputs.request.reserved_tokens + _count_static_tokens(inputs.system_messages)
        available_tokens = budget - fixed_tokens
        marked_chat = inputs.day_markers.mark_chat(inputs.chat)
        window = SlidingWindow(marked_chat, available_tokens, scope=f"{inputs.request.space}\0{budget}")
        min_window_tokens = window.tokens_by_start[window.latest_start]
        if min_window_tokens > available_tokens:
            raise TooLargeError(
                f"A budget of {budget} tokens cannot hold the newest message "
                f"({min_window_tokens}) and the static tier "
                f"({fixed_tokens}). Raise the budget or shorten them."
            )
        available_tokens = max(min_window_tokens, available_tokens - inputs.day_markers.reserved_tokens)
        memory_tokens = min(available_tokens // 2, available_tokens - min_window_tokens)
        unused_tokens = max(
            0, available_tokens - memory_tokens - window.tokens_by_start.get(0, available_tokens)
        )
        stable_candidates = PromptCandidates(
            inputs.snapshots, inputs.activations, RecalledLines(), {}, inputs.temporal
        )
        stable_selector = MemorySelector(
            stable_candidates,
            VisibleMessages([], ()),
            self._settings,
            token_budget=memory_tokens,
            lore_tokens=inputs.lore_tokens,
        )
        for start in window.list_start_candidates(stable_selector.tokens, memory_tokens, self._anchors):
            selector = self._select_memories(
                inputs,
                start,
                memory_tokens,
                unused_tokens,
                soft_limit_tokens=int(budget * _SOFT_LIMIT_FRACTION),
            )
            if window.tokens_by_start[start] + selector.tokens <= available_tokens:
                break
        if start:
            self._anchors.put(window.compute_anchor(start), True)
        return start, _count_window_tokens(inputs, start), selector

    def _select_memories(
        self,
        inputs: _PromptInputs,
        start: int,
        token_budget: int,
        unused_tokens: int = 0,
        soft_limit_tokens: int | None = None,
    ) -> MemorySelector:
        texts = [get_message_text(message) for message in (*inputs.system_messages, *inputs.chat[start:])]
        visible_ids = inputs.exchange_ids.union(message.id for message in inputs.stored_messages[start:])
        visible_messages = VisibleMessages(texts, visible_ids)
        recalled = (
            self._get_hits(inputs, visible_messages, len(texts))
            if inputs.query and token_budget
            else RecalledLines()
        )
        if inputs.temporal:
            recalled = inputs.temporal.merge_lines(recalled, visible_ids)
        memo_ids = {hit.id for hit in recalled.hits if hit.kind != "message"}
        memo_ids.update(
            activation.entry.id for activation in inputs.activations if activation.entry.is_learned
        )
        sources = {}
        if memo_ids:
            with self._db.read() as session:
                sources = prompt.get_boundary_sources(session, memo_ids)
        candidates = PromptCandidates(
            inputs.snapshots, inputs.activations, recalled, sources, inputs.temporal
        )
        selector = MemorySelector(
            candidates,
            visible_messages,
            self._settings,
            token_budget=token_budget,
            lore_tokens=inputs.lore_tokens,
        )
        selector.fill_dynamic_block(unused_tokens, soft_limit_tokens)
        return selector

    def _get_hits(
        self, inputs: _PromptInputs, visible_messages: VisibleMessages, window_size: int
    ) -> RecalledLines:
        today = inputs.temporal and inputs.temporal.clock.today
        cache_key = (inputs.viewpoint, today, inputs.query, *inputs.history, window_size)
        if inputs.exchange_ids and (cached_search := self._searches.get(cache_key)):
            with self._db.read() as session:
                if cached_search.is_reusable(session, inputs.snapshots, visible_messages):
                    lines = [
                        line
                        for line in cached_search.recalled.lines
                        if not visible_messages.contains_hit(line.turn_hit.hit)
                    ]
                    return replace(cached_search.recalled, lines=lines)
        recalled = self._search_memories(inputs, visible_messages)
        self._searches.put(cache_key, CachedSearch.from_hits(recalled, inputs.snapshots))
        return recalled

    def _search_memories(self, inputs: _PromptInputs, visible_messages: VisibleMessages) -> RecalledLines:
        now = inputs.temporal.clock.now if inputs.temporal else inputs.request.now
        selector = self._recall.rank_turn(
            inputs.request.space,
            inputs.query,
            inputs.history,
            inputs.exchange_ids,
            inputs.is_story,
            now=now,
            extra_space=inputs.request.char_space,
        )

        def is_skipped(hit: Hit) -> bool:
            return visible_messages.contains_hit(hit) or not can_read_hit(inputs.viewpoint, hit)

        token_budget = self._settings.context.memory_tokens
        turn_hits = selector.select_hits(token_budget, is_skipped) if selector else TurnHits()
        inherited_hits = [TurnHit(hit, "relevant", None, None) for hit in self._search_inherited_lore(inputs)]
        turn_hits = replace(turn_hits, hits=[*turn_hits.hits, *inherited_hits])
        return build_lines(self._db, self._recall.lexicon, turn_hits, inputs.viewpoint)

    def _search_inherited_lore(self, inputs: _PromptInputs) -> list[Hit]:
        entry_ids = {
            entry_id
            for name in inputs.inherited_spaces
            for entry_id in inputs.snapshots[name].lorebook.entries
        }
        if not entry_ids or not (base_space := get_base_space(inputs.request.space)):
            return []
        hits = self._recall.search(
            base_space,
            inputs.query,
            k=_INHERITED_HIT_COUNT,
            kinds=[MemoKind.LORE],
            history=inputs.history,
            relevant_only=True,
        )
        return [hit for hit in hits if hit.id in entry_ids]


def _get_visible_text(message: ChatMessage, request: PromptRequest) -> str:
    text, role = sanitize_text(get_message_text(message)), str(message.get("role"))
    return strip_reasoning_and_memory(request.extract_user_text(text) if role == Role.USER else text, role)


def _get_last_dialogue(chat: Sequence[ChatMessage], count: int) -> list[ChatMessage]:
    newest_first = (
        message for message in reversed(chat) if message.get("role") in (Role.USER, Role.ASSISTANT)
    )
    return list(islice(newest_first, count))[::-1]


def _activate_lore(
    snapshots: dict[str, SpaceSnapshot],
    chat: Sequence[ChatMessage],
    request: PromptRequest,
    parts: Mapping[str, str],
    budget: int,
) -> list[ActivatedEntry]:
    books = [snapshot.lorebook for snapshot in snapshots.values() if snapshot.lorebook.entries]
    lines = []
    for message in _get_last_dialogue(chat, max((book.depth for book in books), default=0)):
        name = message.get("name") or parts.get("user" if message["role"] == Role.USER else "char")
        text = _get_visible_text(message, request)
        lines.append(f"{name}: {text}" if name else text)
    return [activation for book in books for activation in book.activate_entries(lines, budget)]


def _count_window_tokens(inputs: _PromptInputs, start: int) -> int:
    return sum(map(count_message_tokens, inputs.day_markers.mark_chat(inputs.chat, start)))


def _count_static_tokens(system_messages: Sequence[ChatMessage]) -> int:
    return REPLY_TOKENS + sum(map(count_message_tokens, system_messages))


def _render_prompt(
    inputs: _PromptInputs, start: int, window_tokens: int, selector: MemorySelector
) -> AssembledPrompt:
    stable_text, dynamic_text = selector.stable_block.text, selector.dynamic_block.text
    tokens = {
        "static": 0,
        "stable": selector.stable_block.tokens,
        "window": window_tokens,
        "turn": selector.dynamic_block.tokens,
    }
    messages: list[ChatMessage] = []
    if not inputs.request.blocks_only:
        system_messages = append_system_text(inputs.system_messages, stable_text)
        window = inputs.day_markers.mark_chat(inputs.chat, start)
        tokens["static"] = inputs.request.reserved_tokens + _count_static_tokens(inputs.system_messages)
        if (last_user_index := find_last_user_index(window)) is None:
            system_messages = append_system_text(system_messages, dynamic_text)
        elif dynamic_text:
            window[last_user_index] = add_message_text(window[last_user_index], dynamic_text, prepend=True)
        messages = system_messages + window
    return AssembledPrompt(
        messages=messages,
        stable_block=stable_text,
        turn_block=dynamic_text,
        injected=selector.stable_block.items + selector.dynamic_block.items,
        tokens=tokens | {"total": sum(tokens.values())},
        budget_tokens=inputs.request.budget_tokens,
        dropped_messages=max(0, start - len(inputs.stored_messages)),
        lore_left_out=selector.omitted_lore_ids,
        left_out=selector.omitted_items,
    )
