"""Benchmark of several daemons on one database: .ci/postgres.sh python -m bench.workers"""

import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa

from memoryd.core.paths import HomePaths
from tests.helpers.extraction import build_llm_response
from tests.helpers.processes import Daemon
from tests.helpers.scripted_llm import Reply, ScriptedLlm

SPACE_COUNT, MESSAGES_PER_SPACE, DELAY_SECONDS = 48, 3, 1.0
LATE_COMMIT_COUNT = 20
EMBEDDED_MESSAGE_COUNT = 4000


@contextmanager
def start_cluster(worker_count: int) -> Iterator[tuple[sa.Connection, list[Daemon], ScriptedLlm]]:
    schema = f"bench_{uuid.uuid4().hex}"
    url = sa.make_url(os.environ["TEST_POSTGRES_URL"]).set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"options": f"-csearch_path={schema}"})
    with ExitStack() as stack:
        db = stack.enter_context(sa.create_engine(url).connect())
        db.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(f"CREATE SCHEMA {schema}")
        stack.callback(db.exec_driver_sql, f"DROP SCHEMA {schema} CASCADE")
        llm = stack.enter_context(ScriptedLlm())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        llm.respond = lambda request: Reply(build_llm_response(request), delay=DELAY_SECONDS)
        settings = {
            "DATABASE_URL": url.render_as_string(False),
            "LLM__BASE_URL": llm.url,
            "LLM__SHARES_GPU": "false",
        }
        daemons = [
            stack.enter_context(Daemon(HomePaths.from_directory(directory / str(n)), **settings))
            for n in range(worker_count)
        ]
        for daemon in daemons:
            daemon.post("/v1/compact")  # returns once its embedder is loaded
        yield db, daemons, llm


def measure_extraction(worker_count: int, kill_one: bool = False) -> float:
    """Return the seconds until every row is processed. Exit unless each message yields exactly one fact."""
    with start_cluster(worker_count) as (db, daemons, llm):
        start_time = time.perf_counter()
        db.exec_driver_sql(
            "INSERT INTO message (space, role, content) SELECT s, 'user', 'My x' || n || ' is v' || s "
            f"FROM generate_series(1, {SPACE_COUNT}) s, generate_series(1, {MESSAGES_PER_SPACE}) n"
        )
        while pending_count := db.exec_driver_sql(
            "SELECT count(*) FROM message WHERE NOT fact_processed"
        ).scalar():
            in_flight = len(llm.requests) - (SPACE_COUNT - pending_count // MESSAGES_PER_SPACE)
            if (
                kill_one
                and pending_count <= SPACE_COUNT * MESSAGES_PER_SPACE / 2
                and in_flight == worker_count
            ):
                daemons[0].process.kill()
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        fact_counts = db.exec_driver_sql(
            "SELECT count(*), count(DISTINCT text) FROM memo WHERE kind = 'fact'"
        ).one()
    if tuple(fact_counts) != (SPACE_COUNT * MESSAGES_PER_SPACE,) * 2:
        raise SystemExit(f"facts were lost or duplicated: (total, distinct) = {fact_counts}")
    if (call_count := len(llm.requests)) != SPACE_COUNT + kill_one:
        raise SystemExit(f"{call_count} calls, where only a killed worker's batch should be sent twice")
    return seconds


def measure_embedding(worker_count: int) -> float:
    """Return the seconds until every message of a backfill into one space is embedded."""
    with start_cluster(worker_count) as (db, _, _):
        start_time = time.perf_counter()
        db.exec_driver_sql(
            "INSERT INTO message (role, content, fact_processed) "
            "SELECT 'user', repeat('The ferry leaves at dawn. ', 6) || n, true "
            f"FROM generate_series(1, {EMBEDDED_MESSAGE_COUNT}) n"
        )
        while db.exec_driver_sql("SELECT count(model) FROM vectors").scalar() != EMBEDDED_MESSAGE_COUNT:
            time.sleep(0.1)
        return time.perf_counter() - start_time


def _wait_until_recalled(daemons: list[Daemon], text: str) -> None:
    for daemon in daemons:
        while not any(hit["text"] == text for hit in daemon.post("/v1/recall", query=text)["hits"]):
            time.sleep(0.01)


def measure_late_commits(worker_count: int) -> Iterator[float]:
    """Yield the seconds until every daemon recalls a row that commits after a higher id was ingested."""
    insert = sa.text("INSERT INTO message (role, content) VALUES ('user', :text)")
    with start_cluster(worker_count) as (db, daemons, _):
        for n in range(LATE_COMMIT_COUNT):
            with db.engine.begin() as slow_connection:
                slow_connection.execute(insert, {"text": f"slow{n}"})
                db.execute(insert, {"text": f"quick{n}"})
                _wait_until_recalled(daemons, f"quick{n}")
                start_time = time.perf_counter()
            _wait_until_recalled(daemons, f"slow{n}")
            yield time.perf_counter() - start_time


if __name__ == "__main__":
    one, four = measure_extraction(1), measure_extraction(4)
    print(f"1 worker {one:.1f} s, 4 workers {four:.1f} s: {one / four:.2f} times as fast")
    print(
        f"4 workers, one killed midway: {measure_extraction(4, kill_one=True):.1f} s, no facts "
        "lost or duplicated"
    )
    one, two = measure_embedding(1), measure_embedding(2)
    print(f"Embedding: 1 worker {one:.1f} s, 2 workers {two:.1f} s: {one / two:.2f} times as fast")
    lags = list(measure_late_commits(4))
    print(f"A late commit is recalled by all 4 in {statistics.median(lags):.2f} s, at most {max(lags):.2f} s")
