"""Generation of a systemd unit for the current user from the templates in systemd/."""

import getpass
import os
import sys
from pathlib import Path

from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

from memoryd.core.config import Settings
from memoryd.core.errors import InvalidInputError
from memoryd.core.paths import HomePaths, get_bundled_directory
from memoryd.services.database import list_sqlite_paths

# These variables determine file locations, so the service and the CLI must see the same values.
_PATH_VARIABLES = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
_REPLACED_LINE_PREFIXES = (
    "User=",
    "ExecStart=",
    "Environment=",
    "StateDirectory=",
    "# The system unit",
    "# The user unit",
)


def _quote_unit_value(value: object) -> str:
    if not (text := str(value)).isprintable():
        raise InvalidInputError(f"A unit file cannot hold the path {text!r}. Use only printable characters.")
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def list_required_directories(home: HomePaths) -> list[Path]:
    """Return the directories that must exist in advance, since the service's sandbox cannot create them."""
    return list(dict.fromkeys([home.data_directory, Path(HF_HOME), Path(HF_HUB_CACHE)]))


def _list_database_directories(settings: Settings) -> list[Path]:
    """Return the directories of all SQLite files. Even a reader must create -wal and -shm files there."""
    return [path.parent for path in list_sqlite_paths(settings)]


def render_unit(home: HomePaths, settings: Settings, is_system_unit: bool) -> str:
    variables = {name: os.environ[name] for name in _PATH_VARIABLES if os.environ.get(name)}
    if os.environ.get("MEMORYD_HOME"):
        variables["MEMORYD_HOME"] = str(home.data_directory)
    # -P keeps the working directory, which for a user unit is the home directory, off the import path.
    directives = [f"ExecStart={_quote_unit_value(sys.executable)} -P -m memoryd run"]
    directives += [f"Environment={_quote_unit_value(f'{name}={value}')}" for name, value in variables.items()]
    if is_system_unit:
        directives.append(f"User={getpass.getuser()}")
        writable_directories = dict.fromkeys(
            [*list_required_directories(home), *_list_database_directories(settings)]
        )
        directives += [
            f"ReadWritePaths={_quote_unit_value(f'-{directory}')}" for directory in writable_directories
        ]
    template = get_bundled_directory("systemd") / (
        "memoryd.service" if is_system_unit else "user/memoryd.service"
    )
    lines = [
        line
        for line in template.read_text("utf-8").splitlines()
        if not line.startswith(_REPLACED_LINE_PREFIXES)
    ]
    insert_index = lines.index("Type=notify") + 1
    return "\n".join([*lines[:insert_index], *directives, *lines[insert_index:]]) + "\n"
