"""Runs the Python and JavaScript examples of docs/end-users.md against a real daemon."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.helpers.processes import wait_until

DOCUMENT_PATH = Path(__file__).parents[2] / "docs" / "end-users.md"
ANN, BOB = "ann/猫 100%", "bob"


def read_example(language):
    return re.search(rf"```{language}\n(.*?)```", DOCUMENT_PATH.read_text("utf-8"), re.DOTALL)[1]


@pytest.fixture
def daemon(start_daemon, llm, monkeypatch):
    llm.respond = lambda request: "I see."
    daemon = start_daemon(PROXY__BASE_URL=llm.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{daemon.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", daemon.post("/v1/tokens", name="my-app", spaces=["my-app"])["token"])
    return daemon


def assert_users_are_separate_and_deletable(llm, complete_chat, list_facts, delete_user):
    def is_allergy_recalled(user_id):
        assert complete_chat(user_id, [{"role": "user", "content": "What am I allergic to?"}]) == "I see."
        return "peanuts" in str(llm.requests[-1].messages)

    complete_chat(ANN, [{"role": "user", "content": "I am allergic to peanuts."}])
    complete_chat(BOB, [{"role": "user", "content": "I live in Lisbon."}])
    (ann_fact,), (bob_fact,) = wait_until(lambda: list_facts(ANN)), wait_until(lambda: list_facts(BOB))
    assert "peanuts" in ann_fact["text"]
    assert "Lisbon" in bob_fact["text"]
    wait_until(lambda: is_allergy_recalled(ANN))
    assert not is_allergy_recalled(BOB)
    assert "x-memoryd-user" not in llm.requests[-1].headers

    assert delete_user(ANN)["erased"]
    assert list_facts(ANN) == []
    assert not is_allergy_recalled(ANN)
    assert list_facts(BOB) == [bob_fact]


def test_python_example(daemon, llm):
    example = {}
    exec(read_example("python"), example)
    with example["client"]:
        functions = (example[name] for name in ("complete_chat", "list_facts", "delete_user"))
        assert_users_are_separate_and_deletable(llm, *functions)


@pytest.mark.npm
def test_javascript_example(daemon, llm, tmp_path):
    options = ["--prefix", tmp_path, "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(["npm", "install", "openai@7", *options], check=True, timeout=300)
    (tmp_path / "example.mjs").write_text(read_example("js"))

    def bind_function(name):
        def call_function(*arguments):
            call = f"(await import('./example.mjs')).{name}(...{json.dumps(arguments)})"
            command = ["node", "--input-type=module", "-e", f"console.log(JSON.stringify(await {call}))"]
            return json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=120))

        return call_function

    functions = map(bind_function, ("completeChat", "listFacts", "deleteUser"))
    assert_users_are_separate_and_deletable(llm, *functions)
