"""Tests of a fact's cues: extraction, indexing, and how they follow the fact."""

import json

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.store.transfer import fork
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    day_to_datetime,
    execute_sql,
    get_fact_id,
)

pytestmark = pytest.mark.postgres

FACT = "User is afraid of heights"
CUES = ["planning hikes", "booking a balloon ride"]


def extract_facts(memory, llm, message, *facts, **message_fields):
    add_messages(memory, message, **message_fields)
    llm.queue_replies(build_extraction(*facts))
    memory.consolidation.compact_spaces()


def get_cues(memory, space="default"):
    return {fact.text: fact.cues for fact in memory.queries.list_facts(space)}


def count_vector_rows(memory, fact_id, embedder):
    while memory.recall.index_pending():
        pass
    [(data,)] = execute_sql(
        memory, "SELECT data FROM vectors WHERE \"of\" = 'memo' AND item_id = :id", id=fact_id
    )
    return len(data) // embedder.width


def write_export(memory, path):
    path.write_text("".join(memory.archive.export_spaces(None)), "utf-8")
    return path


@pytest.fixture
def cued_memory(extracting_memory, llm):
    extract_facts(
        extracting_memory, llm, "Ladders terrify me.", build_fact(FACT, cues="; ".join(CUES)), day=1
    )
    return extracting_memory


def test_cues_are_indexed_and_not_injected(cued_memory, embedder):
    assert count_vector_rows(cued_memory, get_fact_id(cued_memory, FACT), embedder) == 3
    query = "Should I book a balloon ride?"
    prompt = cued_memory.context.assemble_prompt(
        PromptRequest("default", [{"role": "user", "content": query}])
    )
    assert FACT in prompt.turn_block
    assert "balloon" not in prompt.stable_block + prompt.turn_block


def test_cues_are_limited_and_contain_no_secret(extracting_memory, llm):
    cues = ["my password is hunter2xyz", "Hiking", "hiking", None, "long " * 40, "skiing", "flying"]
    extract_facts(extracting_memory, llm, "Ladders terrify me.", build_fact(FACT, cues=cues))
    first_cue, long_cue, last_cue = get_cues(extracting_memory)[FACT]
    assert first_cue == "Hiking"
    assert last_cue == "skiing"
    assert len(long_cue) <= limits.CUE_CHARS


def test_similar_fact_search_ignores_cues(cued_memory, monkeypatch):
    def get_scores():
        rows = cued_memory.recall.find_similar_facts("default", [FACT, CUES[1]], 1)
        return [row[0][1] if row else 0 for row in rows]

    text_cosine, cue_cosine = get_scores()
    assert text_cosine > 0.99
    assert cue_cosine < 0.6
    monkeypatch.setattr(type(cued_memory.recall), "embedder", None)
    assert get_scores() == [1, 0]


@pytest.mark.parametrize(
    ("new_text", "expected_cues"), [("User is very afraid of heights", CUES), ("User is afraid of dogs", [])]
)
def test_edit_keeps_cues_unless_it_removes_content_word(cued_memory, new_text, expected_cues):
    cued_memory.editor.edit_memo("default", get_fact_id(cued_memory, FACT), new_text)
    assert get_cues(cued_memory) == {new_text: expected_cues}


def test_edit_drops_cue_that_contains_removed_number(extracting_memory, llm):
    fact = build_fact("User lives at number 14", cues="deliveries to 14; giving directions")
    extract_facts(extracting_memory, llm, "I live at number 14.", fact)
    edited = extracting_memory.editor.edit_memo(
        "default", get_fact_id(extracting_memory, fact["text"]), "User lives at number 9"
    )
    assert edited.data["cues"] == ["giving directions"]


def test_fact_inherits_from_duplicate_until_merge_is_undone(extracting_memory, llm, embedder):
    memory = extracting_memory
    fact_id = memory.editor.add_fact("default", FACT).id
    extract_facts(
        memory, llm, "Ladders terrify me.", build_fact(FACT, kind="constraint", cues="planning hikes")
    )
    [fact] = memory.queries.list_facts("default")
    assert (fact.id, fact.cues, fact.category) == (fact_id, ["planning hikes"], "constraint")
    assert count_vector_rows(memory, fact_id, embedder) == 2
    memory.consolidation.undo_run("default", None)
    fact = memory.queries.get_memo_detail("default", fact_id)
    assert (fact.cues, fact.category) == ([], None)
    assert count_vector_rows(memory, fact_id, embedder) == 1


def test_cues_are_copied_to_branch_and_export(cued_memory, tmp_path):
    turn_ids = [turn_id for (turn_id,) in execute_sql(cued_memory, "SELECT id FROM turn")]
    cued_memory.archive.import_export_file(write_export(cued_memory, tmp_path / "all.jsonl"), "copy")
    with get_database(cued_memory).write("branch") as tx:
        fork.create_branch(
            tx, fork.ForkState("default", "main", "main", day_to_datetime(9).timestamp()), turn_ids
        )
    assert get_cues(cued_memory, "copy") == get_cues(cued_memory, "branch") == {FACT: CUES}


def test_export_with_malformed_cues_is_rejected(cued_memory, tmp_path):
    path = write_export(cued_memory, tmp_path / "all.jsonl")
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    next(record for record in records if record.get("kind") == "fact")["data"]["cues"] = [7]
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    with pytest.raises(InvalidInputError):
        cued_memory.archive.import_export_file(path, "copy")


def test_forget_erases_matching_cue_permanently_and_keeps_its_fact(cued_memory, llm, tmp_path):
    old_export = write_export(cued_memory, tmp_path / "old.jsonl")
    plan = cued_memory.forgetting.erase_target("default", ErasureTarget(text="balloon"))
    assert plan.counts == {"cue": 1}
    cued_memory.archive.import_export_file(old_export)
    assert get_cues(cued_memory) == {FACT: CUES[:1]}
    cued_memory.backlog.approve_messages(None, which="extracted")
    llm.queue_replies(build_extraction(build_fact(FACT, cues="; ".join(CUES))))
    cued_memory.consolidation.compact_spaces()
    assert "balloon" not in write_export(cued_memory, tmp_path / "new.jsonl").read_text("utf-8")


def test_forgetting_fact_erases_cues_that_mention_it_in_facts_from_same_message(extracting_memory, llm):
    facts = (
        build_fact("User is dating Annabel"),
        build_fact("User grows orchids", cues="gifts for Annabel; gardening"),
    )
    extract_facts(extracting_memory, llm, "I grow orchids and I'm dating Annabel.", *facts)
    target = ErasureTarget(ids=[get_fact_id(extracting_memory, facts[0]["text"])])
    extracting_memory.forgetting.erase_target("default", target)
    assert get_cues(extracting_memory) == {"User grows orchids": ["gardening"]}
