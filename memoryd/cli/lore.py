"""The `lore` command group: import, export, list, add and edit."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api, call_api_raw
from memoryd.cli.output import (
    JsonOption,
    SpaceOption,
    print_empty_result,
    print_json,
    print_line,
    print_table,
)
from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.paths import write_private_file
from memoryd.core.text import collapse_whitespace, truncate_text

app = typer.Typer(
    help="Lorebooks: entries that are added to a prompt when their keys match.", no_args_is_help=True
)


class FileFormat(StrEnum):
    WORLD_INFO = "world-info"
    CARD_V2 = "card-v2"
    CARD_V3 = "card-v3"
    LOREBOOK_V3 = "lorebook-v3"
    CHARACTER_BOOK = "character-book"


class LogicChoice(StrEnum):
    """Members are in the order of SillyTavern's numeric values."""

    ANY = "any"
    NOT_ALL = "not-all"
    NONE = "none"
    ALL = "all"


TitleOption = Annotated[str | None, typer.Option(help="Its subject.")]
KeysOption = Annotated[
    list[str] | None, typer.Option("--key", "-k", help="A word or /regex/. Repeat for more.")
]
SecondaryKeysOption = Annotated[
    list[str] | None, typer.Option("--secondary", help="A secondary key. Repeat for more.")
]
LogicOption = Annotated[LogicChoice | None, typer.Option(help="Which of the secondary keys must occur.")]
AlwaysOption = Annotated[bool | None, typer.Option("--always/--by-key", help="Put it in every prompt.")]
OrderOption = Annotated[int | None, typer.Option(help="Higher is kept first. The default is 100.")]


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limits.REQUEST_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limits.REQUEST_BYTES:
        raise TooLargeError(
            f"{path} is over the limit of {limits.REQUEST_BYTES // 2**20} MB. Export it without images."
        )
    return data


@app.command("import")
def import_book(
    file: Annotated[Path, typer.Argument(help="A lorebook or character card.")],
    space: SpaceOption = None,
    name: Annotated[str | None, typer.Option(help="The book's name, if not the file's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Add a World Info file, a lorebook_v3, or the book in a card (JSON, PNG or CHARX)."""
    report = call_api("POST", "/v1/lore/import", read_file(file), {"space": space, "name": name or file.stem})
    if as_json:
        return print_json(report)
    print_line("{book}: {added} added, {updated} updated, {unchanged} already there.".format(**report))
    if report["forgotten"]:
        print_line(f"{report['forgotten']} left out, because you had them forgotten.")
    for note in report["not_acted_on"]:
        print_line(f"Kept but not acted on: {note}")
    return None


@app.command("export")
def export_book(
    file: Annotated[Path, typer.Argument(help="The JSON file to write, or - for standard output.")],
    space: SpaceOption = None,
    format: Annotated[FileFormat, typer.Option(help="SillyTavern loads world-info.")] = FileFormat.WORLD_INFO,
    book: Annotated[str | None, typer.Option(help="Only this imported book.")] = None,
) -> None:
    """Write a space's entries, learned ones too, to a file."""
    if file.suffix.lower() in (".png", ".charx"):
        raise InvalidInputError("Lorebooks are exported as JSON. Name a .json file.")
    data = call_api_raw(
        "GET", "/v1/lore/export", params={"space": space, "format": format.value, "book": book}
    )
    if str(file) == "-":
        sys.stdout.buffer.write(data + b"\n")
        return
    if os.path.lexists(file):
        raise InvalidInputError(f"{file} exists already. Choose another name, or - for standard output.")
    try:
        write_private_file(file, data.decode() + "\n")
    except OSError as error:
        raise InvalidInputError(f"Cannot write {file}: {error.strerror}.") from None
    print_line(f"Wrote {file}.")


@app.command("list")
def list_entries(space: SpaceOption = None, as_json: JsonOption = False) -> None:
    """Show the entries."""
    response = call_api("GET", "/v1/lore", params={"space": space})
    if as_json:
        print_json(response)
    elif response["entries"]:
        print_table(["id", "title", "fires on", "from", "text"], map(_to_table_row, response["entries"]))
    else:
        print_empty_result(
            "No lore", space, "It is learned from the chat, or comes from `lore add` and `lore import`."
        )


def _to_table_row(entry: dict[str, Any]) -> list[object]:
    trigger = (
        "(disabled)" if entry["disable"] else "(always)" if entry["constant"] else ", ".join(entry["keys"])
    )
    origin = entry["book"] or ("you" if entry["origin"] == "user" else "learned")
    return [
        entry["id"],
        entry["title"],
        truncate_text(trigger, 60),
        origin,
        truncate_text(collapse_whitespace(entry["text"]), 120),
    ]


@app.command("add")
def add_entry(
    text: Annotated[str, typer.Argument(help="The entry's text.")],
    space: SpaceOption = None,
    title: TitleOption = None,
    key: KeysOption = None,
    secondary: SecondaryKeysOption = None,
    logic: LogicOption = None,
    always: AlwaysOption = None,
    order: OrderOption = None,
) -> None:
    """Write an entry by hand. Without --key, its title is its key."""
    keys = key or ([title] if title and not always else None)
    fields = {"text": text, "title": title, "keys": keys, "constant": always, "order": order}
    entry = call_api("POST", "/v1/lore", _build_body(space, fields, secondary, logic))
    print_line(
        f"Added entry {entry['id']}."
        + ("" if keys or always else " It has no keys, so it is found by meaning.")
    )


@app.command("edit")
def edit_entry(
    entry_id: Annotated[int, typer.Argument(metavar="ID", help="As shown by `memoryd lore list`.")],
    space: SpaceOption = None,
    text: Annotated[str | None, typer.Option(help="Its new text.")] = None,
    title: TitleOption = None,
    key: KeysOption = None,
    secondary: SecondaryKeysOption = None,
    logic: LogicOption = None,
    always: AlwaysOption = None,
    order: OrderOption = None,
    disable: Annotated[
        bool | None, typer.Option("--disable/--enable", help="Keep it out of prompts.")
    ] = None,
) -> None:
    """Change an entry. The keys given replace its old ones, and no job rewrites it afterwards."""
    fields = {
        "text": text,
        "title": title,
        "keys": key,
        "constant": always,
        "order": order,
        "disable": disable,
    }
    body = _build_body(space, fields, secondary, logic)
    if not body.keys() - {"space"}:
        raise InvalidInputError("Say what to change. See `memoryd lore edit --help`.")
    call_api("PATCH", f"/v1/lore/{entry_id}", body)
    print_line("Saved.")


def _build_body(
    space: str | None, fields: dict[str, Any], secondary: list[str] | None, logic: LogicChoice | None
) -> dict[str, Any]:
    fields = fields | {"space": space, "logic": None if logic is None else list(LogicChoice).index(logic)}
    if secondary:
        fields |= {"secondary_keys": secondary, "selective": True}
    return {name: value for name, value in fields.items() if value is not None}
