"""Discovery of a SillyTavern installation, and installation of the extension and server plugin."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
import yaml

from memoryd.core.config import Settings, edit_config
from memoryd.core.errors import InvalidInputError
from memoryd.core.paths import HomePaths, get_bundled_directory, write_private_file
from memoryd.sources.sillytavern.chat_files import RECORDER, find_accounts

_NAME = "memoryd"
_PLUGINS_SETTING = "enableServerPlugins"
_PLUGINS_SETTING_LINE = re.compile(rf"^({_PLUGINS_SETTING} *:)[ \t]*[^\s#]*".encode(), re.MULTILINE)
_TIMEOUT_SECONDS = 3


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot use {error.filename or path}: {error.strerror}.") from None


def _read_config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        with _translate_os_errors(path):
            config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise InvalidInputError(f"{path} is not valid YAML. SillyTavern cannot read it either.")
    return config


@dataclass(frozen=True)
class SillyTavernInstallation:
    root_directory: Path  # holds plugins/
    data_directory: Path
    config_path: Path | None

    @classmethod
    def from_path(cls, path: Path, data_directory: Path | None = None) -> SillyTavernInstallation:
        """Locate the installation at `path`: a checkout, a Docker volume, or the data inside either."""
        path = path.expanduser().resolve()
        with _translate_os_errors(path):
            candidates = [path, *path.parents[:2]] if find_accounts(path) else [path]
            root_directory = next(
                (directory for directory in candidates if (directory / "plugins").is_dir()), None
            )
            if root_directory is None:
                raise InvalidInputError(
                    f"{path} is not SillyTavern's directory. Name the one that holds plugins/, "
                    "and add --data if its data is elsewhere."
                )
            data_directory = data_directory and data_directory.expanduser().resolve()
            # An npm installation keeps config.yaml next to the data directory.
            directories = [
                root_directory,
                root_directory / "config",
                *([data_directory.parent] if data_directory else []),
            ]
            config_path = next(
                (file for directory in directories if (file := directory / "config.yaml").is_file()), None
            )
            data_directory = (
                data_directory
                or (root_directory / str(_read_config(config_path).get("dataRoot") or "data")).resolve()
            )
            if not find_accounts(data_directory):
                raise InvalidInputError(
                    f"{data_directory} holds no SillyTavern account. Start SillyTavern once, or use --data."
                )
        return cls(root_directory, data_directory, config_path)

    @property
    def plugin_directory(self) -> Path:
        return self.root_directory / "plugins" / _NAME

    @property
    def connection_file(self) -> Path:
        """The plugin's settings file, in a directory that SillyTavern never serves to a browser."""
        return self.plugin_directory / "connection.json"

    @property
    def extension_directories(self) -> list[Path]:
        """The shared extension directory if there is one, or else one for each account."""
        for shared_path in ("public/scripts/extensions", "extensions"):
            if (directory := self.root_directory / shared_path).is_dir():
                return [
                    directory / _NAME if shared_path == "extensions" else directory / "third-party" / _NAME
                ]
        return [account / "extensions" / _NAME for account in find_accounts(self.data_directory).values()]

    @property
    def plugins_enabled(self) -> bool:
        return _read_config(self.config_path).get(_PLUGINS_SETTING) is True

    def enable_plugins(self, config_path: Path) -> None:
        """Set enableServerPlugins in `config_path`, preserving comments, line endings and permissions."""
        with _translate_os_errors(config_path):
            text, match_count = _PLUGINS_SETTING_LINE.subn(rb"\1 true", config_path.read_bytes())
            config_path.write_bytes(text if match_count else text + f"\n{_PLUGINS_SETTING}: true\n".encode())

    def read_connection(self) -> dict[str, Any]:
        """Return the plugin's saved settings, or an empty dictionary if they cannot be read."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.connection_file.read_bytes()))
        return {}

    def install_integration(self, source: str, url: str, token: str) -> None:
        connection = {"timeout_seconds": _TIMEOUT_SECONDS, **self.read_connection()}
        connection |= {"url": url, "token": token, "source": source}
        with _translate_os_errors(self.root_directory):
            extension_targets = [("extension", directory) for directory in self.extension_directories]
            for part, directory in [("plugin", self.plugin_directory), *extension_targets]:
                shutil.copytree(
                    get_bundled_directory("integrations") / "sillytavern" / part,
                    directory,
                    dirs_exist_ok=True,
                )
            write_private_file(self.connection_file, json.dumps(connection, indent=2) + "\n")


def add_source(
    home: HomePaths, settings: Settings, installation: SillyTavernInstallation, space: str | None
) -> tuple[str, str]:
    """Add `installation` to the configured sources if missing. Return the source's name and space prefix."""
    account_directories = set(find_accounts(installation.data_directory).values())
    sillytavern_sources = {
        name: source for name, source in settings.sources.items() if source.kind == RECORDER
    }
    watched_directories = {
        name: set(find_accounts(source.path).values())
        for name, source in sillytavern_sources.items()
        if source.path
    }
    name = next(
        (name for name, directories in watched_directories.items() if directories & account_directories), None
    )
    # A moved installation still has its source name in connection.json, and so keeps its spaces.
    previous_name = installation.read_connection().get("source")
    if name is None and previous_name in sillytavern_sources and not watched_directories.get(previous_name):
        name = previous_name
    if name is not None:
        prefix = sillytavern_sources[name].space or RECORDER
        if space not in (None, prefix):
            raise InvalidInputError(
                f"This directory is connected already, with spaces under {prefix!r}. Leave out --space."
            )
        if not watched_directories.get(name):
            edit_config(
                home, lambda config: config["sources"][name].update(path=str(installation.data_directory))
            )
        return name, prefix
    prefixes = {source.space or RECORDER for source in sillytavern_sources.values()}
    if space in prefixes:
        raise InvalidInputError(
            f"Another SillyTavern keeps its spaces under {space!r}. Choose another --space."
        )
    names = (RECORDER if number == 1 else f"{RECORDER}-{number}" for number in count(1))
    name = next(name for name in names if name not in settings.sources and (space or name not in prefixes))
    prefix = space or name
    source = {"kind": RECORDER, "path": str(installation.data_directory)} | (
        {} if prefix == RECORDER else {"space": prefix}
    )
    edit_config(home, lambda config: config.setdefault("sources", tomlkit.table(True)).update({name: source}))
    return name, prefix
