"""Crash recovery after SIGKILL at random times. A few kills by default; `make soak` performs 200."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths, get_bundled_directory
from memoryd.memory import Memory
from memoryd.store import migrate
from tests.helpers.extraction import add_messages, build_llm_response
from tests.helpers.processes import Daemon, fetch_rows
from tests.helpers.scripted_llm import Reply

KILLS_PER_JOB, KILLS_PER_MIGRATION = (50, 25) if os.environ.get("SOAK") else (1, 1)

# Simulates a future migration that rebuilds the largest table, as SQLite requires for most changes.
NEXT_MIGRATION_TEMPLATE = """
import sqlalchemy as sa
from alembic import op
revision, down_revision = "9999", "{latest}"
def upgrade():
    with op.batch_alter_table("turn", recreate="always") as turn:
        turn.add_column(sa.Column("upper_text", sa.Text))
    op.execute("UPDATE turn SET upper_text = upper(text)")
"""
RUN_MIGRATIONS_SCRIPT = """
import pathlib, sys, sqlalchemy as sa
from memoryd.cli.client import open_memory
from memoryd.store import migrate
migrate.get_bundled_directory = lambda _: pathlib.Path(sys.argv[1])
pending_output = ["migrating"]
@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def report_migration_start(connection, cursor, statement, *_):
    if pending_output and "CREATE TABLE" in statement:
        print(pending_output.pop(), flush=True)
open_memory()
print("opened", flush=True)
"""


def test_sigkill_during_jobs_neither_loses_nor_duplicates_data(home, llm, embedder):
    rng, counter, acknowledged_texts = random.Random(1), itertools.count(), set()
    started_events = {job: threading.Event() for job in ("ingest", "extraction", "consolidation")}

    def build_reply(request):
        started_events["extraction" if request.name == "extraction" else "consolidation"].set()
        return Reply(build_llm_response(request), delay=0.01)

    def post_messages(daemon, space):
        texts = [f"My thing{n} is value{n}" for n in itertools.islice(counter, 6)]
        started_events["ingest"].set()
        daemon.post(
            "/v1/messages", space=space, messages=[{"role": "user", "content": text} for text in texts]
        )
        acknowledged_texts.update(texts)

    def run_workload(daemon, job, space):
        with suppress(httpx.TransportError):
            while True:
                post_messages(daemon, space)
                if job != "ingest":
                    daemon.post("/v1/compact", space=space)

    llm.respond = build_reply
    settings = {"LLM__BASE_URL": llm.url, "LLM__SHARES_GPU": "false", "LLM__DAILY_TOKEN_CAP": 0}
    for kill_index, job in enumerate(KILLS_PER_JOB * list(started_events)):
        with ThreadPoolExecutor() as pool, Daemon(home, **settings) as daemon:
            started_events[job].clear()
            client_future = pool.submit(run_workload, daemon, job, f"space {kill_index % 7}")
            assert started_events[job].wait(120)
            # Most kills occur during the job's first LLM call or its commit; the others in later steps.
            time.sleep(rng.uniform(0, rng.choice([0.04, 0.04, 0.3])))
            daemon.process.kill()
            client_future.result()
    with Daemon(home, **settings) as daemon:
        daemon.post("/v1/compact")
    stored_texts = [text for (text,) in fetch_rows(home, "SELECT content FROM message WHERE fact_processed")]
    fact_counts = Counter(text for (text,) in fetch_rows(home, "SELECT text FROM memo WHERE kind = 'fact'"))
    profile_lines = fetch_rows(
        home, "SELECT space, text FROM memo WHERE kind = 'profile' AND status = 'current'"
    )
    assert acknowledged_texts
    assert acknowledged_texts <= set(stored_texts)
    assert fetch_rows(home, "SELECT count(*) FROM message") == [(len(set(stored_texts)),)]
    assert fact_counts == Counter(text.replace("My", "User's") for text in stored_texts)
    assert 0 < len(profile_lines) == len(set(profile_lines))
    assert fetch_rows(home, "PRAGMA integrity_check") == [("ok",)]
    request_counts = Counter(request.name for request in llm.requests)
    print(
        f"\n{3 * KILLS_PER_JOB} kills: {len(acknowledged_texts)} acknowledged, "
        f"{len(stored_texts)} stored, {request_counts}"
    )


def kill_during_migration(rng, homes, migrations_directory):
    """Kill a migration in each of `homes` and yield that home.

    The last home is removed from `homes` and used to time a full migration. The first is killed immediately.
    """

    def start_migration(home):
        environment = os.environ | {"MEMORYD_HOME": str(home.data_directory)}
        command = [sys.executable, "-W", "error", "-c", RUN_MIGRATIONS_SCRIPT, migrations_directory]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"migrating\n"
        return process, time.monotonic()

    process, start_time = start_migration(homes.pop())
    with process:
        assert process.stdout.readline() == b"opened\n"
        migration_seconds = time.monotonic() - start_time
    for kill_index, home in enumerate(homes):
        with start_migration(home)[0] as process:
            time.sleep(rng.uniform(0, 1.2 * migration_seconds) if kill_index else 0)
            process.kill()
        yield home


def test_sigkill_during_initial_migration_leaves_usable_database(tmp_path, embedder):
    homes = [HomePaths.from_directory(tmp_path / str(n)) for n in range(KILLS_PER_MIGRATION + 1)]
    uncommitted_count = 0
    for home in kill_during_migration(random.Random(2), homes, get_bundled_directory("migrations")):
        uncommitted_count += not fetch_rows(home, "SELECT name FROM sqlite_master")
        with closing(Memory(home, Settings(), embedder)) as memory:
            assert memory.editor.add_fact("default", "It opened").id == 1
        assert fetch_rows(home, "PRAGMA integrity_check") == [("ok",)]
    assert uncommitted_count
    print(f"\n{KILLS_PER_MIGRATION} kills in the first migration, {uncommitted_count} before its commit")


def test_sigkill_during_upgrade_preserves_all_messages(tmp_path, home, embedder, monkeypatch):
    uncommitted_count, texts = 0, [(f"Message {n}. " * 100).strip() for n in range(3000)]
    with closing(Memory(home, Settings(), embedder)) as memory:
        add_messages(memory, *texts)
    [(latest_revision,)] = fetch_rows(home, "SELECT version_num FROM alembic_version")
    migrations_directory = shutil.copytree(get_bundled_directory("migrations"), tmp_path / "migrations")
    (migrations_directory / "versions/9999_next.py").write_text(
        NEXT_MIGRATION_TEMPLATE.format(latest=latest_revision)
    )
    monkeypatch.setattr(migrate, "get_bundled_directory", lambda _: migrations_directory)
    copied_directories = (
        shutil.copytree(home.data_directory, tmp_path / str(n)) for n in range(KILLS_PER_MIGRATION + 1)
    )
    for copied_home in kill_during_migration(
        random.Random(3), [*map(HomePaths.from_directory, copied_directories)], migrations_directory
    ):
        uncommitted_count += fetch_rows(copied_home, "SELECT version_num FROM alembic_version") == [
            (latest_revision,)
        ]
        Memory(copied_home, Settings(), embedder).close()
        assert fetch_rows(copied_home, "SELECT text, upper_text FROM turn ORDER BY id") == [
            (text, text.upper()) for text in texts
        ]
        assert fetch_rows(copied_home, "PRAGMA integrity_check") == [("ok",)]
    assert uncommitted_count
    print(f"\n{KILLS_PER_MIGRATION} kills in an upgrade, {uncommitted_count} before its commit")
