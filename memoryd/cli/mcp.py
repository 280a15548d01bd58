"""The `mcp` command."""

import signal

from memoryd.cli.client import call_api
from memoryd.cli.output import SpaceOption
from memoryd.core.types import DEFAULT_SPACE


def serve_mcp(space: SpaceOption = None) -> None:
    """Serve one space to an MCP client, over standard input and output."""
    from memoryd.server.mcp import create_server

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # otherwise Ctrl-C blocks on the stdin reader
    create_server(space or DEFAULT_SPACE, call_api).run()
