"""The `forget` command."""

import sys
from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import (
    JsonOption,
    SpaceOption,
    WithReplacedOption,
    YesOption,
    ask_confirmation,
    print_empty_result,
    print_json,
    print_line,
    print_table,
)
from memoryd.core.errors import InvalidInputError
from memoryd.core.text import format_count

_KIND_LABELS = {"lore": "lore entry", "lore_note": "lore note", "profile": "profile line"}


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(format_count(count, _KIND_LABELS.get(kind, kind)) for kind, count in counts.items())


def _print_items(items: list[dict[str, Any]]) -> None:
    has_multiple_spaces = len({item["space"] for item in items}) > 1
    columns = [*(["space"] if has_multiple_spaces else []), "kind", "id", "why", "text"]
    print_table(columns, ([item[column] for column in columns] for item in items))


def _print_plan(plan: dict[str, Any], space: str | None) -> None:
    if plan["items"]:
        _print_items(plan["items"])
        if (omitted_count := sum(plan["counts"].values()) - len(plan["items"])) > 0:
            print_line(f"… and {omitted_count:,} more.")
    if not plan["counts"]:
        print_empty_result("Nothing to erase" if plan["remaining_matches"] else "Nothing matches", space)
    if plan["remaining_matches"]:
        print_line("\nThese match too, and are not erased:")
        for description in plan["remaining_matches"]:
            print_line(f"- {description}")
    if plan["revived"]:
        print_line("\nThese become current again. To keep them out, use --with-replaced:")
        _print_items(plan["revived"])
    if plan["withdrawn"]:
        print_line("\nThese are withdrawn, and stay in the history:")
        _print_items(plan["withdrawn"])
    if plan["similar"]:
        print_line("\nThese stay. To forget them too, use --id or --message:")
        _print_items(plan["similar"])


def forget_target(
    text: Annotated[str | None, typer.Argument(help="Erase every record that matches this text.")] = None,
    ids: Annotated[
        list[int] | None, typer.Option("--id", "--fact", help="A fact, lore entry, profile line or summary.")
    ] = None,
    message: Annotated[list[str] | None, typer.Option(metavar="ID", help="A message.")] = None,
    chat: Annotated[
        str | None, typer.Option(metavar="NAME", help="A chat, or the one with --message.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--everything", help="All of the space given by --space.")
    ] = False,
    keep_replies: Annotated[
        bool, typer.Option("--keep-replies", help="Keep replies that repeat it.")
    ] = False,
    with_replaced: WithReplacedOption = False,
    space: SpaceOption = None,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Erase data permanently, with all derived records. Shows the plan, then asks for confirmation."""
    if everything and not space:
        raise InvalidInputError("Name the space to forget with --space.")
    body = {"space": space, "text": text, "ids": ids or [], "messages": message or [], "chat": chat}
    request = body | {"everything": everything, "keep_replies": keep_replies, "with_replaced": with_replaced}
    if as_json:
        print_json(call_api("POST", "/v1/forget", request | {"confirm": yes}))
        return
    plan = call_api("POST", "/v1/forget", request)
    _print_plan(plan, space)
    # Even with no match, --yes erases from the backups, which may contain text deleted since.
    if not (plan["counts"] or yes):
        return
    if not ask_confirmation(f"\nErase {_format_counts(plan['counts'])} for good?", yes):
        sys.exit("Nothing was erased." + ("" if sys.stdin.isatty() else " Add --yes to go ahead."))
    result = call_api(
        "POST", "/v1/forget", request | {"confirm": True, "expect": None if yes else plan["fingerprint"]}
    )
    if result["counts"]:
        print_line(f"\nErased {_format_counts(result['counts'])}.")
    print_line("Out of reach:")
    for location in result["out_of_reach"]:
        print_line(f"- {location}")
