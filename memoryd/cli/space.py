"""The `space` command group: list, set and move-chat."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.cli.lore import import_book, read_file
from memoryd.cli.output import JsonOption, SpaceFilterOption, SpaceOption, print_json, print_line, print_table
from memoryd.core.errors import NotFoundError
from memoryd.formats.cards import extract_prompt_parts, get_card_fields, read_document

app = typer.Typer(help="Spaces: one memory for each assistant, character or story.", no_args_is_help=True)


class FrameChoice(StrEnum):
    AUTO = "auto"
    REAL = "real"
    STORY = "story"


@app.command("list")
def list_spaces(space: SpaceFilterOption = None, as_json: JsonOption = False) -> None:
    """Show the spaces, or one of them with its chats and its stored prompt."""
    spaces = [
        space_view
        for space_view in call_api("GET", "/v1/spaces")["spaces"]
        if space in (None, space_view["name"])
    ]
    if space and not spaces:
        raise NotFoundError(f"There is no space {space!r}.")
    if as_json:
        print_json({"spaces": spaces})
    elif space:
        _print_space(spaces[0])
    elif spaces:
        rows = (
            [
                space_view["name"],
                space_view["messages"],
                len(space_view["chats"]),
                space_view["frame"],
                space_view["identity"] or "",
                ", ".join(space_view["reads"]),
                ", ".join(space_view["prompt"]),
            ]
            for space_view in spaces
        )
        print_table(["space", "messages", "chats", "frame", "identity", "reads", "stored prompt"], rows)
    else:
        print_line("No spaces yet. One begins with its first message, or with `memoryd space set`.")


def _print_space(space: dict[str, Any]) -> None:
    fields = {"space": space["name"]} | {
        name: space[name] for name in ("frame", "recorder", "identity", "instructions")
    }
    lists = {"reads": ", ".join(space["reads"]), "ignored fields": ", ".join(space["ignore_fields"])}
    for name, text in (fields | lists | space["prompt"]).items():
        if text:
            print_line(f"{name}: {text}")
    if space["chats"]:
        print_line()
        print_table(["chat", "messages"], space["chats"].items())


@app.command("set")
def set_space(
    space: SpaceOption = None,
    card: Annotated[
        str | None, typer.Option(metavar="FILE", help="A character card (JSON, PNG or CHARX), with its book.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    scenario: Annotated[str | None, typer.Option(help="The situation.")] = None,
    persona: Annotated[str | None, typer.Option(help="Who you are in this space.")] = None,
    char: Annotated[str | None, typer.Option(metavar="NAME", help="What {{char}} stands for.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="What {{user}} stands for.")] = None,
    frame: Annotated[
        FrameChoice | None, typer.Option(help="Whether what is said is real or a story.")
    ] = None,
    identity: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Share your real facts with the spaces of this identity."),
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the LLM should remember or leave out.")
    ] = None,
    reads: Annotated[
        list[str] | None, typer.Option(metavar="SPACE", help="Also recall from it. Repeat for more.")
    ] = None,
    recorder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What records it: proxy, sillytavern, openwebui, table or any."),
    ] = None,
    ignore_fields: Annotated[
        list[str] | None,
        typer.Option(
            "--ignore-field",
            metavar="FIELD",
            help="The proxy does not separate users by it: user, safety_identifier or metadata.user_id. "
            "Repeat for more.",
        ),
    ] = None,
) -> None:
    """Store a space's static prompt and settings. An empty value clears one."""
    body: dict[str, Any] = {"space": space, "frame": frame, "recorder": recorder}
    body |= {"identity": identity, "instructions": instructions}
    if card is not None:
        body["card"] = ""
    if card:
        document = read_document(read_file(Path(card)))
        body |= {part: text for part, text in extract_prompt_parts(document).items() if text}
    provided_parts = {"system": system, "scenario": scenario, "persona": persona, "char": char, "user": user}
    body |= {part: text for part, text in provided_parts.items() if text is not None}
    if reads is not None:
        body["reads"] = [name for name in reads if name]
    if ignore_fields is not None:
        body["ignore_fields"] = [field for field in ignore_fields if field]
    updated_space = call_api("PATCH", "/v1/spaces", body)
    stored_parts = ", ".join(updated_space["prompt"]) or "nothing"
    print_line(f"Saved {updated_space['name']}. Its stored prompt has: {stored_parts}.")
    if card and (get_card_fields(document) or {}).get("character_book"):
        import_book(Path(card), space)


@app.command("move-chat")
def move_chat(
    chat: Annotated[str, typer.Argument(help="The name of the chat.")],
    to: Annotated[str, typer.Option(metavar="SPACE", help="The space to move it to.")],
    space: SpaceOption = None,
) -> None:
    """Move a chat to another space, with what was learned from it."""
    response = call_api("POST", "/v1/spaces/move-chat", {"space": space, "chat": chat, "to": to})
    print_line(f"Moved {response['messages']} messages to {to}.")
