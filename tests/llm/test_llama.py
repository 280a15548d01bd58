"""Integration with a real llama.cpp server, started by .ci/llama.sh.

The small model does not test quality.
"""

import os
import sqlite3
from contextlib import closing

import openai
import pytest

from tests.helpers.processes import TOKEN, wait_until

pytestmark = pytest.mark.llama


@pytest.fixture
def llama_url():
    return os.environ["TEST_LLAMA_URL"]


def test_rows_inserted_with_sql_become_fact_processed(start_daemon, home, llama_url):
    daemon = start_daemon(LLM__BASE_URL=llama_url, LEARN__IDLE_SECONDS=1)
    sessions = [
        ["I prefer Aela as my companion in Skyrim", "I follow G2 in League of Legends"],
        ["Actually I usually have Serana as my companion in Skyrim"],
    ]
    with closing(sqlite3.connect(home.database_path, timeout=30)) as db:

        def are_all_rows_processed():
            assert not daemon.get("/v1/status")["failures"]
            return db.execute("SELECT min(fact_processed) FROM message").fetchall() == [(1,)]

        for texts in sessions:
            with db:
                db.executemany("INSERT INTO message (role, content) VALUES ('user', ?)", zip(texts))
            wait_until(are_all_rows_processed, timeout=600)
    status = daemon.get("/v1/status")
    assert (status["extractor"], status["messages"], status["pending"]) == ("llm", 3, 0)
    assert sum(usage["completion_tokens"] for usage in status["usage"]) > 0


def test_proxy_recalls_message_from_another_chat_in_same_space(start_daemon, llama_url):
    daemon = start_daemon(PROXY__BASE_URL=llama_url, PROXY__RECALL_TIMEOUT_SECONDS=30)

    def send_message(space, text):
        client = openai.OpenAI(base_url=f"{daemon.url}/spaces/{space}/v1", api_key=TOKEN)
        model = client.models.list().data[0].id
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": text}],
            stream=True,
            temperature=0,
            max_tokens=40,
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    assert send_message("home", "My cat is called Miso.")
    wait_until(lambda: (status := daemon.get("/v1/status"))["messages"] == 2 and not status["unindexed"])
    assert "Miso" in send_message("home", "What is my cat called?")
    assert "Miso" not in send_message("work", "What is my cat called?")
