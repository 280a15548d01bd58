"""Schema version checks and Alembic migrations."""

from collections.abc import Callable

import sqlalchemy as sa
from sqlmodel import Session

from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.paths import get_bundled_directory
from memoryd.store.database import Database

_ADVISORY_LOCK_ID = 0x6D656D6F


def get_schema_version(session: Session) -> str | None:
    if not sa.inspect(session.connection()).has_table("alembic_version"):
        return None
    return session.connection().scalar(sa.text("SELECT version_num FROM alembic_version"))  # type: ignore[no-any-return]


def list_schema_versions() -> list[str]:
    """Return the schema versions, oldest first.

    Reads file names, because importing Alembic slows start-up.
    """
    return sorted(
        path.name.partition("_")[0]
        for path in (get_bundled_directory("migrations") / "versions").glob("[0-9]*.py")
    )


def migrate_database(db: Database, create_backup: Callable[[], object]) -> None:
    """Apply pending migrations in one transaction. Call `create_backup` first, unless the database is new."""
    if db.path and not db.path.exists():
        try:
            db.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            db.path.touch(mode=0o600)
        except OSError as error:
            raise UnavailableError(
                f"Cannot create {db.path}: {error.strerror}. Check the directory."
            ) from None
    with db.read() as session:
        current_version = get_schema_version(session)
        has_foreign_table = current_version is None and sa.inspect(session.connection()).has_table("message")
        # Check again, because another daemon may have just created the schema.
        has_foreign_table = has_foreign_table and get_schema_version(session) is None
    versions = list_schema_versions()
    if current_version == versions[-1]:
        return
    if has_foreign_table:
        raise InvalidInputError(
            "This database has another program's `message` table. Attach it as a source instead."
        )
    if current_version is not None:
        if current_version not in versions:
            raise UnavailableError(
                f"The database has the newer format {current_version}. Upgrade memoryd to open it."
            )
        create_backup()
    upgrade_schema(db)


def upgrade_schema(db: Database, target_version: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    with db.transaction() as session:
        if not db.path:
            session.connection().execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))
        config = Config(attributes={"connection": session.connection()})
        config.set_main_option("script_location", str(get_bundled_directory("migrations")).replace("%", "%%"))
        command.upgrade(config, target_version)
