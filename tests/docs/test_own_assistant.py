"""Runs the example program in docs/own-assistant.md against a real daemon."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.processes import wait_until

DOCUMENT_PATH = Path(__file__).parents[2] / "docs" / "own-assistant.md"


@pytest.mark.skipif("TEST_POSTGRES_URL" in os.environ, reason="the example opens the SQLite file")
def test_documented_assistant_recalls_messages_outside_context_window(start_daemon, llm):
    program = re.search(r"```python\n(.*?)```", DOCUMENT_PATH.read_text("utf-8"), re.DOTALL)[1]
    assert len(program.splitlines()) <= 10
    daemon = start_daemon()
    environment = {
        "MEMORY_URL": daemon.url,
        "MEMORY_TOKEN": daemon.post("/v1/tokens", name="assistant", spaces=["default"])["token"],
        "OPENAI_BASE_URL": llm.url,
        "OPENAI_API_KEY": "none",
        "MODEL": "scripted",
    }

    def run_assistant(text):
        command = [sys.executable, "-W", "error", "-c", program]
        return subprocess.check_output(
            command, input=text, text=True, env=os.environ | environment, timeout=120
        )

    llm.queue_replies("Lovely.", "It rains all week. " * 800, "Miso.")
    assert run_assistant("My cat is called Miso.\nHow is the weather?\n").startswith("Lovely.\n")
    assert [message["role"] for message in llm.requests[1].messages][-3:] == ["user", "assistant", "user"]
    wait_until(lambda: (status := daemon.get("/v1/status"))["messages"] == 4 and not status["unindexed"])
    assert run_assistant("What is my cat called?\n") == "Miso.\n"
    prompt = "\n".join(message["content"] for message in llm.requests[2].messages)
    assert re.search("<recalled_memory>.*Miso.*</recalled_memory>", prompt, re.DOTALL)
