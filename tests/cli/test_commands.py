"""Tests of CLI commands while the daemon is stopped."""

import json
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers.extraction import add_messages, build_extraction, build_fact
from tests.helpers.processes import MEMORYD_COMMAND
from tests.helpers.scripted_llm import build_error_reply, build_hanging_reply


def test_demo_shows_correction_and_creates_no_home_directory(cli, home):
    output = cli("demo").stdout
    assert any("Aela" in line and "superseded" in line for line in output.splitlines())
    assert "castle" not in output.partition("$ memoryd facts")[2].partition("$ memoryd query")[0]
    assert not home.data_directory.exists()


def test_output_does_not_interpret_markup_or_escape_sequences(cli):
    cli("remember", "Likes [bold]tea[/bold] \x1b[2J", "--space", "a/b ü")
    assert "Likes [bold]tea[/bold] \ufffd[2J" in cli("facts", "--space", "a/b ü").stdout


def test_unknown_space_prints_existing_spaces(cli):
    cli("remember", "Likes tea", "--space", "aria")
    for command in (["status"], ["compact", "--now"], ["retry"]):
        assert "Other spaces, for --space: 'aria'." in cli(*command, "--space", "arai").stdout


def test_init_checks_endpoint_before_writing_config(cli, home, llm):
    answers = f"{llm.url}\nsecret-key\n\nen\n"
    llm.queue_replies(build_error_reply(401))
    assert "Nothing was written" in cli("init", input=answers, check=False, start_new_session=True).stderr
    assert not home.config_path.exists()
    llm.respond = lambda _: build_extraction(build_fact("User keeps bees"))
    assert "passed 0 of 4 cases" in cli("init", input=answers, start_new_session=True).stdout
    assert tomllib.loads(home.config_path.read_text())["llm"] == {
        "base_url": llm.url,
        "api_key": "secret-key",
    }
    assert llm.requests[-1].headers["authorization"] == "Bearer secret-key"
    llm.respond = lambda _: build_error_reply(402)
    checks = json.loads(cli("doctor", "--json", check=False).stdout)["checks"]
    assert [check["check"] for check in checks if not check["ok"]] == ["llm"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_units_are_valid_and_system_unit_is_sandboxed(cli, monkeypatch, tmp_path):
    home_directory = tmp_path / "100% my home"
    monkeypatch.setenv("MEMORYD_HOME", str(home_directory))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SUDO_USER", raising=False)
    cli("service", "install")
    cli("service", "install", "--system")
    system_unit = shutil.copy(home_directory / "memoryd.service", tmp_path)
    for unit in (tmp_path / "systemd/user/memoryd.service", system_unit):
        result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "memoryd.service" not in result.stderr, result.stderr
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=25", system_unit],
        check=True,
        capture_output=True,
    )
    assert f'ReadWritePaths="-{tmp_path}/100%% my home"' in (home_directory / "memoryd.service").read_text()


def test_command_fails_if_daemon_uses_different_database(start_daemon, cli, home, tmp_path):
    start_daemon(DATABASE_URL=f"sqlite:///{tmp_path}/elsewhere.db")
    result = cli("backup", tmp_path / "copy.db", check=False)
    assert result.returncode == 1
    assert "elsewhere.db" in result.stderr
    assert not (home.database_path.exists() or (tmp_path / "copy.db").exists())


def test_scoped_token_is_rejected_as_owner_token(cli, monkeypatch):
    monkeypatch.setenv("MEMORYD_TOKEN", cli("token", "create", "phone", "--space", "aria").stdout.strip())
    assert "scoped token 'phone'" in cli("run", "--port", "0", check=False).stderr


def test_usage_errors_are_reported_and_overwrite_no_files(cli, tmp_path, monkeypatch):
    cli("remember", "I am allergic to peanuts", "--space", "aria")
    assert "'aria'" in cli("facts", "--space", "arai").stdout
    (book_path := tmp_path / "book.json").write_text("my own")
    assert "exists already" in cli("lore", "export", book_path, "--space", "aria", check=False).stderr
    assert "no directory" in cli("backup", f"{tmp_path}/usb/", check=False).stderr
    assert book_path.read_text() == "my own"
    assert not (tmp_path / "usb").exists()
    monkeypatch.setenv("MEMORYD_LLM_BASE_URL", "http://127.0.0.1:8080/v1")
    assert "MEMORYD_LLM__BASE_URL" in cli("status", check=False).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
def test_full_disk_on_stdout_prints_one_line_error(database_url):
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(
            [*MEMORYD_COMMAND, "status"], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "No space" in result.stderr


def test_sigint_stops_compact_running_without_daemon(memory, llm, monkeypatch):
    add_messages(memory, "My cat is Miso")
    llm.respond = lambda _: build_hanging_reply()
    monkeypatch.setenv("MEMORYD_LLM__BASE_URL", llm.url)
    with subprocess.Popen([*MEMORYD_COMMAND, "compact", "--now"]) as process:
        llm.wait_for()
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(30)
        finally:
            process.kill()
    assert memory.status.get_status().pending == 1


def test_remember_adds_a_profile_line_and_refuses_fact_options(cli, memory):
    cli("remember", "Lives in Porto.", "--profile")
    assert "--profile" in cli("remember", "Is a pirate.", "--profile", "--story", check=False).stderr
    assert [line.text for line in memory.queries.get_profile("default").lines] == ["Lives in Porto."]


def test_category_is_set_shown_and_cleared(cli):
    fact_id = cli("remember", "Takes warfarin", "--category", "constraint").stdout.split()[-1].rstrip(".")
    assert "Takes warfarin (constraint)" in cli("facts").stdout
    cli("edit", fact_id, "--category", "none")
    assert [fact["category"] for fact in json.loads(cli("facts", "--json").stdout)["facts"]] == [None]
