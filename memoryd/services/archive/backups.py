"""Creating, scrubbing and restoring backups. A backup is one SQLite file, whatever the source database."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from tempfile import mkstemp

from memoryd.core.errors import InvalidInputError, MemorydError, UnavailableError
from memoryd.core.paths import HomePaths
from memoryd.store.database import Database, SpaceTransaction, lock_out_other_processes
from memoryd.store.erasure import erase
from memoryd.store.messages import ingestion
from memoryd.store.migrate import list_schema_versions, migrate_database
from memoryd.store.system import spaces
from memoryd.store.transfer import files, sequences

BEFORE_MIGRATION, BEFORE_RESTORE = "before-migration", "before-restore"
_SQLITE_HEADER = b"SQLite format 3\0"
_TEMP_FILE_PREFIX = ".memoryd-draft-"
# SQLite reports a page size that differs from the backup's as READONLY.
_UNWRITABLE_FILE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY)


def build_backup_path(directory: Path, label: str = "memoryd") -> Path:
    stem = f"{label}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    paths = (directory / f"{stem}{f'-{number}' if number > 1 else ''}.db" for number in count(1))
    return next(path for path in paths if not path.exists())


def _delete_database_files(path: Path) -> None:
    for file_path in files.list_database_files(path):
        file_path.unlink(missing_ok=True)


@contextmanager
def _create_temp_file(path: Path) -> Iterator[Path]:
    """Yield an empty owner-only file next to `path`, and delete it afterwards unless it was renamed."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = mkstemp(dir=path.parent, prefix=_TEMP_FILE_PREFIX)
        os.close(descriptor)
        try:
            yield Path(name)
        finally:
            _delete_database_files(Path(name))
    except OSError as error:
        raise UnavailableError(
            f"Cannot write {path}: {error.strerror}. Check the directory and the disk."
        ) from None


def _sync_and_rename(temp_path: Path, path: Path) -> None:
    with temp_path.open("rb+") as file:
        os.fsync(file.fileno())
    temp_path.replace(path)


@contextmanager
def create_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success. `path` must not exist."""
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} exists already. Choose another name.")
    with _create_temp_file(path) as temp_path:
        yield temp_path
        _sync_and_rename(temp_path, path)


def write_backup(db: Database, path: Path) -> Path:
    with create_file_atomically(path) as temp_path:
        files.write_snapshot(db, temp_path)
    return path


def _list_backup_files(home: HomePaths) -> list[Path]:
    """Return the files in the backup directory and its subdirectories, newest first."""
    paths = (
        path
        for path in home.backup_directory.rglob("*")
        if not path.name.endswith(("-wal", "-shm", "-journal"))
    )
    return sorted((path for path in paths if path.is_file()), key=lambda path: -path.stat().st_mtime)


def _replay_all_erasures(newer_db: Database, older_db: Database) -> bool:
    with newer_db.read() as newer_session, older_db.transaction() as session:
        names = [space.name for space in spaces.list_spaces(newer_session)]
        return (
            sum(erase.replay_erasures(SpaceTransaction.begin(session, name), newer_session) for name in names)
            > 0
        )


def scrub_backups(home: HomePaths, db: Database, erase_matches: Callable[[Database], bool]) -> list[str]:
    """Erase what `db` has forgotten from each backup in `home`. Return a warning for each one that failed.

    `erase_matches` is also called on each backup, and returns True if it erased anything.
    """
    warnings = [
        f"{path.relative_to(home.backup_directory)} in the backup directory, which is a directory symlink."
        for path in home.backup_directory.rglob("*")
        if path.is_symlink() and path.is_dir()
    ]
    for path in _list_backup_files(home):
        # A backup that the user moved to a subdirectory is never deleted.
        is_automatic = path.parent == home.backup_directory and path.name.startswith(
            (BEFORE_MIGRATION, BEFORE_RESTORE, _TEMP_FILE_PREFIX)
        )
        try:
            if not _scrub_backup(path, db, erase_matches, is_automatic):
                raise InvalidInputError("it cannot be cleared")
        except MemorydError, OSError:
            with suppress(OSError):
                if is_automatic:
                    _delete_database_files(path)
            if path.exists():
                name = path.relative_to(home.backup_directory)
                warnings.append(f"{name} in the backup directory, which could not be cleared. Delete it.")
    return warnings


def _scrub_backup(
    path: Path, db: Database, erase_matches: Callable[[Database], bool], is_automatic: bool
) -> bool:
    if path.name.startswith(_TEMP_FILE_PREFIX):
        return False
    with closing(files.open_sqlite_file(path)) as backup:
        schema_version = files.read_schema_version(backup)
        # Upgrading an automatic backup would defeat its purpose.
        if schema_version is None or (is_automatic and schema_version != list_schema_versions()[-1]):
            return False
        migrate_database(backup, lambda: None)
        ingestion.ingest_all_changes(backup)
        change_flags = [erase_matches(backup), _replay_all_erasures(db, backup)]
        # The file that a restore replaced is not a vacuumed copy, so its free pages may contain any text.
        return files.purge_deleted_data(
            backup, vacuum=any(change_flags) or path.name.startswith((BEFORE_MIGRATION, BEFORE_RESTORE))
        )


@dataclass(frozen=True)
class RestoreResult:
    previous_database_path: Path | None  # the backup of the database that was replaced
    erasures_replayed: bool  # text forgotten after the backup was erased from it
    dropped_token_names: list[str]


def restore_backup(home: HomePaths, db: Database, backup: Path) -> RestoreResult:
    """Replace `db` with `backup`. `db` may be corrupt, and no daemon may be using it."""
    with _create_temp_file(db.path or home.database_path) as temp_path:
        _copy_and_validate(backup, temp_path)
        with closing(files.open_sqlite_file(temp_path)) as restored_db:
            migrate_database(restored_db, lambda: None)
            erasures_replayed, dropped_token_names = False, []
            if _apply_later_erasures(restored_db, db):
                with (
                    suppress(UnavailableError),
                    db.read() as current_session,
                    restored_db.transaction() as session,
                ):
                    erasures_replayed, dropped_token_names = True, files.copy_tokens(session, current_session)
            for other_path in (
                path
                for path in _list_backup_files(home)
                if not erasures_replayed and not path.samefile(backup)
            ):
                with closing(files.open_sqlite_file(other_path)) as other_backup:
                    _apply_later_erasures(restored_db, other_backup)
            with restored_db.transaction() as session:
                files.clear_leases(session)
                for space in spaces.list_spaces(session):
                    SpaceTransaction.begin(session, space.name).invalidate_indexes()
            files.purge_deleted_data(restored_db)
            previous_path = build_backup_path(home.backup_directory, BEFORE_RESTORE)
            if not db.path:
                _replace_postgres(db, restored_db, previous_path)
        if db.path:
            db.close()
            _replace_sqlite(db.path, temp_path, previous_path)
        for index_path in home.index_directory.glob("*"):
            index_path.unlink()
    return RestoreResult(
        previous_path if previous_path.exists() else None, erasures_replayed, dropped_token_names
    )


def _copy_and_validate(backup: Path, temp_path: Path) -> None:
    try:
        with backup.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
                raise InvalidInputError(
                    f"{backup} is not a backup. To bring in an export, use `memoryd import`."
                )
    except OSError as error:
        raise InvalidInputError(f"Cannot read {backup}: {error.strerror}.") from None
    try:
        files.copy_sqlite_file(backup, temp_path)
    except sqlite3.Error as error:
        raise InvalidInputError(f"Cannot restore {backup}: {error}. Nothing was changed.") from None
    with closing(files.open_sqlite_file(temp_path)) as restored_db:
        if files.read_schema_version(restored_db) is None or not files.passes_integrity_check(restored_db):
            raise InvalidInputError(
                f"{backup} is damaged, or is not a backup of memoryd. Nothing was changed."
            )


def _apply_later_erasures(restored_db: Database, newer_db: Database) -> bool:
    """Apply the erasures and id sequences of `newer_db` to `restored_db`.

    Return False if it is unreadable.
    """
    if newer_db.path and not newer_db.path.exists():
        return False
    try:
        if files.read_schema_version(newer_db) != list_schema_versions()[-1]:
            return False
        _replay_all_erasures(newer_db, restored_db)
        with newer_db.read() as newer_session, restored_db.transaction() as session:
            sequences.advance_sequences(session, sequences.get_last_ids(newer_session))
    except UnavailableError:
        return False
    return True


def _replace_postgres(db: Database, restored_db: Database, previous_path: Path) -> None:
    db.close()  # this process's pooled connections would count as other users
    with db.transaction() as session:
        lock_out_other_processes(session)
    if files.read_schema_version(db):
        write_backup(db, previous_path)
    migrate_database(db, lambda: None)
    db.close()
    files.replace_contents(db, restored_db)


def _replace_sqlite(path: Path, temp_path: Path, previous_path: Path) -> None:
    """Overwrite `path` with `temp_path` in place, saving the old contents to `previous_path`.

    The inode is kept: after a rename, an open connection would write to the unlinked file.
    """

    def save_previous_database() -> None:
        with create_file_atomically(previous_path) as target:
            files.copy_sqlite_file(path, target)

    if not path.exists():
        _delete_database_files(path)
        _sync_and_rename(temp_path, path)
        return
    try:
        files.overwrite_database(temp_path, path, on_locked=save_previous_database)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _UNWRITABLE_FILE_CODES:
            raise UnavailableError(f"Cannot restore to {path}: {error}. Nothing was changed.") from None
        _replace_damaged_file(path, temp_path, previous_path)


def _replace_damaged_file(path: Path, temp_path: Path, previous_path: Path) -> None:
    if files.has_open_connections(path):
        raise UnavailableError(
            f"{path} is damaged, and another program has it open. Close it. Nothing was changed."
        )
    previous_path.parent.mkdir(mode=0o700, exist_ok=True)
    source_paths, target_paths = files.list_database_files(path), files.list_database_files(previous_path)
    for source_path, target_path in zip(source_paths, target_paths, strict=True):
        if source_path.exists():
            shutil.copy(source_path, target_path)
    for journal in files.list_database_files(path)[1:]:
        journal.unlink(missing_ok=True)
    with temp_path.open("rb") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
