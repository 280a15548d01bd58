"""Measures what reaches the prompt in one long conversation with a personal assistant.

python -m bench.assistant FILE              the built-in extractor, or the LLM in MEMORYD_LLM__*
python -m bench.assistant FILE --home DIR   keeps the memory in DIR, and reuses it if it has messages
python -m bench.assistant FILE --show       also prints each turn's blocks

FILE is JSON: `messages` (id, role, content, created_at) and `turns` (text, now, expect, reject). A turn
passes if its two blocks match every `expect` pattern and no `reject` pattern, ignoring case.
"""

import argparse
import json
import re
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import time_machine

from bench.report import print_table
from memoryd.context.assembler import AssembledPrompt, PromptRequest
from memoryd.core.config import load_settings
from memoryd.core.paths import HomePaths
from memoryd.core.types import DEFAULT_CHAT, DEFAULT_SPACE, Message
from memoryd.daemon.logging import set_up_logging
from memoryd.memory import Memory


@dataclass(frozen=True)
class TurnResult:
    text: str
    needs_memory: bool
    prompt: AssembledPrompt
    failures: list[str]


def store_conversation(memory: Memory, records: Sequence[dict[str, Any]]) -> None:
    """Store and learn `records` day by day, with the clock at each day's last message."""
    messages = [
        Message(
            record["role"],
            record["content"],
            record.get("name"),
            datetime.fromisoformat(record["created_at"]),
            record.get("id"),
        )
        for record in records
    ]
    for _, group in groupby(messages, key=lambda message: message.created_at.date()):
        day_messages = list(group)
        with time_machine.travel(day_messages[-1].created_at.timestamp()):
            memory.ingestion.add_messages(DEFAULT_SPACE, DEFAULT_CHAT, day_messages)
            memory.consolidation.compact_spaces()


def run_turn(memory: Memory, turn: dict[str, Any]) -> TurnResult:
    messages = [{"role": "user", "content": turn["text"]}]
    now, budget = datetime.fromisoformat(turn["now"]), memory.settings.context.budget_tokens
    prompt = memory.context.assemble_prompt(PromptRequest(DEFAULT_SPACE, messages, budget, now=now))
    blocks = f"{prompt.stable_block}\n{prompt.turn_block}"
    failures = [
        f"missing {pattern}" for pattern in turn["expect"] if not re.search(pattern, blocks, re.IGNORECASE)
    ]
    failures += [f"has {pattern}" for pattern in turn["reject"] if re.search(pattern, blocks, re.IGNORECASE)]
    return TurnResult(turn["text"], bool(turn["expect"]), prompt, failures)


def print_results(results: Sequence[TurnResult], show_blocks: bool) -> None:
    stable_block = None
    for result in results:
        if result.failures or show_blocks:
            print(f"{'FAIL' if result.failures else 'pass'} {result.text!r} {'; '.join(result.failures)}")
        if show_blocks:
            if result.prompt.stable_block != stable_block:
                print(stable_block := result.prompt.stable_block)
            print(result.prompt.turn_block, end="\n\n")
    rows = []
    for label, needs_memory in (("Need memory", True), ("Need none", False)):
        if group := [result for result in results if result.needs_memory == needs_memory]:
            tokens = (
                statistics.mean(result.prompt.tokens[tier] for result in group) for tier in ("stable", "turn")
            )
            pass_count = sum(not result.failures for result in group)
            rows.append([label, f"{pass_count} of {len(group)}", *(f"{mean:.0f}" for mean in tokens)])
    print_table(["Turns", "Passed", "Mean stable tokens", "Mean turn tokens"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.assistant", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--show", action="store_true")
    args = parser.parse_args()
    data = json.loads(args.file.read_text("utf-8"))
    set_up_logging("warning")
    with TemporaryDirectory() as directory:
        home = HomePaths.from_directory(args.home or Path(directory))
        with closing(Memory(home, load_settings(home))) as memory:
            memory.recall.load_embedder()
            if not memory.queries.count_messages_by_chat(DEFAULT_SPACE):
                store_conversation(memory, data["messages"])
            with time_machine.travel(
                min(datetime.fromisoformat(turn["now"]).timestamp() for turn in data["turns"])
            ):
                memory.consolidation.compact_spaces()
            while memory.recall.index_pending():
                pass
            print_results([run_turn(memory, turn) for turn in data["turns"]], args.show)


if __name__ == "__main__":
    main()
