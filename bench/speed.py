"""Recall latency of memoryd and other systems, with the same messages, queries and embedder in one run."""

import sys
from collections.abc import Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

from bench import corpus, served
from bench.peers import PEERS, SearchFunction
from bench.report import WARM_UP_COUNT, compute_median_and_p95, print_table, time_search
from memoryd.core.types import DEFAULT_SPACE

SIZES = (1000, 10_000, 100_000)
_BASELINE = "LanceDB hybrid"
_QUERIES_PER_ROUND = 30
_MAX_SECONDS_PER_SYSTEM = 12


def _build_peer_searches(
    chats: Sequence[corpus.Conversation], size: int, cache_directory: Path
) -> dict[str, SearchFunction]:
    embedder = corpus.load_real_embedder()
    texts = [message.content for message in corpus.build_long_chat(chats, size)]
    vectors = corpus.SplicedTextEmbedder(chats, size, cache_directory).embed(texts)
    searches = {}
    for name, build_search in PEERS.items():
        try:
            searches[name] = build_search(
                texts, vectors, embedder, served.get_cache_path(chats, size, cache_directory)
            )
        except ImportError as error:
            print(
                f"Leaving out {name}, which needs {error.name}: .venv/bin/pip install -e '.[dev,peers]'",
                file=sys.stderr,
            )
    return searches | {"Embedding the query alone": lambda query: [embedder.embed_query(query)]}


def _compare_latencies(
    chats: Sequence[corpus.Conversation], size: int, cache_directory: Path
) -> dict[str, tuple[float, float]]:
    with (
        served.create_long_chat_home(chats, size, cache_directory) as home,
        closing(served.BenchmarkDaemon(home)) as daemon,
        closing(corpus.open_memory(home)) as memory,
    ):
        searches: dict[str, SearchFunction] = {
            "memoryd": lambda query: memory.recall.search(DEFAULT_SPACE, query),
            "memoryd over HTTP": daemon.recall_hits,
            **_build_peer_searches(chats, size, cache_directory),
        }
        times: dict[str, list[float]] = {name: [] for name in searches}
        # Run the systems round-robin, so that load spikes affect all equally. A slow system stops early.
        for queries in batched(corpus.sample_queries(chats), _QUERIES_PER_ROUND):
            daemon.reset_connection()
            for name, search in searches.items():
                for query in queries:
                    if sum(times[name][WARM_UP_COUNT:]) < _MAX_SECONDS_PER_SYSTEM * 1000:
                        times[name].append(time_search(search, query))
    return {name: compute_median_and_p95(durations[WARM_UP_COUNT:]) for name, durations in times.items()}


def run_benchmark(chats: Sequence[corpus.Conversation], sizes: Sequence[int], cache_directory: Path) -> None:
    results = [_compare_latencies(chats, size, cache_directory) for size in sizes]
    rows = [
        [name, *(f"{result[name][0]:.1f} / {result[name][1]:.1f}" for result in results)]
        for name in results[0]
    ]
    if _BASELINE in results[0]:
        for name in ("memoryd", "memoryd over HTTP"):
            rows.append(
                [
                    f"{name} ÷ {_BASELINE}",
                    *(f"{result[name][0] / result[_BASELINE][0]:.2f}" for result in results),
                ]
            )
    print_table(["Median / p95, ms", *(f"{size:,} messages" for size in sizes)], rows)
