"""The `redo` and `retry` commands."""

from typing import Annotated

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import SpaceFilterOption, YesOption, ask_confirmation, print_empty_result, print_line
from memoryd.core.errors import InvalidInputError


def redo_extraction(
    space: SpaceFilterOption = None,
    days: Annotated[int | None, typer.Option(min=1, help="Only the messages of the last N days.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="Only messages from then on.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Only messages up to then.")] = None,
    include_all: Annotated[
        bool, typer.Option("--all", help="Also messages that an LLM has extracted already.")
    ] = False,
    yes: YesOption = False,
) -> None:
    """Extract messages again, keeping your edits and pins. By default, those of the built-in extractor."""
    which = "extracted" if include_all else "builtin"
    selection = {"space": space, "days": days, "since": since, "until": until, "which": which}
    estimate = call_api("GET", "/v1/backlog", params=selection)
    if estimate["free"] and not include_all:
        raise InvalidInputError(
            "No LLM is configured. Run `memoryd init`, then restart the daemon. "
            "To run the built-in extractor again, add --all."
        )
    if not estimate["messages"]:
        empty_message = (
            "No extracted message matches" if include_all else "Nothing is left from the built-in extractor"
        )
        hint = "" if include_all else "Add --all to include what an LLM extracted."
        return (
            print_empty_result(empty_message, space, hint)
            if space
            else print_line(f"{empty_message}. {hint}".strip())
        )
    question = f"Extract {estimate['messages']:,} message(s) again?"
    if not estimate["free"]:
        question = "Send them to the LLM?"
        print_line(
            f"{estimate['messages']:,} message(s) would take about {estimate['calls']:,} call(s), "
            f"{estimate['prompt_tokens']:,} prompt tokens and {estimate['completion_tokens']:,} reply tokens."
        )
    if not ask_confirmation(question, yes):
        return print_line("Nothing was queued. Add --yes to accept.")
    queued_count = call_api("POST", "/v1/backlog", selection)["queued"]
    return print_line(f"Queued {queued_count:,} message(s). `memoryd compact --now` does them at once.")


def retry_failed(space: SpaceFilterOption = None) -> None:
    """Retry now after an LLM failure, and queue the messages whose extraction failed again."""
    result = call_api("POST", "/v1/backlog", {"space": space, "which": "failed"})
    queued_count = result["queued"]
    if result["resumed"]:
        print_line("Retrying now. `memoryd status` shows the result.")
        if not queued_count:
            return None
    if space and not queued_count:
        return print_empty_result("No messages have failed", space)
    return print_line(f"Queued {queued_count:,} message(s).")
