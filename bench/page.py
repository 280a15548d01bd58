"""Load time of each view of the web page, with 100,000 messages and 10,000 facts in one space.

python -m bench.page [--rounds N] [--no-browser]
"""

import argparse
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import sqlalchemy as sa
from playwright.sync_api import sync_playwright

from bench import corpus
from bench.database import get_database
from bench.report import compute_median_and_p95, print_table
from bench.scale import RandomEmbedder
from memoryd.context.assembler import PromptRequest
from memoryd.core.paths import HomePaths
from memoryd.core.text import truncate_text
from memoryd.core.types import DEFAULT_SPACE, ExtractionState, LinkRelation, MemoKind
from memoryd.memory import Memory
from memoryd.server.ui.login_links import create_login_link
from memoryd.store.memos import memos
from memoryd.store.messages import turns
from memoryd.store.tables import Memo, Run, Turn
from tests.helpers.page_client import ParsedPage
from tests.helpers.processes import TOKEN, Daemon

MESSAGE_COUNT = 100_000
MEMO_COUNTS = {MemoKind.FACT: 10_000, MemoKind.LORE: 500, MemoKind.SUMMARY: 2_500, MemoKind.PROFILE: 15}
RUN_COUNT = 100
_FULL_SCAN_ROUNDS = 2  # for views that read every message
QUESTION = "What happens when an exception is raised in a function?"
VIEWS = {
    "Overview": "",
    "Facts": "/facts",
    "Facts, last page": "/facts?show=all&page=250",
    "Facts, searched": "/facts?show=all&q=object+value",
    "One fact": "/memo/1",
    "Lore": "/lore",
    "Story": "/story",
    "Last prompts": "/prompt",
    "Activity": "/activity",
    "One run": "/run/1",
    "Forget": "/forget",
    "Spaces": "/spaces",
    "Connect": "/connect",
    "API": "/api",
}


def _add_memos(memory: Memory, kind: MemoKind, count: int) -> list[Memo]:
    with get_database(memory).write(DEFAULT_SPACE) as tx:
        memos_with_sources = []
        for n, turn in enumerate(
            turns.load_turns(tx.session, range(1, MESSAGE_COUNT + 1, MESSAGE_COUNT // count)).values()
        ):
            memo = Memo(
                space="", kind=kind, text=truncate_text(turn.text, 160), subject=f"Name {n % 500}", said_at=0
            )
            memo.reviewed, memo.data = True, {"keys": [f"key{n}"]} if kind == MemoKind.LORE else {}
            memos_with_sources.append((memo, [turn]))
        return memos.add_memos(tx, memos_with_sources)


def populate_home(home: HomePaths) -> None:
    """Fill `home` with messages and memos, without running an extractor.

    A tenth of the facts are superseded.
    """
    memory = corpus.open_memory(home.data_directory, RandomEmbedder(corpus.load_real_embedder()))
    corpus.add_messages(
        memory, DEFAULT_SPACE, corpus.build_long_chat(corpus.build_fallback_corpus(), MESSAGE_COUNT)
    )
    facts, *_ = [_add_memos(memory, kind, count) for kind, count in MEMO_COUNTS.items()]
    with get_database(memory).write(DEFAULT_SPACE) as tx:
        tx.execute(sa.update(Turn).values(work=ExtractionState.DONE))
        superseded_pairs = list(zip(facts[::10], facts[1::10], strict=True))
        for old, new in superseded_pairs:
            memos.add_link(tx, new.id, old.id, LinkRelation.CONFLICTS)
        memos.update_statuses(tx, (old.id for old, _ in superseded_pairs))
        changes = [
            {"action": "superseded", "id": old.id, "other_id": new.id} for old, new in superseded_pairs
        ]
        tx.session.add_all(
            Run(space=tx.space, at=tx.now, changes=changes[n::RUN_COUNT]) for n in range(RUN_COUNT)
        )
    corpus.embed_all(memory)
    for _ in range(10):
        memory.context.assemble_prompt(
            PromptRequest(DEFAULT_SPACE, [{"role": "user", "content": QUESTION}], route="api")
        )
    memory.close()


def _measure_median_and_p95(load_view: Callable[[], float], rounds: int) -> list[str]:
    load_view()
    return [
        f"{milliseconds:.0f}" for milliseconds in compute_median_and_p95([load_view() for _ in range(rounds)])
    ]


def measure_over_http(daemon: Daemon, rounds: int) -> dict[str, list[str]]:
    with httpx.Client(base_url=daemon.url, follow_redirects=True, timeout=300) as http:
        key = {"key": http.get(create_login_link("", TOKEN)).raise_for_status().url.params["key"]}
        form = ParsedPage(http.get("/ui/prompt", params=key)).buttons[0]["fields"] | {"text": QUESTION}

        def measure_view(path: str, data: dict[str, str] | None = None, rounds: int = rounds) -> list[str]:
            def load_view() -> float:
                start_time = time.perf_counter()
                url = httpx.URL(f"/ui{path}").copy_merge_params(key)
                http.request("POST" if data else "GET", url, data=data).raise_for_status()
                return (time.perf_counter() - start_time) * 1000

            return _measure_median_and_p95(load_view, rounds)

        return {name: measure_view(path) for name, path in VIEWS.items()} | {
            "A previewed prompt": measure_view("/prompt", form),
            "What forgetting a fact would erase": measure_view(
                "/forget/review?memo=1", rounds=_FULL_SCAN_ROUNDS
            ),
            "What forgetting a word would erase": measure_view(
                "/forget/review", form | {"text": "walrus"}, _FULL_SCAN_ROUNDS
            ),
        }


def measure_in_chromium(daemon: Daemon, rounds: int) -> dict[str, list[str]]:
    """Time each view from the start of navigation to the end of the load event."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(create_login_link(daemon.url, TOKEN))
        key = httpx.URL(page.url).params

        def measure_view(path: str) -> list[str]:
            def load_view() -> float:
                page.goto(str(httpx.URL(f"{daemon.url}/ui{path}").copy_merge_params(key)))
                return page.evaluate("performance.getEntriesByType('navigation')[0].duration")

            return _measure_median_and_p95(load_view, rounds)

        return {name: measure_view(path) for name, path in VIEWS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-browser", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        populate_home(home := HomePaths.from_directory(Path(directory) / "home"))
        with Daemon(home) as daemon:
            http_results = measure_over_http(daemon, options.rounds)
            browser_results = {} if options.no_browser else measure_in_chromium(daemon, options.rounds)
    print_table(
        ["View", "HTTP median, ms", "p95", "Chromium median, ms", "p95"],
        ([name, *timings, *browser_results.get(name, ["", ""])] for name, timings in http_results.items()),
    )


if __name__ == "__main__":
    main()
