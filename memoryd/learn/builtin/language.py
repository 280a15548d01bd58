"""Cue patterns for each language, and language detection."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from memoryd.core.dates.vocabulary import get_date_vocabulary
from memoryd.core.text import fold_characters

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# In scripts without word separators, each character is one word. Unlike `find_words`, this keeps
# "don't", "3.5" and "10:30" whole.
WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:['.:][^\W{_UNSPACED}]+)*")
_SUFFIX = re.compile(r"(?<=\w{3})(?:'s|ing|ed|es|s|e|er)$")
_NEVER_MATCHES = "(?!)"


def split_words(text: str) -> list[str]:
    return WORD.findall(fold_characters(text))


def load_toml_resource(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(name).read_text("utf-8"))


class LanguageCues:
    def __init__(self, code: str, cues: dict[str, Any]) -> None:
        self.code = code
        self.cues = cues
        self.uses_spaces: bool = cues.get("spaced", True)
        self.stop_words = frozenset(cues["common"].split())
        self.calendar: dict[str, Any] = get_date_vocabulary(code).entries
        self._patterns: dict[str, re.Pattern[str]] = {}

    def compile_pattern(self, source: str) -> re.Pattern[str]:
        source = source.replace("\n", "")
        return re.compile(rf"\b(?:{source})\b" if self.uses_spaces else source)

    def get_pattern(self, cue: str) -> re.Pattern[str]:
        if cue not in self._patterns:
            self._patterns[cue] = self.compile_pattern(self.cues.get(cue, _NEVER_MATCHES))
        return self._patterns[cue]

    def find_cue(self, cue: str, text: str) -> re.Match[str] | None:
        return self.get_pattern(cue).search(fold_characters(text))

    def has_cue(self, cue: str, text: str) -> bool:
        return self.find_cue(cue, text) is not None

    @cached_property
    def detection_words(self) -> frozenset[str]:
        return self.stop_words.union(filter(str.isalpha, self.cues["me"].split("|")))

    @cached_property
    def topic_patterns(self) -> dict[str, re.Pattern[str]]:
        return {name: self.compile_pattern(source) for name, source in self.cues["topics"].items()}

    @cached_property
    def old_value_patterns(self) -> list[re.Pattern[str]]:
        return [self.compile_pattern(source) for source in self.cues.get("former", ())]

    @cached_property
    def slot_patterns(self) -> list[re.Pattern[str]]:
        return [self.compile_pattern(source) for source in self.cues.get("slots", ())]

    @cached_property
    def non_name_words(self) -> frozenset[str]:
        word_lists = (self.cues.get("everyday"), self.calendar.get("weekdays"), self.calendar.get("months"))
        return self.stop_words.union(*(entries.split() for entries in word_lists if entries))

    def extract_stems(self, text: str) -> frozenset[str]:
        """Return the words of `text` without stop words and suffixes."""
        return frozenset(_SUFFIX.sub("", word) for word in split_words(text) if word not in self.stop_words)


@cache
def _load_languages() -> list[LanguageCues]:
    tables = load_toml_resource("english.toml") | load_toml_resource("other_languages.toml")
    return [LanguageCues(code, cues) for code, cues in tables.items()]


def detect_language(text: str, preferred: Sequence[str]) -> LanguageCues:
    """Return the language with the most detection words in `text`. The `preferred` codes win a tie."""
    text_words = set(split_words(text))
    return max(
        _load_languages(),
        key=lambda language: (len(text_words & language.detection_words), language.code in preferred),
    )
