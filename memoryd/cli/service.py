"""The `service` command group."""

import os
import platform
import shlex
import sys
from typing import Annotated

import typer

from memoryd.cli.output import print_line
from memoryd.core.errors import InvalidInputError
from memoryd.core.paths import HomePaths, write_private_file

app = typer.Typer(help="Run the daemon under systemd.", no_args_is_help=True)


@app.command("install")
def install_unit(
    system: Annotated[
        bool, typer.Option("--system", help="A sandboxed system unit, not a user unit.")
    ] = False,
) -> None:
    """Write a unit that runs the daemon as you, on your present memory."""
    from platformdirs import user_config_path

    from memoryd.cli import systemd
    from memoryd.core.config import load_settings

    if platform.system() != "Linux":
        raise InvalidInputError(
            f"systemd requires Linux. On {platform.system()}, have the service manager start `memoryd run`."
        )
    # mypy requires the sys.platform check, because Windows has no os.geteuid.
    if sys.platform == "linux" and os.environ.get("SUDO_USER") and os.geteuid() == 0:
        raise InvalidInputError(
            "Run this without sudo, so that the unit is made for your user and your files."
        )
    home = HomePaths.from_environment()
    text = systemd.render_unit(home, load_settings(home), system)
    for directory in systemd.list_required_directories(home):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = (home.data_directory if system else user_config_path() / "systemd" / "user") / "memoryd.service"
    write_private_file(path, text)
    print_line(f"Wrote {path}. To start it now and at every boot:\n")
    if system:
        print_line(f"  sudo install -m 644 {shlex.quote(str(path))} /etc/systemd/system/")
        print_line("  sudo systemctl daemon-reload && sudo systemctl enable --now memoryd")
    else:
        print_line("  systemctl --user daemon-reload && systemctl --user enable --now memoryd")
        print_line("  loginctl enable-linger")
    memoryd_variables = {name for name in os.environ if name.startswith("MEMORYD_")}
    if ignored_variables := sorted(memoryd_variables - {"MEMORYD_HOME"}):
        print_line(
            f"\nThe service will not see {', '.join(ignored_variables)}. Put those settings in "
            f"{home.config_path}."
        )
