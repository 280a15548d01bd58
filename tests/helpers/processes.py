"""Helpers that run the daemon and the commands as subprocesses."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx

TOKEN = "test-owner-token"
MEMORYD_COMMAND = [sys.executable, "-W", "error", "-m", "memoryd"]


def wait_until(condition, timeout=60):
    """Poll `condition` every 50 ms, for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} still returned {result!r} after {timeout} s"
        time.sleep(0.05)
    return result


def fetch_rows(home, query):
    with closing(sqlite3.connect(home.database_path, timeout=30)) as db:
        return db.execute(query).fetchall()


def run_command(*arguments, check=True, **options):
    """Run memoryd with `arguments`.

    Assert that it prints no traceback and, if `check` is set, exits with 0.
    """
    result = subprocess.run(
        [*MEMORYD_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


class Daemon:
    """A `memoryd run` subprocess on a free port. `http` is an httpx client with the owner token."""

    def __init__(self, home, command=MEMORYD_COMMAND, environment=(), **variables):
        self.home, self.command = home, command
        settings = {"HOME": home.data_directory, "TOKEN": TOKEN, "LEARN__IDLE_SECONDS": 0, **variables}
        self.environment = (
            os.environ
            | dict(environment)
            | {f"MEMORYD_{name}": str(value) for name, value in settings.items()}
        )
        self.log = home.data_directory.parent / f"{home.data_directory.name}.log"

    def _read_address(self):
        assert self.process.poll() is None, self.log.read_text()
        if self.home.address_path.exists():
            address = json.loads(self.home.address_path.read_text())
            return address["pid"] == self.process.pid and address
        return None

    def start_process(self):
        with self.log.open("a") as log:
            command = [*self.command, "run", "--port", "0"]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        return self.process

    def __enter__(self):
        self.start_process()
        self.url = wait_until(self._read_address)["url"]
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=300)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
        # A warning in a thread or a finalizer is only logged.
        assert not re.search(r"[a-z]Warning\b", log := self.log.read_text()), log

    def get_memory_megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) // 1024

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()
