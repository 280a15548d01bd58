"""The `page` command."""

from memoryd.cli.client import get_daemon_address
from memoryd.cli.output import print_line
from memoryd.core.errors import UnavailableError
from memoryd.server.ui.login_links import create_login_link


def print_login_link() -> None:
    """Print a link that logs in to the web page, once and within ten minutes."""
    if not (address := get_daemon_address()):
        raise UnavailableError(
            "The page needs the daemon, which is not running. Start it with `memoryd run`."
        )
    print_line(create_login_link(address["url"], address["token"]))
