"""Tests that a command uses its own home directory, even if the address file refers to another daemon."""

import json
import shutil

from memoryd.cli.client import get_daemon_address


def test_command_connects_only_to_daemon_with_same_home_directory(
    start_daemon, cli, home, tmp_path, monkeypatch
):
    def find_daemon_url(directory):
        monkeypatch.setenv("MEMORYD_HOME", str(directory))
        return (get_daemon_address() or {}).get("url")

    daemon = start_daemon()
    daemon.post("/v1/facts", text="Likes tea")
    copy, symlink, moved = tmp_path / "copy", tmp_path / "symlink", tmp_path / "moved"
    shutil.copytree(home.data_directory, copy)
    symlink.symlink_to(home.data_directory)
    assert [find_daemon_url(path) for path in (home.data_directory, symlink, copy)] == [
        daemon.url,
        daemon.url,
        None,
    ]
    assert "Erased 1 fact" in cli("forget", "--everything", "--space", "default", "--yes").stdout
    assert [fact["text"] for fact in daemon.get("/v1/facts")["facts"]] == ["Likes tea"]

    # A stale address file: it names this home and a live pid and port, but no daemon holds the lock.
    status = copy.stat()
    location = {"home": str(copy), "home_identity": [status.st_dev, status.st_ino]}
    (copy / home.address_path.name).write_text(
        json.dumps(json.loads(home.address_path.read_text()) | location)
    )
    assert find_daemon_url(copy) is None

    home.data_directory.rename(moved)
    assert find_daemon_url(moved) is None
    shutil.copytree(moved, home.data_directory)
    assert [find_daemon_url(moved), find_daemon_url(home.data_directory)] == [None, None]
