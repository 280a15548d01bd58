"""The `token` command group: create, list, revoke and owner."""

import sys
from typing import Annotated
from urllib.parse import quote

import typer

from memoryd.cli.client import call_api, get_daemon_address
from memoryd.cli.output import JsonOption, format_date, print_json, print_line, print_table
from memoryd.core.errors import InvalidInputError

app = typer.Typer(help="Create, list and revoke tokens that are scoped to some spaces.", no_args_is_help=True)


@app.command("create")
def create_token(
    name: Annotated[str, typer.Argument(help="What it is for, such as a client's name.")],
    spaces: Annotated[
        list[str] | None, typer.Option("--space", "-s", help="A space in its scope. Repeat for more.")
    ] = None,
    prefix: Annotated[str | None, typer.Option(help="Scope it to the spaces PREFIX and PREFIX/*.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Create a token and print it. Only its hash is stored."""
    response = call_api("POST", "/v1/tokens", {"name": name, "spaces": spaces or [], "prefix": prefix})
    if as_json:
        print_json(response)
    else:
        print_line(response["token"])
        print("Copy it now: it cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_tokens(as_json: JsonOption = False) -> None:
    """Show each token's name and scope."""
    response = call_api("GET", "/v1/tokens")
    rows = [
        (token["name"], ", ".join(token["spaces"]), token["prefix"], format_date(token["created_at"]))
        for token in response["tokens"]
    ]
    if as_json:
        print_json(response)
    elif rows:
        print_table(["Name", "Spaces", "Prefix", "Created"], rows)
    else:
        print_line("There are no scoped tokens. Make one with `memoryd token create NAME --space SPACE`.")


@app.command("revoke")
def revoke_token(name: Annotated[str, typer.Argument(help="As shown by `memoryd token list`.")]) -> None:
    """Revoke a token, with immediate effect."""
    call_api("DELETE", f"/v1/tokens/{quote(name, safe='', errors='replace')}")
    print_line(f"Revoked {name}.")


@app.command("owner")
def print_owner_token() -> None:
    """Print the owner's token, which has full access."""
    from memoryd.core.config import load_settings
    from memoryd.core.paths import HomePaths
    from memoryd.server.auth import get_owner_token, hash_configured_token

    home = HomePaths.from_environment()
    settings, daemon = load_settings(home), get_daemon_address()
    if daemon and daemon.get("configured_token_hash") != hash_configured_token(settings):
        raise InvalidInputError(
            "The running daemon was started with a different MEMORYD_TOKEN or setting `token` than this "
            "command has. Use the daemon's value, or restart it."
        )
    print_line(get_owner_token(home, settings))
