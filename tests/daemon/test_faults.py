"""Fault injection: each fault shows in the status, loses no data, and recovers automatically if possible."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import anyio.to_thread
import httpx
import pytest
from fastapi.testclient import TestClient

from memoryd.server.app import create_app
from memoryd.server.search_threads import run_in_search_pool
from memoryd.store.search import queries
from memoryd.store.system import tokens
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, build_llm_response, execute_sql
from tests.helpers.processes import MEMORYD_COMMAND, Daemon, wait_until
from tests.helpers.scripted_llm import Reply, build_hanging_reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits on another process")

CLOCK_SHIFT_SCRIPT = """
import signal, time, time_machine
from memoryd.cli import main
clock = time_machine.travel(time.time()).start()
signal.signal(signal.SIGUSR1, lambda *_: clock.shift(365 * 86_400))
signal.signal(signal.SIGUSR2, lambda *_: clock.shift(-365 * 86_400))
main()
"""


def post_message(daemon, text):
    return daemon.http.post("/v1/messages", json={"messages": [{"role": "user", "content": text}]})


def get_fact_texts(daemon):
    return [fact["text"] for fact in daemon.get("/v1/facts")["facts"]]


def test_full_disk_rejects_writes_until_space_is_available(start_daemon, home):
    daemon = start_daemon()
    post_message(daemon, "I live in Oslo.")
    wait_until(lambda: get_fact_texts(daemon))
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, unlimited))
    response = post_message(daemon, "I work as a baker.")
    assert response.status_code == 503
    assert "disk" in response.text
    assert "disk" in str(daemon.get("/v1/status")["problems"])
    assert "Oslo" in daemon.post("/v1/recall", query="Oslo")["hits"][0]["text"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert post_message(daemon, "I work as a baker.").status_code == 200
    wait_until(lambda: len(get_fact_texts(daemon)) == 2)
    wait_until(lambda: not daemon.get("/v1/status")["problems"])


def test_external_write_lock_rejects_writes_but_allows_recall(start_daemon, home):
    daemon = start_daemon()
    post_message(daemon, "I live in Oslo.")
    with closing(
        sqlite3.connect(home.database_path, timeout=30, isolation_level=None)
    ) as external_connection:
        external_connection.execute("BEGIN IMMEDIATE")
        external_connection.execute(
            "INSERT INTO message (role, content) VALUES ('user', 'I work as a baker.')"
        )
        assert "Oslo" in daemon.post("/v1/recall", query="Oslo")["hits"][0]["text"]
        response = post_message(daemon, "hello")
        assert response.status_code == 503
        assert "write lock" in response.text
        assert "write lock" in str(daemon.get("/v1/status")["problems"])
        external_connection.execute("COMMIT")
    wait_until(lambda: len(get_fact_texts(daemon)) == 2)


def test_recall_is_not_blocked_by_writers_waiting_for_lock(memory, api, home):
    add_messages(memory, "I live in Oslo.")
    thread_limiter = api.portal.call(anyio.to_thread.current_default_thread_limiter)
    writer_count = thread_limiter.total_tokens + 10
    body = {"messages": [{"role": "user", "content": "hello"}]}
    with (
        ThreadPoolExecutor(writer_count) as pool,
        closing(sqlite3.connect(home.database_path, timeout=30)) as external_connection,
    ):
        external_connection.execute("BEGIN IMMEDIATE")
        write_futures = [pool.submit(api.post, "/v1/messages", json=body) for _ in range(writer_count)]
        # Every thread of the routes' pool is blocked, and the other 10 writers are queued for one.
        wait_until(lambda: api.portal.call(thread_limiter.statistics).tasks_waiting >= 10)
        assert "Oslo" in api.post("/v1/recall", json={"query": "Oslo"}).json()["hits"][0]["text"]
        assert not any(future.done() for future in write_futures)
    assert {future.result().status_code for future in write_futures} == {200}


def test_locked_index_does_not_block_other_spaces(memory, api, monkeypatch):
    submitted_spaces = []

    async def record_submission(space, function):
        submitted_spaces.append(space)
        return await run_in_search_pool(space, function)

    monkeypatch.setattr("memoryd.server.routes.recall.run_in_search_pool", record_submission)
    for space in ("large", "small"):
        add_messages(memory, "I live in Oslo.", space=space)
    index_lock = memory.recall.indexes.get_current_index(
        queries.get_space_version(get_database(memory), "large"), None
    ).lock
    with ThreadPoolExecutor(13) as pool, index_lock:
        blocked_futures = [
            pool.submit(api.post, "/v1/recall", json={"space": "large", "query": "Oslo"}) for _ in range(12)
        ]
        wait_until(lambda: len(submitted_spaces) == 12)
        small_space_future = pool.submit(api.post, "/v1/recall", json={"space": "small", "query": "Oslo"})
        assert "Oslo" in small_space_future.result(timeout=30).text
        assert not any(future.done() for future in blocked_futures)
    assert {future.result().status_code for future in blocked_futures} == {200}


def test_continuous_writes_do_not_starve_external_writer(memory, home):
    stop_event, write_started = threading.Event(), threading.Event()

    def write_until_stopped():
        while not stop_event.is_set():
            with get_database(memory).write("default"):
                write_started.set()
                time.sleep(0.25)  # the duration of each write transaction

    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(home.database_path)) as external_connection:
        writer_futures = [pool.submit(write_until_stopped) for _ in range(3)]
        try:
            for _ in range(2):
                write_started.clear()
                assert write_started.wait(60)
                with external_connection:
                    external_connection.execute(
                        "INSERT INTO message (role, content) VALUES ('user', 'Hello.')"
                    )
        finally:
            stop_event.set()
        for future in writer_futures:
            future.result()
    assert execute_sql(memory, "SELECT count(*) FROM message") == [(2,)]


def test_read_only_data_directory_fails_with_one_line_error(memory, home):
    add_messages(memory, "I live in Oslo.")
    memory.close()
    # Root ignores file permissions unless CAP_DAC_OVERRIDE is dropped.
    command_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    home.data_directory.chmod(0o500)
    try:
        for command in (["run", "--port", "0"], ["remember", "something"]):
            result = subprocess.run(
                [*command_prefix, *MEMORYD_COMMAND, *command], capture_output=True, text=True, timeout=120
            )
            assert result.returncode == 1, result.stderr
            assert len(result.stderr.splitlines()) == 1, result.stderr
            assert str(home.data_directory) in result.stderr, result.stderr
    finally:
        home.data_directory.chmod(0o700)
    assert execute_sql(memory, "SELECT content FROM message") == [("I live in Oslo.",)]


def test_corrupt_database_is_reported_and_not_modified(memory, home, cli, monkeypatch):
    add_messages(memory, "I live in Oslo.")
    memory.close()
    original_bytes = home.database_path.read_bytes()
    monkeypatch.setenv("MEMORYD_SERVER__PORT", "0")
    for command, corrupt_bytes in (
        ("run", b"x" * 100 + original_bytes[100:]),
        ("doctor", original_bytes[:-8192] + b"x" * 8192),
    ):
        home.database_path.write_bytes(corrupt_bytes)
        result = cli(command, check=False)
        assert result.returncode == 1
        assert "memoryd restore" in result.stdout + result.stderr
        assert home.database_path.read_bytes() == corrupt_bytes


def test_extraction_continues_after_clock_jumps_forward_and_back(start_daemon):
    daemon = start_daemon(
        command=[sys.executable, "-W", "error", "-c", CLOCK_SHIFT_SCRIPT], LEARN__IDLE_SECONDS=1
    )
    post_message(daemon, "I live in Oslo.")
    wait_until(lambda: get_fact_texts(daemon))
    daemon.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: daemon.get("/v1/runs")["runs"])
    daemon.process.send_signal(signal.SIGUSR2)
    post_message(daemon, "I work as a baker.")
    wait_until(lambda: len(get_fact_texts(daemon)) == 2)


@pytest.mark.parametrize("reply", [build_hanging_reply(), Reply({"facts": []}, chunk_delay_seconds=0.3)])
def test_llm_timeout_leaves_message_pending_until_retry(open_memory, llm, reply):
    memory = open_memory(llm={"base_url": llm.url, "timeout_seconds": 0.5}, learn={"idle_seconds": 0})
    llm.respond = lambda _: reply
    add_messages(memory, "My cat is Miso")
    memory.learner.extract_due_chats()
    assert memory.status.get_status().pending == 1
    assert list(memory.status.get_status().problems) == ["llm"]
    llm.respond = build_llm_response
    memory.settings.llm.timeout_seconds = 30
    wait_until(lambda: memory.learner.extract_due_chats() or not memory.status.get_status().pending)
    assert memory.status.get_status().problems == {}


def test_oversized_input_is_rejected_under_memory_limit(home, embedder):
    def generate_large_body():
        for _ in range(4096):
            yield b" " * 2**20

    with Daemon(home) as daemon:
        daemon.post("/v1/compact")
        limit_bytes = (daemon.get_memory_megabytes("VmData") + 400) * 2**20
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
        with suppress(httpx.TransportError):  # the server may close the connection during the upload
            assert daemon.http.post("/v1/messages", content=generate_large_body()).status_code == 413
        for path, body, expected_error in [
            ("/v1/messages", b"[" * 30_000_000, "nested"),
            ("/v1/messages", b'{"messages": [' + b"{}," * 10_000_000 + b"{}]}", "limit"),
            (
                "/v1/messages",
                b'{"messages": [{"role": "user", "content": "' + b"x" * 30_000_000 + b'"}]}',
                "limit",
            ),
            ("/v1/recall", b'{"query": "x", "k": 1000000000}', "200"),
        ]:
            response = daemon.http.post(path, content=body, headers={"Content-Type": "application/json"})
            assert response.status_code in (400, 413, 422), response.text
            assert expected_error in response.text, response.text
        assert post_message(daemon, "still here").status_code == 200


def test_proxy_accepts_scoped_token_while_database_is_unavailable(open_memory, llm):
    memory = open_memory(proxy={"base_url": llm.url})
    with get_database(memory).transaction() as session:
        headers = {"Authorization": f"Bearer {tokens.create_token(session, 'client', ['aria'])}"}
    llm.respond = lambda _: "Hello."
    request_body = {"model": "scripted", "messages": [{"role": "user", "content": "hi"}]}
    with TestClient(create_app(memory, []), base_url="http://localhost", headers=headers) as client:
        assert client.get("/v1/status").status_code == 200
        get_database(memory).close()
        get_database(memory).path.write_bytes(b"x" * 4096)
        assert client.get("/v1/status").status_code == 503
        assert (
            client.post("/v1/chat/completions", json=request_body).json()["choices"][0]["message"]["content"]
            == "Hello."
        )
