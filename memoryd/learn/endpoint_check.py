"""A trial of the LLM on built-in cases, which sends no user data."""

import re
from dataclasses import dataclass, replace
from time import monotonic

from memoryd.core.config import LlmSettings
from memoryd.core.types import Json
from memoryd.learn.llm_extractor import LlmExtractor
from memoryd.learn.prompts.schema import PromptTemplate
from memoryd.learn.protocol import UNNAMED_USER, ExtractionBatch, FactDraft, StoredFact
from memoryd.llm.client import InvalidResponseError, LlmClient


@dataclass(frozen=True)
class _TrialCase:
    skill: str  # completes "It failed to"
    message: str
    expected_patterns: tuple[str, ...]  # each must match a fact, and each fact must match one
    stored_texts: tuple[str, ...] = ()
    expected_conflicts: tuple[str, ...] = ()

    def build_batch(self) -> ExtractionBatch:
        matches = [
            (StoredFact(fact_id, text, UNNAMED_USER, "real", "lasting", None), 1.0)
            for fact_id, text in enumerate(self.stored_texts)
        ]
        return replace(
            ExtractionBatch.from_text(self.message), related=lambda texts, _: [matches] * len(texts)
        )

    def is_passed_by(self, facts: list[FactDraft]) -> bool:
        return (
            all(any(re.search(p, fact.text, re.IGNORECASE) for fact in facts) for p in self.expected_patterns)
            and all(any(re.search(p, f.text, re.IGNORECASE) for p in self.expected_patterns) for f in facts)
            and not any(fact.text.endswith("?") or fact.duplicates for fact in facts)
            and {old.text for fact in facts for old in fact.conflicts} == set(self.expected_conflicts)
        )


_CASES = (
    _TrialCase("extract plain facts", "I keep bees and live in Lisbon.", ("bee", "Lisbon")),
    _TrialCase(
        "retire only the outdated fact",
        "I live in Porto now.",
        ("Porto|Lisbon",),
        ("User keeps bees.", "User lives in Lisbon.", "User works in a library."),
        ("User lives in Lisbon.",),
    ),
    _TrialCase(
        "keep a fact that is still true",
        "I'm allergic to pecans too.",
        ("pecan",),
        ("User is allergic to walnuts.",),
    ),
    _TrialCase("ignore a question", "How many millilitres are in a cup?", ()),
)


@dataclass(frozen=True)
class EndpointCheckResult:
    model: str
    seconds: float  # the mean per case
    failed_skills: list[str]

    def format_summary(self) -> str:
        passed_count = len(_CASES) - len(self.failed_skills)
        summary = f"{self.model} passed {passed_count} of {len(_CASES)} cases, in {self.seconds:.1f} s each."
        if self.failed_skills:
            summary += f" It failed to {'; '.join(self.failed_skills)}."
        if passed_count <= len(_CASES) // 2:
            summary += " Use a larger model, or the built-in extractor."
        return summary


def run_trial_cases(settings: LlmSettings) -> EndpointCheckResult:
    """Score the model's unchecked proposals. An invalid response to the first case raises its error."""
    llm, start_time = LlmClient(settings), monotonic()

    def send_prompt(prompt: PromptTemplate, text: str, max_tokens: int) -> Json:
        return llm.request_json(
            prompt.instructions, text, prompt.schema, name=prompt.job, max_tokens=max_tokens
        )

    extractor, failed_skills = LlmExtractor(send_prompt, llm.get_context_tokens), []
    try:
        for case in _CASES:
            try:
                if not case.is_passed_by(extractor.extract_batch(case.build_batch()).facts):
                    failed_skills.append(case.skill)
            except InvalidResponseError:
                if case is _CASES[0]:
                    raise
                failed_skills.append(case.skill)
        seconds = (monotonic() - start_time) / len(_CASES)
        return EndpointCheckResult(llm.resolve_model_name(), seconds, failed_skills)
    finally:
        llm.close()
