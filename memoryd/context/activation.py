"""Activation of lore entries by chat text, following SillyTavern's World Info rules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memoryd.context.tokens import count_tokens_cached
from memoryd.core.audience import Viewpoint
from memoryd.core.config import LoreSettings
from memoryd.core.types import MemoOrigin, MemoStatus
from memoryd.formats.books import matches_character_filter
from memoryd.formats.entry import ActivationRules, SecondaryKeyLogic, expand_name_macros, split_decorators
from memoryd.formats.keys import (
    LiteralKey,
    LiteralKeyMatcher,
    LoreKey,
    RegexKey,
    compute_regex_deadline,
    parse_key,
)
from memoryd.store.tables import Memo

_MAX_SCANNED_CHARS = 100_000
_MAX_SCAN_DEPTH = 1000


@dataclass(slots=True, eq=False)
class CompiledEntry:
    """A lore entry prepared for matching, with name macros expanded and settings resolved."""

    id: int
    space: str
    title: str
    text: str
    is_learned: bool
    is_real: bool  # by its frame
    is_quoted: bool  # made of quotations, by the built-in extractor
    said_at: float
    rules: ActivationRules
    always_on: bool
    depth: int
    keys: dict[LoreKey, int]  # each with its index in `rules.keys`
    secondary_keys: list[LoreKey]

    @property
    def requires_key_match(self) -> bool:
        """Whether the entry has restrictive activation rules, which exclude a semantic match."""
        narrowed = self.secondary_keys or self.rules.case_sensitive or self.rules.delay_until_recursion
        return bool(narrowed) or self.depth == 0 or any(isinstance(key, RegexKey) for key in self.keys)


class ActivatedEntry(NamedTuple):
    entry: CompiledEntry
    key_index: int | None  # index of the match in `rules.keys`; None for an always-on entry
    recursive: bool
    age: int = 0  # for a learned entry, how many messages back its key is, plus one
    fits: bool = True  # in the budget


class Lorebook:
    """A space's enabled entries.

    Scan time depends on the text and the matches, not on the number of entries.
    """

    def __init__(
        self,
        memos: Iterable[Memo],
        settings: LoreSettings,
        viewpoint: Viewpoint,
        char: str,
        user: str,
        base: Lorebook | None = None,
    ) -> None:
        """Compile `memos`. With `base`, they are only the entries that have changed since it was built."""
        self._settings = settings
        entries_by_id = (base.entries if base else {}) | {
            m.id: _compile_entry(m, settings, char, user) if _is_available(m, viewpoint) else None
            for m in memos
        }
        self.entries: dict[int, CompiledEntry] = {
            entry.id: entry for entry in entries_by_id.values() if entry
        }
        entries = self.entries.values()
        self.depth = max((entry.depth for entry in entries), default=0)
        self._recursion_levels = sorted({entry.rules.delay_until_recursion for entry in entries} - {0}) or [1]
        self._entries_by_key: dict[LiteralKey, list[CompiledEntry]] = defaultdict(list)
        self._always_tested = {entry for entry in entries if entry.always_on}
        for entry in entries:
            for key in entry.keys:
                literal_keys = key.literal_prefixes if isinstance(key, RegexKey) else [key]
                for literal_key in literal_keys:
                    self._entries_by_key[literal_key].append(entry)
                if not literal_keys:
                    self._always_tested.add(entry)
        secondary_keys = (
            key for entry in entries for key in entry.secondary_keys if isinstance(key, LiteralKey)
        )
        self._matcher = LiteralKeyMatcher([*self._entries_by_key, *secondary_keys])

    def activate_entries(self, messages: Sequence[str], budget: int) -> list[ActivatedEntry]:
        """Return the entries that `messages` (oldest first) activate, by priority.

        Each is marked with whether it fits `budget`.
        """
        scan = _ActivationScan(self._matcher, messages[-self.depth :] if self.depth else [])
        pending_entries = self._always_tested.union(self._get_entries_by_keys(scan.depths))
        activations: dict[CompiledEntry, ActivatedEntry] = {}
        levels = iter(self._recursion_levels)
        level: int | None = 0  # 0 while only the chat is scanned
        while level is not None:
            new_activations = [
                activation for entry in pending_entries if (activation := scan.match_entry(entry, level))
            ]
            # Always-on entries come first so that the stable part of a prompt does not depend on the turn.
            new_activations.sort(
                key=lambda activation: (
                    not activation.entry.always_on,
                    -activation.entry.rules.order,
                    activation.age,
                    activation.entry.id,
                )
            )
            for activation in new_activations:
                if not activation.entry.rules.ignore_budget and budget >= 0:
                    budget -= count_tokens_cached(activation.entry.text)
                activations[activation.entry] = activation._replace(
                    fits=activation.entry.rules.ignore_budget or budget >= 0
                )
            if budget < 0 or not self._settings.recursive:
                break
            # Learned entries often mention each other, so they recurse only one level.
            recursing_entries = [
                activation.entry
                for activation in new_activations
                if not (activation.entry.is_learned and activation.recursive)
            ]
            texts = [entry.text for entry in recursing_entries if not entry.rules.prevent_recursion]
            pending_entries.update(self._get_entries_by_keys(scan.add_recursion_texts(texts)))
            pending_entries = {entry for entry in pending_entries if entry not in activations}
            if level == 0:
                level = next(levels)
            if not texts:
                level = next(levels, None)
        return list(activations.values())

    def _get_entries_by_keys(self, keys: Iterable[LiteralKey]) -> list[CompiledEntry]:
        return [entry for key in keys for entry in self._entries_by_key.get(key, ())]


def _is_available(memo: Memo, viewpoint: Viewpoint) -> bool:
    original = memo.data.get("original")
    return viewpoint.can_read(memo.audience, memo.space) and (
        not (original and viewpoint.char) or matches_character_filter(original, viewpoint.char)
    )


def _compile_entry(memo: Memo, settings: LoreSettings, char: str, user: str) -> CompiledEntry | None:
    if memo.status != MemoStatus.CURRENT:
        return None
    rules = ActivationRules.model_validate(memo.data)
    decorators, text = split_decorators(memo.text)
    is_forced = "activate" in decorators
    if rules.disable or ("dont_activate" in decorators and not is_forced) or not text.strip():
        return None
    case_sensitive = settings.case_sensitive if rules.case_sensitive is None else rules.case_sensitive
    whole_words = settings.whole_words if rules.whole_words is None else rules.whole_words

    def parse_keys(keys: list[str]) -> dict[LoreKey, int]:
        return {
            parse_key(expanded_key, case_sensitive=case_sensitive, whole_words=whole_words): key_index
            for key_index, key in enumerate(keys)
            if (expanded_key := expand_name_macros(key, char, user).strip())
        }

    return CompiledEntry(
        id=memo.id,
        space=memo.space,
        title=expand_name_macros(memo.subject, char, user),
        text=expand_name_macros(text, char, user).strip(),
        is_learned=memo.origin != MemoOrigin.USER,
        is_real=memo.frame == "real",
        is_quoted=memo.origin == MemoOrigin.BUILTIN,
        said_at=memo.said_at,
        rules=rules,
        always_on=rules.constant or is_forced,
        depth=max(
            0, min(settings.scan_depth if rules.scan_depth is None else rules.scan_depth, _MAX_SCAN_DEPTH)
        ),
        keys=parse_keys(rules.keys),
        secondary_keys=list(parse_keys(rules.secondary_keys)) if rules.selective else [],
    )


class _ActivationScan:
    """The text scanned in one activation: the chat, then the activated entries."""

    def __init__(self, matcher: LiteralKeyMatcher, messages: Sequence[str]) -> None:
        self._matcher = matcher
        self._deadline = compute_regex_deadline()
        self._newest_first: list[str] = []
        self._recursion_texts: list[str] = []
        self._text_by_depth: dict[int, str] = {}
        self.depths: dict[LiteralKey, int] = {}  # how many messages back each key was last seen; -1 in lore
        remaining_chars = _MAX_SCANNED_CHARS
        for depth, message in enumerate(reversed(messages)):
            if remaining_chars <= 0:
                break
            self._newest_first.append(message[-remaining_chars:])
            for key in matcher.find_keys(message[-remaining_chars:]):
                self.depths.setdefault(key, depth)
            remaining_chars -= len(message)

    def add_recursion_texts(self, texts: list[str]) -> set[LiteralKey]:
        self._recursion_texts += texts
        self._text_by_depth.clear()
        matched_keys = {key for text in texts for key in self._matcher.find_keys(text)}
        self.depths.update(dict.fromkeys(matched_keys, -1))
        return matched_keys

    def match_entry(self, entry: CompiledEntry, level: int) -> ActivatedEntry | None:
        if entry.rules.delay_until_recursion > level or (level and entry.rules.exclude_recursion):
            return None
        if entry.always_on:
            return ActivatedEntry(entry, None, False)
        for key, key_index in entry.keys.items():
            if self._contains_key(key, entry.depth):
                age = 1 + max(0, self.depths[key]) if entry.is_learned and isinstance(key, LiteralKey) else 0
                return (
                    ActivatedEntry(entry, key_index, level > 0, age)
                    if self.matches_secondary_keys(entry)
                    else None
                )
        return None

    def matches_secondary_keys(self, entry: CompiledEntry) -> bool:
        if not entry.secondary_keys:
            return True
        key_matches = (self._contains_key(key, entry.depth) for key in entry.secondary_keys)
        logic = entry.rules.logic
        is_matched = (
            any(key_matches) if logic in (SecondaryKeyLogic.ANY, SecondaryKeyLogic.NONE) else all(key_matches)
        )
        return is_matched == (logic in (SecondaryKeyLogic.ANY, SecondaryKeyLogic.ALL))

    def _contains_key(self, key: LoreKey, depth: int) -> bool:
        if depth == 0:
            return False
        if isinstance(key, LiteralKey):
            return self.depths.get(key, depth) < depth
        if depth not in self._text_by_depth:
            # Regex keys written for SillyTavern find the start of a message by this control character.
            self._text_by_depth[depth] = "\x01" + "\n\x01".join(
                self._newest_first[:depth] + self._recursion_texts
            )
        return key.matches_text(self._text_by_depth[depth], self._deadline)
