"""Location of the configured database. Nothing here connects to it or migrates it."""

from pathlib import Path

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths
from memoryd.store.database import Database, get_sqlite_path


def open_database(home: HomePaths, settings: Settings) -> Database:
    url = settings.database_url
    return Database(url.get_secret_value() if url else f"sqlite:///{home.database_path}", settings.zone)


def get_database_name(home: HomePaths, settings: Settings) -> str:
    """Return a label that identifies the database and contains no password."""
    return open_database(home, settings).name


def list_sqlite_paths(settings: Settings) -> list[Path]:
    """Return the SQLite files that `settings.database_url` and `settings.sources` name."""
    urls = [settings.database_url, *(source.url for source in settings.sources.values())]
    return [path for url in urls if url and (path := get_sqlite_path(url.get_secret_value()))]
