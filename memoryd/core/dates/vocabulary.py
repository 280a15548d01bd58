"""Access to the date vocabulary of each language."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import regex

from memoryd.core.text import fold_characters

_NEVER_MATCHES = "(?!)"


class DateVocabulary:
    def __init__(self, code: str, entries: dict[str, Any]) -> None:
        self.code, self.entries = code, entries
        self._patterns: dict[tuple[str, str], regex.Pattern[str]] = {}

    def get_list(self, key: str) -> list[str]:
        return str(self.entries.get(key, "")).split()

    def compile_pattern(self, source: str) -> regex.Pattern[str]:
        source = source.replace("\n", "")
        return regex.compile(rf"\b(?:{source})\b" if self.entries.get("spaced", True) else source)

    def get_pattern(self, key: str, suffix: str = "") -> regex.Pattern[str]:
        if (key, suffix) not in self._patterns:
            source = self.compile_pattern(self.entries.get(key, _NEVER_MATCHES)).pattern
            self._patterns[key, suffix] = regex.compile(source + suffix)
        return self._patterns[key, suffix]

    def find_phrase(self, key: str, text: str) -> regex.Match[str] | None:
        return self.get_pattern(key).search(fold_characters(text))

    def is_preceded_by(self, key: str, text: str, index: int) -> bool:
        """Return whether a phrase of `key` directly precedes `index` in `text`."""
        prefix = fold_characters(text[max(0, index - 80) : index])
        return self.get_pattern(key, "[ -]*$").search(prefix) is not None


@cache
def _load_entries() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("vocabulary.toml").read_text("utf-8"))


@cache
def get_date_vocabulary(code: str) -> DateVocabulary:
    """Return the vocabulary of the language `code`. Without one, only numeric dates are recognized."""
    return DateVocabulary(code, _load_entries().get(code, {}))
