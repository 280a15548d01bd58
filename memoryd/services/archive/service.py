"""Backup, restore, export and import of the whole memory."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Literal

from memoryd.core.config import Settings
from memoryd.core.errors import NotFoundError
from memoryd.core.paths import HomePaths
from memoryd.services.archive import backups, jsonl, markdown
from memoryd.services.database import open_database
from memoryd.store.database import Database
from memoryd.store.messages import ingestion
from memoryd.store.system import spaces
from memoryd.store.transfer import files

ExportFormat = Literal["jsonl", "markdown"]


class ArchiveService:
    def __init__(self, db: Database, home: HomePaths) -> None:
        self._db, self._home = db, home

    def create_backup(self, path: Path | None = None) -> Path:
        """Write a consistent backup to the file or directory `path`, by default the backup directory."""
        if path is None or path.is_dir():
            path = backups.build_backup_path(path or self._home.backup_directory)
        return backups.write_backup(self._db, path)

    def create_migration_backup(self) -> Path:
        return backups.write_backup(
            self._db, backups.build_backup_path(self._home.backup_directory, backups.BEFORE_MIGRATION)
        )

    def restore_backup(self, path: Path) -> backups.RestoreResult:
        """Replace the whole database with the backup at `path`. The caller must hold the daemon lock."""
        return backups.restore_backup(self._home, self._db, path)

    def export_spaces(
        self, space_names: Sequence[str] | None = None, format: ExportFormat = "jsonl"
    ) -> Iterator[str]:
        """Stream an export of `space_names`, or of all spaces, lazily from one snapshot."""
        ingestion.ingest_all_changes(self._db)
        with self._db.read() as session:
            names = [space.name for space in spaces.list_spaces(session)]
        for name in set(space_names or ()).difference(names):
            raise NotFoundError(f"There is no space {name!r}.")
        return map(
            "".join,
            batched(
                self._stream_export(
                    names if space_names is None else space_names, format, space_names is None
                ),
                200,
            ),
        )

    def _stream_export(
        self, names: Sequence[str], format: ExportFormat, is_full_export: bool
    ) -> Iterator[str]:
        with self._db.read() as session:
            files.begin_snapshot_read(session)
            if format == "jsonl":
                yield from jsonl.stream_jsonl(session, names, is_full_export)
            else:
                yield from (chunk for name in names for chunk in markdown.stream_markdown(session, name))

    def is_export_file(self, path: Path) -> bool:
        """Return True if the first bytes of `path` are those of a JSON Lines export."""
        return jsonl.is_export_file(path)

    def import_export_file(self, path: Path, space: str | None = None) -> jsonl.ExportImportReport:
        """Merge the export at `path` into the database. `space` renames the export's only space."""
        report = jsonl.import_jsonl(self._db, path, space)
        if report.forgotten_count and self._db.path:
            files.purge_deleted_data(self._db)
        return report


def restore_database(home: HomePaths, settings: Settings, path: Path) -> backups.RestoreResult:
    """Restore the backup at `path` without migrating the current database, which may be corrupt."""
    with closing(open_database(home, settings)) as db:
        return ArchiveService(db, home).restore_backup(path)
