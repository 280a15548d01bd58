"""The cost estimate of imported history, compared with the requests that extraction then sends."""

import pytest

from memoryd.core.text import estimate_tokens
from memoryd.core.types import Message
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.extraction import build_llm_response, day_to_datetime, get_requests
from tests.helpers.scripted_llm import Reply

SENTENCE = "We talked about the garden for a while. "
PICTURE = "data:image/png;base64," + "iVBORw0K" * 8000


@pytest.mark.parametrize(
    ("chat_count", "exchange_count", "reply_text", "has_facts"),
    [
        (40, 2, SENTENCE * 4, True),
        (40, 2, SENTENCE * 4, False),
        (1, 100, SENTENCE * 8, True),
        (3, 6, SENTENCE * 300, True),
        (3, 6, PICTURE, True),
        (2, 30, "昨天我们在河边散步了很久。" * 10, False),
    ],
    ids=["short chats", "short chats without facts", "long chat", "long replies", "pictures", "chinese"],
)
def test_estimate_is_within_a_quarter_of_usage(
    open_memory, llm, chat_count, exchange_count, reply_text, has_facts
):
    llm.respond = build_llm_response
    llm.pages["/props"] = Reply(body={"default_generation_settings": {"n_ctx": 4096}})
    memory = open_memory(llm={"base_url": llm.url, "context_tokens": 32_000}, learn={"idle_seconds": 0})
    with get_database(memory).write("default") as tx:
        for chat in range(chat_count):
            history = [
                Message(role, text, created_at=day_to_datetime(chat))
                for index in range(exchange_count)
                for role, text in (
                    ("user", f"My item{chat}x{index} is blue." * has_facts + SENTENCE),
                    ("assistant", reply_text),
                )
            ]
            messages.add_messages(tx, str(chat), history, is_backfill=True)
    estimate = memory.backlog.estimate_cost(None)
    memory.backlog.approve_messages(None)
    memory.consolidation.compact_spaces()
    prompt_tokens = sum(estimate_tokens(request.system + request.user) for request in llm.requests)
    assert memory.status.get_status().pending == 0
    assert estimate.calls == pytest.approx(len(get_requests(llm, "extraction")), rel=0.25)
    assert estimate.prompt_tokens == pytest.approx(prompt_tokens, rel=0.25)
