"""Access to another program's database.

Read-only, except for a `fact_processed` column that the user maps.
"""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from memoryd.core.errors import InvalidInputError, UnavailableError, describe_missing_extra
from memoryd.core.text import collapse_whitespace

ExternalRow = dict[str, Any]


def _create_sqlite_engine(path: Path, mode: str) -> sa.Engine:
    def open_connection() -> sqlite3.Connection:
        # Neither mode creates a missing file.
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True)
        connection.text_factory = lambda data: data.decode(errors="replace")
        return connection

    # Connections are not pooled, so a replaced file is reopened.
    return sa.create_engine("sqlite://", creator=open_connection, poolclass=sa.NullPool, hide_parameters=True)


def _build_table_clause(name: str, *columns: str) -> sa.TableClause:
    schema, _, name = name.rpartition(".")
    return sa.table(name, *map(sa.column, dict.fromkeys(columns)), schema=schema or None)


def _build_equality_conditions(values: Mapping[str, Any]) -> Iterator[sa.ColumnElement[bool]]:
    """Yield a `column = value` condition for each of `values`, untyped to match an enum column too."""
    for name, value in values.items():
        untyped = sa.type_coerce(value, _PassthroughType())
        yield sa.column(name).is_(None) if value is None else sa.column(name) == untyped


class _PassthroughType(sa.types.UserDefinedType[Any]):
    cache_ok = True


class ExternalDatabase:
    def __init__(self, location: str | Path) -> None:
        """Create engines for `location`, which is a SQLite file or a SQLAlchemy URL."""
        self.file: Path | None = None
        try:
            url = sa.URL.create("sqlite", database=str(location))
            url = url if isinstance(location, Path) else sa.make_url(location)
            if url.get_backend_name() == "sqlite":
                self.file = Path(url.database or "").expanduser().resolve()
                self._read_engine = _create_sqlite_engine(self.file, "ro")
                self._write_engine = _create_sqlite_engine(self.file, "rw")
            elif url.get_backend_name() in ("postgresql", "postgres"):
                self._write_engine = sa.create_engine(
                    url.set(drivername="postgresql+psycopg"),
                    poolclass=sa.NullPool,
                    hide_parameters=True,
                    connect_args={"connect_timeout": 10},
                )
                self._read_engine = self._write_engine.execution_options(
                    postgresql_readonly=True, stream_results=True
                )
            else:
                raise InvalidInputError("The URL must start with sqlite:/// or postgresql://.")
        except sa.exc.ArgumentError, ValueError:
            raise InvalidInputError(
                "The URL is not valid. Write sqlite:////path/app.db or postgresql://host/db."
            ) from None
        except ImportError:
            raise InvalidInputError(describe_missing_extra("postgres")) from None

    @contextmanager
    def _open_connection(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        try:
            with engine.begin() as connection:
                if not self.file:
                    lock_timeout_sql = "SET LOCAL lock_timeout = '5s'"
                    connection.exec_driver_sql(lock_timeout_sql, execution_options={"stream_results": False})
                yield connection
        except sa.exc.DBAPIError as error:
            reason = collapse_whitespace(str(error.orig).partition("\n")[0])
            raise UnavailableError(f"Cannot use {self.file or 'the database'}: {reason}.") from None

    def list_tables(self) -> dict[str, list[str]]:
        """Return the column names of each table, by table name."""
        with self._open_connection(self._read_engine) as connection:
            inspector = sa.inspect(connection)
            return {
                name: [column["name"] for column in inspector.get_columns(name)]
                for name in inspector.get_table_names()
            }

    def list_columns(self, table: str) -> list[str]:
        query: sa.Select[Any] = sa.select(sa.text("*")).select_from(_build_table_clause(table)).limit(0)
        with self._open_connection(self._read_engine) as connection, connection.execute(query) as result:
            return list(result.keys())

    def get_transaction_snapshot(self) -> str:
        """Return a value that changes whenever a write transaction ends on the PostgreSQL server."""
        with self._open_connection(self._read_engine) as connection:
            return connection.execute(
                sa.select(sa.cast(sa.func.txid_current_snapshot(), sa.Text))
            ).scalar_one()

    def compute_checksum(self, table: str, columns: Sequence[str]) -> tuple[Any, ...]:
        """Return the row count and a hash of `columns`, computed by PostgreSQL without transferring rows."""
        source = _build_table_clause(table, *columns)
        row_hash = sa.func.hashtextextended(sa.cast(sa.func.row(*source.c), sa.Text), sa.literal_column("0"))
        with self._open_connection(self._read_engine) as connection:
            return tuple(connection.execute(sa.select(sa.func.count(), sa.func.sum(row_hash))).one())

    def stream_values(
        self,
        table: str,
        columns: Sequence[str],
        *,
        order_by: str,
        any_of: Sequence[Mapping[str, Any]] = ({},),
    ) -> Iterator[tuple[Any, ...]]:
        """Yield `columns` of the rows that match one of `any_of`.

        Values are not converted, because declared types are unreliable.
        """
        source = _build_table_clause(table, *columns)
        query = sa.select(*(source.c[name].label(f"c{n}") for n, name in enumerate(columns)))
        query = query.where(
            sa.or_(*(sa.and_(sa.true(), *_build_equality_conditions(values)) for values in any_of))
        )
        query = query.order_by(source.c[order_by])
        with self._open_connection(self._read_engine) as connection, connection.execute(query) as result:
            for rows in result.partitions(200):
                yield from map(tuple, rows)

    def stream_rows(self, table: str, where: Mapping[str, Any] | None = None) -> Iterator[ExternalRow]:
        query: sa.Select[Any] = sa.select(sa.text("*")).select_from(_build_table_clause(table))
        query = query.where(*_build_equality_conditions(where or {}))
        with self._open_connection(self._read_engine) as connection, connection.execute(query) as result:
            yield from map(dict, result.mappings())

    def set_flag(self, table: str, flag_column: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Set the boolean or integer `flag_column` on each row that still has the values given in `rows`."""
        target = _build_table_clause(table, flag_column)
        with self._open_connection(self._write_engine) as connection:
            for row in rows:
                # PostgreSQL reads the quoted '1' as whichever type the column has.
                true_literal: Any = sa.literal_column("1" if self.file else "'1'")
                connection.execute(
                    sa.update(target)
                    .where(*_build_equality_conditions(row))
                    .values({flag_column: true_literal})
                )
