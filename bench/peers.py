"""Other search systems for comparison. Each uses memoryd's embedder and returns ten results."""

import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from memoryd.llm.embedders import Embedder, FloatArray
from memoryd.recall.search.rank import RRF_K

SearchFunction = Callable[[str], Sequence[object]]


def build_lancedb_search(
    texts: list[str], vectors: FloatArray, embedder: Embedder, directory: Path
) -> SearchFunction:
    """Build LanceDB hybrid search with its default RRF, over an IVF_HNSW_SQ index cached in `directory`."""
    import lancedb
    import pyarrow
    from lancedb.index import FTS, HnswSq

    db, marker_path = lancedb.connect(directory / "lancedb"), directory / "lancedb.built"
    if not marker_path.exists():
        column = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), embedder.width)
        new_table = db.create_table(
            "chat", pyarrow.table({"text": texts, "vector": column}), mode="overwrite"
        )
        new_table.create_index("vector", config=HnswSq(distance_type="cosine"))
        new_table.create_index("text", config=FTS())
        marker_path.touch()
    chat_table = db.open_table("chat")

    def search_texts(query: str) -> Sequence[object]:
        hybrid = chat_table.search(query_type="hybrid").vector(embedder.embed_query(query)).text(query)
        return hybrid.distance_type("cosine").limit(10).to_arrow()["text"].to_pylist()

    return search_texts


def build_mem0_search(
    texts: list[str], vectors: FloatArray, embedder: Embedder, directory: Path
) -> SearchFunction:
    """Build mem0 search as installed by default: local Qdrant, without spaCy and BM25. No LLM is called."""
    os.environ.update(MEM0_TELEMETRY="false", MEM0_DIR=str(directory / "mem0"))
    from mem0 import Memory

    placeholder_provider = {"provider": "openai", "config": {"api_key": "unused"}}
    store = {"provider": "qdrant", "config": {"path": ":memory:", "embedding_model_dims": embedder.width}}
    memory = Memory.from_config(
        {"llm": placeholder_provider, "embedder": placeholder_provider, "vector_store": store}
    )
    memory.embedding_model = SimpleNamespace(embed=lambda text, *_: embedder.embed_query(text).tolist())
    payloads = [{"data": text, "user_id": "user"} for text in texts]
    memory.vector_store.insert(vectors.tolist(), payloads, [str(uuid.uuid4()) for _ in texts])
    return lambda query: memory.search(query, top_k=10, threshold=0, filters={"user_id": "user"})["results"]


def build_bm25_sqlite_vec_search(
    texts: list[str], vectors: FloatArray, embedder: Embedder, directory: Path
) -> SearchFunction:
    """Build a search that fuses rank-bm25 and sqlite-vec results with RRF."""
    import pysqlite3
    import sqlite_vec
    from rank_bm25 import BM25Okapi

    def tokenize_text(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    bm25, db = BM25Okapi([tokenize_text(text) for text in texts]), pysqlite3.connect(":memory:")
    db.enable_load_extension(True)
    sqlite_vec.load(db)
    db.execute(f"CREATE VIRTUAL TABLE chat USING vec0(vector float[{embedder.width}])")
    db.executemany("INSERT INTO chat (rowid, vector) VALUES (?, ?)", enumerate(map(bytes, vectors)))

    def search_texts(query: str) -> Sequence[object]:
        nearest_sql = "SELECT rowid FROM chat WHERE vector MATCH ? AND k = 50 ORDER BY distance"
        vector_ranking = [row for (row,) in db.execute(nearest_sql, [bytes(embedder.embed_query(query))])]
        fused_scores: Counter[int] = Counter()
        for ranking in (vector_ranking, np.argsort(-bm25.get_scores(tokenize_text(query)))[:50].tolist()):
            fused_scores.update({row: 1 / (RRF_K + rank) for rank, row in enumerate(ranking, 1)})
        return [texts[row] for row, _ in fused_scores.most_common(10)]

    return search_texts


PEERS = {
    "LanceDB hybrid": build_lancedb_search,
    "mem0": build_mem0_search,
    "rank-bm25 + sqlite-vec": build_bm25_sqlite_vec_search,
}
