"""Paths of memoryd's files. Every command imports this module, so it must import quickly."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class HomePaths:
    data_directory: Path
    config_path: Path

    @classmethod
    def from_directory(cls, directory: Path) -> HomePaths:
        directory = directory.expanduser().absolute()
        return cls(directory, directory / "config.toml")

    @classmethod
    def from_environment(cls) -> HomePaths:
        if directory := os.environ.get("MEMORYD_HOME"):
            return cls.from_directory(Path(directory))
        from platformdirs import user_config_path, user_data_path

        return cls(user_data_path("memoryd"), user_config_path("memoryd") / "config.toml")

    @property
    def database_path(self) -> Path:
        return self.data_directory / "memoryd.db"

    @property
    def token_path(self) -> Path:
        return self.data_directory / "token"

    @property
    def address_path(self) -> Path:
        """The file from which the CLI reads the running daemon's URL and token."""
        return self.data_directory / "daemon.json"

    @property
    def lock_path(self) -> Path:
        return self.data_directory / "daemon.lock"

    @property
    def index_directory(self) -> Path:
        return self.data_directory / "index"

    @property
    def backup_directory(self) -> Path:
        return self.data_directory / "backups"

    def get_identity(self) -> list[int]:
        """Return the data directory's device and inode, which a symlink shares and a copy does not."""
        status = self.data_directory.stat()
        return [status.st_dev, status.st_ino]


def write_private_file(path: Path, text: str) -> None:
    """Atomically replace `path` with a file that contains `text` and has mode 0600."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.{os.getpid()}")
    temp_path.touch(mode=0o600)
    temp_path.write_text(text, "utf-8")
    temp_path.replace(path)


def get_bundled_directory(name: str) -> Path:
    """Return the project's top-level directory `name`, which a wheel ships inside the package."""
    package_directory = Path(__file__).parents[1]
    return (
        package_directory / "bundled" / name
        if (package_directory / "bundled").is_dir()
        else package_directory.parent / name
    )
