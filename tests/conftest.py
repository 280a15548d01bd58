"""Shared fixtures. The database, embedder and processes are real; only the LLM is scripted.

If TEST_POSTGRES_URL is set, each test gets an empty PostgreSQL schema instead of a SQLite file.
"""

import os
import shutil
import uuid
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, settings

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths
from memoryd.llm import embedders
from memoryd.memory import Memory
from memoryd.server.app import create_app
from memoryd.store.database import Database
from memoryd.store.migrate import migrate_database
from tests.helpers.extraction import build_llm_response
from tests.helpers.processes import TOKEN, Daemon, run_command
from tests.helpers.scripted_llm import ScriptedLlm

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Point MEMORYD_HOME at a temporary directory and unset every other MEMORYD_* variable."""
    for name in [name for name in os.environ if name.startswith("MEMORYD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MEMORYD_HOME", str(tmp_path / "home"))
    return HomePaths.from_environment()


@pytest.fixture
def database_url(monkeypatch):
    """Yield the URL of a temporary PostgreSQL schema, or None if the tests run on SQLite."""
    if not (server_url := os.environ.get("TEST_POSTGRES_URL")):
        yield None
        return
    schema, url = f"test_{uuid.uuid4().hex}", sa.make_url(server_url).set(drivername="postgresql+psycopg")
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        schema_url = url.update_query_dict({"options": f"-csearch_path={schema}"}).render_as_string(
            hide_password=False
        )
        monkeypatch.setenv("MEMORYD_DATABASE_URL", schema_url)
        yield schema_url
        connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(scope="session")
def embedder():
    return embedders.load_embedder(Settings())


@pytest.fixture(scope="session")
def migrated_database_path(tmp_path_factory):
    """Return an empty SQLite database with the latest schema. Copying it is faster than migrating."""
    path = tmp_path_factory.mktemp("template") / "memoryd.db"
    with closing(Database(f"sqlite:///{path}")) as db:
        migrate_database(db, create_backup=lambda: None)
    return path


@pytest.fixture
def open_memory(home, database_url, embedder, migrated_database_path):
    """Yield a factory that opens a `Memory` in this process, with settings such as llm={"base_url": ...}."""
    with ExitStack() as stack:

        def create_memory(**overrides):
            if not (database_url or "database_url" in overrides or home.data_directory.exists()):
                home.data_directory.mkdir(mode=0o700)
                shutil.copy(migrated_database_path, home.database_path)
            memory = Memory(
                home,
                Settings(**{"timezone": "UTC", **overrides}),
                None if "embedding" in overrides else embedder,
            )
            stack.callback(memory.close)
            return memory

        yield create_memory


@pytest.fixture
def memory(open_memory):
    """Return a `Memory` that uses the built-in extractor."""
    return open_memory()


@pytest.fixture
def llm():
    with ScriptedLlm() as scripted_llm:
        yield scripted_llm


@pytest.fixture
def llm_memory(open_memory, llm):
    """Return a `Memory` that extracts with the scripted LLM."""
    return open_memory(llm={"base_url": llm.url, "shares_gpu": False}, learn={"idle_seconds": 0})


@pytest.fixture
def api(memory):
    """Yield an HTTP client for the routes of `memory`, authenticated with the owner token."""
    app = create_app(memory, [TOKEN])
    with TestClient(app, base_url="http://localhost", headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        yield client


@pytest.fixture
def start_daemon(home, database_url, embedder):
    """Yield a factory that starts `memoryd run`, with variables such as LLM__BASE_URL=..."""
    with ExitStack() as stack:
        yield lambda **variables: stack.enter_context(Daemon(home, **variables))


@pytest.fixture
def cli(database_url):
    """Return a function that runs a memoryd command in a subprocess."""
    return run_command


@pytest.fixture
def extracting_memory(llm_memory, llm):
    """Return `llm_memory` with an LLM that by default extracts facts of the form "My city is Oslo"."""
    llm.respond = build_llm_response
    return llm_memory
