"""The `facts`, `profile` and `show` commands."""

from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import (
    JsonOption,
    SpaceOption,
    format_date,
    print_empty_result,
    print_json,
    print_line,
    print_table,
)
from memoryd.core.audience import format_audience


def _format_status(memo: dict[str, Any]) -> str:
    if memo["status"] == "current":
        return "pinned" if memo["pinned"] else "current"
    successor = f" ({memo['successor_id']})" if memo["successor_id"] else ""
    return f"{memo['status']} {format_date(memo['retired_at'])}: {memo['reason']}{successor}"


def print_facts(facts: list[dict[str, Any]], include_status: bool) -> None:
    include_status |= any(fact["pinned"] for fact in facts)
    rows = [
        (
            fact["id"],
            format_date(fact["said_at"]),
            fact["subject"] + " (story)" * (fact["frame"] == "story"),
            fact["text"]
            + (f" ({fact['category']})" if fact["category"] else "")
            + ("" if fact["audience"] is None else f" (known to {format_audience(fact['audience'])})"),
            _format_status(fact),
        )
        for fact in facts
    ]
    column_count = 5 if include_status else 4
    print_table(
        ("Id", "Said", "About", "Fact", "Status")[:column_count], [row[:column_count] for row in rows]
    )


def list_facts(
    space: SpaceOption = None,
    history: Annotated[bool, typer.Option("--all", help="Also retired facts, with when and why.")] = False,
    as_of: Annotated[
        str | None, typer.Option(metavar="DATE", help="The facts that were current then.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the newest N facts.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the current facts, newest first."""
    response = call_api(
        "GET", "/v1/facts", params={"space": space, "all": history, "as_of": as_of, "limit": limit}
    )
    if as_json:
        print_json(response)
    elif response["facts"]:
        print_facts(response["facts"], history)
    else:
        print_empty_result("No facts", space)


def show_profile(
    space: SpaceOption = None,
    ids: Annotated[bool, typer.Option("--ids", help="Show each line's id, for editing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the short profile."""
    response = call_api("GET", "/v1/profile", params={"space": space})
    if as_json:
        print_json(response)
    elif ids and response["lines"]:
        print_table(("Id", "Line"), [(line["id"], line["text"]) for line in response["lines"]])
    elif response["text"]:
        print_line(response["text"])
    else:
        print_empty_result("No profile", space, "It is written each night, or by `memoryd compact --now`.")


def show_memo(
    memo_id: Annotated[int, typer.Argument(metavar="ID", help="Of a fact or lore entry.")],
    space: SpaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a fact or lore entry with its history and source messages."""
    memo = call_api("GET", f"/v1/memos/{memo_id}", params={"space": space})
    if as_json:
        return print_json(memo)
    print_facts(memo["history"], include_status=True)
    if memo["cues"]:
        print_line(f"\nCues: {'; '.join(memo['cues'])}")
    if memo["messages"]:
        print_line()
        rows = [
            (
                message["id"],
                format_date(message["created_at"]),
                message["name"] or message["role"],
                message["text"] or f"({message['state']})",
            )
            for message in memo["messages"]
        ]
        print_table(("Message", "Said", "By", "Text"), rows)
    return None
