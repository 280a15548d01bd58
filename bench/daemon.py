"""Benchmark of a daemon with a long chat: start-up, memory, idle CPU, and recall during background jobs.

Linux only.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path

from bench import corpus, served
from bench.report import (
    compute_median_and_p95,
    measure_latency,
    print_table,
    read_peak_megabytes,
    time_search,
)

_IDLE_SECONDS = 20
_BACKFILL_MESSAGE_COUNT = 1500
_PAUSE_SECONDS = 0.05  # between recalls, so that background jobs can run


def _read_cpu_seconds(daemon: served.BenchmarkDaemon) -> float:
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _measure_idle_cpu_fraction(daemon: served.BenchmarkDaemon) -> float:
    initial_cpu_seconds = _read_cpu_seconds(daemon)
    time.sleep(_IDLE_SECONDS)
    daemon.reset_connection()
    return (_read_cpu_seconds(daemon) - initial_cpu_seconds) / _IDLE_SECONDS


def _run_query_command(daemon: served.BenchmarkDaemon, query: str) -> bytes:
    return subprocess.check_output([*served.MEMORYD_COMMAND, "query", query], env=daemon.environment)


def _add_and_find(daemon: served.BenchmarkDaemon, text: str) -> bool:
    daemon.call_api("/v1/messages", {"messages": [{"role": "user", "content": text}]})
    return any(text in hit["text"] for hit in daemon.recall_hits(text))


def _run_backfill(daemon: served.BenchmarkDaemon, texts: Sequence[str]) -> None:
    connection = daemon.open_connection()
    daemon.call_api(
        "/v1/messages", {"messages": [{"role": "user", "content": text} for text in texts]}, connection
    )
    while daemon.call_api("/v1/status", None, connection)["unindexed"]:
        time.sleep(0.5)


def _measure_p95_during(
    daemon: served.BenchmarkDaemon, queries: Sequence[str], action: Callable[[], object]
) -> str:
    times, query_cycle = [], cycle(queries)
    daemon.reset_connection()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        while not (times and future.done()):
            times.append(time_search(daemon.recall_hits, next(query_cycle)))
            time.sleep(_PAUSE_SECONDS)
        future.result()
    return f"{compute_median_and_p95(times)[1]:.1f} ms, of {len(times)} recalls"


def _measure_throughput(action: Callable[[], object]) -> str:
    start_time = time.perf_counter()
    action()
    return f"{_BACKFILL_MESSAGE_COUNT / (time.perf_counter() - start_time):.0f} messages/s"


def run_benchmark(chats: Sequence[corpus.Conversation], size: int, cache_directory: Path) -> None:
    queries, embedder = corpus.sample_queries(chats), corpus.load_real_embedder()
    texts = [
        message.content
        for message in corpus.build_long_chat(chats, size + 2 * _BACKFILL_MESSAGE_COUNT)[size:]
    ]
    first_batch, second_batch = texts[:_BACKFILL_MESSAGE_COUNT], texts[_BACKFILL_MESSAGE_COUNT:]
    results = {"Bare embedder": _measure_throughput(lambda: embedder.embed(first_batch))}
    with (
        served.create_long_chat_home(chats, size, cache_directory) as home,
        closing(served.BenchmarkDaemon(home)) as daemon,
    ):
        results["First recall after a start"] = f"{time_search(daemon.recall_hits, queries[0]):.0f} ms"
        results["Idle recall, median / p95"] = "{:.1f} / {:.1f} ms".format(
            *measure_latency(daemon.recall_hits, queries)
        )
        command_times = [
            time_search(lambda query: _run_query_command(daemon, query), query) for query in queries[:7]
        ]
        results["`memoryd query`, whole process"] = f"{statistics.median(command_times):.0f} ms"
        results["Idle CPU"] = f"{_measure_idle_cpu_fraction(daemon):.2%}"
        add_and_find_ms = time_search(
            lambda text: _add_and_find(daemon, text), "My axolotl is called Quillon"
        )
        results["Storing a message and finding it"] = f"{add_and_find_ms:.0f} ms"
        results["Indexing"] = _measure_throughput(lambda: _run_backfill(daemon, first_batch))
        results["p95 during a backfill"] = _measure_p95_during(
            daemon, queries, lambda: _run_backfill(daemon, second_batch)
        )
        results["p95 during extraction and consolidation"] = _measure_p95_during(
            daemon, queries, lambda: daemon.call_api("/v1/compact", {}, daemon.open_connection())
        )
        results["Peak memory"] = f"{read_peak_megabytes(daemon.process.pid)} MB"
    print_table([f"The daemon with {size:,} messages", ""], results.items())
