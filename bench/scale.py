"""Recall latency and memory use with up to a million messages in a space, and up to a thousand spaces."""

import os
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench import corpus
from bench.report import measure_latency, print_table, read_peak_megabytes
from memoryd.llm.embedders import Embedder, FloatArray

SHAPES = ((1, 10_000), (1, 100_000), (1, 1_000_000), (100, 300), (1000, 300))
_NOISE_LENGTH = 1 << 20


class RandomEmbedder(Embedder):
    """Returns random vectors under a real embedder's name. Search cost is the same, and embedding is fast."""

    def __init__(self, real_embedder: Embedder) -> None:
        self.name, self.width = real_embedder.name, real_embedder.width
        self._noise = np.random.default_rng(0).standard_normal(
            _NOISE_LENGTH + real_embedder.width, np.float32
        )

    def embed(self, texts: Sequence[str]) -> FloatArray:
        starts = [zlib.crc32(text.encode()) % _NOISE_LENGTH for text in texts]
        return np.array([self._noise[start : start + self.width] for start in starts]) / self.width**0.5


def populate_home(
    home: Path, chats: Sequence[corpus.Conversation], space_count: int, messages_per_space: int
) -> None:
    with closing(corpus.open_memory(home, RandomEmbedder(corpus.load_real_embedder()))) as memory:
        messages = corpus.build_long_chat(chats, space_count * messages_per_space)
        for space in range(space_count):
            corpus.add_messages(
                memory, str(space), messages[space * messages_per_space : (space + 1) * messages_per_space]
            )
        corpus.embed_all(memory)


def measure_recall(home: Path, queries: list[str], space_count: int) -> list[str]:
    recall = corpus.open_memory(home).recall
    recall.load_embedder()
    start_time, cache_sizes = time.perf_counter(), []
    for space in range(space_count):
        recall.search(str(space), queries[0])
        cache_sizes.append(recall.indexes.nbytes)
    first_recall_seconds = (time.perf_counter() - start_time) / space_count
    median, p95 = measure_latency(lambda query: recall.search(str(space_count - 1), query), queries)
    peak_mb = read_peak_megabytes(os.getpid())
    return [
        f"{first_recall_seconds * 1000:.0f}",
        f"{median:.1f}",
        f"{p95:.1f}",
        f"{max(cache_sizes) / 2**20:.0f}",
        f"{peak_mb:.0f}",
    ]


def run_benchmark(chats: Sequence[corpus.Conversation], shapes: Sequence[tuple[int, int]] = SHAPES) -> None:
    rows = []
    for space_count, messages_per_space in shapes:
        # Each step runs in a new process, so that peak memory reflects the search only.
        with (
            TemporaryDirectory() as directory,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            home = Path(directory)
            pool.submit(populate_home, home, chats, space_count, messages_per_space).result()
            results = pool.submit(measure_recall, home, corpus.sample_queries(chats), space_count).result()
        rows.append([f"{space_count:,} × {messages_per_space:,}", *results])
    print_table(
        ["Spaces × messages", "First recall, ms", "Median, ms", "p95, ms", "Indexes, MB", "Peak, MB"], rows
    )
