"""Runs the Dockerfile, compose.yaml and the commands of docs/docker.md in simulated containers."""

import os
import re
import shlex
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.e2e import sillytavern_browser
from tests.e2e.containers import Container, mount_private_tmpfs, parse_exec_form, run_tool
from tests.helpers.processes import wait_until
from tests.helpers.scripted_llm import ScriptedLlm

ROOT = Path(__file__).parents[2]
OPEN_WEBUI_EXECUTABLE = os.environ.get("TEST_OPEN_WEBUI")
pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="namespaces require root"),
]


def copy_build_context(directory):
    """Copy the paths that .dockerignore includes."""
    directory.mkdir()
    names = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for name in ("Dockerfile", *names):
        (ROOT / name).copy_into(directory)
    return directory


def install_sillytavern(container, directory):
    """Install SillyTavern with the layout of its image."""
    sillytavern_browser.install_sillytavern(directory / "app", 8000)
    (directory / "app/config.yaml").move(directory / "app/default/config.yaml")
    (directory / "app/config.yaml").symlink_to("config/config.yaml")
    run_tool("chown", "-R", "1000:1000", directory / "app")
    container.mount_directory(directory / "node_modules", "/home/node/node_modules", "ro")
    container.mount_directory(directory / "app", "/home/node/app")
    container.working_directory = "/home/node/app"


def wait_for_server(container, process, url):
    def probe_server():
        assert process.poll() is None, container.log_path.read_text()[-3000:]
        with suppress(httpx.TransportError), container.enter_network():
            return httpx.get(url, trust_env=False)

    wait_until(probe_server, 600)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    services = yaml.safe_load((ROOT / "compose.yaml").read_bytes())["services"]
    with ExitStack() as stack:
        directory = stack.enter_context(mount_private_tmpfs(tmp_path_factory.mktemp("containers")))
        containers = {name: Container(name, directory, stack) for name in services}
        memoryd = containers["memoryd"]
        image = memoryd.build_image(copy_build_context(directory / "context"))
        install_sillytavern(containers["sillytavern"], directory)
        for name, service in services.items():
            for variable, value in service.get("environment", {}).items():
                containers[name].environment[variable] = re.sub(r"\$\{\w+:-(.*)}", r"\1", value)
            for volume_name, *options in (volume.split(":") for volume in service["volumes"]):
                (volume_directory := directory / "volumes" / volume_name).mkdir(parents=True, exist_ok=True)
                shutil.chown(volume_directory, 1000, 1000)
                containers[name].mount_directory(volume_directory, *options)
        for index, network in enumerate(services["memoryd"]["networks"]):
            (peer_name,) = {name for name in services if network in services[name]["networks"]} - {"memoryd"}
            memoryd.link_to(containers[peer_name], f"172.{18 + index}.0")
        health_check = parse_exec_form(image["HEALTHCHECK"])
        assert memoryd.run_command(*health_check).returncode == 1
        command = parse_exec_form(image["ENTRYPOINT"]) + parse_exec_form(image["CMD"])
        process = stack.enter_context(memoryd.run_service(*command))
        wait_for_server(memoryd, process, "http://127.0.0.1:8765/healthz")
        assert memoryd.run_command(*health_check).returncode == 0
        yield SimpleNamespace(containers=containers, memoryd=memoryd, process=process)
        process.terminate()
        assert process.wait(20) == 0


def run_memoryd(deployment, *arguments, **variables):
    result = deployment.memoryd.run_command("memoryd", *arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_documented_connect(deployment, frontend, **variables):
    pattern = rf"^docker compose exec memoryd memoryd (connect {frontend} .*)"
    command = re.search(pattern, (ROOT / "docs/docker.md").read_text(), re.MULTILINE)[1]
    return run_memoryd(deployment, *shlex.split(command), **variables)


def test_daemon_is_unprivileged_embeds_offline_and_requires_a_token(deployment):
    assert re.search(r"Uid:\s+1000\s", Path(f"/proc/{deployment.process.pid}/status").read_text())
    run_memoryd(deployment, "remember", "I am allergic to peanuts.")
    wait_until(lambda: "peanuts" in run_memoryd(deployment, "query", "food intolerance"))
    run_memoryd(deployment, "doctor")
    for name in ("open-webui", "sillytavern"):
        program = "fetch('http://memoryd:8765/v1/facts').then(response => console.log(response.statusText))"
        assert deployment.containers[name].run_command("node", "-e", program).stdout == "Unauthorized\n"


def test_sillytavern_plugin_recalls_from_memoryd_after_connect(deployment):
    container, url = deployment.containers["sillytavern"], "http://172.19.0.3:8000"
    container.user = "{PUID}:{PGID}".format(**container.environment)
    with container.run_service("sh", "docker/docker-entrypoint.sh") as process:
        wait_for_server(container, process, url)
        assert "Checked" in run_documented_connect(deployment, "sillytavern")
    with container.run_service("sh", "docker/docker-entrypoint.sh") as process:
        wait_for_server(container, process, url)
        with (
            deployment.memoryd.enter_network(),
            httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
        ):
            client.headers["X-CSRF-Token"] = client.get("/csrf-token").json()["token"]
            client.post("/api/users/login", json={"handle": "default-user"}).raise_for_status()
            client.get("/scripts/extensions/third-party/memoryd/index.js").raise_for_status()
            chat = [
                {"chat_metadata": {}},
                {"name": "Robin", "is_user": True, "mes": "My cat is called Miso."},
            ]
            save_request = {"avatar_url": "default_Seraphina.png", "file_name": "first", "chat": chat}
            client.post("/api/chats/save", json=save_request).raise_for_status()
            recall_request = {
                "card": "default_Seraphina.png",
                "chat": "second",
                "messages": [{"role": "user", "content": "What is my cat called?"}],
                "budget_tokens": 2000,
            }
            wait_until(lambda: "Miso" in client.post("/api/plugins/memoryd/recall", json=recall_request).text)


@pytest.mark.skipif(not OPEN_WEBUI_EXECUTABLE, reason="TEST_OPEN_WEBUI is not set")
def test_open_webui_filter_reaches_memoryd_after_connect(deployment):
    container, url = deployment.containers["open-webui"], "http://127.0.0.1:8080"
    container.working_directory = "/app/backend/data"
    with container.enter_network(), ScriptedLlm() as llm:
        container.environment |= {
            "DATA_DIR": container.working_directory,
            "OFFLINE_MODE": "true",
            "RAG_EMBEDDING_ENGINE": "openai",
            "ENABLE_OLLAMA_API": "false",
            "OPENAI_API_BASE_URL": llm.url,
        }
        with container.run_service(OPEN_WEBUI_EXECUTABLE, "serve") as process:
            wait_for_server(container, process, url)
            credentials = {"name": "admin", "email": "admin@example.org", "password": "a test password"}
            response = httpx.post(f"{url}/api/v1/auths/signup", json=credentials, timeout=60, trust_env=False)
            output = run_documented_connect(
                deployment, "open-webui", OPEN_WEBUI_API_KEY=response.json()["token"]
            )
    assert "Checked: Open WebUI reaches memoryd at http://memoryd:8765." in output
