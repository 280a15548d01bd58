"""Telemetry, proxy variables and model downloads. Every server here is a local mock."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import close_session, constants, get_session, try_to_load_from_cache

from memoryd.core.config import Settings
from memoryd.llm import embedders
from memoryd.llm.http import configure_hub_client, create_client, is_local, send_direct_request
from tests.helpers.extraction import add_messages, get_current_facts
from tests.helpers.scripted_llm import Reply, ScriptedLlm

MODEL = embedders.DEFAULT_MODELS["onnx"]
REVISION = embedders.MODEL_REVISIONS[MODEL]
LOAD_EMBEDDER_SCRIPT = (
    "from memoryd.core import config; from memoryd.llm import embedders; "
    "embedders.load_embedder(config.Settings()).embed(['text'])"
)


@pytest.fixture
def proxy_server(embedder, monkeypatch):
    """Start a mock server that records requests, and point the proxy environment variables at it."""
    with ScriptedLlm() as server:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("no_proxy", "")
        yield server


def run_python(source, **variables):
    """Run `source` without the opt-out variables that this process or a CI system has set."""
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONWARNINGS") if name in os.environ}
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", source],
        env=environment | {name: str(value) for name, value in variables.items()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_cached_model_loads_without_requests_or_telemetry_files(embedder, llm, tmp_path):
    user_home = tmp_path / "user"
    user_home.mkdir()
    result = run_python(
        LOAD_EMBEDDER_SCRIPT,
        HOME=user_home,
        HF_HUB_CACHE=constants.HF_HUB_CACHE,
        HF_ENDPOINT=llm.url,
        https_proxy=f"http://127.0.0.1:{llm.port}",
    )
    assert result.returncode == 0, result.stderr
    assert list(user_home.rglob("*")) == []
    assert llm.lookups == llm.requests == []


def test_pinned_revision_loads_after_main_branch_changes(embedder, tmp_path, monkeypatch):
    snapshot = Path(try_to_load_from_cache(MODEL, "tokenizer.json", revision=REVISION)).parent
    repository = tmp_path / "cache" / snapshot.parent.parent.name
    shutil.copytree(snapshot, repository / "snapshots" / REVISION)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    loaded_embedder = embedders.load_embedder(Settings(), download=False)
    assert (loaded_embedder.embed(["a beagle"]) == embedder.embed(["a beagle"])).all()


def test_local_model_mirror_bypasses_proxy_with_any_timeout(llm, proxy_server, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", llm.url)
    configure_hub_client()
    try:
        assert get_session().get(f"{llm.url}/models", timeout=1.5e9).status_code == 200
    finally:
        close_session()
    assert proxy_server.lookups == []


def test_local_embedder_bypasses_proxy(llm, proxy_server):
    llm.respond = Reply(body={"data": [{"embedding": [3.0, 4.0]}]})
    settings = Settings(embedding={"backend": "remote", "base_url": llm.url, "api_key": "key"})
    assert embedders.load_embedder(settings).embed(["private"])[0] == pytest.approx([0.6, 0.8])
    assert proxy_server.requests == []


def test_local_llm_bypasses_proxy(proxy_server, extracting_memory):
    add_messages(extracting_memory, "My city is Oslo")
    extracting_memory.consolidation.compact_spaces()
    assert get_current_facts(extracting_memory) == ["User's city is Oslo"]
    assert proxy_server.requests == []


def test_direct_request_bypasses_proxy(llm, proxy_server):
    assert send_direct_request("GET", f"{llm.url}/models").status_code == 200
    assert proxy_server.lookups == []


def test_public_host_uses_proxy(proxy_server):
    with create_client("http://llm.invalid/v1") as client:
        client.get("models")
    assert [request.path for request in proxy_server.lookups] == ["http://llm.invalid/v1/models"]


@pytest.mark.parametrize(
    "host", ["localhost", "localhost.", "[::1]", "192.168.1.9", "100.64.0.7", "ollama", "gpu.home.arpa"]
)
def test_private_hosts_are_local(host):
    assert is_local(f"http://{host}:11434/v1")
