"""The `import` command, and approval of imported history for extraction."""

import sys
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from memoryd.cli.client import open_memory
from memoryd.cli.output import create_progress_bar, print_line, print_table
from memoryd.core.errors import InvalidInputError
from memoryd.core.text import format_count

if TYPE_CHECKING:
    from memoryd.learn.budget.backlog import BacklogEstimate
    from memoryd.memory import Memory
    from memoryd.services.importer import ImportReport

_MAX_LISTED_FILES = 10
_RECENT_DAYS = 30


def import_path(
    path: Annotated[
        Path | None, typer.Argument(help="A file, zip or directory. The format is detected.")
    ] = None,
    space: Annotated[
        str | None, typer.Option("--space", "-s", help="Use this space instead of those that the file names.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Accept the estimate for all of the history.")
    ] = False,
    days: Annotated[int | None, typer.Option(min=1, max=10**5, help="Accept it for the last N days.")] = None,
    held: Annotated[
        bool, typer.Option("--held", help="Only ask about history that awaits approval.")
    ] = False,
    encoding: Annotated[str | None, typer.Option(help="For text that is not UTF-8, such as cp1252.")] = None,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read a date such as 05/03/2026.")
    ] = None,
) -> None:
    """Import chats, facts or a lorebook: SillyTavern, Open WebUI, ChatGPT, Claude, JSON Lines, CSV."""
    if held == (path is not None):
        raise InvalidInputError("Name a file or directory to import, or use --held, but not both.")
    memory = open_memory()
    if path is None:
        if not request_backlog_approval(memory, [space] if space else None, yes=yes, days=days):
            print_line("No history is waiting.")
        return
    with create_progress_bar() as bar:
        task = bar.add_task("Checking", total=None)

        def update_progress(done_count: int, total: int | None) -> None:
            bar.update(
                task, description="Importing" if total else "Checking", completed=done_count, total=total
            )

        report = memory.importer.import_path(
            path, space or None, encoding=encoding, day_first=day_first, on_progress=update_progress
        )
    for line in _format_report(report):
        print_line(line)
    if len(report.added_by_space) > 1:
        print_table(
            ["Space", "New messages"],
            [(name, f"{count:,}") for name, count in sorted(report.added_by_space.items())],
        )
    request_backlog_approval(memory, None, yes=yes, days=days, turn_ids=report.turn_ids)


def _format_report(report: ImportReport) -> Iterator[str]:
    destination = (
        f"the space {next(iter(report.added_by_space))!r}"
        if len(report.added_by_space) == 1
        else f"{len(report.added_by_space)} spaces"
    )
    for name in report.skipped_files[:_MAX_LISTED_FILES]:
        yield f"Passed over {name}: no chats or facts in it."
    if len(report.skipped_files) > _MAX_LISTED_FILES:
        yield f"Passed over {format_count(len(report.skipped_files) - _MAX_LISTED_FILES, 'more file')}."
    yield from report.notices
    if report.restore_result is not None:
        yield str(report.restore_result)
    elif not report.added_by_space:
        yield "It holds no messages, so nothing was imported."
    if report.chats:
        changes = [f"{report.added_count:,} new"]
        changes += [
            f"{count:,} {label}"
            for label, count in (("edited", report.edited_count), ("retracted", report.retracted_count))
            if count
        ]
        read_summary = (
            f"{format_count(report.read_count, 'message')} in {format_count(len(report.chats), 'chat')}"
        )
        yield f"Read {read_summary} into {destination}: {', '.join(changes)}."
    if report.fact_count is not None:
        yield f"Added {format_count(report.fact_count, 'new fact')} to {destination}."
    if book := report.lorebook:
        entries = format_count(book.added, "new entry")
        yield f"Read the lorebook {book.book!r} into {destination}: {entries}, {book.updated:,} updated."
        if book.not_acted_on:
            yield f"Kept for export but not acted on: {', '.join(book.not_acted_on)}."
    if report.has_card:
        yield f"The card fills what was not set in the prompt of {destination}; see `memoryd space list`."


def _format_estimate(estimate: BacklogEstimate) -> str:
    return (
        f"{format_count(estimate.messages, 'message')}, about {format_count(estimate.calls, 'call')} with "
        f"{estimate.prompt_tokens:,} prompt and {estimate.completion_tokens:,} reply tokens"
    )


def _prompt_for_approval(
    total_estimate: BacklogEstimate, recent_estimate: BacklogEstimate
) -> tuple[bool, int | None]:
    """Ask the user what to extract. Return whether it is approved, and the number of days (None for all)."""
    if 0 < recent_estimate.messages < total_estimate.messages:
        print_line(f"The last {_RECENT_DAYS} days: {_format_estimate(recent_estimate)}.")
    while True:
        answer = (
            typer.prompt("Send all of it, none, or the last how many days?", default="none").strip().lower()
        )
        if answer in ("all", "a", "yes", "y", "none", "n", "no", "0"):
            return answer[0] in "ay", None
        if answer.isdecimal() and len(answer) < 6:
            return True, int(answer)
        print_line("Answer all, none, or a number such as 30.")


def request_backlog_approval(
    memory: Memory,
    spaces: Sequence[str] | None,
    *,
    yes: bool = False,
    days: int | None = None,
    turn_ids: Collection[int] | None = None,
) -> bool:
    """Print the cost of the unapproved messages and queue those approved. Return False if there are none."""
    estimate = partial(memory.backlog.estimate_cost, spaces, turn_ids=turn_ids)
    total_estimate = estimate()
    if not total_estimate.messages:
        return False
    if total_estimate.free:
        print_line(
            "The built-in extractor reads it in the background; `memoryd compact --now` does so at once."
        )
        return True
    print_line(
        "History is searchable already. Extracting facts from it with the LLM takes "
        f"{_format_estimate(total_estimate)}."
    )
    is_approved = yes or days is not None
    if not is_approved and sys.stdin.isatty():
        is_approved, days = _prompt_for_approval(total_estimate, estimate(_RECENT_DAYS))
    if not is_approved:
        print_line(
            "None of it goes to the LLM. To accept later: `memoryd import --held --yes`, or `--days N`."
        )
        return True
    if days is not None:
        print_line(f"The last {format_count(days, 'day')}: {_format_estimate(estimate(days))}.")
    queued_summary = format_count(memory.backlog.approve_messages(spaces, days, turn_ids=turn_ids), "message")
    print_line(
        f"Queued {queued_summary}. The daemon works through them; `memoryd compact --now` does so at once."
    )
    return True
