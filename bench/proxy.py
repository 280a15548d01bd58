"""Latency that the proxy adds to the first token.

python -m bench.proxy [--size MESSAGES] [--data DIRECTORY]

A real daemon serves one long chat, with an upstream that responds immediately. Each request resends the chat
history, and is also sent directly to the upstream for comparison.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import httpx
from platformdirs import user_cache_path

from bench import corpus, served
from bench.report import WARM_UP_COUNT, compute_median_and_p95, print_table
from memoryd.core.paths import HomePaths
from memoryd.core.text import MEMORY_TAG
from tests.helpers.processes import Daemon
from tests.helpers.scripted_llm import ScriptedLlm

SYSTEM_MESSAGE = {"role": "system", "content": "You are a friend who remembers what you have been told."}
WINDOW_TOKENS = 16384
PAUSE_SECONDS = 0.2
HISTORY_LENGTHS = (0, 20, 200)


def measure_first_token_ms(client: httpx.Client, url: str, messages: list[dict[str, str]]) -> float:
    body = {"model": "scripted", "messages": messages, "stream": True}
    request = client.build_request("POST", f"{url}/chat/completions", json=body)
    start_time = time.perf_counter()
    lines = client.send(request, stream=True).raise_for_status().iter_lines()
    next(line for line in lines if '"content": "' in line)
    elapsed_ms = (time.perf_counter() - start_time) * 1000
    list(lines)
    return elapsed_ms


def measure_overhead(
    daemon: Daemon, llm: ScriptedLlm, history: list[dict[str, str]], queries: list[str]
) -> list[Any]:
    overheads_ms, injected_count, chat = [], 0, list(history)
    for index, query in enumerate(queries):
        chat.append({"role": "user", "content": query})
        messages = [SYSTEM_MESSAGE, *chat[-len(history) - 1 :]]
        reply = f"This is reply {len(history)}.{index}."
        llm.queue_replies(reply, reply)
        direct_ms = measure_first_token_ms(daemon.http, llm.url, messages)
        overheads_ms.append(measure_first_token_ms(daemon.http, "/spaces/default/v1", messages) - direct_ms)
        injected_count += MEMORY_TAG in llm.requests.pop().user
        chat.append({"role": "assistant", "content": reply})
        time.sleep(PAUSE_SECONDS)
    return [
        len(history),
        *(f"{ms:.1f}" for ms in compute_median_and_p95(overheads_ms[WARM_UP_COUNT:])),
        f"{injected_count}/{len(queries)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=100_000, help="messages in the space")
    parser.add_argument("--data", type=Path, help="a directory of labelled conversations")
    parser.add_argument("--cache", type=Path, default=user_cache_path("memoryd-bench"))
    parser.add_argument("--requests", type=int, default=100, help="for each length of history")
    args = parser.parse_args()
    chats = corpus.load_conversations(args.data) if args.data else corpus.build_fallback_corpus()
    queries = corpus.sample_queries(chats, args.requests * len(HISTORY_LENGTHS))
    for name in [name for name in os.environ if name.startswith("MEMORYD_")]:
        del os.environ[name]  # they could point the daemon at a real database or LLM
    rows = []
    with served.create_long_chat_home(chats, args.size, args.cache) as home_directory, ScriptedLlm() as llm:
        settings = {"PROXY__BASE_URL": llm.url, "PROXY__CONTEXT_TOKENS": WINDOW_TOKENS}
        with Daemon(HomePaths.from_directory(home_directory), LEARN__IDLE_SECONDS=60, **settings) as daemon:
            for index, length in enumerate(HISTORY_LENGTHS):
                history = [
                    {"role": m.role, "content": m.content} for m in corpus.build_long_chat(chats, length)
                ]
                rows.append(
                    [
                        args.size,
                        *measure_overhead(daemon, llm, history, queries[index :: len(HISTORY_LENGTHS)]),
                    ]
                )
            counters = daemon.get("/v1/status")["counters"]
    print_table(
        ["Messages stored", "Messages resent", "Added, median ms", "p95 ms", "With recalled memory"], rows
    )
    print(counters)


if __name__ == "__main__":
    main()
