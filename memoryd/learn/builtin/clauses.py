"""Splitting of a message into sentences and the clauses that its speaker asserts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from memoryd.core.redaction import PLACEHOLDER
from memoryd.core.sentences import SENTENCE_BOUNDARY
from memoryd.core.text import fold_characters
from memoryd.learn.builtin.language import LanguageCues

_MAX_SENTENCE_CHARS = 1_000
_MIN_DOCUMENT_CHARS = 500
_EMBEDDED_CONTENT = re.compile(
    r"```.*?(?:```|\Z)|^[ \t]*>[^\n]*|\[(?:image|photo|file)[^\]]{0,500}\]|<(\w{1,20})>.{0,5000}?</\1>",
    re.DOTALL | re.MULTILINE,
)
_QUOTATION = re.compile(
    r'["“«„「](?=(?:[^"”»“」\s]{1,40}\s){3})[^"”»“」]{1,2000}["”»“」]|(?<!\S)\'[Ii] [^\n]{10,500}\''
)
_SENTENCE_END = re.compile(rf"{SENTENCE_BOUNDARY}|(?=¿)|[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f]+|\*+")
_INTRODUCTION = re.compile(r"[:：](?!\d|//|[)(DP])|\n| [-–—] ")
# A relative clause or a parenthesis stays in its clause, unless it may be a question.
_PUNCTUATION = r"[,;:](?!\S)(?! (?:who|which) [^?]*$)|[，；、—]|\((?=[^()]*\?)| [-–] |\.{2,}"
_REMOVED_MARKER = "\0"  # placeholder for removed quoted text
_SARCASM_MARK = re.compile(r"🙄| /s\b")
_STRIP_CHARACTERS = ' \t.,;:!?…。！？，¡¿-–"“”'


@dataclass(frozen=True, slots=True)
class Clause:
    text: str
    separator: str  # the text since the previous asserted clause, as written
    sentence: str
    is_contiguous: bool  # directly after the last asserted clause, in the same sentence


def split_sentences(text: str) -> list[str]:
    parts = (part.strip() for part in _SENTENCE_END.split(text))
    return [part for part in parts if 1 < len(part) <= _MAX_SENTENCE_CHARS]


def is_question(sentence: str) -> bool:
    return "?" in sentence[-3:] or sentence.endswith("？") or sentence.startswith("¿")


def strip_quoted_content(text: str, language: LanguageCues) -> str:
    """Remove code, quotations and pasted third-party text from `text`."""
    text = _QUOTATION.sub(_REMOVED_MARKER, _EMBEDDED_CONTENT.sub(_REMOVED_MARKER, text))
    text = _SARCASM_MARK.sub(" /s\n", text)
    if (start := _find_paste_start(text, language)) is not None and not text[start:].lstrip(
        ":： \n"
    ).startswith(_REMOVED_MARKER):
        # A final paragraph in chat style is attributed to the speaker.
        _, paragraph_break, last_paragraph = text[start:].strip(":： \n").rpartition("\n\n")
        speaker_resumes = paragraph_break and (
            last_paragraph[:1].islower() or language.has_cue("aside", last_paragraph)
        )
        text = text[:start] + (f"\n{last_paragraph}" if speaker_resumes else "")
    return text.replace(_REMOVED_MARKER, "\n")


def strip_document(text: str, language: LanguageCues) -> str:
    """Return only the first-person sentences of a long, mostly impersonal `text`, which is likely pasted."""
    sentences = split_sentences(text) if len(text) >= _MIN_DOCUMENT_CHARS and language.code == "en" else []
    personal_count = sum(any(language.has_cue(c, s) for c in ("me", "pronoun", "implied")) for s in sentences)
    if 2 * personal_count >= len(sentences):
        return text
    return "\n".join(sentence for sentence in sentences if language.has_cue("first_singular", sentence))


def _find_paste_start(text: str, language: LanguageCues) -> int | None:
    if (cue := language.find_cue("presenting", text)) and (end := _SENTENCE_END.search(text, cue.end())):
        return None if _REMOVED_MARKER in text[cue.end() : end.end() + 1] else end.start()
    start = 0
    for delimiter in _INTRODUCTION.finditer(text):
        preceding_text = text[start : delimiter.start()].strip()
        if language.has_cue("letter", preceding_text):
            return start
        is_introduction = (
            delimiter[0] in ":："
            or language.has_cue("task", preceding_text)
            or text.startswith("\n\n", delimiter.start())
        )
        if is_introduction and language.has_cue("pasted", " ".join(preceding_text.split()[-12:])):
            return delimiter.start()
        start = delimiter.end()
    return None


@cache
def _compile_clause_boundary(language: LanguageCues) -> re.Pattern[str]:
    conjunctions, first_person, filler, run_on = (
        language.get_pattern(cue).pattern for cue in ("joins", "me", "aside", "run_on")
    )
    subject = language.get_pattern("subject").pattern if "subject" in language.cues else first_person
    return re.compile(
        rf"(?:(?: ?(?:{_PUNCTUATION})|{filler}| {conjunctions} (?={subject})| (?={run_on}))\s*)+"
    )


def _split_clauses(sentence: str, language: LanguageCues) -> Iterator[tuple[str, str, int]]:
    """Yield each clause of `sentence` with the separator before it and its end offset."""
    start, separator = 0, ""
    for match in _compile_clause_boundary(language).finditer(fold_characters(sentence)):
        yield separator, sentence[start : match.start()], match.start()
        start, separator = match.end(), match[0]
    yield separator, sentence[start:], len(sentence)


def drop_hypotheticals(text: str, language: LanguageCues) -> list[str]:
    """Return the sentences of `text` that are not hypothetical, sarcastic or retracted."""
    literal_sentences: list[str] = []
    is_hypothetical = False
    for sentence in split_sentences(text):
        if joke := language.find_cue("joke", sentence):
            if len(sentence[: joke.start()].split()) < 3:
                del literal_sentences[-1:]
            sentence = sentence[joke.end() :]
        elif sentence.endswith("/s") or language.has_cue("sarcasm", sentence):
            continue
        is_hypothetical = is_hypothetical and not language.has_cue("reality", sentence)
        if not is_hypothetical:
            cue = language.find_cue("supposing", sentence)
            is_hypothetical = cue is not None
            literal_sentences.append(sentence[: cue.start()] if cue else sentence)
    return literal_sentences


def iter_asserted_clauses(text: str, language: LanguageCues) -> Iterator[Clause]:
    """Yield the clauses of `text` that are not questions, requests, conditions, jokes or secrets."""
    for sentence in drop_hypotheticals(text, language):
        parts = [part for part in _split_clauses(sentence, language) if part[1].strip(_STRIP_CHARACTERS)]
        is_contiguous, in_conditional, previous_end = False, False, 0
        for index, (separator, part, end) in enumerate(parts):
            part = part.strip(_STRIP_CHARACTERS)
            if opener := language.find_cue("opener", part):
                part = part[opener.end() :].lstrip()
            is_hypothetical = in_conditional and not language.has_cue("contrast", separator + part[:4])
            condition = language.find_cue("condition", part)
            # "I get hives if I eat kiwi" states something; "if I move, …" does not.
            if condition and not (
                condition[0] == "if" and language.has_cue("stating", part[: condition.start()])
            ):
                is_hypothetical = in_conditional = True
            else:
                in_conditional = is_hypothetical and separator.strip(", ") == "and"
            is_request = language.has_cue("ask", part) or (index == len(parts) - 1 and is_question(sentence))
            if PLACEHOLDER in part or (is_hypothetical and not condition):
                is_contiguous = False
            elif is_request or is_hypothetical or language.has_cue("unsure", part):
                is_wish = condition is not None and condition[0] != "if"
                if not is_wish and (presupposition := extract_presupposition(part, language)):
                    yield Clause(presupposition, separator, sentence, is_contiguous=False)
                is_contiguous = False
            elif part:
                start = sentence.rindex(part, 0, end)
                yield Clause(part, sentence[previous_end:start], sentence, is_contiguous)
                is_contiguous, previous_end = True, start + len(part)


def extract_presupposition(text: str, language: LanguageCues) -> str:
    """Return what `text` presupposes, or "".

    Examples are "my daughter Ines" and the end of "is it bad that I …".
    """
    if cue := language.find_cue("presupposing", text):
        return text[cue.end() :]
    for cue in language.get_pattern("possessive").finditer(fold_characters(text)):
        following_words = text[cue.end() :].split()[:5]
        noun_phrase = list(
            takewhile(lambda word: fold_characters(word) not in language.stop_words, following_words)
        )
        if any(
            fold_characters(word) not in language.non_name_words or language.has_cue("kin", word)
            for word in noun_phrase
        ):
            remaining_words = following_words[len(noun_phrase) :]
            noun_phrase += (
                remaining_words[:2]
                if language.has_cue("copula", " ".join(remaining_words)) and remaining_words[1].istitle()
                else []
            )
            return " ".join([text[cue.start() : cue.end()], *noun_phrase])
    return ""
