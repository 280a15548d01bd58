"""The branches for macOS and Windows, run on this platform with the platform's name replaced."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from memoryd.cli import client, service
from memoryd.core.errors import InvalidInputError
from memoryd.daemon.process import hold_daemon_lock


@pytest.mark.parametrize("is_held", [True, False])
def test_windows_branch_detects_the_daemon_lock(home, monkeypatch, is_held):
    monkeypatch.setattr(client, "sys", SimpleNamespace(platform="win32"))
    home.data_directory.mkdir()
    with hold_daemon_lock(home) if is_held else nullcontext():
        assert client._is_locked(home.lock_path) == is_held


def test_service_install_names_its_platform_requirement_and_writes_nothing(home, monkeypatch):
    monkeypatch.setattr(service.platform, "system", lambda: "Darwin")
    with pytest.raises(InvalidInputError, match=r"requires Linux\. On Darwin"):
        service.install_unit(system=True)
    assert not home.data_directory.exists()
