"""The `status` command."""

from typing import Any

from memoryd.cli.client import call_api, get_daemon_address
from memoryd.cli.output import (
    JsonOption,
    SpaceFilterOption,
    print_empty_result,
    print_json,
    print_line,
    print_table,
)

_USAGE_DAYS = 7
_ADVICE_BY_UNREADABLE = {
    False: "`memoryd retry` queues a failed extraction again.",
    True: "Update or delete an unreadable row in the `message` table.",
}


def _format_status_lines(state: dict[str, Any]) -> list[tuple[str, object]]:
    held_note = (
        f", of which {state['held']:,} await your word: `memoryd import --held`" if state["held"] else ""
    )
    lines: list[tuple[str, object]] = [
        ("Daemon", f"running at {state['daemon']}" if state["daemon"] else "stopped"),
        ("Extractor", f"LLM, {state['llm']}" if state["llm"] else "built-in; `memoryd init` sets up an LLM"),
        ("Embedder", state["embedder"]),
        ("Messages", f"{state['messages']:,}"),
        ("Unindexed", f"{state['unindexed']:,}"),
        ("Pending", f"{state['pending']:,}{held_note}"),
        ("Failed", f"{state['failed']:,}"),
    ]
    failures = state["failures"][:5]
    lines += [("", f"message {failure['id']}: {failure['cause']}") for failure in failures]
    lines += [
        ("", advice)
        for advice in sorted({_ADVICE_BY_UNREADABLE[failure["unreadable"]] for failure in failures})
    ]
    lines += [("Paused", state["paused"])] if state["paused"] else []
    lines += [("", "`memoryd retry` tries now.")] if state["retry_at"] else []
    if counters := [f"{name.replace('_', ' ')}: {count:,}" for name, count in state["counters"].items()]:
        lines.append(("Counted", ", ".join(counters)))
    return lines + [("Problem", f"{topic}: {message}") for topic, message in state["problems"].items()]


def show_status(space: SpaceFilterOption = None, as_json: JsonOption = False) -> None:
    """Show the backlog, the active extractor, token use and any problem."""
    state = call_api("GET", "/v1/status", params={"space": space}) | {
        "daemon": (get_daemon_address() or {}).get("url")
    }
    if as_json:
        return print_json(state)
    for label, value in _format_status_lines(state):
        print_line(f"{label:<11}{value}")
    if space and not state["messages"]:
        print_empty_result("No messages", space)
    if days := sorted({row["day"] for row in state["usage"]})[-_USAGE_DAYS:]:
        daily_cap = state["daily_token_cap"]
        print_line(f"\nTokens (daily cap: {f'{daily_cap:,}' if daily_cap else 'none'})")
        rows = [
            (
                row["day"],
                row["job"],
                row["calls"],
                f"{row['prompt_tokens']:,}",
                f"{row['completion_tokens']:,}",
            )
            for row in state["usage"]
            if row["day"] in days
        ]
        print_table(("Day", "Job", "Calls", "Prompt", "Reply"), rows)
    return None
