"""Helpers that time searches and print result tables."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

WARM_UP_COUNT = 10


def time_search(search: Callable[[str], object], query: str) -> float:
    """Return the duration of `search(query)` in milliseconds. Exit if it returns no results."""
    start_time = time.perf_counter()
    if not search(query):
        raise SystemExit(f"A search found nothing for {query!r}.")
    return (time.perf_counter() - start_time) * 1000


def compute_median_and_p95(times: Sequence[float]) -> tuple[float, float]:
    median, p95 = np.percentile(times, [50, 95])
    return median, p95


def measure_latency(search: Callable[[str], object], queries: Sequence[str]) -> tuple[float, float]:
    return compute_median_and_p95([time_search(search, query) for query in queries][WARM_UP_COUNT:])


def read_peak_megabytes(pid: int) -> int:
    """Return the peak resident memory of process `pid`, including mapped files. Linux only."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `heading` and `rows` as a Markdown table."""
    for cells in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)
