"""Extraction of lore notes: a proper name, the sentences that mention it, and those about the same event."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from memoryd.core.redaction import PLACEHOLDER
from memoryd.core.text import fold_characters
from memoryd.core.types import Frame, Role
from memoryd.learn.builtin.classifier import Matrix
from memoryd.learn.builtin.clauses import drop_hypotheticals, is_question, iter_asserted_clauses
from memoryd.learn.builtin.language import WORD, LanguageCues, split_words
from memoryd.learn.builtin.names import can_be_name, find_proper_names
from memoryd.learn.builtin.quotes import Quote, build_quote, render_quotes
from memoryd.learn.builtin.roleplay import SceneLine
from memoryd.learn.protocol import MAX_NOTE_CHARS, ExtractionBatch, LoreDraft
from memoryd.llm.embedders import Embedder

_INTRODUCTION = re.compile(r"\b(?:I['’]m|I am|[Mm]y name is|[Cc]all me) ([A-Z]\w+)")
_MIN_WORDS = 4
_MAX_FULL_SENTENCE_CHARS = 160
_NEARBY_SENTENCES = 3
_NEARBY_MESSAGES = 6
_SAME_EVENT_COSINE = 0.3  # mean for the two sentences and for their names
_NEARBY_SECONDS = 7 * 86_400
_MAX_ENTRIES_PER_BATCH = 12


@dataclass(frozen=True, eq=False)
class _Mention:
    line: SceneLine
    position: int
    text: str
    names: list[str]
    is_incidental: bool  # the names are not in an asserted clause, so they get no entry
    embedder: Embedder | None

    @property
    def frame(self) -> Frame:
        return "story" if self.line.roleplay == "yes" else "real"

    @property
    def is_experience(self) -> bool:
        """Whether the sentence recounts an event or a decision, to which nearby names then belong."""
        language = self.line.language
        return any(language.has_cue(cue, self.text) for cue in ("past", "deciding", "recounting"))

    def is_near(self, other: _Mention) -> bool:
        message, other_message = self.line.message, other.line.message
        gap_seconds = (
            abs((message.timestamp - other_message.timestamp).total_seconds())
            if message.timestamp and other_message.timestamp
            else 0
        )
        is_close = abs(self.position - other.position) <= _NEARBY_MESSAGES and gap_seconds <= _NEARBY_SECONDS
        return is_close and (message.speaker, self.frame) == (other_message.speaker, other.frame)

    @cached_property
    def vectors(self) -> Matrix | None:
        return self.embedder.embed([self.text, ", ".join(self.names)]) if self.embedder else None

    def is_about_event(self, event: _Mention) -> bool:
        """Return whether this sentence resembles `event` in meaning, or names a participant in it."""
        if not self.is_near(event):
            return False
        name = self.names[0]
        # A bare name that needs no introduction: "Mike pushed the warranty", "I bought the Forester".
        is_subject = self.text.startswith(name) or (self.is_incidental and f"that {name}" in self.text)
        if " " not in name and (is_subject or self.text.endswith(f"the {name}")):
            return True
        if self.vectors is None or event.vectors is None:
            return False
        return float((self.vectors * event.vectors).sum()) / 2 >= _SAME_EVENT_COSINE

    @cached_property
    def quote(self) -> Quote:
        line = self.line
        attribution = (
            f"{line.message.speaker} on {line.message_date}" if line.message_date else line.message.speaker
        )
        return build_quote(attribution, line.resolve_dates(self.text))


def _find_mentions(
    lines: Sequence[SceneLine], speakers: Iterable[str], embedder: Embedder | None
) -> list[_Mention]:
    speaker_words = {word for speaker in speakers for word in split_words(speaker)}
    introductions = (_INTRODUCTION.findall(line.text) for line in lines if line.message.role == Role.USER)
    speaker_words.update(fold_characters(name) for names in introductions for name in names)
    mentions = []
    for position, line in enumerate(lines):
        if line.message.role != Role.USER and line.roleplay != "yes":
            continue
        if line.text == line.text.lower():
            continue
        asserted_by_sentence: dict[str, str] = defaultdict(str)
        for clause in iter_asserted_clauses(line.text, line.language):
            asserted_by_sentence[clause.sentence] += (
                clause.separator if clause.is_contiguous else " … "
            ) + clause.text
        for sentence in dict.fromkeys(drop_hypotheticals(line.text, line.language)):
            asserted_text = asserted_by_sentence[sentence].removeprefix(" … ")
            names = _find_non_speaker_names(build_quote("", asserted_text).text, line, speaker_words)
            # A hedge or a first-person question is not misleading when quoted in full, and may name
            # participants.
            is_quotable = len(sentence) <= _MAX_FULL_SENTENCE_CHARS and PLACEHOLDER not in sentence
            use_full_sentence = is_quotable and (
                not is_question(sentence) or line.language.has_cue("me", sentence)
            )
            text = sentence.rstrip(".") if use_full_sentence else asserted_text
            if (mentioned_names := names or _find_non_speaker_names(text, line, speaker_words)) and len(
                text.split()
            ) >= _MIN_WORDS:
                mentions.append(_Mention(line, position, text, mentioned_names, not names, embedder))
    return mentions


def _find_non_speaker_names(text: str, line: SceneLine, speaker_words: set[str]) -> list[str]:
    return [
        name for name in find_proper_names(text, line.language) if not _is_speaker_name(name, speaker_words)
    ]


def _is_speaker_name(name: str, speaker_words: set[str]) -> bool:
    """Return whether the first word of `name` is a prefix of one of `speaker_words` ("Mel", "Melanie")."""
    return any(
        speaker_word.startswith(word) for word in split_words(name)[:1] for speaker_word in speaker_words
    )


def _expand_name(name: str, known_names: Iterable[str]) -> str:
    """Return the only one of `known_names` that extends `name`; otherwise `name`."""
    longer_names = {other for other in known_names if set(name.split()) < set(other.split())}
    return longer_names.pop() if len(longer_names) == 1 else name


def _build_keys(title: str, language: LanguageCues, lowercase_words: set[str]) -> list[str]:
    parts = (
        []
        if " of " in title
        else [
            part
            for part in title.split()
            if can_be_name(part, language) and part.lower() not in lowercase_words
        ]
    )
    return list(dict.fromkeys([title, *parts]))


def extract_lore_notes(
    batch: ExtractionBatch,
    earlier_lines: Sequence[SceneLine],
    lines: Sequence[SceneLine],
    embedder: Embedder | None,
) -> list[LoreDraft]:
    """Return notes with what `lines` add to the entries that `earlier_lines` have already produced."""
    all_lines = [*earlier_lines, *lines]
    speakers = {*batch.speakers, *(line.message.speaker for line in all_lines)}
    mentions = _find_mentions(all_lines, speakers, embedder)
    earlier_mentions = [mention for mention in mentions if mention.position < len(earlier_lines)]
    if len(earlier_mentions) == len(mentions):
        return []
    earlier_entries = _group_by_subject(earlier_mentions, batch, stored_titles=())
    lowercase_words = {word for mention in mentions for word in WORD.findall(mention.text) if word.islower()}
    notes = []
    for (title, frame), (subject_mentions, nearby_mentions) in _group_by_subject(
        mentions, batch, batch.lore_titles
    ).items():
        recorded_mentions = (
            _select_note_mentions(*earlier_entries[title, frame]) if (title, frame) in earlier_entries else []
        )
        selected_mentions = _select_note_mentions(subject_mentions, nearby_mentions, recorded_mentions)
        if not any(mention.position >= len(earlier_lines) for mention in selected_mentions):
            continue
        keys = _build_keys(title, subject_mentions[0].line.language, lowercase_words)
        source_ids = sorted({mention.line.message.id for mention in selected_mentions})
        notes.append(
            LoreDraft(
                title, keys, render_quotes(mention.quote for mention in selected_mentions), frame, source_ids
            )
        )
    return notes[:_MAX_ENTRIES_PER_BATCH]


def _group_by_subject(
    mentions: Sequence[_Mention], batch: ExtractionBatch, stored_titles: Collection[str]
) -> dict[tuple[str, Frame], tuple[list[_Mention], list[_Mention]]]:
    """Map each subject's title and frame to its own and nearby mentions, most mentioned first."""
    names = {*batch.lore_titles, *(name for mention in mentions for name in mention.names)}
    by_title: dict[tuple[str, Frame], list[_Mention]] = defaultdict(list)
    for mention in (mention for mention in mentions if not mention.is_incidental):
        for title in dict.fromkeys(_expand_name(name, names) for name in mention.names):
            by_title[title, mention.frame].append(mention)
    return {
        (title, frame): (subject_mentions, _find_nearby_mentions(subject_mentions, mentions))
        for (title, frame), subject_mentions in sorted(by_title.items(), key=lambda entry: -len(entry[1]))
        if title in stored_titles or _qualifies_for_entry(title, subject_mentions)
    }


def _select_note_mentions(
    subject_mentions: Sequence[_Mention],
    nearby_mentions: Sequence[_Mention],
    recorded_mentions: Sequence[_Mention] = (),
) -> list[_Mention]:
    """Select mentions up to `MAX_NOTE_CHARS`.

    The order is the latest of `subject_mentions`, then `nearby_mentions`, then the others.
    """
    selected_mentions: list[_Mention] = []
    for mention in [subject_mentions[-1], *nearby_mentions, *subject_mentions[:-1]]:
        extended_mentions = sorted([*selected_mentions, mention], key=lambda m: m.position)
        is_duplicate = mention in recorded_mentions or any(
            other.text == mention.text for other in selected_mentions
        )
        if not is_duplicate and len(render_quotes(m.quote for m in extended_mentions)) <= MAX_NOTE_CHARS:
            selected_mentions = extended_mentions
    return selected_mentions


def _qualifies_for_entry(title: str, subject_mentions: Sequence[_Mention]) -> bool:
    """Return whether `title` gets an entry.

    A word that only starts sentences needs more evidence, since it may not be a name.
    """
    if " " not in title and all(mention.text.startswith(title) for mention in subject_mentions):
        return any(
            m.is_experience and (m.line.language.has_cue("me", m.text) or len(subject_mentions) > 1)
            for m in subject_mentions
        )
    first_mention = subject_mentions[0]
    if first_mention.frame == "story" or len({m.line.message.id for m in subject_mentions}) > 1:
        return True
    # A name in one message needs a connection to its speaker, which pasted text lacks.
    is_personal = any(m.line.language.has_cue("me", m.text) for m in subject_mentions)
    return is_personal and (len(subject_mentions) > 1 or first_mention.is_experience)


def _find_nearby_mentions(
    subject_mentions: Sequence[_Mention], mentions: Sequence[_Mention]
) -> list[_Mention]:
    """Return the `mentions` nearest to `subject_mentions` that are about the same event."""
    anchors = [mention for mention in subject_mentions if mention.is_experience]
    nearby_mentions = [
        m for m in mentions if m not in subject_mentions and any(map(m.is_about_event, anchors))
    ]
    nearby_mentions.sort(
        key=lambda m: (not m.is_experience, min(abs(m.position - anchor.position) for anchor in anchors))
    )
    return nearby_mentions[:_NEARBY_SENTENCES]
