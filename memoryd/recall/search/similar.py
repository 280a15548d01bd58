"""Search for the stored facts similar to a text, used by extraction and consolidation.

Only the text of a fact is compared: unrelated facts can have the same cues.
"""

from collections.abc import Sequence

import numpy as np

from memoryd.core.types import MemoKind
from memoryd.llm.embedders import Embedder
from memoryd.recall.index.embedding import get_model_key, split_into_chunks
from memoryd.recall.index.space_index import NO_SLOT, SpaceIndex, compute_crc32, get_searchable_text
from memoryd.recall.index.vectors import FloatArray, IndexArray, normalize_rows
from memoryd.recall.search import candidates
from memoryd.store.database import Database
from memoryd.store.search import queries as store

ScoredFactIds = list[tuple[int, float]]

_MAX_CHUNKS = 4


def _get_searchable_facts(index: SpaceIndex) -> candidates.SearchableItems | None:
    return candidates.get_searchable_items(index, [MemoKind.FACT])


def _rank_fact_ids(index: SpaceIndex, slots: IndexArray, scores: FloatArray, limit: int) -> ScoredFactIds:
    order = np.argsort(-scores, kind="stable")
    score_by_id: dict[int, float] = {}
    for fact_id, score in zip(index.items["id"][slots[order]].tolist(), scores[order].tolist(), strict=True):
        score_by_id.setdefault(fact_id, min(score, 1.0))
    return list(score_by_id.items())[:limit]


def _get_stored_vectors(db: Database, index: SpaceIndex, fact_ids: Sequence[int]) -> dict[str, FloatArray]:
    """Map the text of each of `fact_ids` to its indexed vector, so that it is not embedded again."""
    with db.read() as session:
        facts = store.fetch_memo_rows(session, list(fact_ids))
    with index.lock:
        slots = index.slots["memo"].get_slots([fact.id for fact in facts])
        return {
            fact.text: normalize_rows(index.vectors.get_rows(index.items["first_row"][[slot]]))[0]
            for fact, slot in zip(facts, slots.tolist(), strict=True)
            if slot != NO_SLOT
            and index.items["rows"][slot] == 1 + len(fact.data.get("cues", ()))
            and index.items["digest"][slot] == compute_crc32(get_searchable_text(fact))
        }


def find_by_vector(
    db: Database,
    index: SpaceIndex,
    embedder: Embedder,
    texts: Sequence[str],
    limit: int,
    fact_ids: Sequence[int],
) -> list[ScoredFactIds]:
    """Return up to `limit` facts for each of `texts` by cosine. `fact_ids` are stored facts among `texts`."""
    with index.lock:
        if (
            not _get_searchable_facts(index)
            or index.vectors.model != get_model_key(embedder)[0]
            or not index.vectors.count
        ):
            return [[] for _ in texts]
    stored_vectors = _get_stored_vectors(db, index, fact_ids)
    results: list[ScoredFactIds] = []
    for text in texts:
        if (vector := stored_vectors.get(text)) is None:
            vector = normalize_rows(
                embedder.embed(split_into_chunks(text)[:_MAX_CHUNKS]).sum(axis=0, keepdims=True)
            )[0]
        with index.lock:
            if not (facts := _get_searchable_facts(index)):
                results.append([])
                continue
            slots, cosines = candidates.VectorScan(index, vector).find_nearest(
                facts, max(limit, candidates.SEED_COUNT), first_rows_only=True
            )
            results.append(_rank_fact_ids(index, slots, cosines, limit))
    return results


def _compute_dice(terms: Sequence[int], other_terms: Sequence[int]) -> float:
    return 2 * len(set(terms) & set(other_terms)) / (len(terms) + len(other_terms))


def find_by_keywords(
    db: Database, index: SpaceIndex, texts: Sequence[str], limit: int
) -> list[ScoredFactIds]:
    """Return up to `limit` facts for each of `texts`, by Dice's coefficient of their terms.

    The coefficient is 1 only for identical terms.
    """
    results: list[ScoredFactIds] = []
    for text in texts:
        terms = index.lexicon.extract_terms(text)
        unique_terms = np.unique(np.array(terms, np.uint32))
        with index.lock:
            if not (facts := _get_searchable_facts(index)):
                results.append([])
                continue
            matching_slots = index.postings.match_terms(
                unique_terms, np.ones(len(unique_terms), np.float32), 1
            ).slot
            slots, shared_counts = np.unique(matching_slots[facts.mask[matching_slots]], return_counts=True)
            overlap = (2 * shared_counts / (index.items["length"][slots] + float(len(terms)))).astype(
                np.float32
            )
            top_indexes = candidates.find_top_indexes(overlap, max(limit, candidates.SEED_COUNT))
            fact_ids = index.items["id"][slots[top_indexes]].tolist()
        # The postings include the terms of cues, so the candidates are scored again by their text.
        with db.read() as session:
            fact_rows = store.fetch_memo_rows(session, fact_ids)
        scores = [(row.id, _compute_dice(terms, index.lexicon.extract_terms(row.text))) for row in fact_rows]
        results.append(sorted((pair for pair in scores if pair[1]), key=lambda pair: -pair[1])[:limit])
    return results
