"""The `demo` command."""

import os
from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory

from memoryd.cli.client import call_api, open_memory
from memoryd.cli.facts import list_facts, show_profile
from memoryd.cli.output import print_line
from memoryd.cli.query import search_memory

# Alternating user and assistant messages, keyed by age in days.
_SESSIONS = {
    30: [
        "I prefer Aela as my companion in Skyrim.",
        "A fine archer to have at your side.",
        "I follow G2 in League of Legends. What's a good snack for a long match?",
        "Popcorn, or a bowl of mixed nuts.",
        "I'm allergic to peanuts, so popcorn it is.",
        "Popcorn, then.",
    ],
    2: [
        "Actually I usually have Serana as my companion in Skyrim.",
        "She has the better story, too.",
        "If I were rich I'd buy a castle in Scotland.",
        "Mind the heating bill.",
    ],
}
_QUESTIONS = ("when does G2 play the next time?", "who travels with me in Skyrim?", "what can't I eat?")


def _replay_session(days_ago: int, lines: list[str]) -> None:
    start_time = datetime.now(UTC) - timedelta(days=days_ago)
    messages = [
        {
            "role": ("user", "assistant")[index % 2],
            "content": line,
            "created_at": (start_time + timedelta(minutes=index)).isoformat(),
        }
        for index, line in enumerate(lines)
    ]
    print_line(f"\n{days_ago} days ago")
    for message in messages:
        print_line(f"  {message['role']:<10} {message['content']}")
    call_api("POST", "/v1/messages", {"messages": messages})
    call_api("POST", "/v1/compact", {})


def run_demo() -> None:
    """Play a short conversation through the real pipeline, in a temporary home and with no LLM."""
    for name in [name for name in os.environ if name.startswith("MEMORYD_")]:
        del os.environ[name]
    with TemporaryDirectory(prefix="memoryd-demo-") as home:
        os.environ["MEMORYD_HOME"] = home
        for days_ago, lines in _SESSIONS.items():
            _replay_session(days_ago, lines)
        print_line("\n$ memoryd facts --all")
        list_facts(history=True)
        print_line("\n$ memoryd profile")
        show_profile()
        for question in _QUESTIONS:
            print_line(f'\n$ memoryd query -k 2 "{question}"')
            search_memory(question, k=2)
        open_memory().close()
