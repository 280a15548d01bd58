"""Latency of every command (as a subprocess) and every route, on copies of existing home directories.

python -m bench.commands HOME...
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from bench import corpus
from bench.report import print_table
from memoryd.core.paths import HomePaths
from memoryd.core.types import DEFAULT_SPACE
from tests.helpers.processes import MEMORYD_COMMAND, Daemon

QUESTION = "what did she paint last summer?"
MESSAGES = [{"role": "user", "content": QUESTION}]
GET_PATHS = [
    "injections",
    "status",
    "facts",
    "facts?limit=50",
    "profile",
    "memos/FACT",
    "spaces",
    "runs",
    "backlog",
]
LOREBOOK = {
    "entries": {str(n): {"key": [f"place{n}"], "content": f"Place {n} lies north."} for n in range(100)}
}

# Upper-case words are placeholders that `PlaceholderFactory` replaces for each run.
COMMANDS = [
    ["query", QUESTION],
    ["context", QUESTION],
    ["status"],
    ["facts"],
    ["profile"],
    ["show", "FACT"],
    ["remember", "NAME"],
    ["edit", "FACT", "NAME"],
    ["pin", "FACT"],
    ["withdraw", "FACT"],
    ["revive", "WITHDRAWN"],
    ["space", "list"],
    ["space", "set", "--system", "NAME"],
    ["lore", "list"],
    ["lore", "add", "It lies north.", "--title", "NAME"],
    ["token", "create", "NAME", "--space", "other"],
    ["retry"],
    ["import", "CHAT", "--yes"],
    ["compact", "--now"],
    ["forget", "painting", "--json"],
    ["forget", "--id", "FACT", "--yes"],
    ["backup"],
    ["export"],
    ["doctor"],
]
ROUTES = [
    ("POST", "/v1/messages", {"messages": MESSAGES}),
    ("POST", "/v1/recall", {"query": QUESTION}),
    ("POST", "/v1/context", {"messages": MESSAGES}),
    *(("GET", f"/v1/{path}", None) for path in GET_PATHS),
    ("POST", "/v1/facts", {"text": "NAME"}),
    ("POST", "/v1/profile", {"text": "NAME"}),
    ("PATCH", "/v1/memos/FACT", {"text": "NAME"}),
    ("POST", "/v1/memos/FACT/withdraw", {}),
    ("POST", "/v1/memos/WITHDRAWN/restore", {}),
    ("POST", "/v1/lore/import?name=NAME", LOREBOOK),
    ("POST", "/v1/lore", {"title": "NAME", "keys": ["north"], "text": "It lies north."}),
    ("GET", "/v1/lore", None),
    ("GET", "/v1/lore/export", None),
    ("PATCH", "/v1/spaces", {"system": "NAME"}),
    ("POST", "/v1/tokens", {"name": "NAME", "spaces": ["other"]}),
    ("POST", "/v1/compact", {}),
    ("POST", "/v1/forget", {"text": "painting"}),
    ("GET", "/v1/export", None),
    ("GET", "/metrics", None),
]


class PlaceholderFactory:
    """Creates the names, facts and files that a run consumes, outside the timed section."""

    def __init__(self, home: HomePaths) -> None:
        self._memory, self._counter = corpus.open_memory(home.data_directory), itertools.count()
        self._chat_file = home.data_directory.parent / "chat.jsonl"

    def fill_template(self, template: Any) -> Any:
        text = json.dumps(template)
        factories = {
            "NAME": self._create_name,
            "FACT": self._create_fact,
            "WITHDRAWN": self._create_withdrawn_fact,
            "CHAT": self._create_chat_file,
        }
        for placeholder, factory in factories.items():
            text = text.replace(placeholder, str(factory())) if placeholder in text else text
        return json.loads(text)

    def close(self) -> None:
        self._memory.close()

    def _create_name(self) -> str:
        return f"Beehive {next(self._counter)}"

    def _create_fact(self) -> int:
        return self._memory.editor.add_fact(DEFAULT_SPACE, self._create_name()).id

    def _create_withdrawn_fact(self) -> int:
        self._memory.editor.withdraw_memo(DEFAULT_SPACE, fact_id := self._create_fact())
        return fact_id

    def _create_chat_file(self) -> Path:
        messages = ({"role": "assistant", "content": self._create_name()} for _ in range(20))
        self._chat_file.write_text("\n".join(map(json.dumps, messages)))
        return self._chat_file.rename(self._chat_file.with_stem(self._create_name()))


def measure_median_ms(
    action: Callable[[Any], object], placeholders: PlaceholderFactory, template: Any
) -> str:
    """Return the formatted median duration of `action` in ms, over five runs or as many as start in 3 s."""
    durations: list[float] = []
    while len(durations) < 5 and sum(durations) < 3:
        arguments, start_time = placeholders.fill_template(template), time.perf_counter()
        action(arguments)
        durations.append(time.perf_counter() - start_time)
    return f"{statistics.median(durations) * 1000:,.0f}"


def _format_label(arguments: list[str]) -> str:
    return f"`{' '.join(word for word in arguments if ' ' not in word)}`"


def _run_command(home: HomePaths, arguments: list[str]) -> None:
    environment = os.environ | {"MEMORYD_HOME": str(home.data_directory)}
    null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run([*MEMORYD_COMMAND, *arguments], env=environment, check=True, **null_streams)


def measure_home(source: Path) -> tuple[list[str], list[str]]:
    """Return the route and command latencies for a copy of the home directory `source`.

    Commands are timed with the daemon running and stopped.
    """
    with tempfile.TemporaryDirectory() as directory:
        home = HomePaths.from_directory(shutil.copytree(source, Path(directory) / "home"))
        with closing(PlaceholderFactory(home)) as placeholders:
            measure_command = partial(measure_median_ms, partial(_run_command, home), placeholders)
            with Daemon(home, LEARN__IDLE_SECONDS=3600) as daemon:
                daemon.post("/v1/compact")

                def send_request(route: list[Any]) -> None:
                    daemon.http.request(route[0], route[1], json=route[2]).raise_for_status()

                route_times = [measure_median_ms(send_request, placeholders, route) for route in ROUTES]
                running_times = list(map(measure_command, COMMANDS))
            return route_times, [
                f"{ms} / {measure_command(arguments)}"
                for ms, arguments in zip(running_times, COMMANDS, strict=True)
            ]


if __name__ == "__main__":
    routes, commands = zip(*(measure_home(Path(home)) for home in sys.argv[1:]), strict=True)
    print_table(
        ["Median, ms", *sys.argv[1:]], zip((f"`{m} {path}`" for m, path, _ in ROUTES), *routes, strict=True)
    )
    print_table(
        ["Running / stopped, ms", *sys.argv[1:]], zip(map(_format_label, COMMANDS), *commands, strict=True)
    )
