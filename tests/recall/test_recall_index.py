"""Search indexes: comparison with reference implementations and rebuilds, persistence and the cache limit."""

import math
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from rank_bm25 import BM25Okapi

from memoryd.core.types import Message
from memoryd.recall.engine import Recall
from memoryd.recall.index import cache, postings
from memoryd.recall.index.postings import K1, B, InvertedIndex
from memoryd.recall.index.vectors import VectorRows, find_smallest_indexes, normalize_rows, quantize_vectors
from memoryd.recall.search import candidates
from memoryd.store.messages import messages
from memoryd.store.search import queries
from tests.helpers.database import get_database

START = datetime(2025, 1, 1, tzinfo=UTC)
WORDS = ["heron", "otter", "violin", "tulip", "comet", "harbour", "anvil", "quartz", "saffron", "glacier"]


@pytest.fixture
def eager_saves(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_CHANGES_TO_SAVE", 1)


def add_random_messages(memory, message_count, space="default"):
    rng = random.Random(message_count)
    texts = [f"{' '.join(rng.sample(WORDS, 3))} {n}" for n in range(message_count)]
    memory.ingestion.add_messages(space, "main", [Message("user", text) for text in texts])
    return texts


def embed_all(recall):
    while recall.index_pending():
        pass


def get_scores(recall, query="heron comet"):
    return {hit.id: hit.score for hit in recall.search("default", query, k=200)}


def test_keyword_scores_match_rank_bm25(monkeypatch):
    class LuceneIdf(BM25Okapi):
        def _calc_idf(self, document_counts):
            self.idf = {
                term: math.log(1 + (self.corpus_size - count + 0.5) / (count + 0.5))
                for term, count in document_counts.items()
            }

    monkeypatch.setattr(postings, "_MERGE_THRESHOLD", 500)
    rng = random.Random(0)
    documents = [[int(rng.paretovariate(0.7)) % 999 for _ in range(rng.randrange(30))] for _ in range(400)]
    index, oracle = InvertedIndex(), LuceneIdf(documents, k1=K1, b=B)
    for start in range(0, 400, 25):
        index.add_documents(start, documents[start : start + 25])
    for query in ([1], [2, 7, 30], [5, 123456]):
        terms = np.array(query, np.uint32)
        matches = index.match_terms(terms, index.compute_idf(terms, 400), oracle.avgdl)
        totals = np.bincount(matches.slot, matches.score, 400)
        assert totals == pytest.approx(oracle.get_scores(query), rel=1e-4)


def test_sign_bit_scan_matches_sqlite_vec():
    sqlite3, sqlite_vec = pytest.importorskip("pysqlite3"), pytest.importorskip("sqlite_vec")
    rng = np.random.default_rng(0)
    # Real embeddings vary along far fewer directions than they have dimensions.
    vectors = normalize_rows(
        rng.standard_normal((9010, 40), np.float32) @ rng.standard_normal((40, 384), np.float32)
    )
    query_vectors = vectors[:10]
    stored_vectors = quantize_vectors(vectors[10:])
    rows = VectorRows("model", 384)
    for row_indexes in np.array_split(np.arange(9000), 3):
        rows.append_rows(stored_vectors[row_indexes], row_indexes)
        rows.compute_sign_distances(query_vectors[0])
    oracle = sqlite3.connect(":memory:")
    oracle.enable_load_extension(True)
    sqlite_vec.load(oracle)
    oracle.execute("CREATE VIRTUAL TABLE t USING vec0(v int8[384] distance_metric=cosine)")
    oracle.executemany(
        "INSERT INTO t (rowid, v) VALUES (?, vec_int8(?))", enumerate(map(bytes, stored_vectors))
    )
    for query_vector in query_vectors:
        nearest_sql = "SELECT rowid, 1 - distance FROM t WHERE v MATCH vec_int8(?) AND k = 10"
        expected = dict(oracle.execute(nearest_sql, [quantize_vectors(query_vector[None]).tobytes()]))
        candidate_rows = find_smallest_indexes(rows.compute_sign_distances(query_vector), 480)
        cosines = dict(
            zip(
                candidate_rows.tolist(),
                rows.compute_dot_products(query_vector[None], candidate_rows)[0],
                strict=True,
            )
        )
        assert {row: cosines.get(row) for row in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_incrementally_updated_index_matches_rebuilt_index(memory, embedder, seed):
    def get_neighbor_links(recall):
        index = recall.indexes.get_current_index(
            queries.get_space_version(get_database(memory), "default"), None
        )
        ids = np.append(index.items["id"], 0)
        live_items = index.items[index.items["until"] > 0]
        return {
            item["id"]: (
                *ids[[item["before"], item["after"], item["sitting"]]],
                item["position"],
                item["digest"],
            )
            for item in live_items
        }

    rng, ids = random.Random(seed), []
    for step in range(40):
        minutes = step * 25 if rng.random() < 0.7 else rng.randrange(1000)
        message = Message(
            "user", f"{rng.choice(WORDS)} {step}", created_at=START + timedelta(minutes=minutes)
        )
        with get_database(memory).write("default") as tx:
            if len(ids) < 3 or (action := rng.random()) < 0.6:
                ids += messages.add_messages(tx, rng.choice("aab"), [message])
            elif action < 0.8:
                messages.edit_messages(tx, {rng.choice(ids): message})
            else:
                messages.retract_messages(tx, [ids.pop(rng.randrange(len(ids)))])
        rebuilt_recall = Recall(get_database(memory), memory.settings, memory.home, embedder)
        assert get_neighbor_links(memory.recall) == get_neighbor_links(rebuilt_recall)
        assert get_neighbor_links(rebuilt_recall).keys() == set(ids)


def test_large_space_is_searched_through_candidate_subset(memory, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_FULL_SCORING_ITEMS", 0)
    monkeypatch.setattr(candidates, "_MAX_EXACT_SEARCH_ITEMS", 0)
    add_random_messages(memory, 250)
    memory.ingestion.add_messages(
        "default", "other", [Message("user", "I adopted a beagle", created_at=START)]
    )
    memory.editor.add_fact("default", "The user owns a Skoda")
    embed_all(memory.recall)
    assert len(memory.recall.rank_candidates("default", "heron").items) < 250
    assert memory.recall.search("default", "my dog")[0].text == "I adopted a beagle"
    assert memory.recall.search("default", "my car")[0].kind == "fact"
    assert memory.recall.search("default", "what happened on 1 January 2025?")[0].text == "I adopted a beagle"


@pytest.mark.parametrize("is_mapped", [True, False])
def test_saved_index_loads_without_reading_old_rows(open_memory, eager_saves, monkeypatch, is_mapped):
    monkeypatch.setattr(cache, "_CAN_DELETE_MAPPED_FILES", is_mapped)
    first_memory = open_memory()
    add_random_messages(first_memory, 30)
    embed_all(first_memory.recall)
    get_scores(first_memory.recall)
    first_memory.recall.close()
    (new_id,) = first_memory.ingestion.add_messages("default", "main", [Message("user", "a heron at last")])
    loaded_turns, changed_turns = [], queries.stream_changed_turns
    monkeypatch.setattr(
        queries,
        "stream_changed_turns",
        lambda *arguments: (loaded_turns.extend(page) or page for page in changed_turns(*arguments)),
    )
    second_memory = open_memory()
    embed_all(second_memory.recall)
    saved_index_scores = get_scores(second_memory.recall)
    assert [turn.id for turn in loaded_turns] == [new_id]
    second_memory.recall.drop_index("default")
    assert saved_index_scores == pytest.approx(get_scores(second_memory.recall), abs=0.02)


def test_index_files_are_private_contain_no_text_and_are_deleted_on_drop(memory, eager_saves):
    memory.ingestion.add_messages("default", "main", [Message("user", "the saffron glacier", "Quentin")])
    embed_all(memory.recall)
    get_scores(memory.recall)
    memory.recall.close()
    (path,) = memory.home.index_directory.iterdir()
    assert path.stat().st_mode & 0o077 == 0
    assert not any(word in path.read_bytes().lower() for word in (b"saffron", b"quentin"))
    memory.recall.drop_index("default")
    assert not list(memory.home.index_directory.iterdir())


def test_index_built_before_erasure_is_not_saved(open_memory, eager_saves):
    daemon_memory, cli_memory = open_memory(), open_memory()
    add_random_messages(daemon_memory, 5)
    get_scores(daemon_memory.recall)
    with get_database(cli_memory).write("default") as tx:
        tx.invalidate_indexes()
    cli_memory.recall.drop_index("default")
    daemon_memory.recall.close()
    assert not list(daemon_memory.home.index_directory.glob("*"))


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: b"", lambda data: data[:-40], lambda data: data[-900:]]
)
def test_corrupt_index_file_is_rebuilt(open_memory, eager_saves, corrupt_bytes):
    first_memory = open_memory()
    add_random_messages(first_memory, 10)
    embed_all(first_memory.recall)
    expected = get_scores(first_memory.recall)
    first_memory.recall.close()
    (path,) = first_memory.home.index_directory.iterdir()
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert get_scores(open_memory().recall) == pytest.approx(expected, abs=0.02)


def test_index_cache_respects_size_limit(open_memory):
    memory = open_memory(recall={"cache_megabytes": 1})
    for space in [*range(60), 0]:
        (text,) = add_random_messages(memory, 1, str(space))
        assert [hit.space for hit in memory.recall.search(str(space), text)] == [str(space)]
        assert memory.recall.indexes.nbytes <= 2**20
    assert memory.recall.indexes.nbytes > 2**19
