"""Reciprocal rank fusion (RRF) of the keyword and vector rankings, adjusted by match strength and boosts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.recall.index.space_index import NO_SLOT
from memoryd.recall.index.vectors import FloatArray, IndexArray
from memoryd.recall.search.signals import BOOSTS, KEYWORD_SIGNALS, SIGNALS, VECTOR_SIGNALS, ScoredCandidates

RRF_K = 60  # Cormack, Clarke and Büttcher, 2009

# In log-odds of relevance. `python -m bench quality` fits and checks them.
WEIGHTS = {
    "words": 0.8,
    "words_nearby": 2.5,
    "words_in_sitting": 1.5,
    "meaning": 10.0,
    "meaning_nearby": 5.5,
    "meaning_in_sitting": 3.5,
    "answers_question": 0.8,
    "one_word_only": -24.0,
    "speaker": 2.5,
    "date": 1.5,
    "near_date": 4.0,
    "tells_when": 1.7,
    "first_person": 0.8,
    "asks": -0.3,
    "opens_sitting": 1.2,
    "length": 1.5,
    "memo": 1.0,
}
# The vector score of an item that is not yet embedded is estimated from its keyword score.
_KEYWORD_TO_VECTOR_FACTOR = 1.3
# If any item reaches the relevance threshold, items within both margins are included too.
_RELEVANCE_MARGIN = 0.12
_SCORE_MARGIN = 3.0


def _compute_ranks(scores: FloatArray, is_included: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return the 1-based ranks by descending `scores`, with infinity where `is_included` is False."""
    included_indexes = np.flatnonzero(is_included)
    ranks = np.full(len(scores), np.inf, np.float32)
    ranks[included_indexes[np.argsort(-scores[included_indexes])]] = np.arange(1, len(included_indexes) + 1)
    return ranks


class Ranking:
    def __init__(
        self, candidate_sets: Sequence[ScoredCandidates], weights: Mapping[str, float] = WEIGHTS
    ) -> None:
        self.items = (
            np.concatenate([candidate_set.items for candidate_set in candidate_sets])
            if len(candidate_sets) > 1
            else candidate_sets[0].items
        )
        self.space_indexes = np.repeat(
            np.arange(len(candidate_sets)), [len(candidate_set.items) for candidate_set in candidate_sets]
        )
        self.signals = np.concatenate([candidate_set.signals for candidate_set in candidate_sets], axis=1)
        self.relevance = np.concatenate([candidate_set.relevance for candidate_set in candidate_sets])
        self.embedded = np.concatenate([candidate_set.embedded for candidate_set in candidate_sets])
        self.cue_indexes = np.concatenate([candidate_set.cue_indexes for candidate_set in candidate_sets])
        self.previous_ids = np.concatenate([candidate_set.previous_ids for candidate_set in candidate_sets])
        self.source_columns = np.concatenate(
            [candidate_set.source_columns for candidate_set in candidate_sets]
        )
        self.source_columns += self.space_indexes.searchsorted(self.space_indexes) * (
            self.source_columns != NO_SLOT
        )
        self._weighted_signals = (
            self.signals * np.array([weights.get(name, 0) for name in SIGNALS], np.float32)[:, None]
        )
        signal_boundaries = len(KEYWORD_SIGNALS), len(KEYWORD_SIGNALS) + len(VECTOR_SIGNALS)
        has_keyword_match = self.signals[SIGNALS.index("words_nearby")] > 0
        self._keyword_scores = self._weighted_signals[: signal_boundaries[0]].sum(axis=0)
        vector_scores = self._weighted_signals[signal_boundaries[0] : signal_boundaries[1]].sum(axis=0)
        self._vector_scores = np.where(
            self.embedded, vector_scores, self._keyword_scores * _KEYWORD_TO_VECTOR_FACTOR
        )
        self._keyword_rank = _compute_ranks(self._keyword_scores, has_keyword_match)
        self._vector_rank = _compute_ranks(self._vector_scores, self.embedded | has_keyword_match)
        self.rrf = 1 / (RRF_K + self._keyword_rank) + 1 / (RRF_K + self._vector_rank)
        strength = (
            self._keyword_scores
            + self._vector_scores
            + self._weighted_signals[signal_boundaries[1] :].sum(axis=0)
        )
        self.scores: FloatArray = np.log1p(self.rrf * RRF_K * 4) + strength

    def sort_positions(self, threshold: float | None) -> IndexArray:
        """Return the candidates' positions, best first, filtered by the relevance `threshold` if given."""
        keyword_signal, in_period = self.signals[SIGNALS.index("words")], self.signals[SIGNALS.index("date")]
        is_included = self.embedded | (keyword_signal > 0) | (in_period > 0)
        if threshold is not None:
            reaches_threshold = is_included & (self.relevance >= threshold)
            min_score = (
                self.scores[reaches_threshold].max() - _SCORE_MARGIN if reaches_threshold.any() else np.inf
            )
            is_included &= reaches_threshold | (
                (self.relevance >= threshold - _RELEVANCE_MARGIN) & (self.scores >= min_score)
            )
        included_indexes = np.flatnonzero(is_included)
        return included_indexes[np.argsort(-self.scores[included_indexes])]

    def explain_score(self, position: int) -> dict[str, Any]:
        keyword_rank, vector_rank = float(self._keyword_rank[position]), float(self._vector_rank[position])
        boosts = zip(BOOSTS, self._weighted_signals[-len(BOOSTS) :, position].tolist(), strict=True)
        return {
            "keyword_rank": int(keyword_rank) if keyword_rank < np.inf else None,
            "vector_rank": int(vector_rank) if self.embedded[position] else None,
            "rrf": round(float(self.rrf[position]), 4),
            "keyword": round(float(self._keyword_scores[position]), 2),
            "vector": round(float(self._vector_scores[position]), 2),
            "relevance": round(float(self.relevance[position]), 2),
            "boosts": {name: round(value, 2) for name, value in boosts if value},
        }
