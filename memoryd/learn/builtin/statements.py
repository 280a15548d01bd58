"""Grouping of clauses into statements that can become facts, and the quotation format of those facts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from memoryd.core.limits import FACT_CHARS
from memoryd.core.redaction import PLACEHOLDER
from memoryd.core.text import collapse_whitespace, fold_characters, truncate_text
from memoryd.core.types import Duration, Role
from memoryd.learn.builtin.clauses import Clause, is_question, iter_asserted_clauses, split_sentences
from memoryd.learn.builtin.dates import has_relative_date, resolve_relative_dates
from memoryd.learn.builtin.language import LanguageCues, split_words
from memoryd.learn.builtin.narration import is_gesture
from memoryd.learn.builtin.roleplay import SceneLine

_MAX_ANSWER_WORDS = 8
_MAX_STATEMENTS = 30
_MAX_QUESTION_CHARS = 110
_MAX_EXTENDABLE_CHARS = 180
_QUOTED_FACT = re.compile(r'^[^"]{1,80}?(?:asked "(?P<question>[^"]*)")?: "(?P<words>.*)"$')


@dataclass(eq=False)
class Statement:
    line: SceneLine
    clauses: list[Clause]
    is_personal: bool  # about the speaker or a related person
    question: str = ""
    old_values: list[str] = field(default_factory=list)  # superseded values, removed from the text

    @property
    def text(self) -> str:
        first_clause, *other_clauses = self.clauses
        return collapse_whitespace(
            first_clause.text
            + "".join((c.separator if c.is_contiguous else ". ") + c.text for c in other_clauses)
        )

    @property
    def classifier_text(self) -> str:
        """The classifier's input: the answered question, if any, followed by the text."""
        return f"{self.question.rstrip('?')} {self.text}".strip()


def _find_answered_question(line: SceneLine) -> str:
    """Return the question about the speaker that ends the message before `line`, or ""."""
    if line.previous_message is None or line.previous_message.speaker == line.message.speaker:
        return ""
    questions = [s for s in split_sentences(line.previous_message.text[-400:])[-2:] if is_question(s)]
    if not questions or len(questions[-1]) > _MAX_QUESTION_CHARS or PLACEHOLDER in questions[-1]:
        return ""
    language = line.language
    if language.has_cue("secret", questions[-1]) or not (
        language.has_cue("you", questions[-1]) or language.has_cue("vital", questions[-1])
    ):
        return ""
    if language.has_cue("unsure", questions[-1]) or language.has_cue("condition", questions[-1]):
        return ""
    return "" if language.has_cue("no", line.text) else questions[-1]


def _remove_old_values(statement: Statement) -> None:
    language = statement.line.language
    for index, clause in enumerate(statement.clauses):
        for pattern in language.old_value_patterns:
            if match := pattern.search(fold_characters(clause.text)):
                start, end = match.span("old")
                statement.old_values.append(clause.text[start:end])
                ellipsis = (
                    "… " if start and clause.text[end:] and not clause.text[start:].startswith("from") else ""
                )
                text = (clause.text[:start] + ellipsis + clause.text[end:]).strip()
                statement.clauses[index] = Clause(
                    text, clause.separator, clause.sentence, clause.is_contiguous
                )
                break
    statement.clauses = [clause for clause in statement.clauses if clause.text]


def _group_clauses(line: SceneLine) -> Iterator[Statement]:
    """Yield the statements of `line`.

    A clause with its own subject starts one, and dependent clauses extend it.
    """
    language, question = line.language, _find_answered_question(line)
    current: Statement | None = None
    lead_in_clause: Clause | None = None
    for index, clause in enumerate(iter_asserted_clauses(line.text, language)):
        text = clause.text
        is_personal = language.has_cue("me", text) or language.has_cue("implied", text)
        is_answer = index == 0 and question and len(split_words(text)) <= _MAX_ANSWER_WORDS
        if (
            current
            and len(current.text) < _MAX_EXTENDABLE_CHARS
            and _continues_statement(current, clause, is_personal)
        ):
            current.clauses.append(clause)
            current.is_personal |= is_personal
            continue
        date_clause = (
            lead_in_clause
            if lead_in_clause and clause.is_contiguous and has_relative_date(lead_in_clause.text, language)
            else None
        )
        if current and current.clauses != [date_clause] and not _is_heading(current, clause):
            yield current
        current = None
        if is_answer and not (language.has_cue("me", text) and len(language.extract_stems(text)) > 1):
            current = Statement(line, [clause], is_personal=True, question=question)
        elif is_personal or not _is_lead_in(clause, language):
            current = Statement(line, [date_clause, clause] if date_clause else [clause], is_personal)
        lead_in_clause = None if is_personal or len(split_words(text)) > 5 else clause
    if current:
        yield current


def _is_lead_in(clause: Clause, language: LanguageCues) -> bool:
    """Return whether `clause` is only an introductory phrase, such as "quick question" or "yesterday"."""
    if any(language.has_cue(cue, clause.text) for cue in ("replace", "ended", "present", "reporting")):
        return False
    return len(language.extract_stems(clause.text)) < 2


def _is_heading(statement: Statement, next_clause: Clause) -> bool:
    """Return whether `statement` only introduces `next_clause`, as "an update on the flat:" does."""
    return next_clause.is_contiguous and ":" in next_clause.separator and not statement.is_personal


def _continues_statement(statement: Statement, clause: Clause, is_personal: bool) -> bool:
    language = statement.line.language
    has_own_subject = language.has_cue("me", clause.text)
    if clause.is_contiguous and language.has_cue("reporting", statement.text):
        return True  # relayed words stay with the clause that names their source
    if _is_heading(statement, clause):
        return not has_own_subject
    if language.has_cue("ended", clause.text) != language.has_cue("ended", statement.text) and (
        language.has_cue("ended", clause.text)
        or language.has_cue("change", clause.text)
        or language.has_cue("replace", clause.text)
    ):
        return False
    if not statement.is_personal and (is_personal or language.has_cue("present", clause.text)):
        return False
    if (
        not has_own_subject
        and len(split_words(clause.text)) <= 4
        and has_relative_date(clause.text, language)
    ):
        return True
    if all(has_relative_date(text, language) for text in (statement.text, clause.text)):
        return False  # two plans, each of which may change
    if language.has_cue("pronoun", clause.text):
        return clause.is_contiguous or language.has_cue("kin", statement.text)
    if not clause.is_contiguous or language.has_cue("request", clause.text):
        return False
    return not is_personal or language.has_cue("effect", clause.text)


def extract_statements(line: SceneLine) -> list[Statement]:
    if line.message.role != Role.USER and line.roleplay != "yes":
        return []
    line_statements = list(islice(_group_clauses(line), _MAX_STATEMENTS))
    if line.roleplay != "no":
        line_statements = [s for s in line_statements if not is_gesture(s.clauses[0].sentence)]
    for statement in line_statements:
        _remove_old_values(statement)
    return [s for s in line_statements if s.clauses and line.language.extract_stems(s.classifier_text)]


def format_fact(statement: Statement, duration: Duration) -> str:
    """Return the fact text for `statement`."""
    line, text = statement.line, statement.text
    is_single_occurrence = duration != "lasting" or not line.language.has_cue("routine", text)
    attribution = truncate_text(line.message.speaker.replace('"', "'"), 50)
    if line.message_date:
        text = resolve_relative_dates(
            text, line.message_date, line.language, is_single_occurrence=is_single_occurrence
        )
        if text == statement.text and (
            duration != "lasting" or line.language.has_cue("ages", statement.classifier_text)
        ):
            attribution += f" on {line.message_date}"
    if statement.question:
        attribution += ', asked "{}"'.format(statement.question.replace('"', "'"))
    return f'{attribution}: "{truncate_text(text, FACT_CHARS - len(attribution) - 4)}"'


def strip_attribution(fact: str) -> str:
    """Return the quoted text of `fact` without speaker and date.

    A fact in another format is returned unchanged.
    """
    match = _QUOTED_FACT.match(fact)
    return f"{match['question'] or ''} {match['words']}".strip() if match else fact


def get_quoted_question(fact: str) -> str:
    """Return the question that `fact` quotes before its answer, or ""."""
    match = _QUOTED_FACT.match(fact)
    return (match and match["question"]) or ""
