"""Tests of the stable block's priorities and budget."""

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import MemoKind
from memoryd.store.memos import memos
from memoryd.store.tables import Memo
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, build_extraction, build_fact, get_fact_id

pytestmark = pytest.mark.postgres


def list_stable_items(memory):
    prompt = memory.context.assemble_prompt(PromptRequest("default", [{"role": "user", "content": "Hello"}]))
    return [item for item in prompt.injected if item.tier == "stable"]


def list_constraint_texts(memory):
    return [item.text.partition("] ")[2] for item in list_stable_items(memory) if item.kind == "constraint"]


def add_generated_memos(memory, kind, *texts, **data):
    with get_database(memory).write("default") as tx:
        for text in texts:
            memos.add_memo(tx, Memo(space="default", kind=kind, text=text, said_at=tx.now, data=data))


def test_constraint_is_injected_from_extraction_until_it_is_retired(open_memory, llm):
    memory = open_memory(llm={"base_url": llm.url}, learn={"idle_seconds": 0})
    assert list_constraint_texts(memory) == []
    add_messages(memory, "I take warfarin. Keep it short.", day=1)
    constraint, instruction = "User takes warfarin", "User wants short answers"
    llm.queue_replies(
        build_extraction(
            build_fact(constraint, kind="constraint"), build_fact(instruction, kind="instruction")
        )
    )
    memory.learner.extract_due_chats()
    assert list_constraint_texts(memory) == [constraint, instruction]
    memory.editor.withdraw_memo("default", get_fact_id(memory, instruction))
    assert list_constraint_texts(memory) == [constraint]
    add_messages(memory, "I'm off warfarin.", day=2)
    llm.queue_replies(build_extraction(build_fact("User stopped warfarin", conflicts="K1")))
    memory.learner.extract_due_chats()
    assert list_constraint_texts(memory) == []


def test_constraint_that_is_also_profile_line_is_injected_once(memory):
    add_messages(memory, "I'm allergic to sesame.")
    memory.consolidation.compact_spaces()
    assert "sesame" in memory.queries.get_profile("default").text
    assert [item.kind for item in list_stable_items(memory)] == ["constraint"]


def test_only_user_can_set_and_clear_constraint_category(memory, api):
    body = {"text": "Never suggest meat", "category": "instruction"}
    assert api.post("/v1/facts", json=body | {"origin": "agent"}).status_code == 403
    fact = api.post("/v1/facts", json=body).json()
    fact = api.patch(f"/v1/memos/{fact['id']}", json={"text": "Never suggest fish"}).json()
    assert fact["category"] == "instruction"
    assert list_constraint_texts(memory) == ["Never suggest fish"]
    fact = api.patch(f"/v1/memos/{fact['id']}", json={"category": None}).json()
    assert fact["category"] is None
    assert list_constraint_texts(memory) == []


def test_constraints_displace_profile_and_recap(memory):
    add_generated_memos(
        memory, MemoKind.PROFILE, *(f"User owns the stamp with number {n}." for n in range(30))
    )
    add_generated_memos(memory, MemoKind.RECAP, "They talked about the weather for a while. " * 20)
    for n in range(8):
        memory.editor.add_fact("default", f"User is allergic to the additive E{n}.", category="constraint")
    items = list_stable_items(memory)
    kinds = [item.kind for item in items]
    assert kinds[:8] == ["constraint"] * 8
    assert 0 < kinds.count("profile") < 30
    assert sum(item.tokens for item in items) <= memory.settings.context.memory_tokens / 3


@pytest.mark.parametrize(
    "passage", ["On day {} they sailed on.", 'Ana on day {}: "We sailed. It rained." "Good."']
)
def test_long_recap_keeps_its_newest_whole_passages_and_threads(memory, passage):
    add_generated_memos(memory, MemoKind.RECAP, " ".join(map(passage.format, range(80))), threads=["the map"])
    [item] = list_stable_items(memory)
    assert item.text.partition("] … ")[2].startswith(passage.partition("{")[0])
    assert item.text.endswith(f"{passage.format(79)}\n  Open threads: the map")
