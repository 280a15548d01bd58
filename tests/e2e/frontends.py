"""Shared helpers for the tests against real frontends: server processes, memoryd commands and Chromium."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
from platformdirs import user_cache_path

from tests.helpers.processes import run_command, wait_until

CACHE_DIRECTORY = user_cache_path("memoryd-e2e")
SCREENSHOT_DIRECTORY = CACHE_DIRECTORY / "screenshots"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, url, directory, **variables):
    """Run `command` in `directory` for the duration of the `with` block, which starts once `url` responds."""
    log_path = directory / "server.log"
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | variables, stdout=log_file, stderr=log_file
        )

    def probe_server():
        assert process.poll() is None, log_path.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False)

    try:
        wait_until(probe_server, 600)
        yield
    finally:
        process.kill()
        process.wait()


def run_daemon_command(daemon, *arguments, **variables):
    """Run a memoryd command in the environment of `daemon` and return its standard output."""
    return run_command(*arguments, env=daemon.environment | variables).stdout


def get_fact_texts(daemon, space):
    return " | ".join(fact["text"] for fact in daemon.get("/v1/facts", space=space)["facts"])


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def new_page(browser, url, **options):
    """Open a page in a new browser context that blocks every request outside `url`."""
    context = browser.new_context(base_url=url, **{"viewport": {"width": 1280, "height": 900}} | options)
    context.route(lambda address: not address.startswith(url), lambda route: route.abort())
    context.set_default_timeout(120_000)
    return context.new_page()


def save_screenshot(page, name):
    page.screenshot(path=SCREENSHOT_DIRECTORY / f"{name}.png", animations="disabled")
