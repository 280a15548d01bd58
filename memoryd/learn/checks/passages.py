"""Lexical and semantic comparison of short texts in any language."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import regex

from memoryd.core.errors import UnavailableError
from memoryd.core.text import fold_characters
from memoryd.core.words import find_words
from memoryd.learn.builtin.language import detect_language, split_words
from memoryd.llm.embedders import Embedder, FloatArray

# What models call a user who has no name, in lower case and without accents.
USER_ALIASES = frozenset(
    """user nutzer nutzerin benutzer benutzerin utilisateur utilisatrice usuario usuaria utente gebruiker
    anvandaren uzytkownik kullanıcı пользователь 用户 用戶 ユーザー 사용자""".split()  # noqa: SIM905
)
_STEM_CHARS = 4
_INFLECTION = re.compile(r"(?<=\w{3})(?:'s|ing|ed|es|s|e)$")
_HIRAGANA = regex.compile(r"\p{Hiragana}")
# Facts have absolute dates where messages have relative ones, so dates are compared only between facts.
_DATE = re.compile(
    r"\b(?:(?:19|20)\d\d(?:-\d\d){0,2}\b|(?:\d\d? )?(?:January|February|March|April|May|June|July|August"
    r"|September|October|November|December)\b(?: \d\d?\b)?)"
)
_UNRELATED_TEXTS = ("plays the oboe", "has a mortgage", "dislikes celery", "was born in winter")
_MAX_EMBEDDED_CHARS = 600


class Passage:
    """A text with its language and content words. `person_names` are excluded from every comparison."""

    def __init__(self, text: str, languages: Sequence[str], person_names: Iterable[str] = ()) -> None:
        self.text = text
        self.language = detect_language(text, languages)
        names = "|".join(map(re.escape, sorted(filter(None, {*person_names, *USER_ALIASES}), key=len)[::-1]))
        name_pattern = rf"(?:\bthe )?(?<![a-z])(?:{names})(?![a-z])(?:['’]s)?"
        text_without_names, name_count = re.subn(name_pattern, "", text, flags=re.IGNORECASE)
        self.names_person = name_count > 0
        self.dates = frozenset(_DATE.findall(text_without_names))
        self.content = " ".join(_DATE.sub("", text_without_names).split())

    @property
    def is_english(self) -> bool:
        return self.language.code == "en" and not regex.search(r"[^\P{L}\p{Latin}]", self.content)

    @cached_property
    def content_words(self) -> list[str]:
        words = (word for word in split_words(self.content) if word not in self.language.stop_words)
        return [word for word in dict.fromkeys(words) if not _HIRAGANA.match(word)]

    @cached_property
    def stems(self) -> frozenset[str]:
        return frozenset(map(to_stem, self.content_words))

    @cached_property
    def proper_names(self) -> list[str]:
        """The capitalized content words after the first word. Empty unless the text is English."""
        words = find_words(self.text)[1:] if self.is_english else []
        return [w for w in words if w[0].isupper() and fold_characters(w) in self._bare_content_words]

    @property
    def predicate(self) -> str:
        """The content without its proper names."""
        return " ".join(word for word in self.content.split() if word.strip(".,") not in self.proper_names)

    @cached_property
    def _bare_content_words(self) -> set[str]:
        return {word.removesuffix("'s") for word in self.content_words}

    @cached_property
    def value_stems(self) -> frozenset[str]:
        """The stems of the proper names and numbers."""
        numbers = (word for word in self.content_words if word[0].isdigit())
        return frozenset(map(to_stem, (*self.proper_names, *numbers)))

    def has_cue(self, *cues: str) -> bool:
        """Return whether the text matches one of the built-in extractor's `cues` for its language."""
        return any(self.language.has_cue(cue, self.text) for cue in cues)

    def find_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Search the text, in lower case and without accents, for `pattern`."""
        return pattern.search(fold_characters(self.text))


def to_stem(word: str) -> str:
    word = fold_characters(word)
    return word if word[0].isdigit() else _INFLECTION.sub("", word)[:_STEM_CHARS]


def _measure_baseline(embedder: Embedder) -> float:
    """Return the mean cosine of unrelated texts, which is near 0 for some models and 0.8 for others."""
    vectors = embedder.embed(_UNRELATED_TEXTS)
    cosines: FloatArray = vectors @ vectors.T
    count = len(vectors)
    return min(0.95, (float(cosines.sum()) - count) / (count * (count - 1)))


_baselines: dict[str, float] = {}  # by embedder name


class SimilarityScorer:
    """Scores texts from about 0 (unrelated) to 1 (identical), embedding each text once."""

    def __init__(self, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._vectors: dict[str, FloatArray] = {}

    def compute_best_score(self, text: str, other_texts: Iterable[str]) -> float | None:
        """Return the best score of `text` with one of `other_texts`, or None without a working embedder."""
        texts = [(part or ".")[:_MAX_EMBEDDED_CHARS] for part in (text, *other_texts)]
        with suppress(UnavailableError):
            if self._embedder:
                if new_texts := [part for part in dict.fromkeys(texts) if part not in self._vectors]:
                    self._vectors.update(zip(new_texts, self._embedder.embed(new_texts), strict=True))
                if self._embedder.name not in _baselines:
                    _baselines[self._embedder.name] = _measure_baseline(self._embedder)
                baseline, vector = _baselines[self._embedder.name], self._vectors[texts[0]]
                cosine = max((float(vector @ self._vectors[part]) for part in texts[1:]), default=baseline)
                return (cosine - baseline) / (1 - baseline)
        self._embedder = None
        return None
