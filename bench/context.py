"""Benchmarks of lore activation and prompt assembly.

python -m bench.context activation           5,000 entries against two messages
python -m bench.context assembly HOME        one assembly against one recall, on an existing store
python -m bench.context prefix CHAT.json     how much of each prompt repeats the previous one
"""

import argparse
import json
import random
import statistics
import string
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import corpus
from bench.database import get_database
from bench.report import print_table
from memoryd.context.activation import Lorebook
from memoryd.context.assembler import AssembledPrompt, PromptRequest
from memoryd.context.tokens import count_tokens
from memoryd.core.audience import Viewpoint
from memoryd.core.config import LoreSettings
from memoryd.core.types import Message
from memoryd.daemon.logging import set_up_logging
from memoryd.store.search.prompt import resolve_default_chat, stream_newest_messages
from memoryd.store.tables import Memo

SYSTEM_MESSAGE = {"role": "system", "content": "You are a friend who remembers what you have been told."}


def measure_ms(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    return (time.perf_counter() - start_time) * 1000


def format_median_and_p95(times: Sequence[float]) -> list[str]:
    return [f"{statistics.median(times):.2f}", f"{statistics.quantiles(times, n=20)[-1]:.2f}"]


def benchmark_activation(entry_count: int = 5000) -> None:
    """Time lore activation over `entry_count` entries with three keys each.

    A tenth of the entries mention another entry, and a tenth have secondary keys.
    """
    rng = random.Random(1)

    def generate_words(count: int) -> list[str]:
        return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))) for _ in range(count)]

    filler, keys = generate_words(2000), [generate_words(3) for _ in range(entry_count)]

    def generate_text(word_count: int, mention_count: int) -> str:
        return " ".join(
            [*rng.choices(filler, k=word_count), *(rng.choice(keys)[1] for _ in range(mention_count))]
        )

    def build_entry(number: int, regex_entry_count: int) -> Memo:
        data = {
            "keys": [f"/{keys[number][0]}s?/i", *keys[number][1:]]
            if number < regex_entry_count
            else keys[number]
        }
        if number % 10 == 1:
            data["secondary_keys"] = rng.choices(filler, k=2)
        body = generate_text(40, mention_count=number % 10 == 0)
        return Memo(id=number, space="", kind="lore", origin="user", said_at=0, text=body, data=data)

    rows = []
    for regex_entry_count in (0, 50, 500):
        memos = [build_entry(number, regex_entry_count) for number in range(entry_count)]
        start_time = time.perf_counter()
        book = Lorebook(memos, LoreSettings(), Viewpoint(""), "Assistant", "User")
        load_ms = (time.perf_counter() - start_time) * 1000
        chats = [[generate_text(150, 3), generate_text(50, 2)] for _ in range(300)]
        times = [measure_ms(partial(book.activate_entries, chat, 2048)) for chat in chats]
        mean_activated = statistics.mean(len(book.activate_entries(chat, 2048)) for chat in chats)
        rows.append(
            [
                entry_count,
                regex_entry_count,
                f"{mean_activated:.1f}",
                *format_median_and_p95(times),
                f"{load_ms:.0f}",
            ]
        )
    print_table(["Entries", "With a regex key", "Fired", "Median ms", "p95 ms", "Loading the book, ms"], rows)


def benchmark_assembly(home: Path, space: str, budget: int) -> None:
    """Time prompt assembly against one recall. Queries are old messages of `space`, so each has results."""
    memory = corpus.open_memory(home)
    memory.recall.load_embedder()
    with get_database(memory).read() as session:
        newest_messages = list(
            stream_newest_messages(session, space, resolve_default_chat(session, space), 5000)
        )
    if len(newest_messages) < 1000:
        raise SystemExit(f"The space {space!r} needs a chat of at least 1,000 messages.")
    history = [{"role": message.role, "content": message.text} for message in reversed(newest_messages[:500])]
    queries = [
        " ".join(m.text.split()[:15]) + "?" for m in random.Random(1).sample(newest_messages[500:], 200)
    ]

    def assemble_prompt(previous_messages: list[dict[str, str]], query: str) -> AssembledPrompt:
        messages = [SYSTEM_MESSAGE, *previous_messages, {"role": "user", "content": query}]
        return memory.context.assemble_prompt(PromptRequest(space, messages, budget, stored_chat=True))

    variants = {
        "One recall, k = 10": partial(memory.recall.search, space),
        "Assembly, 500 messages sent": partial(assemble_prompt, history),
        "Assembly, window from the store": partial(assemble_prompt, []),
    }
    times: dict[str, list[float]] = {name: [] for name in variants}
    for query in queries:
        for index, (name, variant) in enumerate(variants.items()):
            # In a live chat the space changes between any two prompts.
            with get_database(memory).write(space):
                pass
            # Give each variant a different query, so that none benefits from another's cached embedding.
            times[name].append(measure_ms(partial(variant, f"{query} {'abc'[index] * 3}")))
    recall_median = statistics.median(next(iter(times.values())))
    rows = [
        [name, *format_median_and_p95(durations[5:]), f"{statistics.median(durations) / recall_median:.2f}"]
        for name, durations in times.items()
    ]
    print_table(["", "Median ms", "p95 ms", "Recalls"], rows)
    memory.close()


def flatten_prompt(prompt: AssembledPrompt) -> str:
    return "".join(f"<{message['role']}>{message['content']}\n" for message in prompt.messages)


def benchmark_prefix(path: Path, budgets: Sequence[int], turns: int) -> None:
    """Replay the chat at `path` and report how much of each prompt is a prefix of the previous one.

    Each exchange is stored, and the space is compacted every 50 turns.
    """
    raw_messages = json.loads(path.read_text("utf-8"))["messages"]
    chat = [
        Message(
            ("user", "assistant")[n % 2], m["content"], created_at=datetime.fromisoformat(m["created_at"])
        )
        for n, m in enumerate(raw_messages[: 2 * turns])
    ]
    request_messages = [{"role": message.role, "content": message.content} for message in chat]
    totals = {budget: dict.fromkeys(("shared", "tokens", "injected", "same"), 0) for budget in budgets}
    previous = dict.fromkeys(budgets, "")
    with TemporaryDirectory() as directory:
        memory = corpus.open_memory(Path(directory))
        memory.recall.load_embedder()
        for start in range(0, len(chat) - 1, 2):
            requests = {
                budget: PromptRequest("replay", [SYSTEM_MESSAGE, *request_messages[: start + 1]], budget)
                for budget in budgets
            }
            prompts = {
                budget: memory.context.assemble_prompt(request) for budget, request in requests.items()
            }
            corpus.add_messages(memory, "replay", chat[start : start + 2])
            corpus.embed_all(memory)
            for budget, prompt in prompts.items():
                text, total = flatten_prompt(prompt), totals[budget]
                total["shared"] += count_tokens(commonprefix([previous[budget], text]))  # noqa: RUF071
                total["tokens"] += count_tokens(text)
                total["injected"] += bool(prompt.turn_block)
                total["same"] += memory.context.assemble_prompt(requests[budget]).messages == prompt.messages
                previous[budget] = text
            if start % 100 == 98:
                memory.consolidation.compact_spaces(["replay"])
        memory.close()
    turn_count = len(chat) // 2
    print_table(
        [
            "Budget",
            "Turns",
            "Prefix of the previous prompt",
            "Mean tokens",
            "Turn block",
            "Same when regenerated",
        ],
        [
            [
                budget,
                turn_count,
                f"{total['shared'] / total['tokens']:.1%}",
                total["tokens"] // turn_count,
                total["injected"],
                total["same"],
            ]
            for budget, total in totals.items()
        ],
    )


def main() -> None:
    set_up_logging("error")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    subparsers.add_parser("activation").set_defaults(run=lambda _: benchmark_activation())
    assembly_parser = subparsers.add_parser("assembly")
    assembly_parser.add_argument("home", type=Path)
    assembly_parser.add_argument("--space", default="default")
    assembly_parser.add_argument("--budget", type=int, default=8192)
    assembly_parser.set_defaults(run=lambda args: benchmark_assembly(args.home, args.space, args.budget))
    prefix_parser = subparsers.add_parser("prefix")
    prefix_parser.add_argument("chat", type=Path, help="a conversation in the format of docs/benchmarks.md")
    prefix_parser.add_argument("--budgets", type=int, nargs="+", default=[4096, 8192])
    prefix_parser.add_argument("--turns", type=int, default=500)
    prefix_parser.set_defaults(run=lambda args: benchmark_prefix(args.chat, args.budgets, args.turns))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
