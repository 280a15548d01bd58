"""Ranking signals: keyword match, vector similarity, neighboring messages, speaker and time."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.llm.embedders import QueryVectors
from memoryd.recall.index.postings import TermMatches
from memoryd.recall.index.space_index import (
    FACT,
    MESSAGE_KIND,
    NO_SLOT,
    ROLES,
    ItemFlag,
    SpaceIndex,
    get_vector_rows,
)
from memoryd.recall.index.vectors import FloatArray, IndexArray, normalize_rows
from memoryd.recall.search import candidates
from memoryd.recall.search.query import ParsedQuery
from memoryd.recall.search.situations import SituationMatch
from memoryd.recall.search.turn_signals import TURN_BOOSTS, TurnScope, find_relative_terms, set_turn_boosts

KEYWORD_SIGNALS = ("words", "words_nearby", "words_in_sitting")
VECTOR_SIGNALS = (
    "meaning",
    "meaning_nearby",
    "meaning_in_sitting",
    "answers_question",
    "one_word_only",
    "cosine",
    "typical",
    "situation",
    "typical_in_situation",
    "session_in_situation",
)
BOOSTS = (
    "speaker",
    "date",
    "near_date",
    "tells_when",
    "first_person",
    "asks",
    "opens_sitting",
    "length",
    "memo",
    *TURN_BOOSTS,
)
SIGNALS = (*KEYWORD_SIGNALS, *VECTOR_SIGNALS, *BOOSTS)

_MAX_QUERY_TERMS = 32
_MAX_QUERY_WORDS = 12
_RELATIVE_WEIGHT = 0.7
_SITUATION_SEED_WEIGHT = 0.5
_DAY_SECONDS = 86400
_LONG_MESSAGE_TERMS = 30
_MAX_SESSION_POSITION = 40

# Relevance, unlike the score, is comparable across queries. It is a cosine with these adjustments.
_COVERAGE_BONUS = 0.2
_PERSONAL_BONUS = 0.1
_SHORT_REMARK_PENALTY = 0.2
_KEYWORD_TO_COSINE_FACTOR = 0.45
_COSINE_STANDARD_DEVIATION = 0.1
_TYPICAL_ITEM_COUNT = 500


@dataclass(frozen=True)
class ScoredCandidates:
    items: NDArray[Any]
    signals: FloatArray  # a row for each of SIGNALS, a column for each item
    embedded: NDArray[np.bool_]
    relevance: FloatArray
    cue_indexes: NDArray[np.intp]  # for each fact, the cue that matches better than its text, or NONE
    source_columns: NDArray[np.int32]  # for each memo, the column of its latest source message, or NONE
    previous_ids: NDArray[np.int64]  # for each message, the id of the one before it in its session, or 0


class _NeighborIndex:
    """The column of each candidate's neighboring messages.

    The index one past the last column means no neighbor.
    """

    def __init__(self, index: SpaceIndex, slots: IndexArray, items: NDArray[Any]) -> None:
        count = len(slots)
        self.column = np.full(len(index.items) + 1, count, np.int32)
        self.column[slots] = np.arange(count)
        previous = np.full(count + 1, count, np.intp)
        previous[:-1] = self.column[items["before"]]
        self._previous, self._second_previous = previous[:-1], previous[previous[:-1]]
        self._next = self.column[items["after"]].astype(np.intp)
        is_question = np.concatenate((items["cues"] & ItemFlag.QUESTION.value > 0, [False]))
        self._follows_question = is_question[self._previous].astype(np.float32)
        # A memo belongs to the session of its latest source, if it has one.
        session_slots: IndexArray = items["sitting"].astype(np.intp)
        has_source = items["source"] != NO_SLOT
        session_slots[has_source] = index.items["sitting"][items["source"][has_source]]
        np.copyto(session_slots, slots, where=session_slots == NO_SLOT)
        session_columns = np.empty(len(index.items), np.intp)
        session_columns[session_slots] = np.arange(count)
        self._session_column = session_columns[session_slots]

    def spread_to_neighbors(self, matches: FloatArray) -> FloatArray:
        """Return each query word's best score in a message or, with a decay factor, in its neighbors."""
        padded = np.concatenate([matches, np.zeros((len(matches), 1), np.float32)], axis=1)
        previous_scores = padded.take(self._previous, axis=1) * (0.6 + 0.4 * self._follows_question)
        other_scores = np.maximum(
            padded.take(self._second_previous, axis=1) * 0.7, padded.take(self._next, axis=1) * 0.6
        )
        result: FloatArray = np.maximum(np.maximum(matches, previous_scores), other_scores)
        return result

    def compute_session_maximum(self, scores: FloatArray) -> FloatArray:
        maxima = np.zeros(len(scores), np.float32)
        np.maximum.at(maxima, self._session_column, scores)
        return maxima[self._session_column]

    def get_preceding_question_scores(self, scores: FloatArray) -> FloatArray:
        return np.append(scores, np.float32(0))[self._previous] * self._follows_question


def score_candidates(
    index: SpaceIndex,
    parsed_query: ParsedQuery,
    query_vectors: QueryVectors | None,
    kinds: Collection[str],
    as_of: float | None,
    seed_count: int,
    scope: TurnScope | None = None,
) -> ScoredCandidates | None:
    """Select the candidates of `index` for `parsed_query` and compute their signals.

    Return None if there are none.
    """
    if not (searchable := candidates.get_searchable_items(index, kinds, as_of, parsed_query.time_filter)):
        return None
    relative_terms = find_relative_terms(index, parsed_query) if scope else set()
    parsed_query = replace(
        parsed_query, terms=dict.fromkeys(relative_terms, _RELATIVE_WEIGHT) | parsed_query.terms
    )
    terms = np.fromiter(parsed_query.terms, np.uint32)
    weights = index.postings.compute_idf(terms, len(index.items)) * np.fromiter(
        parsed_query.terms.values(), np.float32
    )
    top_term_indexes = candidates.find_top_indexes(weights, _MAX_QUERY_TERMS)
    matches = index.postings.match_terms(
        terms[top_term_indexes], weights[top_term_indexes], max(1, index.total_length / len(index.items))
    )
    vector_scorer = None
    if query_vectors and index.vectors.count:
        idf = dict(zip(parsed_query.terms, weights.tolist(), strict=True))
        vector_scorer = _QueryVectorScorer(
            parsed_query, query_vectors, idf, index, scope.situation if scope else None
        )
    probe = vector_scorer.seed_probe if vector_scorer else None
    subgroups = (
        candidates.split_for_turn(index, searchable, seed_count) if scope else [(searchable, seed_count)]
    )
    slots = candidates.select_candidates(index, searchable, subgroups, matches, probe, parsed_query.period)
    if scope:
        slots = candidates.add_sources(index, searchable, slots)
        if scope.excluded_turn_ids:
            slots = np.setdiff1d(slots, index.slots["turn"].get_slots(list(scope.excluded_turn_ids)))
    if not len(slots):
        return None
    items = index.items.take(slots)
    neighbors = _NeighborIndex(index, slots, items)
    signals = np.zeros((len(SIGNALS), len(slots)), np.float32)
    keyword_signals, vector_signals, boosts = signals[:3], signals[3:13], signals[13:]
    coverage = _score_keywords(keyword_signals, matches, weights[top_term_indexes], neighbors)
    cue_indexes = (
        vector_scorer.score_items(vector_signals, items, neighbors)
        if vector_scorer
        else np.full(len(slots), NO_SLOT)
    )
    cosine = signals[SIGNALS.index("cosine")]
    _compute_boosts(boosts[:9], index, items, parsed_query)
    if scope:
        mentions = np.zeros(len(slots) + 1, np.bool_)
        if relative_terms:
            is_relative_term = np.isin(terms[top_term_indexes], list(relative_terms))
            mentions[neighbors.column[matches.slot[is_relative_term[matches.term]]]] = True
        set_turn_boosts(boosts[9:], items, boosts[0], mentions[:-1], parsed_query, scope)
    embedded = (items["rows"] > 0) & bool(vector_scorer)
    # The relevance of an item without a vector is estimated from its keyword coverage.
    relevance = (
        np.where(embedded, cosine, _KEYWORD_TO_COSINE_FACTOR * np.sqrt(coverage)) + _COVERAGE_BONUS * coverage
    )
    adjustment = (
        _PERSONAL_BONUS * parsed_query.is_personal
        - _SHORT_REMARK_PENALTY * parsed_query.is_short_remark
        + _estimate_chance_maximum(_TYPICAL_ITEM_COUNT)
    )
    chance_maximum = np.where(
        items["kind"] == MESSAGE_KIND,
        _estimate_chance_maximum(searchable.message_count),
        _estimate_chance_maximum(len(searchable.slots) - searchable.message_count),
    )
    relevance += adjustment - chance_maximum
    source_columns = neighbors.column[items["source"]]
    source_columns[source_columns == len(slots)] = NO_SLOT
    previous_ids = index.items["id"][items["before"]] * (items["before"] != NO_SLOT)
    return ScoredCandidates(items, signals, embedded, relevance, cue_indexes, source_columns, previous_ids)


def _estimate_chance_maximum(item_count: int) -> float:
    """Return the expected maximum cosine of `item_count` unrelated items: sigma * sqrt(2 ln(n + 5))."""
    return _COSINE_STANDARD_DEVIATION * math.sqrt(2 * math.log(item_count + 5))


def _score_keywords(
    out: FloatArray, matches: TermMatches, weights: FloatArray, neighbors: _NeighborIndex
) -> FloatArray:
    """Write the keyword signals to `out`.

    Return the weighted fraction of query terms in each item or its neighbors.
    """
    by_term = np.zeros((len(weights), out.shape[1] + 1), np.float32)
    by_term[matches.term, neighbors.column[matches.slot]] = matches.score
    by_term = by_term[:, :-1]
    item_scores, neighbor_scores = by_term.sum(axis=0), neighbors.spread_to_neighbors(by_term).sum(axis=0)
    # Normalize by the geometric mean of the best and the full match, so that a weak best match scores low.
    full_match_score = float(weights.sum()) + 1e-9
    scale = (max(float(item_scores.max()), 1e-9) * full_match_score) ** 0.5
    out[0], out[1] = item_scores / scale, neighbor_scores / scale
    out[2] = neighbors.compute_session_maximum(out[0])
    coverage: FloatArray = neighbor_scores / full_match_score
    return coverage


class _QueryVectorScorer:
    """Scores items against the query's vector and the contextual vectors of its high-IDF words."""

    def __init__(
        self,
        parsed_query: ParsedQuery,
        query_vectors: QueryVectors,
        idf: dict[int, float],
        index: SpaceIndex,
        situation: SituationMatch | None,
    ) -> None:
        self._vectors, self._mean = index.vectors, index.vectors.mean
        weights = np.array(
            [max((idf.get(term, 0) for term in terms), default=0) for terms in parsed_query.terms_per_word],
            np.float32,
        )[: len(query_vectors.word_vectors)]
        top_word_indexes = candidates.find_top_indexes(weights, _MAX_QUERY_WORDS)
        top_word_indexes = top_word_indexes[weights[top_word_indexes] > 0]
        words, weights = (
            (query_vectors.word_vectors[top_word_indexes], weights[top_word_indexes])
            if len(top_word_indexes)
            else (query_vectors.text_vector[None], np.ones(1, np.float32))
        )
        self._weights = (weights / weights.sum()).astype(np.float32)
        # Centering removes the component that all messages of a space share.
        centred = normalize_rows(normalize_rows(np.vstack([self._weights @ words, words])) - self._mean / 2)
        self.blended_vector = (
            normalize_rows((query_vectors.text_vector - self._mean)[None])[0] + centred[0]
        ) / 2
        situation_probe = np.zeros_like(self.blended_vector)
        if situation:
            situation_probe = normalize_rows((situation.probe - self._mean)[None])[0] * np.float32(
                situation.weight
            )
        self._situation_cosine = situation.cosine if situation else 0
        self.seed_probe = self.blended_vector + situation_probe * np.float32(_SITUATION_SEED_WEIGHT)
        self._query_matrix = np.vstack(
            [query_vectors.text_vector, self._mean, self.blended_vector, situation_probe, centred[1:]]
        )

    def score_items(
        self, out: FloatArray, items: NDArray[Any], neighbors: _NeighborIndex
    ) -> NDArray[np.intp]:
        products = self._vectors.compute_dot_products(self._query_matrix, get_vector_rows(items))
        distance_from_mean = np.sqrt(np.maximum(1 - 2 * products[1] + self._mean @ self._mean, 1e-3))
        products[2:] = (products[2:] - (self._query_matrix[2:] @ self._mean)[:, None]) / distance_from_mean
        item_products = _reduce_chunk_maximum(products, items["rows"])
        cue_indexes = _blend_cues(item_products, products, items)
        similarity, word_similarity = item_products[2], np.maximum(item_products[4:], 0)
        out[0] = similarity
        out[1] = self._weights @ neighbors.spread_to_neighbors(word_similarity)
        out[2] = neighbors.compute_session_maximum(similarity)
        out[3] = neighbors.get_preceding_question_scores(similarity)
        # Penalize a match of only one word. The penalty is quadratic, then linear (earlier for fewer words),
        # so that a closer match never scores less.
        capped = np.minimum(word_similarity, 0.5 - 0.35 * (self._weights @ self._weights))
        out[4] = self._weights @ (capped * (2 * word_similarity - capped))
        out[5], out[6], out[7] = item_products[0], item_products[1], item_products[3]
        # A request for advice needs isolated preferences; other turns need the sessions about their topic.
        out[8], out[9] = out[6] * self._situation_cosine, out[2] * self._situation_cosine
        return cue_indexes


def _blend_cues(best: FloatArray, products: FloatArray, items: NDArray[Any]) -> NDArray[np.intp]:
    """Set `best` of each fact with cues halfway between its text's products and its best row's.

    A fact's first vector row is its text, and the others are its cues. Return `Candidates.cue_indexes`.
    """
    cue_indexes = np.full(len(items), NO_SLOT)
    counts = items["rows"]
    if len(facts := np.flatnonzero((items["kind"] == FACT) & (counts > 1))):
        starts = (counts.cumsum() - counts)[facts]
        for row in range(1, counts[facts].max()):
            is_best = products[0].take(starts + row, mode="clip") == best[0, facts]
            cue_indexes[facts[is_best & (row < counts[facts])]] = row - 1
        best[:, facts] = (best[:, facts] + products[:, starts]) / 2
    return cue_indexes


def _reduce_chunk_maximum(products: FloatArray, counts: NDArray[np.int32]) -> FloatArray:
    """Reduce `products` from one column per vector row to the maximum per item (0 without rows)."""
    if not products.size:
        return np.zeros((len(products), len(counts)), np.float32)
    starts = np.cumsum(counts) - counts
    maxima = products.take(starts, axis=1, mode="clip")
    if len(multi_chunk_items := np.flatnonzero(counts > 1)):
        columns = np.flatnonzero(np.repeat(counts > 1, counts))
        offsets: IndexArray = np.cumsum(counts[multi_chunk_items], dtype=np.intp) - counts[multi_chunk_items]
        maxima[:, multi_chunk_items] = np.maximum.reduceat(products[:, columns], offsets, axis=1)
    maxima[:, counts == 0] = 0
    return maxima


def _compute_boosts(
    out: FloatArray, index: SpaceIndex, items: NDArray[Any], parsed_query: ParsedQuery
) -> None:
    speaker, date, near_date, mentions_time, first_person, is_question, opens_session, length, memo = out
    is_memo = items["kind"] != MESSAGE_KIND
    for speaker_hash, terms in index.speaker_terms.items() if parsed_query.speaker_terms else ():
        if not parsed_query.speaker_terms.isdisjoint(terms):
            speaker[items["speaker"] == speaker_hash] = 1
    if parsed_query.role:
        speaker[items["role"] == ROLES.index(parsed_query.role)] = 1
    if period := parsed_query.period:
        said_at = items["said_at"]
        date[:] = (said_at >= period.start) & (said_at < period.end)
        # An event is usually mentioned shortly before it or in the following days.
        near_date[:] = (said_at >= period.start - 2 * _DAY_SECONDS) & (
            said_at < period.end + 7 * _DAY_SECONDS
        )
    if parsed_query.asks_when or period:
        mentions_time[:] = (items["cues"] & ItemFlag.MENTIONS_TIME.value) > 0
    first_person[:] = is_memo | ((items["cues"] & ItemFlag.FIRST_PERSON.value) > 0)
    is_question[:] = items["cues"] & ItemFlag.QUESTION.value
    # One NumPy call per statement: mypy takes up to a minute to resolve the overloads of nested calls.
    positions: FloatArray = items["position"].clip(max=_MAX_SESSION_POSITION).astype(np.float32)
    depth: FloatArray = np.log1p(positions)
    opens_session[:] = 1 - depth / math.log1p(_MAX_SESSION_POSITION)
    opens_session[is_memo] = 0
    term_counts: FloatArray = items["length"].clip(max=_LONG_MESSAGE_TERMS).astype(np.float32)
    length[:] = np.log1p(term_counts) / math.log1p(_LONG_MESSAGE_TERMS)
    memo[:] = is_memo
