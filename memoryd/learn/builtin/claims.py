"""The features by which statements are compared: subject, attribute and value."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from memoryd.core.text import fold_characters
from memoryd.learn.builtin.classifier import Classification
from memoryd.learn.builtin.language import LanguageCues, split_words
from memoryd.learn.builtin.names import find_proper_names

# A statement with more stems makes several assertions, so no single value is extracted from it.
_MAX_SIMPLE_STEMS = 6
_CHANGE_SIGNALS = ("change", "replace", "adjust", "retraction", "cancelled", "rescheduled")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def _get_cue_object(cue: re.Match[str]) -> str:
    return cue[0].partition(" ")[2] if cue[0].endswith(" to") else " "


@dataclass(frozen=True)
class Claim:
    """A statement's text with lazily computed comparison features."""

    text: str
    language: LanguageCues
    classification: Classification | None = None
    context_text: str = ""  # the surrounding text, which often contains the change cue
    old_value: str = ""  # the value that it states is no longer true
    _cue_cache: dict[str, bool] = field(default_factory=dict, compare=False, repr=False)

    def has_cue(self, cue: str) -> bool:
        if cue not in self._cue_cache:
            self._cue_cache[cue] = self.language.has_cue(cue, self.text)
        return self._cue_cache[cue]

    def has_cue_nearby(self, cue: str) -> bool:
        """Return whether `cue` matches the claim's text or its `context_text`."""
        key = f"near {cue}"
        if key not in self._cue_cache:
            self._cue_cache[key] = self.has_cue(cue) or self.language.has_cue(cue, self.context_text)
        return self._cue_cache[key]

    def extract_content_stems(self, text: str) -> frozenset[str]:
        """Return the stems of `text`, excluding dates and change cues."""
        text = _ISO_DATE.sub(" ", fold_characters(text))
        for cue in ("replace", "adjust"):  # "pushed the wedding to" keeps its object
            text = self.language.get_pattern(cue).sub(_get_cue_object, text)
        for cue in ("ended", "change", "negative"):
            text = self.language.get_pattern(cue).sub(" ", text)
        return self.language.extract_stems(text)

    @property
    def dates(self) -> list[str]:
        return _ISO_DATE.findall(self.text)

    @property
    def is_simple(self) -> bool:
        return len(self.stems) <= _MAX_SIMPLE_STEMS or not self.language.uses_spaces

    @property
    def is_personal(self) -> bool:
        return any(map(self.has_cue, ("me", "kin", "implied", "you", "vital")))

    @cached_property
    def stems(self) -> frozenset[str]:
        return self.extract_content_stems(self.text)

    @cached_property
    def name_stems(self) -> frozenset[str]:
        return self.language.extract_stems(" ".join(find_proper_names(self.text, self.language)))

    @cached_property
    def subject(self) -> str:
        """The claim's subject: a kinship term, a name, or "" for the speaker."""
        first_words = " ".join(self.text.split()[:3])
        if (relative_match := self.language.find_cue("kin", first_words)) and not self.language.has_cue(
            "speaker_first", first_words
        ):
            return relative_match[0]
        leading_names = [
            name for name in find_proper_names(self.text, self.language) if self.text.startswith(name)
        ]
        return fold_characters(leading_names[0]) if leading_names and not self.has_cue("me") else ""

    @cached_property
    def subject_name(self) -> str:
        """The name after a kinship term, which distinguishes two brothers."""
        relative_match = self.language.find_cue("kin", self.text) if self.subject else None
        next_words = self.text[relative_match.end() :].split()[:1] if relative_match else []
        return next_words[0] if next_words and next_words[0].istitle() else ""

    @cached_property
    def topics(self) -> frozenset[str]:
        """The single-valued attributes that the claim mentions."""
        normalized_text = fold_characters(self.text)
        matched_topics = {
            topic
            for topic, pattern in self.language.topic_patterns.items()
            if pattern.search(normalized_text)
        }
        if not matched_topics and self.name_stems and self.has_cue("place") and self.has_cue_nearby("moving"):
            matched_topics.add("home")
        if not matched_topics and self.category and self.classification and self.classification.topic:
            matched_topics.add(self.category)
        if "home" in matched_topics and self._is_non_residential_move:
            matched_topics.remove("home")
        return frozenset(matched_topics)

    @property
    def _is_non_residential_move(self) -> bool:
        """Whether a move is no change of residence: "I moved to Linux", "the office moved to Leeds"."""
        if self.has_cue("moved_for") and self.has_cue("speaker_first"):
            return False
        if self.slots and self.has_cue("move_verb") and not self.subject and not self.has_cue("owned_home"):
            return True
        has_other_category = self.category not in (None, "home", "household")
        return has_other_category and self.has_cue_nearby("move_verb")

    @cached_property
    def home_location(self) -> frozenset[str]:
        """The stems of the stated home location. A generic phrase such as "in a flat" has none."""
        cue = self.language.topic_patterns["home"].search(fold_characters(self.text))
        if cue is None:
            return self.name_stems
        if not self.language.uses_spaces or cue.end() == len(self.text):
            return self.stems - self.extract_content_stems(cue[0])
        following_text = self.text[cue.end() :].strip()
        return (
            self.name_stems
            if self.language.has_cue("article", following_text)
            else self.extract_content_stems(" ".join(following_text.split()[:2]))
        )

    @cached_property
    def slots(self) -> list[frozenset[str]]:
        """The stems of each single-valued role that the claim fills, such as dentist or favourite film."""
        matches = (pattern.search(fold_characters(self.text)) for pattern in self.language.slot_patterns)
        slot_names = (
            match["slot"]
            for match in matches
            if match and not self.language.has_cue("several", match["slot"].split()[-1])
        )
        return [
            stems
            for slot in slot_names
            if (
                stems := self.language.extract_stems(self.language.get_pattern("favourite").sub("", slot))
                - self.name_stems
            )
        ]

    @cached_property
    def verb(self) -> str:
        """The stem of the word after "I"."""
        match = self.language.find_cue("own_verb", self.text)
        return "".join(self.language.extract_stems(match["verb"])) if match else ""

    @cached_property
    def category(self) -> str | None:
        predicted_category = self.classification.category if self.classification and self.is_simple else None
        # Many statements about work do not name a job.
        names_job = not self.has_cue("kin") and (self.has_cue("doing_job") or len(self.stems) < 3)
        return None if predicted_category == "work" and not names_job else predicted_category

    @cached_property
    def quantities(self) -> frozenset[str]:
        """The numbers, weekdays and clock times in the text."""
        weekdays = tuple(self.language.calendar.get("weekdays", "").split())
        tokens = split_words(_ISO_DATE.sub(" ", self.text))
        return frozenset(
            word.rstrip("s")
            for word in tokens
            if word[0].isdigit() or word.startswith(weekdays) or self.language.has_cue("clock", word)
        )

    @cached_property
    def units(self) -> set[str]:
        return {quantity.lstrip("0123456789.:") for quantity in self.quantities if quantity[0].isdigit()} - {
            ""
        }

    @cached_property
    def measured_stems(self) -> frozenset[str]:
        """The stems that `quantities` refer to."""
        return self.stems - self.language.extract_stems(
            " ".join([*self.quantities, self.language.calendar.get("months", "")])
        )

    @cached_property
    def is_negated(self) -> bool:
        first_words = " ".join(
            re.split("[,;]| (?:so|but) ", self.text)[0].split()[:6]
        )  # not "got a bike and not looking back"
        return self.language.has_cue("negative", first_words) or self.has_cue("ended")

    @cached_property
    def signals_change(self) -> bool:
        return bool(self.old_value) or self.is_negated or any(map(self.has_cue_nearby, _CHANGE_SIGNALS))
