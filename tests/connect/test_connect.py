"""Tests of `memoryd connect` on directories with SillyTavern's layout. tests/e2e uses the real frontends."""

import json
import re
import stat

import httpx
import pytest

from memoryd.connect import common
from memoryd.connect.openwebui import OpenWebUiClient
from memoryd.connect.sillytavern import SillyTavernInstallation, add_source
from memoryd.core.config import load_settings
from memoryd.core.errors import InvalidInputError
from tests.helpers.processes import wait_until
from tests.helpers.scripted_llm import Reply
from tests.helpers.source_files import MIRA_SPACE, build_dialogue, save_chat

CONFIG = b"# mine\r\ndataRoot: ./data\r\nenableServerPlugins: false # off\r\nport: 8000\r\n"


def create_checkout(directory, config="config.yaml", extensions="public/scripts/extensions"):
    for name in ("plugins", extensions):
        (directory / name).mkdir(parents=True)
    (directory / config).parent.mkdir(exist_ok=True)
    (directory / config).write_bytes(CONFIG)
    save_chat(directory / "data", "one", build_dialogue("Welcome", "I am allergic to walnuts."))
    return directory


def test_connect_sillytavern_needs_no_restart_and_is_idempotent(start_daemon, cli, home, tmp_path):
    directory, daemon = create_checkout(tmp_path / "Silly Tavern"), start_daemon()
    output = cli("connect", "sillytavern", directory, input="").stdout
    assert "Checked" in output
    assert "enableServerPlugins: true" in output
    assert (directory / "config.yaml").read_bytes() == CONFIG
    assert (directory / "public/scripts/extensions/third-party/memoryd/manifest.json").exists()
    connection_path = directory / "plugins/memoryd/connection.json"
    connection, config = json.loads(connection_path.read_bytes()), home.config_path.read_text()
    assert stat.S_IMODE(connection_path.stat().st_mode) == 0o600
    assert connection["token"] not in output
    scoped_headers = {"Authorization": f"Bearer {connection['token']}"}
    responses = [
        httpx.get(f"{connection['url']}/v1/facts?space={space}", headers=scoped_headers)
        for space in (MIRA_SPACE, "default")
    ]
    assert [response.status_code for response in responses] == [200, 403]

    cli("connect", "SillyTavern", directory / "data", "--enable-plugins")
    assert (directory / "config.yaml").read_bytes() == CONFIG.replace(b"false", b"true")
    assert json.loads(connection_path.read_bytes()) == connection
    assert home.config_path.read_text() == config
    assert daemon.get("/v1/status")["messages"] == 2
    save_chat(directory / "data", "two", build_dialogue("Hello again", "I live in Oslo."))
    wait_until(lambda: daemon.get("/v1/status")["messages"] == 4)


def test_characters_share_only_after_the_user_chooses_it(cli, memory, home, tmp_path):
    directory = create_checkout(tmp_path / "SillyTavern")
    for option, setting, identity in (
        ("--yes", None, None),
        ("--share", True, "sillytavern/default-user"),
        ("--no-share", False, None),
    ):
        cli("connect", "sillytavern", directory, option, input="")
        assert load_settings(home).sources["sillytavern"].share_identity is setting
        assert memory.spaces.get_identity(MIRA_SPACE) == identity


def test_connect_supports_container_volumes_while_daemon_is_stopped(cli, home, tmp_path):
    directory = create_checkout(tmp_path / "docker", "config/config.yaml", "extensions")
    url = "http://host.docker.internal:8765"
    assert "memoryd run" in cli("connect", "sillytavern", directory, "--url", url, "--yes").stdout
    assert load_settings(home).server.allowed_hosts == ["host.docker.internal"]
    assert (directory / "extensions/memoryd/index.js").exists()
    installation = SillyTavernInstallation.from_path(directory)
    assert installation.plugins_enabled
    assert common.choose_url(None, installation.read_connection()["url"], "http://127.0.0.1:8765") == url


def test_second_installation_gets_new_prefix_and_moved_one_keeps_its_prefix(home, tmp_path):
    def connect_installation(directory):
        installation = SillyTavernInstallation.from_path(directory)
        source, prefix = add_source(home, load_settings(home), installation, None)
        installation.install_integration(source, "http://127.0.0.1:8765", "token")
        return prefix

    first, second = create_checkout(tmp_path / "first"), create_checkout(tmp_path / "second")
    assert [connect_installation(first), connect_installation(second)] == ["sillytavern", "sillytavern-2"]
    assert connect_installation(first.rename(tmp_path / "moved")) == "sillytavern"
    assert [source.path.parent.name for source in load_settings(home).sources.values()] == ["moved", "second"]


def test_data_directory_can_be_outside_installation(tmp_path):
    directory = create_checkout(tmp_path / "program")
    (tmp_path / "elsewhere").mkdir()
    data_directory = (directory / "data").rename(tmp_path / "elsewhere/data")
    with pytest.raises(InvalidInputError, match="--data"):
        SillyTavernInstallation.from_path(directory)
    (directory / "config.yaml").write_text("dataRoot: ../elsewhere/data")
    assert SillyTavernInstallation.from_path(directory).data_directory == data_directory
    config_path = (directory / "config.yaml").rename(data_directory.parent / "config.yaml")
    installation = SillyTavernInstallation.from_path(directory, data_directory)
    installation.enable_plugins(config_path)
    assert installation.plugins_enabled


def test_token_replacement_does_not_revoke_other_frontends_token(memory):
    def get_token(name, prefix, installed=None, replace=False):
        return memory.tokens.ensure_token(name, prefix=prefix, installed_token=installed, replace=replace)

    first_token = get_token("first", "a/")
    assert get_token("copy of its directory", "b/", installed=first_token, replace=True) != first_token
    assert get_token("first", "a/", installed=first_token) == first_token
    assert get_token("renamed", "a/", installed=first_token, replace=True) != first_token
    assert get_token("first", "a/", installed=first_token) != first_token


def test_invalid_directory_fails_without_changes(cli, home, tmp_path):
    result = cli("connect", "sillytavern", tmp_path / "nowhere", check=False)
    assert result.returncode == 1
    assert "is not SillyTavern's directory" in result.stderr
    assert not home.data_directory.exists()


@pytest.mark.parametrize("url", ["localhost:3000", "http://", "http://[::1", "http://127.0.0.1:99999"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(InvalidInputError, match="not an address"):
        common.validate_url(url)


def test_wrong_server_or_old_open_webui_fails_before_password_prompt(llm):
    url = llm.url.removesuffix("/v1")
    for body, expected_error in (
        (b"<html>", "not as Open WebUI"),
        ({}, "not Open WebUI"),
        ({"version": "0.6.5"}, "later"),
    ):
        llm.pages["/api/version"] = Reply(body=body)
        with pytest.raises(InvalidInputError, match=expected_error):
            OpenWebUiClient(url)


def test_generic_client_gets_url_and_key_that_second_run_preserves(start_daemon, cli, llm):
    start_daemon(PROXY__BASE_URL=llm.url)
    llm.respond = "Hello."
    output = cli("connect", "my app").stdout
    assert "Checked" in output
    url, key = re.search(r"Base URL: (\S+)\s+API key: +(\S+)", output).groups()

    def post_chat_completion():
        body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
        return httpx.post(f"{url}/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"})

    assert "made earlier" in cli("connect", "my app").stdout
    assert post_chat_completion().json()["choices"][0]["message"]["content"] == "Hello."
    cli("connect", "my app", "--new-token")
    assert post_chat_completion().status_code == 401
