"""Matching lore keys against text, by SillyTavern's rules."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import ahocorasick
import regex
import structlog

log = structlog.get_logger()

_REGEX_KEY = re.compile(r"/((?:[^/\\]|\\.)+)/([gimsuy]*)", re.DOTALL)
_MAX_REGEX_CHARS = 2_000
# The engine unrolls counted repeats while compiling, which no timeout covers.
_MAX_UNROLLED_REGEX_CHARS = 100_000
_KEY_TIMEOUT_SECONDS = 0.025
_SCAN_TIMEOUT_SECONDS = 0.1
_SUSPENDED_SECONDS = 600

_WORD_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")
_FLAGS = {"i": regex.IGNORECASE, "m": regex.MULTILINE, "s": regex.DOTALL}
_JS_TOKEN = re.compile(r"\[(?:[^\]\\]|\\.)*\]|\\k<\w+>|\\u\{\w+\}|\\.", re.DOTALL)
_LITERAL_PREFIX = re.compile(
    r"(?:\\b|\^)?(?:(?P<word>[\w ]{2,})|\((?:\?:)?(?P<words>[\w ]+(?:\|[\w ]+)*)\))", re.ASCII
)
_REPLACEMENTS_IN_CLASS = {r"\w": "A-Za-z0-9_", r"\d": "0-9", "[": r"\["}
_REPLACEMENTS_OUTSIDE_CLASS = {"[^]": r"[\s\S]", "[]": "(?!)"} | {rf"\{c}": rf"(?a:\{c})" for c in "wWdDbB"}


class LiteralKey(NamedTuple):
    """A plain-text key. `text` is in lower case unless `case_sensitive`."""

    text: str
    case_sensitive: bool
    whole_word: bool


class RegexKey:
    """A `/pattern/flags` key. After a timeout it is disabled for `_SUSPENDED_SECONDS`."""

    def __init__(
        self, compiled: regex.Pattern[str], anchored: bool, literal_prefixes: list[LiteralKey]
    ) -> None:
        self.literal_prefixes = literal_prefixes  # if not empty, every match starts with one of these
        self._find = compiled.match if anchored else compiled.search
        self._suspended_until = 0.0

    def matches_text(self, text: str, deadline: float) -> bool:
        now = time.monotonic()
        if now < self._suspended_until or now > deadline:
            return False
        try:
            return self._find(text, timeout=_KEY_TIMEOUT_SECONDS) is not None
        except TimeoutError, MemoryError:
            self._suspended_until = now + _SUSPENDED_SECONDS
            log.warning("lore_regex_too_slow")
            return False


LoreKey = LiteralKey | RegexKey


def compute_regex_deadline() -> float:
    """Return the monotonic time after which a scan that starts now skips regex keys."""
    return time.monotonic() + _SCAN_TIMEOUT_SECONDS


def parse_key(key: str, *, case_sensitive: bool, whole_words: bool) -> LoreKey:
    key = key.strip()
    if pattern := parse_regex(key):
        return pattern
    is_single_word = len(key.split()) == 1
    return LiteralKey(key if case_sensitive else key.lower(), case_sensitive, whole_words and is_single_word)


def looks_like_regex(key: str) -> bool:
    return len(key) <= _MAX_REGEX_CHARS and _REGEX_KEY.fullmatch(key.strip()) is not None


def parse_regex(key: str) -> RegexKey | None:
    """Compile a `/pattern/flags` `key`.

    Return None for plain text and for an invalid or oversized pattern, which is then matched literally.
    """
    match = _REGEX_KEY.fullmatch(key) if len(key) <= _MAX_REGEX_CHARS else None
    if not match:
        return None
    source, flags = match.groups()
    repeat_counts = (max(1, int(count)) for count in re.findall(r"(?<!\\u)\{(\d+)[,}]", source))
    if len(source) * math.prod(repeat_counts) > _MAX_UNROLLED_REGEX_CHARS:
        return None
    try:
        options = sum(_FLAGS.get(flag, 0) for flag in set(flags))
        compiled = regex.compile(
            _JS_TOKEN.sub(_translate_javascript_token, source), options, cache_pattern=False
        )
    except regex.error, ValueError, OverflowError, RecursionError:
        return None
    return RegexKey(compiled, anchored="y" in flags, literal_prefixes=_extract_literal_prefixes(source))


def _extract_literal_prefixes(source: str) -> list[LiteralKey]:
    """Return the literal words that the pattern `source` starts with.

    For `/(?:wyrm|dragon)s?/` they are "wyrm" and "dragon".
    """
    prefix_match = _LITERAL_PREFIX.match(source)
    suffix = source[prefix_match.end() :] if prefix_match else "|"
    if not prefix_match or "|" in suffix:
        return []
    is_optional = suffix.startswith(("?", "*", "{"))
    if prefix_match["words"]:
        words = [] if is_optional else prefix_match["words"].split("|")
    else:
        words = [prefix_match["word"][:-1] if is_optional else prefix_match["word"]]
    return [LiteralKey(word.lower(), False, False) for word in words]


def _translate_javascript_token(match: re.Match[str]) -> str:
    """Translate a JavaScript regex token to the `regex` syntax.

    JavaScript's word and digit classes are ASCII-only.
    """
    token = match[0]
    if token in _REPLACEMENTS_OUTSIDE_CLASS:
        return _REPLACEMENTS_OUTSIDE_CLASS[token]
    if token.startswith("["):
        return "[" + re.sub(
            r"\\u\{\w+\}|\\.|\[",
            lambda m: _REPLACEMENTS_IN_CLASS.get(m[0]) or _translate_escape(m[0]),
            token[1:],
        )
    return _translate_escape(token)


def _translate_escape(token: str) -> str:
    if token.startswith(r"\k<"):
        return r"\g" + token[2:]
    return rf"\U{int(token[3:-1], 16):08x}" if token.startswith(r"\u{") else token


class LiteralKeyMatcher:
    """An Aho-Corasick matcher that finds any number of literal keys in one pass over a text."""

    def __init__(self, keys: Iterable[LiteralKey]) -> None:
        keys_by_text: dict[tuple[bool, str], list[LiteralKey]] = {}
        for key in set(keys):
            keys_by_text.setdefault((key.case_sensitive, key.text), []).append(key)
        self._automata = {case: ahocorasick.Automaton() for case in {case for case, _ in keys_by_text}}
        for (case_sensitive, text), variants in keys_by_text.items():
            self._automata[case_sensitive].add_word(text, variants)
        for automaton in self._automata.values():
            automaton.make_automaton()

    def find_keys(self, text: str) -> Iterator[LiteralKey]:
        for case_sensitive, automaton in self._automata.items():
            search_text = text if case_sensitive else text.lower()
            for end_index, variants in automaton.iter(search_text):
                for key in variants:
                    previous_index, next_index = end_index - len(key.text), end_index + 1
                    if not key.whole_word or not (
                        (previous_index >= 0 and search_text[previous_index] in _WORD_CHARACTERS)
                        or search_text[next_index : next_index + 1] in _WORD_CHARACTERS
                    ):
                        yield key
