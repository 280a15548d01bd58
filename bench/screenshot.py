"""Generate docs/page.png.

A fictional conversation is processed by the built-in extractor and rendered in Chromium.
"""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths
from memoryd.core.types import Message
from memoryd.memory import Memory
from memoryd.server.ui.login_links import create_login_link
from tests.helpers.processes import TOKEN, Daemon

SPACE = "assistant"
# The user's messages, by the number of days before today.
SESSIONS = {
    27: ["I live in Leeds.", "I work as a nurse.", "I'm allergic to peanuts."],
    26: ["I have a greyhound named Biscuit."],
    24: ["I prefer Aela as my companion in Skyrim.", "I follow G2 in League of Legends."],
    22: ["My sister Ines lives in Porto.", "I'm learning Portuguese."],
    21: ["I drive a Fiat Panda."],
    18: ["I play the cello.", "My favourite author is Ursula Le Guin.", "I love Thai food."],
    17: ["I went to a pottery class yesterday."],
    15: ["I have a cold this week."],
    13: ["I'm a vegetarian.", "I hate coriander."],
    12: ["I moved to York last weekend.", "I joined a rowing club."],
    9: ["My birthday is on 14 March."],
    8: ["I drive a Renault Zoe now.", "I enjoy hiking."],
    5: ["I ran a half marathon yesterday.", "My brother is called Tomas."],
    3: ["Actually I usually have Serana as my companion in Skyrim."],
    1: ["I'm going to Porto next month.", "I like jazz."],
}


def add_conversation(memory: Memory) -> None:
    memory.recall.load_embedder()
    for days_ago, lines in SESSIONS.items():
        start = datetime.now(UTC) - timedelta(days=days_ago)
        message_fields = [
            message for line in lines for message in (("user", line, "Maya"), ("assistant", "Noted.", None))
        ]
        memory.ingestion.add_messages(
            SPACE,
            "main",
            [Message(*fields, start + timedelta(minutes=n)) for n, fields in enumerate(message_fields)],
        )
        memory.consolidation.compact_spaces()


def main() -> None:
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        home = HomePaths.from_directory(Path(directory) / "home")
        memory = Memory(home, Settings())
        add_conversation(memory)
        memory.close()
        with Daemon(home) as daemon:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 820})
            page.goto(create_login_link(daemon.url, TOKEN))
            page.locator(".memo").nth(1).hover()
            page.screenshot(path=Path(__file__).parents[1] / "docs" / "page.png")


if __name__ == "__main__":
    main()
