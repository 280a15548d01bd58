"""Hybrid search over messages, facts, lore and summaries."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from memoryd.core import limits
from memoryd.core.config import MULTILINGUAL_MODEL, Settings
from memoryd.core.dates.ranges import Period
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.paths import HomePaths
from memoryd.core.text import sanitize_text
from memoryd.llm.embedders import Embedder, QueryVectors
from memoryd.recall.index.cache import IndexCache
from memoryd.recall.index.embedding import EmbeddingWorker, get_model_key
from memoryd.recall.index.space_index import KINDS, SpaceIndex, compute_crc32
from memoryd.recall.index.terms import Lexicon
from memoryd.recall.search import candidates, listing, signals, similar
from memoryd.recall.search.dates import PeriodParser
from memoryd.recall.search.hits import Hit, HitCollector
from memoryd.recall.search.query import MAX_HISTORY_TURNS, ParsedQuery, QueryParser
from memoryd.recall.search.rank import Ranking
from memoryd.recall.search.situations import SituationMatcher, get_situation_matcher
from memoryd.recall.search.turn_ranking import TURN_WEIGHTS
from memoryd.recall.search.turn_search import RankedTurn, TurnSelector
from memoryd.recall.search.turn_signals import TurnScope
from memoryd.store.database import Database
from memoryd.store.memos import visibility
from memoryd.store.search import queries as store

__all__ = ["KINDS", "Hit", "Recall"]

EMBEDDING_STEP_CHUNKS = 48  # chunks embedded in one step: a fraction of a second
DEFAULT_RELEVANCE_THRESHOLD = 0.38
_THRESHOLDS_BY_MODEL = {MULTILINGUAL_MODEL: 0.48}
_MAX_TIMESTAMP = 2.0**35
_SITUATIONS_TIMEOUT_SECONDS = 0.2


def _validate_query(query: str, k: int, kinds: Collection[str]) -> None:
    if len(query) > limits.QUERY_CHARS:
        raise TooLargeError(f"The query is over the limit of {limits.QUERY_CHARS:,} characters.")
    if not 1 <= k <= limits.RECALL_K:
        raise InvalidInputError(f"k must be from 1 to {limits.RECALL_K}.")
    if unknown_kinds := [kind for kind in kinds if kind not in KINDS]:
        raise InvalidInputError(f"The kind {unknown_kinds[0]!r} is not one of {', '.join(KINDS)}.")


class Recall:
    def __init__(
        self, db: Database, settings: Settings, home: HomePaths, embedder: Embedder | None = None
    ) -> None:
        self.lexicon = lexicon = Lexicon(settings.languages)
        self._db = db
        self._situations_lock = threading.Lock()
        self._zone, self.period_parser = settings.zone, PeriodParser(lexicon.codes)
        self._query_parser = QueryParser(lexicon, self.period_parser)
        self._embedding_worker = EmbeddingWorker(db, settings, embedder)
        self.indexes = IndexCache(db, home.index_directory, lexicon, settings.recall.cache_megabytes * 2**20)
        threshold = settings.embedding.relevance_floor
        self.relevance_threshold = (
            _THRESHOLDS_BY_MODEL.get(settings.embedding.model or "", DEFAULT_RELEVANCE_THRESHOLD)
            if threshold is None
            else threshold
        )
        self._change_count: tuple[Any, ...] = ()
        self._revisions: dict[str, int] | None = None

    def search(
        self,
        space: str,
        query: str,
        *,
        k: int = 10,
        kinds: Collection[str] | None = None,
        as_of: float | None = None,
        history: Sequence[str] = (),
        relevant_only: bool = False,
        period: Period | None = None,
        now: datetime | None = None,
    ) -> list[Hit]:
        """Return the best `k` hits for `query` from `space` and the spaces that it reads.

        `history` holds the turns before the query, oldest first. `relevant_only` omits hits below the
        relevance threshold, and `period` those said at other times. Dates in `query` are relative to `now`.
        """
        kinds = kinds or KINDS
        _validate_query(query, k, kinds)
        indexes = self._get_readable_indexes(sanitize_text(space))
        if as_of is not None and not now:
            now = datetime.fromtimestamp(min(max(as_of, 0), _MAX_TIMESTAMP), self._zone)
        elif now and not now.utcoffset():
            now = now.astimezone(self._zone)
        parsed_query = replace(self._parse_query(query, history, indexes, now), time_filter=period)
        if not parsed_query.query_words or (relevant_only and parsed_query.is_small_talk):
            return []
        seed_count = max(k, candidates.SEED_COUNT)
        candidate_sets = self._gather_candidates(
            indexes, parsed_query, self._embed_query(indexes, parsed_query), kinds, as_of, seed_count
        )
        if not candidate_sets:
            return []
        spaces, ranking = list(candidate_sets), Ranking(list(candidate_sets.values()))
        order = ranking.sort_positions(self.relevance_threshold if relevant_only else None)
        return HitCollector(self._db, ranking, spaces, kinds, as_of, period).collect_hits(order, k)

    def rank_turn(
        self,
        space: str,
        text: str,
        history: Sequence[str],
        excluded_turn_ids: Collection[int] = (),
        is_story: bool = False,
        *,
        extra_space: str | None = None,
        now: datetime | None = None,
    ) -> TurnSelector | None:
        """Rank the memories of `space` for the chat turn `text`.

        Return None for small talk or an empty space.
        """
        _validate_query(text, 1, KINDS)
        indexes = self._get_readable_indexes(sanitize_text(space), extra_space)
        parsed_query = self._parse_query(text, history, indexes, now)
        if not parsed_query.query_words or parsed_query.is_small_talk:
            return None
        vectors, situation = self._embed_query(indexes, parsed_query), None
        if vectors and (matcher := self.load_situations()):
            situation = matcher.match_turn(vectors.text_vector)
        scope = TurnScope(situation, excluded_turn_ids, is_story)
        if not (
            candidate_sets := self._gather_candidates(
                indexes, parsed_query, vectors, KINDS, None, candidates.SEED_COUNT, scope
            )
        ):
            return None
        ranking = Ranking(list(candidate_sets.values()), TURN_WEIGHTS)
        speaker_terms = frozenset[int]().union(*(index.name_terms for index in indexes))
        turn = RankedTurn(
            text, parsed_query, situation, ranking, list(candidate_sets), speaker_terms, is_story
        )
        return TurnSelector(
            self._db, turn, self.relevance_threshold, self.relevance_threshold - DEFAULT_RELEVANCE_THRESHOLD
        )

    def list_matches(self, space: str, topic: str, period: Period | None) -> listing.Listing:
        """List every statement of the user about `topic`, within `period` if there is one."""
        indexes = self._get_readable_indexes(sanitize_text(space))
        parsed_query = replace(self._parse_query(topic, (), indexes, None), time_filter=period)
        vectors, seed_count = self._embed_query(indexes, parsed_query), 3 * listing.MAX_LISTED_ITEMS
        candidate_sets = self._gather_candidates(
            indexes, parsed_query, vectors, ("message", "fact"), None, seed_count
        )
        if not candidate_sets:
            return listing.Listing()
        ranking = Ranking(list(candidate_sets.values()))
        return listing.list_matches(self._db, ranking, list(candidate_sets), self.relevance_threshold)

    def list_period(self, space: str, period: Period) -> listing.Listing:
        return listing.list_period(self._db, self._get_readable_indexes(sanitize_text(space)), period)

    def find_previous_turn_id(
        self, space: str, chat: str | None, now: float, excluded_ids: Collection[int]
    ) -> int | None:
        """Return the id of the last message in `space` up to `now`, preferring one in `chat`."""
        if not (version := store.get_space_version(self._db, sanitize_text(space))):
            return None
        chat_hash = compute_crc32(chat) if chat else None
        return listing.find_previous_turn_id(self._get_index(version), chat_hash, now, excluded_ids)

    def load_situations(self) -> SituationMatcher | None:
        """Return the situation matcher of the embedder in use.

        Return None if there is no embedder, or if another thread is embedding the examples.
        """
        if (embedder := self.embedder) and self._situations_lock.acquire(timeout=_SITUATIONS_TIMEOUT_SECONDS):
            try:
                with self._embedding_worker.handle_failure():
                    return get_situation_matcher(embedder)
            finally:
                self._situations_lock.release()
        return None

    def rank_candidates(self, space: str, query: str, kinds: Collection[str] = KINDS) -> Ranking | None:
        """Return every candidate for `query` with its signals, for benchmarks and weight fitting."""
        indexes = self._get_readable_indexes(space)
        parsed_query = self._parse_query(query, (), indexes, None)
        vectors = self._embed_query(indexes, parsed_query)
        candidate_sets = self._gather_candidates(
            indexes, parsed_query, vectors, kinds, None, candidates.SEED_COUNT
        )
        return Ranking(list(candidate_sets.values())) if candidate_sets else None

    def find_similar_facts(
        self, space: str, texts: Sequence[str], limit: int, fact_ids: Sequence[int] = ()
    ) -> list[list[tuple[int, float]]]:
        """Return the ids and cosines of the current facts in `space` closest to each of `texts`, best first.

        Without an embedder the score is the keyword overlap, from 0 to 1. Those of `texts` that belong to
        the stored facts `fact_ids` are not embedded again.
        """
        with self._db.read() as session:
            member_names = visibility.list_member_names(session, space)
        for name in member_names:
            while self._embedding_worker.embed_pending(EMBEDDING_STEP_CHUNKS, name, ["memo"]):
                pass
        if not texts or not (version := store.get_space_version(self._db, space)):
            return [[] for _ in texts]
        index = self._get_index(version)
        if embedder := self.embedder:
            with self._embedding_worker.handle_failure():
                return similar.find_by_vector(self._db, index, embedder, texts, limit, fact_ids)
        return similar.find_by_keywords(self._db, index, texts, limit)

    def index_pending(self, limit: int = EMBEDDING_STEP_CHUNKS, space: str | None = None) -> int:
        """Run one step of background indexing. Return the number of items embedded, which is 0 when idle."""
        self._refresh_changed_indexes()
        embedded_count = self._embedding_worker.embed_pending(limit, space)
        if embedded_count:
            self._refresh_changed_indexes()
        return embedded_count

    def count_unindexed(self, spaces: Collection[str] | None = None) -> int:
        """Count the items without a vector. The keyword index never lags, since each search updates it."""
        return self._embedding_worker.count_pending(spaces)

    @property
    def embedder(self) -> Embedder | None:
        """The embedder, or None if it is unavailable. Never waits for a download."""
        return self._embedding_worker.embedder

    def load_embedder(self) -> Embedder:
        """Load the embedder, downloading the model if necessary. Raise `UnavailableError` on failure."""
        return self._embedding_worker.load_or_download()

    def get_embedder_status(self) -> str:
        return self._embedding_worker.get_status()

    def drop_index(self, space: str) -> None:
        """Delete the index of `space` from memory and disk."""
        self.indexes.drop_index(space)

    def close(self) -> None:
        self._embedding_worker.closed = True
        self.indexes.close()

    def _get_index(self, version: store.SpaceVersion) -> SpaceIndex:
        embedder = self.embedder
        return self.indexes.get_current_index(version, get_model_key(embedder) if embedder else None)

    def _get_readable_indexes(self, space: str, extra_space: str | None = None) -> list[SpaceIndex]:
        space_version = store.get_space_version(self._db, space)
        other_versions = (
            store.get_space_version(self._db, name)
            for name in dict.fromkeys([*(space_version.reads if space_version else ()), extra_space])
            if name and name != space
        )
        return [self._get_index(version) for version in (space_version, *other_versions) if version]

    def _parse_query(
        self, query: str, history: Sequence[str], indexes: list[SpaceIndex], now: datetime | None
    ) -> ParsedQuery:
        speaker_terms = frozenset[int]().union(*(index.name_terms for index in indexes))
        newest_timestamp = max((index.newest_timestamp for index in indexes), default=0)
        return self._query_parser.parse_query(
            sanitize_text(query),
            [sanitize_text(turn) for turn in history[-MAX_HISTORY_TURNS:]],
            speaker_terms,
            now or datetime.now(self._zone),
            newest_timestamp,
        )

    def _embed_query(self, indexes: list[SpaceIndex], parsed_query: ParsedQuery) -> QueryVectors | None:
        if indexes and (embedder := self.embedder):
            with self._embedding_worker.handle_failure():
                return embedder.embed_words(parsed_query.query_words)
        return None

    def _gather_candidates(
        self,
        indexes: list[SpaceIndex],
        parsed_query: ParsedQuery,
        vectors: QueryVectors | None,
        kinds: Collection[str],
        as_of: float | None,
        seed_count: int,
        scope: TurnScope | None = None,
    ) -> dict[str, signals.ScoredCandidates]:
        """Return the scored candidates of each index that has any, by space."""
        embedder, candidate_sets = self.embedder, {}
        for index in indexes:
            with index.lock:
                usable_vectors = (
                    vectors if embedder and index.vectors.model == get_model_key(embedder)[0] else None
                )
                if scored := signals.score_candidates(
                    index, parsed_query, usable_vectors, kinds, as_of, seed_count, scope
                ):
                    candidate_sets[index.space] = scored
        return candidate_sets

    def _refresh_changed_indexes(self) -> None:
        """Update the indexes of changed spaces, so that searches do not have to."""
        with self._db.read() as session:
            if (count := store.get_change_token(session)) == self._change_count:
                return
            previous_revisions, current_revisions = self._revisions, store.get_space_revisions(session)
        for name, revision in current_revisions.items():
            has_changed = previous_revisions is not None and previous_revisions.get(name) != revision
            if has_changed and (version := store.get_space_version(self._db, name)):
                self.indexes.save_if_due(self._get_index(version))
        self._change_count, self._revisions = count, current_revisions
