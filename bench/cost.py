"""Prompt tokens spent per chat token, with the LLM configured by MEMORYD_LLM__*.

python -m bench.cost CONVERSATION.json [--live SESSIONS]
"""

import argparse
import json
import tempfile
from collections import Counter
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from memoryd.core.paths import HomePaths
from memoryd.core.text import CHARS_PER_TOKEN
from tests.helpers.processes import Daemon


def split_into_sessions(messages: list[dict]) -> list[list[dict]]:
    times = [datetime.fromisoformat(message["created_at"]) for message in messages]
    starts = [n for n in range(1, len(times)) if times[n] - times[n - 1] > timedelta(hours=1)]
    return [messages[start:end] for start, end in pairwise([0, *starts, len(messages)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversation", type=Path)
    parser.add_argument("--live", type=int, help="replay this many sessions, with a consolidation after each")
    parser.add_argument("--keep", type=Path, help="write the facts and the profile here")
    arguments = parser.parse_args()
    messages = json.loads(arguments.conversation.read_text("utf-8"))["messages"]
    batches = split_into_sessions(messages)[: arguments.live] if arguments.live else [messages]
    with (
        tempfile.TemporaryDirectory() as directory,
        Daemon(HomePaths.from_directory(Path(directory) / "home"), LEARN__IDLE_SECONDS=9999) as daemon,
    ):
        daemon.http.timeout = None
        for batch in batches:
            daemon.post("/v1/messages", messages=batch)
            daemon.post("/v1/compact")
        prompt_tokens, call_counts = Counter[str](), Counter[str]()
        for row in daemon.get("/v1/status")["usage"]:
            prompt_tokens[row["job"]] += row["prompt_tokens"]
            call_counts[row["job"]] += row["calls"]
        if arguments.keep:
            memos = [daemon.get(path, all=True) for path in ("/v1/facts", "/v1/profile", "/v1/lore")]
            arguments.keep.write_text(json.dumps(memos, indent=1, ensure_ascii=False), "utf-8")
    chat_tokens = sum(len(message["content"]) for batch in batches for message in batch) // CHARS_PER_TOKEN
    print(f"chat tokens {chat_tokens}, prompt tokens {dict(prompt_tokens)}, calls {dict(call_counts)}")
    print(f"{prompt_tokens.total() / chat_tokens:.2f} prompt tokens per token of chat")


if __name__ == "__main__":
    main()
