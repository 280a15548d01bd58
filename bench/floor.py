"""Benchmark of `relevance_floor`: unrelated queries that it filters out, and evidence that it loses."""

import tomllib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.corpus import Conversation, open_indexed_corpus
from bench.quality import build_heading, evaluate_search
from bench.report import print_table

UNRELATED_QUERIES = tomllib.loads(Path(__file__).with_name("unrelated.toml").read_text("utf-8"))


def run_benchmark(chats: Sequence[Conversation], cache_directory: Path) -> None:
    with open_indexed_corpus(chats, cache_directory) as recall:

        def measure_empty_result_rate(queries: Sequence[str]) -> str:
            results = [
                recall.search(chat.name, query, relevant_only=True) for chat in chats for query in queries
            ]
            return f"{np.mean([not hits for hits in results]):.0%}"

        rows = [[*evaluate_search(recall, chats, "No floor"), "", ""]]
        default_threshold = recall.relevance_threshold
        for recall.relevance_threshold in (
            default_threshold - 0.05,
            default_threshold,
            default_threshold + 0.05,
        ):
            title = f"Floor {recall.relevance_threshold:.2f}" + " (as set)" * (
                recall.relevance_threshold == default_threshold
            )
            rows.append(
                [
                    *evaluate_search(recall, chats, title, relevant_only=True),
                    *map(measure_empty_result_rate, UNRELATED_QUERIES.values()),
                ]
            )
    print_table(
        [*build_heading(chats), *(f"Nothing for {name.replace('_', '-')}" for name in UNRELATED_QUERIES)],
        rows,
    )
