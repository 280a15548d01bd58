"""The `run` command."""

import os
import sys
from typing import Annotated

import typer

from memoryd.cli.client import get_daemon_address
from memoryd.core.paths import HomePaths
from memoryd.server.ui.login_links import LINK_LIFETIME_MINUTES, create_login_link


def run_daemon(
    host: Annotated[str | None, typer.Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = None,
) -> None:
    """Run the daemon in the foreground."""
    from memoryd.core.config import load_settings
    from memoryd.daemon import process

    home = HomePaths.from_environment()
    settings = load_settings(home)
    settings.server.host = host or settings.server.host
    settings.server.port = settings.server.port if port is None else port

    def print_startup_message(url: str, token: str) -> None:
        print(f"memoryd is running at {url}, with its files in {home.data_directory}", flush=True)
        # Other users may be able to read the journal, so no login link is written to it.
        logs_to_journal = "JOURNAL_STREAM" in os.environ and not sys.stdout.isatty()
        if logs_to_journal or not (address := get_daemon_address()):
            print(f"Its page is at {url}/ui. `memoryd page` prints a link that logs in.", flush=True)
        else:
            print(f"Its page: {create_login_link(url, address['token'])}", flush=True)
            print(
                f"The link logs in once, within {LINK_LIFETIME_MINUTES} minutes. `memoryd page` "
                "prints another.",
                flush=True,
            )

    process.run_daemon(home, settings, print_startup_message)
