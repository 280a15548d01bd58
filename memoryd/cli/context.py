"""The `context` command."""

from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import JsonOption, NowOption, SpaceOption, print_json, print_line, print_table
from memoryd.core.text import collapse_whitespace, truncate_text

_EDGE_MESSAGE_COUNT = 3


def show_context(
    text: str,
    space: SpaceOption = None,
    budget: Annotated[int | None, typer.Option(min=1, help="Tokens for the whole prompt.")] = None,
    chat: Annotated[str | None, typer.Option(help="The stored chat that fills the window.")] = None,
    char: Annotated[str | None, typer.Option(metavar="NAME", help="The character who replies.")] = None,
    new_chat: Annotated[bool, typer.Option("--new-chat", help="As the first message of a chat.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Print the middle of the window too.")] = False,
    now: NowOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the prompt that a message would get, with each memory's cost and reason."""
    body = {"space": space, "messages": [{"role": "user", "content": text}], "chat": chat, "preview": True}
    options: dict[str, object] = {"stored_chat": not new_chat, "now": now}
    options |= {"budget_tokens": budget} if budget else {}
    options |= {"char": char} if char else {}
    prompt = call_api("POST", "/v1/context", body | options)
    if as_json:
        print_json(prompt)
        return
    blocks = [f"[{message['role']}]\n{message['content']}\n" for message in prompt["messages"]]
    if not full and (hidden_count := len(blocks) - 2 * _EDGE_MESSAGE_COUNT) > 1:
        blocks[_EDGE_MESSAGE_COUNT:-_EDGE_MESSAGE_COUNT] = [
            f"({hidden_count} more messages; --full prints them)\n"
        ]
    print_line("\n".join(blocks))
    if prompt["injected"]:
        _print_items(prompt["injected"])
    else:
        print_line("Nothing was injected: no relevant memory lies outside the window.")
    if prompt["left_out"]:
        print_line("\nLeft out for lack of room:")
        _print_items(prompt["left_out"])
    if omitted_lore := prompt["lore_left_out"]:
        print_line(
            f"Lore that fired but did not fit: {truncate_text(', '.join(map(str, omitted_lore)), 200)}"
        )
    token_format = "{static} static + {stable} stable memory + {window} chat + {turn} recalled = {total}"
    print_line(
        f"\nTokens, counted high: {token_format.format(**prompt['tokens'])} of {prompt['budget_tokens']}"
    )


def _print_items(items: list[dict[str, Any]]) -> None:
    rows = [
        [
            item["kind"],
            item["id"],
            item["tokens"],
            item["reason"],
            truncate_text(collapse_whitespace(item["text"]), 70),
        ]
        for item in items
    ]
    print_table(["kind", "id", "tokens", "why", "text"], rows)
