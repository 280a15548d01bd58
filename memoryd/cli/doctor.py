"""The `doctor` command. Each check returns a summary, or raises a memoryd error."""

import os
import shutil
from collections.abc import Callable

import typer

from memoryd.cli.client import call_api, get_daemon_address, open_memory
from memoryd.cli.output import JsonOption, print_json, print_line
from memoryd.core.errors import InvalidInputError, MemorydError, UnavailableError
from memoryd.core.paths import HomePaths

_MIN_FREE_BYTES = 100 * 2**20


def _check_settings() -> str:
    from memoryd.core.config import load_settings

    home = HomePaths.from_environment()
    load_settings(home)
    return str(home.config_path) if home.config_path.exists() else "defaults; `memoryd init` writes a config"


def _check_database() -> str:
    memory = open_memory()
    return f"{memory.status.check_database()}, {memory.status.get_status().messages:,} messages"


def _check_files() -> str:
    home = HomePaths.from_environment()
    private_paths = [
        path for path in (home.database_path, home.token_path, home.config_path) if path.exists()
    ]
    if os.name == "posix" and (
        exposed_paths := [
            p for p in private_paths if p.stat().st_mode & 0o004 and p.parent.stat().st_mode & 0o001
        ]
    ):
        raise InvalidInputError(f"Every user can read {exposed_paths[0]}. Run chmod 600 on it.")
    existing_path = home.data_directory if home.data_directory.exists() else home.data_directory.anchor
    if (free_bytes := shutil.disk_usage(existing_path).free) < _MIN_FREE_BYTES:
        raise UnavailableError(
            f"Only {free_bytes // 2**20} MB are free for {home.data_directory}. Free some space."
        )
    return f"private, with {free_bytes / 2**30:.1f} GB free"


def _check_embedder() -> str:
    embedder = open_memory().recall.load_embedder()
    return f"{embedder.name}, {len(embedder.embed_query('hello'))} wide"


def _check_llm() -> str:
    from memoryd.learn.endpoint_check import run_trial_cases

    if not (settings := open_memory().settings.llm).base_url:
        return "none configured, so the built-in extractor works"
    return run_trial_cases(settings).format_summary()


def _check_daemon() -> str:
    address = get_daemon_address()
    return f"running at {address['url']}" if address else "stopped; start it with `memoryd run`"


def _check_background_jobs() -> str:
    status = call_api("GET", "/v1/status")
    error_messages = [f"{topic}: {message}" for topic, message in status["problems"].items()]
    if status["failed"]:
        error_messages.append(
            f"{status['failed']:,} message(s) failed extraction; `memoryd status` says why."
        )
    if error_messages:
        raise MemorydError(" ".join(error_messages))
    return f"{status['pending']:,} pending, {status['unindexed']:,} unindexed"


_CHECKS: dict[str, Callable[[], str]] = {
    "settings": _check_settings,
    "database": _check_database,
    "files": _check_files,
    "embedder": _check_embedder,
    "llm": _check_llm,
    "daemon": _check_daemon,
    "work": _check_background_jobs,
}
_PREREQUISITE_CHECKS = ("settings", "database")


def run_checks(as_json: JsonOption = False) -> None:
    """Check the settings, database, embedder, LLM and daemon."""
    results = []
    for name, check in _CHECKS.items():
        try:
            ok, detail = True, check()
        except MemorydError as error:
            ok, detail = False, str(error)
        results.append({"check": name, "ok": ok, "detail": detail})
        if not as_json:
            print_line(f"{'ok' if ok else 'FAIL':<6}{name:<10}{detail}")
        if not ok and name in _PREREQUISITE_CHECKS:
            break
    if as_json:
        print_json({"checks": results})
    raise typer.Exit(int(not all(result["ok"] for result in results)))
