"""The `compact` command."""

import sys
from concurrent.futures import Future, wait
from threading import Thread
from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import (
    JsonOption,
    SpaceFilterOption,
    create_progress_bar,
    print_empty_result,
    print_json,
    print_line,
    print_table,
)
from memoryd.core.errors import InvalidInputError
from memoryd.core.text import format_count, truncate_text

_MAX_REJECTIONS = 20
_ACTION_LABELS = {"profile": "profile rewritten", "lore": "lore tightened", "recap": "recap extended"}


def print_changes(changes_by_space: dict[str, list[dict[str, Any]]]) -> None:
    rows = [
        (
            space,
            _ACTION_LABELS.get(change["action"], change["action"]),
            truncate_text(change["text"], 200),
            change["other_text"],
        )
        for space, changes in changes_by_space.items()
        for change in changes
    ]
    return (
        print_table(("Space", "Change", "What", "In favour of"), rows)
        if rows
        else print_line("Nothing to consolidate.")
    )


def _print_rejections(report: dict[str, Any]) -> None:
    if rejections := report["rejected"]:
        print_line(f"\nRejected {format_count(len(rejections), 'proposal')} of the LLM:")
        columns = ("kind", "reason", "text", "other_text")
        rows = ([rejection[column] for column in columns] for rejection in rejections[:_MAX_REJECTIONS])
        print_table(("Kind", "Reason", "Proposal", "Stored fact"), rows)
        if len(rejections) > _MAX_REJECTIONS:
            print_line(f"… and {len(rejections) - _MAX_REJECTIONS:,} more.")
    for topic, message in report["problems"].items():
        print_line(f"Problem: {topic}: {message}")


def _compact_with_progress(body: dict[str, Any]) -> Any:
    def count_pending() -> int:
        status = call_api("GET", "/v1/status", params={"space": body["space"]})
        return int(status["pending"] - status["held"])

    total, future = count_pending(), Future[Any]()

    def request_compaction() -> None:
        try:
            future.set_result(call_api("POST", "/v1/compact", body))
        except Exception as error:
            future.set_exception(error)

    # A daemon thread, so that Ctrl-C ends the command.
    Thread(target=request_compaction, daemon=True).start()
    if not sys.stderr.isatty():
        return future.result()
    with create_progress_bar() as bar:
        task = bar.add_task("Extracting", total=total + 1)
        while not wait([future], 0.5).done:
            pending_count = count_pending()
            bar.update(
                task,
                completed=total - pending_count,
                description="Extracting" if pending_count else "Consolidating",
            )
    return future.result()


def compact_memory(
    now: Annotated[bool, typer.Option("--now", help="Extract what is pending, then consolidate.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what consolidation would change.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Revert a space's latest consolidation.")] = False,
    space: SpaceFilterOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run consolidation manually, or undo it."""
    if undo == (now or dry_run):
        raise InvalidInputError("Give either --now, with --dry-run if you like, or --undo.")
    response = (
        call_api("POST", "/v1/undo", {"space": space})
        if undo
        else _compact_with_progress({"space": space, "dry_run": dry_run})
    )
    if as_json:
        return print_json(response)
    if undo:
        print_line("These changes were undone:")
        return print_changes({response["space"]: response["changes"]})
    if space and not response["changes"]:
        return print_empty_result("Nothing to consolidate", space)
    if dry_run:
        print_line(
            f"Dry run: nothing was changed. {response['waiting']:,} message(s) would be extracted first."
        )
    else:
        print_line(f"Extracted {response['extracted']:,} message(s).")
    print_changes(response["changes"])
    return _print_rejections(response)
