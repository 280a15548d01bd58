"""The search behind a turn block: orders memories by value per token, and decides how many the turn needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from memoryd.core.types import Role
from memoryd.recall.index.space_index import FACT, MESSAGE_KIND, NO_SLOT
from memoryd.recall.index.vectors import FloatArray, IndexArray
from memoryd.recall.search.hits import Hit, load_hits
from memoryd.recall.search.query import ParsedQuery
from memoryd.recall.search.rank import Ranking
from memoryd.recall.search.signals import SIGNALS
from memoryd.recall.search.situations import SituationMatch
from memoryd.recall.search.turn_ranking import MatchStrength, get_budget_share, get_need_features
from memoryd.store.database import Database

HitCause = Literal["relevant", "cue", "situation", "relative", "source", "period", "list"]

# A fact and its source message each score at least the other's score less these.
_FACT_DISCOUNT, _SOURCE_DISCOUNT = 1.0, 1.5
_SHARED_BOOST = 2.0  # a written fact keeps this lead over its source, whichever of the two matched
# Unless it reaches the relevance threshold, a memory needs the minimum score, within this gap of the best.
_MIN_SCORE = 11.5
_MAX_SCORE_GAP = 6.0
# A memory needs one of these signals of its own. Otherwise it would score only by what was said around it.
_MIN_OWN_SIGNALS = {"cosine": 0.12, "situation": 0.15, "words": 0.01, "answers_question": 0.25, "date": 1.0}
# A turn that needs no memory by the need model still gets what clears the relevance threshold by this.
_CERTAIN_MARGIN = 0.2
# It also gets this many memories that contain one of its identifiers, such as `CreateInvoice` or `tax_rate`.
_MAX_IDENTIFIER_HITS = 3
_IDENTIFIER = re.compile(r"\b(?=\w*?(?:[a-z][A-Z]|[^\W_]_[^\W_]))\w{8,}")
# A reply without a statement, such as "No", is eligible if its question matches the turn this closely.
_MIN_QUESTION_SIMILARITY = 0.5
_PARTIAL_BUDGET_FRACTION = 2 / 3  # the stable block takes the remainder
_PAGE_SIZE = 40
# Hits are loaded for this share of the budget. The stable block takes more, but some hits repeat.
_LOADED_BUDGET_FRACTION = 0.9
# Estimated tokens of a line: its date and speaker, each term, and the most that an excerpt takes.
_LINE_TOKENS, _TERM_TOKENS, _EXCERPT_TOKENS = 20, 3.5, 40


@dataclass(frozen=True)
class RankedTurn:
    """A turn's candidates, ranked by TURN_WEIGHTS."""

    text: str
    question: ParsedQuery
    situation: SituationMatch | None  # None without an embedder
    ranking: Ranking
    spaces: Sequence[str]  # by `ranking.origin`
    speaker_terms: frozenset[int]
    is_story: bool


@dataclass(frozen=True, slots=True)
class TurnHit:
    hit: Hit
    cause: HitCause
    key: int | None  # the index of the fact's cue, or of the situation
    previous_id: int | None  # of the message before this one in its session


@dataclass(frozen=True)
class TurnHits:
    hits: Sequence[TurnHit] = ()  # by value per token, highest first
    query_terms: frozenset[int] = frozenset()
    speaker_terms: frozenset[int] = frozenset()


class TurnSelector:
    def __init__(self, db: Database, turn: RankedTurn, threshold: float, cosine_offset: float) -> None:
        """`threshold` is the relevance threshold, and `cosine_offset` its excess over the default one."""
        self._db, self._turn, self.ranking = db, turn, turn.ranking
        self._threshold, self._cosine_offset = threshold, cosine_offset
        self._scores = self._share_scores_with_sources()
        term_counts = self.ranking.items["statement_terms"].astype(np.float32)
        self._tokens: FloatArray = _LINE_TOKENS + (term_counts * _TERM_TOKENS).clip(max=_EXCERPT_TOKENS)

    def select_hits(self, token_budget: int, skip: Callable[[Hit], bool]) -> TurnHits:
        """Return hits for about `token_budget` tokens, without those that `skip` accepts."""
        loaded = self.load_candidates(token_budget, skip)
        relevance, budget_share = self.ranking.relevance, 1.0
        # The need model knows real life only, and a story draws on its past in every turn.
        if loaded and self._turn.situation and not self._turn.is_story:
            budget_share = get_budget_share(self.get_need_features(loaded))
        if budget_share < 1:
            remaining_tokens, affordable = budget_share * token_budget * _PARTIAL_BUDGET_FRACTION, []
            identifier_columns = self._find_identifier_columns(loaded)
            for column, hit in loaded:
                remaining_tokens -= self._tokens[column]
                # The need model cannot judge an item that is still waiting for its vector.
                margin = _CERTAIN_MARGIN if self.ranking.embedded[column] else 0
                is_certain = relevance[column] >= self._threshold + margin or column in identifier_columns
                if remaining_tokens >= 0 or is_certain:
                    affordable.append((column, hit))
            loaded = affordable
        min_score = max((hit.score for _, hit in loaded), default=0) - _MAX_SCORE_GAP
        hits = [
            self._explain_hit(column, hit)
            for column, hit in loaded
            if hit.score >= min_score or hit.kind == "lore" or relevance[column] >= self._threshold
        ]
        return TurnHits(hits, frozenset(self._turn.question.terms), self._turn.speaker_terms)

    def load_candidates(self, token_budget: int, skip: Callable[[Hit], bool]) -> list[tuple[int, Hit]]:
        """Return the best hits by value per token, each with its column in the ranking."""
        loaded, remaining_tokens = [], token_budget * _LOADED_BUDGET_FRACTION
        for column, hit in self._iter_hits():
            if not skip(hit):
                loaded.append((column, hit))
                if (remaining_tokens := remaining_tokens - self._tokens[column]) < 0:
                    break
        return loaded

    def get_need_features(self, loaded: Sequence[tuple[int, Hit]]) -> dict[str, float]:
        turn, columns = self._turn, [column for column, _ in loaded]
        assert turn.situation
        cosines = self._get_signal("cosine")[columns] - self._cosine_offset
        strength = MatchStrength(cosines.tolist(), self._get_signal("words")[columns].tolist())
        return get_need_features(turn.text, turn.question, turn.situation, strength)

    def _find_identifier_columns(self, loaded: Sequence[tuple[int, Hit]]) -> list[int]:
        """Return the columns of the best hits, other than replies, that share an identifier with the turn."""
        identifiers = set(_IDENTIFIER.findall(self._turn.text))
        return [
            column
            for column, hit in loaded
            if hit.role != Role.ASSISTANT and any(identifier in hit.text for identifier in identifiers)
        ][:_MAX_IDENTIFIER_HITS]

    def _get_signal(self, name: str) -> FloatArray:
        signal: FloatArray = self.ranking.signals[SIGNALS.index(name)]
        return signal

    def _share_scores_with_sources(self) -> FloatArray:
        ranking = self.ranking
        scores = ranking.scores.copy()
        facts = np.flatnonzero((ranking.items["kind"] == FACT) & (ranking.source_columns != NO_SLOT))
        sources = ranking.source_columns[facts]
        fact_boosts = self._get_signal("written_fact")[facts] * np.float32(_SHARED_BOOST)
        np.maximum.at(scores, sources, ranking.scores[facts] - fact_boosts - _SOURCE_DISCOUNT)
        np.maximum.at(scores, facts, ranking.scores[sources] + fact_boosts - _FACT_DISCOUNT)
        return scores

    def _get_eligible_columns(self) -> IndexArray:
        """Return the columns that may enter the prompt, by value per token."""
        ranking, kinds = self.ranking, self.ranking.items["kind"]
        is_eligible: NDArray[np.bool_] = np.zeros(len(kinds), np.bool_)
        is_eligible[ranking.sort_positions(self._threshold)] = True
        if self._turn.situation:
            # Lore and summaries are long, so only the relevance threshold admits them.
            has_own_match = self._scores > ranking.scores
            for name, minimum in _MIN_OWN_SIGNALS.items():
                has_own_match |= self._get_signal(name) >= minimum
            is_short = (kinds == MESSAGE_KIND) | (kinds == FACT)
            is_eligible |= is_short & ranking.embedded & has_own_match & (self._scores >= _MIN_SCORE)
        if not self._turn.question.is_about_chat:
            is_answer = self._get_signal("answers_question") >= _MIN_QUESTION_SIMILARITY
            is_answer &= self._get_signal("expected_speaker") > self._get_signal("asks")
            is_eligible &= is_answer | (self._get_signal("statement") > 0)
        columns = np.flatnonzero(is_eligible)
        values: FloatArray = self._scores[columns] - np.log(self._tokens[columns])
        return columns[np.argsort(-values, kind="stable")]

    def _iter_hits(self) -> Iterator[tuple[int, Hit]]:
        columns = self._get_eligible_columns()
        for start in range(0, len(columns), _PAGE_SIZE):
            for column, hit in load_hits(
                self._db, self.ranking, self._turn.spaces, columns[start : start + _PAGE_SIZE]
            ):
                hit.score = float(self._scores[column])
                yield column, hit

    def _explain_hit(self, column: int, hit: Hit) -> TurnHit:
        ranking, situation = self.ranking, self._turn.situation
        signals = dict(zip(SIGNALS, ranking.signals[:, column].tolist(), strict=True))
        cause: HitCause = "relevant"
        key = None
        if hit.score > ranking.scores[column]:
            cause = "source"
        elif ranking.cue_indexes[column] != NO_SLOT:
            cause, key = "cue", int(ranking.cue_indexes[column])
        elif signals["relative"]:
            cause = "relative"
        elif situation and signals["situation"] > max(signals["meaning"], _MIN_OWN_SIGNALS["situation"]):
            cause, key = "situation", situation.index
        return TurnHit(hit, cause, key, int(ranking.previous_ids[column]) or None)
