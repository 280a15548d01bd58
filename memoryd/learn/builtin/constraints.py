"""Detection of standing constraints and instructions in English, with the sentence classifier."""

from collections.abc import Iterator, Sequence

from memoryd.core.redaction import PLACEHOLDER
from memoryd.core.types import FactCategory, Frame, Role
from memoryd.learn.builtin.claims import Claim
from memoryd.learn.builtin.classifier import SentenceClassifier
from memoryd.learn.builtin.clauses import Clause, drop_hypotheticals, is_question
from memoryd.learn.builtin.roleplay import SceneLine
from memoryd.learn.builtin.statements import Statement, format_fact
from memoryd.learn.protocol import FactDraft

_MIN_SCORE = 0.5
_MIN_SCORE_TO_EMBED = 0.2  # from the word-only classifier
_MAX_INSTRUCTION_CHARS = 200
_MAX_MESSAGE_CHARS = 600  # the imperatives in a longer message specify one task


def _may_address_assistant(line: SceneLine) -> bool:
    """Return whether `line` may contain an instruction: it is a short user message outside role-play."""
    is_direct = line.message.role == Role.USER and line.roleplay != "yes" and not line.is_group_chat
    return is_direct and line.language.code == "en" and len(line.text) <= _MAX_MESSAGE_CHARS


def infer_category(statement: Statement, claim: Claim, frame: Frame) -> FactCategory | None:
    """Return the category of the fact from `statement`. A statement that something has ended has none."""
    scores, line = claim.classification, statement.line
    if scores is None or frame != "real" or line.message.role != Role.USER or claim.has_cue("ended"):
        return None
    if scores.constraint_score >= _MIN_SCORE and (statement.is_personal or claim.has_cue("vital")):
        return "constraint"
    return "instruction" if scores.instruction_score >= _MIN_SCORE and _may_address_assistant(line) else None


def _iter_sentences(lines: Sequence[SceneLine]) -> Iterator[tuple[SceneLine, str]]:
    for line in filter(_may_address_assistant, lines):
        for text in drop_hypotheticals(line.text, line.language):
            if 0 < len(text) <= _MAX_INSTRUCTION_CHARS and not (is_question(text) or PLACEHOLDER in text):
                yield line, text


def find_instructions(
    lines: Sequence[SceneLine], word_classifier: SentenceClassifier, classifier: SentenceClassifier
) -> Iterator[FactDraft]:
    """Yield a draft for each instruction in `lines`. Most are imperatives, which yield no statement."""
    sentences = list(_iter_sentences(lines))
    for stage, min_score in ((word_classifier, _MIN_SCORE_TO_EMBED), (classifier, _MIN_SCORE)):
        results = stage.classify_texts([text for _, text in sentences])
        sentences = [
            sentence
            for sentence, result in zip(sentences, results, strict=True)
            if result.instruction_score >= min_score
        ]
    for line, sentence in sentences:
        clause = Clause(sentence.rstrip(".! "), "", sentence, is_contiguous=False)
        text = format_fact(Statement(line, [clause], is_personal=True), "lasting")
        yield FactDraft(text, line.message.speaker, "real", [line.message.id], category="instruction")
