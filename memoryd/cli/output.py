"""Shared options and output helpers. Chat text is never interpreted as markup or terminal codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.core.types import DEFAULT_SPACE

if TYPE_CHECKING:
    from rich.progress import Progress

SpaceOption = Annotated[str | None, typer.Option("--space", "-s", help="The space, if not `default`.")]
SpaceFilterOption = Annotated[str | None, typer.Option("--space", "-s", help="Only this space.")]
NowOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="The time to read dates against. Default: the clock.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
WithReplacedOption = Annotated[
    bool, typer.Option("--with-replaced", help="Also withdraw the facts that would become current again.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]

_MAX_RICH_ROWS = 1000  # rich takes nearly a millisecond for each
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_LISTED_SPACES = 8


def escape_control_characters(text: object) -> str:
    string = str(text)
    return string if string.isprintable() else _CONTROL_CHARACTERS.sub("\ufffd", string.replace("\r\n", "\n"))


def print_line(text: object = "") -> None:
    print(escape_control_characters(text))


def print_json(value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    print(_CONTROL_CHARACTERS.sub(lambda control: f"\\u{ord(control[0]):04x}", text))


def format_date(timestamp: str | None) -> str:
    return datetime.fromisoformat(timestamp).astimezone().date().isoformat() if timestamp else ""


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[escape_control_characters("" if cell is None else cell) for cell in row] for row in rows]
    use_rich = sys.stdout.isatty() and len(cells) <= _MAX_RICH_ROWS
    (_print_rich_table if use_rich else _print_plain_table)(headers, cells)


def _print_plain_table(headers: Sequence[str], cells: list[list[str]]) -> None:
    widths = [min(80, max(map(len, column))) for column in zip(headers, *cells, strict=True)]
    format_row = "  ".join(f"{{:{width or ''}}}" for width in widths).format
    print("\n".join(format_row(*map(" ".join, map(str.split, row))).rstrip() for row in (headers, *cells)))


def _print_rich_table(headers: Sequence[str], cells: list[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header, *column in zip(headers, *cells, strict=True):
        table.add_column(header, overflow="fold", no_wrap=max(map(len, column), default=0) <= 12)
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def create_progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def ask_confirmation(question: str, yes: bool) -> bool:
    """Return True if `yes` is set or the user confirms `question`. Without a terminal, nothing is asked."""
    return yes or (sys.stdin.isatty() and typer.confirm(question))


def print_empty_result(message: str, space: str | None, advice: str = "") -> None:
    """Print `message` and `advice` for `space`, and list the other spaces, since `space` is often wrong."""
    space_name = space or DEFAULT_SPACE
    print_line(f"{message} in the space {space_name!r}. {advice}".rstrip())
    space_names = [space_view["name"] for space_view in call_api("GET", "/v1/spaces")["spaces"]]
    if other_spaces := [repr(name) for name in space_names if name != space_name]:
        suffix = (
            f" and {len(other_spaces) - _MAX_LISTED_SPACES:,} more"
            if other_spaces[_MAX_LISTED_SPACES:]
            else ""
        )
        print_line(f"Other spaces, for --space: {', '.join(other_spaces[:_MAX_LISTED_SPACES])}{suffix}.")
