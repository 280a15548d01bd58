"""The configured model's recent error rates, and the problems that they indicate."""

from contextlib import suppress
from dataclasses import asdict, astuple, dataclass

from memoryd.core.config import LlmSettings
from memoryd.core.errors import UnavailableError
from memoryd.core.text import hash_text
from memoryd.store.database import Database, Session
from memoryd.store.system import state

_MAX_SAMPLES = 20
_MIN_ERRORS = 4
_MIN_FACT_ERROR_RATE, _MIN_LINK_ERROR_RATE = 0.3, 0.4
_MAX_RETIREMENTS_PER_FACT, _MIN_EXCESS_RETIREMENTS = 2, 3
_MIN_MISSED_STATEMENTS = 5
_ADVICE = (
    "Try it with `memoryd doctor`. After changing llm.model, `memoryd redo` extracts the messages again."
)


@dataclass
class QualitySample:
    """The counts of one or more responses."""

    fact_count: int = 0  # proposed facts and profile lines
    fact_error_count: int = 0
    link_count: int = 0  # proposed retirements and merges
    link_error_count: int = 0
    retirement_count: int = 0  # proposed during extraction without explicit evidence
    retiring_fact_count: int = 0  # the facts that propose them
    missed_statement_count: int = 0  # plain statements in a batch that yielded no fact

    def __add__(self, other: QualitySample) -> QualitySample:
        return QualitySample(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def has_unreliable_links(self) -> bool:
        return (
            self.link_error_count >= max(_MIN_ERRORS, _MIN_LINK_ERROR_RATE * self.link_count)
            or self.retirement_count
            >= _MAX_RETIREMENTS_PER_FACT * self.retiring_fact_count + _MIN_EXCESS_RETIREMENTS
        )


class QualityLog:
    """The latest samples of the model in `settings`. A change of endpoint or model discards them."""

    def __init__(self, db: Database, settings: LlmSettings) -> None:
        self._db, self._model_key = db, hash_text(f"{settings.base_url} {settings.model}")

    def _load_samples(self, session: Session) -> list[QualitySample]:
        entry = state.MODEL_QUALITY.get_value(session)
        is_same_model = entry and entry["model_key"] == self._model_key
        return [QualitySample(**counts) for counts in entry["samples"]] if entry and is_same_model else []

    def add_sample(self, sample: QualitySample) -> None:
        if sample == QualitySample():
            return
        with suppress(UnavailableError), self._db.transaction() as session:
            samples = [*self._load_samples(session), sample][-_MAX_SAMPLES:]
            state.MODEL_QUALITY.set_value(
                session, "", {"model_key": self._model_key, "samples": [*map(asdict, samples)]}
            )

    def get_totals(self) -> QualitySample:
        """Return the sum of the samples. Missed statements count only since the last accepted fact."""
        totals = QualitySample()
        with self._db.read() as session:
            for sample in self._load_samples(session):
                totals += sample
                if sample.fact_count > sample.fact_error_count:
                    totals.missed_statement_count = 0
        return totals

    def find_problems(self) -> dict[str, str]:
        """Return the message of each problem by its topic."""
        totals, problems = self.get_totals(), {}
        if totals.fact_error_count >= max(_MIN_ERRORS, _MIN_FACT_ERROR_RATE * totals.fact_count):
            problems["rejected facts"] = (
                f"{totals.fact_error_count} of the LLM's last {totals.fact_count} facts were rejected as "
                "questions, fragments or unsupported by their sources."
            )
        if totals.has_unreliable_links:
            problems["rejected retirements"] = (
                f"Too many of the LLM's last {totals.link_count} retirements and merges were implausible. "
                "A fact is now retired only if a message ends it explicitly."
            )
        if totals.missed_statement_count >= _MIN_MISSED_STATEMENTS:
            problems["empty extractions"] = (
                f"The LLM found no fact in its last batches, which have {totals.missed_statement_count} "
                "plain statements about the user."
            )
        return {topic: f"{message} {_ADVICE}" for topic, message in problems.items()}
