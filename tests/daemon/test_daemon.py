"""Tests of the daemon and its commands, run as subprocesses."""

import json
import socket
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from tests.helpers.extraction import build_llm_response
from tests.helpers.processes import wait_until
from tests.helpers.scripted_llm import build_hanging_reply

SQL_WRITER_SCRIPT = """
import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as db:
    for text in sys.argv[2:]:
        db.execute("INSERT INTO message (role, content) VALUES ('user', ?)", [text])
"""


def insert_and_wait_for_extraction(home, *texts):
    subprocess.run(
        [sys.executable, "-W", "error", "-c", SQL_WRITER_SCRIPT, home.database_path, *texts], check=True
    )
    with closing(sqlite3.connect(home.database_path)) as db:
        wait_until(lambda: db.execute("SELECT min(fact_processed) FROM message").fetchone()[0])


def test_rows_inserted_by_sql_produce_facts_correction_and_profile(start_daemon, home, cli):
    daemon = start_daemon()
    insert_and_wait_for_extraction(
        home, "I prefer Aela as my companion in Skyrim", "I follow G2 in League of Legends"
    )
    insert_and_wait_for_extraction(home, "Actually I usually have Serana as my companion in Skyrim")
    hits = json.loads(cli("query", "when does G2 play the next time?", "-k", 3, "--json").stdout)["hits"]
    assert any(hit["kind"] == "fact" and "League" in hit["text"] for hit in hits)
    assert "profile rewritten" in cli("compact", "--now").stdout
    for output in (cli("facts").stdout, cli("profile").stdout):
        assert "Serana" in output
        assert "Aela" not in output
    assert "replaced by a later statement" in next(
        line for line in cli("facts", "--all").stdout.splitlines() if "Aela" in line
    )
    assert "built-in" in cli("status").stdout
    assert "Serana" not in daemon.log.read_text()
    assert not [
        path for path in home.data_directory.rglob("*") if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    ]


def test_second_daemon_and_port_in_use_print_one_line_errors(start_daemon, cli, monkeypatch, tmp_path):
    daemon = start_daemon()
    assert httpx.get(f"{daemon.url}/healthz").status_code == 200
    second_daemon_result = cli("run", "--port", 0, check=False)
    monkeypatch.setenv("MEMORYD_HOME", str(tmp_path / "other"))
    port_in_use_result = cli("run", "--port", daemon.url.rpartition(":")[2], check=False)
    for result, expected_error in ((second_daemon_result, "already running"), (port_in_use_result, "--port")):
        assert result.returncode == 1
        assert len(result.stderr.splitlines()) == 1
        assert expected_error in result.stderr


def test_daemon_notifies_systemd_and_exits_cleanly_on_sigterm_during_llm_call(
    start_daemon, home, llm, tmp_path_factory
):
    path = tmp_path_factory.mktemp("s") / "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(path))
        notify_socket.settimeout(60)
        llm.queue_replies(build_hanging_reply())
        daemon = start_daemon(
            environment={"NOTIFY_SOCKET": str(path), "JOURNAL_STREAM": "1:1"}, LLM__BASE_URL=llm.url
        )
        assert notify_socket.recv(100) == b"READY=1"
        daemon.post("/v1/messages", messages=[{"role": "user", "content": "My cat is Miso"}])
        wait_until(lambda: llm.requests)
        daemon.process.terminate()
        assert notify_socket.recv(100) == b"STOPPING=1"
        assert daemon.process.wait(30) == 0
    assert not home.address_path.exists()
    assert "ready" in [
        json.loads(line)["event"] for line in daemon.log.read_text().splitlines() if line.startswith("{")
    ]
    llm.respond = build_llm_response
    daemon = start_daemon(LLM__BASE_URL=llm.url)
    assert wait_until(lambda: daemon.get("/v1/facts")["facts"])[0]["text"] == "User's cat is Miso"


def test_missing_embedder_falls_back_to_keyword_recall_and_is_reported(start_daemon, tmp_path):
    daemon = start_daemon(environment={"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"})
    daemon.post("/v1/messages", messages=[{"role": "user", "content": "I live in Oslo."}])
    wait_until(lambda: "keyword" in daemon.get("/v1/status")["embedder"])
    assert "Oslo" in daemon.post("/v1/recall", query="Oslo")["hits"][0]["text"]


@pytest.mark.parametrize(
    ("config", "expected_error"),
    [
        ("[llm]\nbase_ur = 'x'", "llm.base_ur"),
        ("[llm]\nbase_url = 'localhost:80'", "whole address"),
        ("port =", "TOML"),
    ],
)
def test_invalid_setting_prints_one_line_error(home, cli, config, expected_error):
    home.data_directory.mkdir()
    home.config_path.write_text(config)
    result = cli("run", check=False)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert expected_error in result.stderr
