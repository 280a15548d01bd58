"""The `connect` command."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from memoryd.cli.client import call_api, get_daemon_address, open_memory
from memoryd.cli.importing import import_path
from memoryd.cli.output import ask_confirmation, print_line
from memoryd.connect import common
from memoryd.core.config import edit_config, load_settings
from memoryd.core.errors import InvalidInputError
from memoryd.core.input_checks import validate_label
from memoryd.core.paths import HomePaths

if TYPE_CHECKING:
    from memoryd.connect.openwebui import OpenWebUiClient

_KEY_VARIABLE = "OPEN_WEBUI_API_KEY"
_OPEN_WEBUI = "open-webui"


@dataclass(frozen=True)
class _ConnectOptions:
    space: str | None
    url: str | None
    new_token: bool


def connect_frontend(
    name: Annotated[str, typer.Argument(help="sillytavern, open-webui, or a name for any OpenAI client.")],
    where: Annotated[str | None, typer.Argument(help="SillyTavern's directory, or Open WebUI's URL.")] = None,
    space: Annotated[
        str | None,
        typer.Option("--space", "-s", help="The client's space, or the prefix of a frontend's spaces."),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(help="Where the frontend reaches memoryd, if not on this machine's loopback."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="SillyTavern's data directory, if it is elsewhere.")
    ] = None,
    enable_plugins: Annotated[
        bool, typer.Option("--enable-plugins", help="Turn on SillyTavern's server plugins without asking.")
    ] = False,
    share: Annotated[
        bool | None,
        typer.Option("--share/--no-share", help="Whether SillyTavern's characters share your real facts."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Also accept the estimate for SillyTavern's history.")
    ] = False,
    new_token: Annotated[bool, typer.Option("--new-token", help="Replace the frontend's token.")] = False,
) -> None:
    """Set up a frontend with a token of its own, and check the connection. It is safe to repeat."""
    if not name.strip():
        raise InvalidInputError(
            "Name the frontend: sillytavern, open-webui, or any name for an OpenAI client."
        )
    validate_label("space", space)
    options = _ConnectOptions(space or None, common.validate_url(url) if url else None, new_token)
    match "".join(filter(str.isalnum, name.lower())):
        case "sillytavern" if where:
            _connect_sillytavern(
                Path(where), data, options, enable_plugins=enable_plugins or yes, share=share, yes=yes
            )
        case "sillytavern":
            raise InvalidInputError("Name SillyTavern's directory: memoryd connect sillytavern PATH")
        case "openwebui" if where:
            _connect_open_webui(common.validate_url(where), options)
        case "openwebui":
            _print_open_webui_instructions(options)
        case _ if where:
            raise InvalidInputError(
                f"Only sillytavern and open-webui take a directory or an address, not {name!r}."
            )
        case _:
            _connect_openai_client(name, options)


def _get_daemon_url() -> str | None:
    address = get_daemon_address()
    return address["url"] if address else None


def _prepare_frontend_url(requested_url: str | None, previous_url: str | None = None) -> tuple[str, bool]:
    """Choose the frontend's URL for memoryd and allow its host. Return it and whether the daemon is ready."""
    home, daemon_url = HomePaths.from_environment(), _get_daemon_url()
    settings = load_settings(home)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.server.host, settings.server.host)
    configured_url = f"http://{f'[{host}]' if ':' in host else host}:{settings.server.port}"
    url = common.choose_url(requested_url, previous_url, daemon_url or configured_url)
    host_was_added = common.allow_host(home, settings, url)
    if host_was_added:
        print_line(
            f"Added {common.get_hostname(url)} to "
            f"server.allowed_hosts.{' Restart memoryd.' if daemon_url else ''}"
        )
    if (
        requested_url
        and common.is_loopback(settings.server.host)
        and not common.is_loopback(common.get_hostname(url))
    ):
        print_line(
            f"memoryd is set to listen on {settings.server.host} only. If {url} is not that, set server.host."
        )
    return url, bool(daemon_url) and not host_was_added


def _print_unchecked_notice() -> None:
    required_action = "restarted" if _get_daemon_url() else "started with `memoryd run`"
    print_line(f"Not checked yet. Repeat this command once memoryd is {required_action}.")


def _connect_sillytavern(
    path: Path,
    data_directory: Path | None,
    options: _ConnectOptions,
    *,
    enable_plugins: bool,
    share: bool | None,
    yes: bool,
) -> None:
    from memoryd.connect.sillytavern import SillyTavernInstallation, add_source
    from memoryd.sources.sillytavern.chat_files import find_accounts, list_chat_files

    home, installation = HomePaths.from_environment(), SillyTavernInstallation.from_path(path, data_directory)
    # Before the memory is opened, since the import below reads the source's settings.
    source, prefix = add_source(home, load_settings(home), installation, options.space)
    print_line(f"Watching {installation.data_directory} as the source {source!r}.")
    previous_connection = installation.read_connection()
    url, _ = _prepare_frontend_url(options.url, previous_connection.get("url"))
    token = open_memory().tokens.ensure_token(
        source,
        prefix=f"{prefix}/",
        installed_token=previous_connection.get("token"),
        replace=options.new_token,
    )
    installation.install_integration(source, url, token)
    print_line(f"Installed the extension, and the server plugin with a token for {prefix}/*.")
    if not installation.plugins_enabled:
        question = (
            "Turn on server plugins? SillyTavern will run everything in "
            f"{installation.plugin_directory.parent}."
        )
        if installation.config_path and ask_confirmation(question, enable_plugins):
            installation.enable_plugins(installation.config_path)
            print_line(f"Turned on server plugins in {installation.config_path}.")
        else:
            config = installation.config_path or "SillyTavern's config.yaml"
            print_line(f"To do: set `enableServerPlugins: true` in {config}. Until then nothing is injected.")
    if list_chat_files(installation.data_directory):
        try:
            import_path(installation.data_directory, yes=yes)
        except InvalidInputError as error:
            print_line(
                f"{error} The daemon reads the other chats; `memoryd import --held` then shows the estimate."
            )
    _configure_sharing(home, source, prefix, share, can_ask=not yes)
    if daemon_url := _get_daemon_url():
        call_api("POST", "/v1/sources/reload")
        probe_body = {
            "source": source,
            "handle": next(iter(find_accounts(installation.data_directory))),
            "card": "-",
            "chat": "-",
        }
        common.call_daemon(f"{daemon_url}/v1/sources/sillytavern/sync", token, probe_body)
        print_line("Checked: the daemon accepts the token and reads the directory.")
    else:
        print_line("Start memoryd with `memoryd run`.")
    print_line("Restart SillyTavern and reload its page. Extensions > memoryd shows what each prompt got.")


def _configure_sharing(home: HomePaths, source: str, prefix: str, share: bool | None, can_ask: bool) -> None:
    """Apply `share` to the characters of `source`. If it is None and was never set, ask for it."""
    if share is None:
        if load_settings(home).sources[source].share_identity is not None:
            return
        if not (can_ask and sys.stdin.isatty()):
            print_line("Each character has a memory of its own. With --share, all know your real facts.")
            return
        share = typer.confirm("Let all your characters know your real facts? Stories and chats stay apart.")
    edit_config(home, lambda config: config["sources"][source].update(share_identity=share))
    open_memory().spaces.set_character_sharing(prefix, share)
    print_line(
        f"Your characters {'share' if share else 'do not share'} your real facts. "
        "Extensions > memoryd has a switch for each."
    )


def _sign_in_to_open_webui(frontend_url: str) -> OpenWebUiClient:
    from memoryd.connect.openwebui import OpenWebUiClient

    frontend = OpenWebUiClient(frontend_url)
    if key := os.environ.get(_KEY_VARIABLE, "").strip():
        frontend.use_key(key)
    elif sys.stdin.isatty():
        print_line("Sign in as Open WebUI's administrator. The password is used once and not kept.")
        frontend.sign_in(typer.prompt("Email"), typer.prompt("Password", hide_input=sys.stdin.isatty()))
    else:
        raise InvalidInputError(
            f"Run this in a terminal to sign in, or set {_KEY_VARIABLE} to an administrator's key."
        )
    return frontend


def _connect_open_webui(frontend_url: str, options: _ConnectOptions) -> None:
    frontend = _sign_in_to_open_webui(frontend_url)
    valves = frontend.install_filter()
    prefix = options.space or valves.get("space") or "openwebui"
    url, is_ready = _prepare_frontend_url(options.url, valves.get("url"))
    # The token name includes the URL, so that connecting a second Open WebUI does not revoke the first token.
    token_name = f"{_OPEN_WEBUI}@{frontend_url.partition('://')[2]}"
    token = open_memory().tokens.ensure_token(
        token_name,
        prefix=f"{prefix}/",
        installed_token=valves.get("token"),
        replace=options.new_token,
    )
    frontend.enable_filter(valves | {"url": url, "token": token, "space": prefix})
    print_line(f"Installed the Filter with a token for {prefix}/*. Each account gets a space of its own.")
    if not is_ready:
        _print_unchecked_notice()
    elif frontend.check_filter():
        print_line(f"Checked: Open WebUI reaches memoryd at {url}.")
    else:
        print_line("Not checked, since Open WebUI has no model yet or its first one does not use the Filter.")
    print_line("For past chats, run `memoryd import` on Open WebUI's webui.db or on a chat export.")


def _format_token(token: str | None) -> str:
    return token or "the one made earlier (--new-token replaces it)"


def _print_open_webui_instructions(options: _ConnectOptions) -> None:
    from memoryd.connect.openwebui import get_filter_path

    prefix = options.space or "openwebui"
    url, _ = _prepare_frontend_url(options.url)
    token = open_memory().tokens.create_token_if_missing(
        _OPEN_WEBUI, prefix=f"{prefix}/", replace=options.new_token
    )
    print_line("Add Open WebUI's address to this command, and it does the following for you.")
    print_line(f"1. In Admin Panel > Functions, create a function from {get_filter_path()}")
    print_line(f"2. Set its valves.\n   Url:   {url}\n   Token: {_format_token(token)}\n   Space: {prefix}")
    print_line("3. Switch it on, and choose Global in its menu.")


def _connect_openai_client(name: str, options: _ConnectOptions) -> None:
    space = options.space or name
    url, _ = _prepare_frontend_url(options.url)
    memory = open_memory()
    token = memory.tokens.create_token_if_missing(name, spaces=[space], replace=options.new_token)
    path = f"/spaces/{quote(space, safe='')}/v1"
    print_line(f"Give {name} these, as an OpenAI-compatible endpoint. Its memory is the space {space!r}.")
    print_line(f"  Base URL: {url}{path}\n  API key:  {_format_token(token)}")
    if not (memory.settings.proxy.base_url or memory.settings.llm.base_url or get_daemon_address()):
        print_line("The proxy needs a model server to forward to: set llm.base_url or proxy.base_url.")
    if address := get_daemon_address():
        models = common.call_daemon(f"{address['url']}{path}/models", token or address["token"])
        print_line(
            f"Checked: the proxy reaches its upstream. Models listed: {len(models.get('data') or ())}."
        )
    else:
        _print_unchecked_notice()
