"""The command-line interface. Only the requested command is imported, to keep start-up fast."""

import os
import sys
from contextlib import closing
from importlib import import_module

import typer

from memoryd.core.errors import MemorydError

# Import paths instead of imports: loading every command would quadruple the start-up time of
# a command such as `memoryd query`. `memoryd --help` loads them all.
# Help panel: {command: "module:function or Typer group"}
COMMANDS = {
    "Running": {
        "run": "run:run_daemon",
        "init": "init:init_config",
        "demo": "demo:run_demo",
        "status": "status:show_status",
        "doctor": "doctor:run_checks",
        "service": "service:app",
    },
    "Reading": {
        "query": "query:search_memory",
        "facts": "facts:list_facts",
        "agenda": "agenda:show_agenda",
        "profile": "facts:show_profile",
        "show": "facts:show_memo",
        "context": "context:show_context",
        "page": "page:print_login_link",
    },
    "Correcting": {
        "remember": "edit:add_fact",
        "edit": "edit:edit_memo",
        "audience": "edit:set_audience",
        "pin": "edit:pin_memo",
        "withdraw": "edit:withdraw_memo",
        "revive": "edit:restore_memo",
        "conflicts": "conflicts:list_conflicts",
        "settle": "conflicts:settle_conflict",
        "forget": "forget:forget_target",
        "lore": "lore:app",
        "space": "space:app",
    },
    "Learning": {
        "import": "importing:import_path",
        "compact": "compact:compact_memory",
        "redo": "backlog:redo_extraction",
        "retry": "backlog:retry_failed",
    },
    "Connecting": {"connect": "connect:connect_frontend", "token": "token:app", "mcp": "mcp:serve_mcp"},
    "Keeping": {
        "backup": "backup:create_backup",
        "restore": "backup:restore_backup",
        "export": "backup:export_memory",
    },
}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"memoryd {version('memoryd')}")
        raise typer.Exit


def _handle_global_options(
    _: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    """Long-term memory for any chat frontend."""


def build_app(command_name: str | None = None) -> typer.Typer:
    """Build the Typer app with only `command_name`, or with every command if that name is unknown."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        callback=_handle_global_options,
    )
    is_known_command = any(command_name in commands for commands in COMMANDS.values())
    for panel, commands in COMMANDS.items():
        for name, import_path in commands.items():
            if name == command_name or not is_known_command:
                module, _, attribute = import_path.partition(":")
                command = getattr(import_module(f"{__name__}.{module}"), attribute)
                if isinstance(command, typer.Typer):
                    app.add_typer(command, name=name, rich_help_panel=panel)
                else:
                    app.command(name, rich_help_panel=panel)(command)
    return app


def main() -> None:
    os.umask(0o077)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads busy-wait, and the matrices are small
    try:
        with closing(sys.stdout):  # so that a failed flush is handled below
            build_app(next(iter(sys.argv[1:]), None))(prog_name="memoryd")
    except OSError as error:
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"memoryd: {error}")
    except MemorydError as error:
        from memoryd.cli.output import escape_control_characters

        sys.exit(f"memoryd: {escape_control_characters(str(error))}")
