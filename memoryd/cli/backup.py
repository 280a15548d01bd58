"""The `backup`, `restore` and `export` commands."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from memoryd.cli.client import open_memory
from memoryd.cli.output import SpaceFilterOption, YesOption, ask_confirmation, print_line
from memoryd.core.errors import InvalidInputError
from memoryd.core.paths import HomePaths


def create_backup(
    path: Annotated[
        str | None, typer.Argument(help="A new file or a directory; default: `backups/`.")
    ] = None,
) -> None:
    """Copy the whole memory to one file. The daemon may keep running."""
    if path and path.endswith(("/", os.sep)) and not Path(path).is_dir():
        raise InvalidInputError(f"There is no directory {path}. Make it, or mount its drive.")
    print_line(f"Backed up to {open_memory().archive.create_backup(Path(path) if path else None)}")


def restore_backup(
    path: Annotated[Path, typer.Argument(help="A file made by `memoryd backup`.")], yes: YesOption = False
) -> None:
    """Replace the whole memory with a backup. Stop the daemon first."""
    from memoryd.core.config import load_settings
    from memoryd.daemon.process import hold_daemon_lock
    from memoryd.services.archive.service import restore_database

    home = HomePaths.from_environment()
    # Do not open a Memory, since the current database may be corrupt.
    with hold_daemon_lock(home):
        settings = load_settings(home)
        confirmation_prompt = "Replace the whole memory with this backup? The present one is kept beside it."
        if not ask_confirmation(confirmation_prompt, yes):
            sys.exit("Nothing was restored." + ("" if sys.stdin.isatty() else " Add --yes to go ahead."))
        result = restore_database(home, settings, path)
    print_line(f"Restored {path}")
    if result.previous_database_path:
        print_line(f"The memory as it was is kept in {result.previous_database_path}")
    if result.previous_database_path and not result.erasures_replayed:
        print_line(
            "It could not be read, so check for anything forgotten, and any token revoked, since the backup."
        )
    if token_names := ", ".join(result.dropped_token_names):
        print_line(
            f"Tokens left out, since they may have been revoked: {token_names}. Connect their "
            "frontends again."
        )


def export_memory(
    path: Annotated[Path | None, typer.Argument(help="A new file; default: standard output.")] = None,
    space: SpaceFilterOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="For reading. Implied by a .md file.")] = False,
) -> None:
    """Write a space or everything as JSON Lines, which `import` restores, or as Markdown."""
    from memoryd.services.archive.backups import create_file_atomically

    is_markdown = markdown or (path is not None and path.suffix.lower() == ".md")
    chunks = open_memory().archive.export_spaces(
        [space] if space else None, "markdown" if is_markdown else "jsonl"
    )
    if path is None:
        sys.stdout.buffer.writelines(chunk.encode() for chunk in chunks)
        return
    with create_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(chunk.encode() for chunk in chunks)
    print_line(f"Exported to {path}")
