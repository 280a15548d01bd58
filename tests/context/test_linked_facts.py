"""Tests of doubtful links: both facts stay current, reach a prompt together, and can be settled."""

import time

import pytest

from memoryd.core.errors import InvalidInputError
from memoryd.core.types import LinkRelation, MemoKind
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.store.memos import doubts, memos
from memoryd.store.tables import Memo
from memoryd.store.transfer import fork
from tests.helpers.database import get_database
from tests.helpers.extraction import execute_sql
from tests.helpers.prompts import add_memo, assemble_prompt, build_user_message, store_messages

pytestmark = pytest.mark.postgres

BUS, BICYCLE, TRAM = "User takes the bus to work.", "User bought a Brompton.", "User has a tram pass."
QUESTION = build_user_message("Which bus do I take to work?")


def add_fact(memory, text, days, doubts_id=None, **options):
    turn_ids = store_messages(memory, build_user_message(f"Note: {text}"), days=days)
    fact_id = add_memo(memory, text, turn_ids, **options)
    if doubts_id:
        with get_database(memory).write("s") as tx:
            doubts.add_doubtful_link(tx, tx.session.get(Memo, fact_id), tx.session.get(Memo, doubts_id))
    return fact_id


def get_conflicts(memory, space="s"):
    return [(pair.earlier.text, pair.later.text) for pair in memory.queries.list_conflicts(space)]


def get_fact_lines(memory, **options):
    return [
        item.text for item in assemble_prompt(memory, QUESTION, **options).injected if item.kind == "fact"
    ]


@pytest.fixture
def linked_ids(memory):
    bus_id = add_fact(memory, BUS, 0)
    assemble_prompt(memory, QUESTION)  # fills the cache, which the link must update
    return bus_id, add_fact(memory, BICYCLE, 30, bus_id)


def test_linked_facts_are_recalled_together_dated_and_in_order(memory, linked_ids):
    assert get_fact_lines(memory) == [f"[2026-01-10] {BUS}", f"[2026-02-09] {BICYCLE}"]


def test_earlier_fact_is_never_injected_alone_at_any_budget(memory, linked_ids):
    prompts = [assemble_prompt(memory, QUESTION, budget=n, blocks_only=True) for n in range(40, 240, 8)]
    assert {(BUS in p.turn_block, BICYCLE in p.turn_block) for p in prompts} == {(False, False), (True, True)}


def test_source_message_of_earlier_fact_is_followed_by_later_fact(open_memory, linked_ids):
    prompt = assemble_prompt(open_memory(context={"facts": 0}), QUESTION)
    assert f"{BUS} [Later, 2026-02-09: {BICYCLE}]" in prompt.turn_block


def test_profile_line_is_replaced_by_dated_linked_facts(memory, linked_ids):
    line_id = add_memo(memory, "Commutes by bus.", [], MemoKind.PROFILE)
    with get_database(memory).write("s") as tx:
        memos.add_link(tx, linked_ids[0], line_id, LinkRelation.CITED)
    expected = [f"[2026-01-10] {BUS}", f"[2026-02-09] {BICYCLE}"]
    assert memory.queries.get_profile("s").text.splitlines() == expected
    assert [item.text for item in assemble_prompt(memory, build_user_message("Hi")).injected] == expected
    memory.editor.settle_conflict("s", *linked_ids, keep_both=True)
    assert [item.text for item in assemble_prompt(memory, build_user_message("Hi")).injected] == [
        "Commutes by bus."
    ]


def test_constraint_is_injected_with_its_linked_fact(memory):
    vegan_id = add_fact(memory, "User is vegan.", 0, category="constraint")
    add_fact(memory, "User made chicken salad.", 30, vegan_id)
    stable_block = assemble_prompt(memory, build_user_message("Hi")).stable_block
    assert "- [2026-01-10] User is vegan.\n- [2026-02-09] User made chicken salad." in stable_block


def test_link_follows_a_superseded_fact(memory, linked_ids):
    add_fact(memory, TRAM, 60, replaces=linked_ids[1])
    assert get_conflicts(memory) == [(BUS, TRAM)]
    assert get_fact_lines(memory)[-1] == f"[2026-03-11] {TRAM}"


@pytest.mark.parametrize("removal", ["withdraw", "forget"])
def test_link_continues_past_a_removed_fact(memory, linked_ids, removal):
    add_fact(memory, TRAM, 60, linked_ids[1])
    assert len(get_fact_lines(memory)) == 3
    if removal == "withdraw":
        memory.editor.withdraw_memo("s", linked_ids[1])
    else:
        memory.forgetting.erase_target("s", ErasureTarget(text="Brompton"))
    assert get_conflicts(memory) == [(BUS, TRAM)]
    assert get_fact_lines(memory) == [f"[2026-01-10] {BUS}", f"[2026-03-11] {TRAM}"]


@pytest.mark.parametrize(
    ("keep_index", "keep_both", "expected"),
    [(1, False, ["superseded", "current"]), (0, False, ["current", "withdrawn"]), (0, True, ["current"] * 2)],
)
def test_settle_route_is_idempotent(memory, api, linked_ids, keep_index, keep_both, expected):
    [conflict] = api.get("/v1/conflicts", params={"space": "s"}).json()["conflicts"]
    assert (conflict["earlier"]["id"], conflict["later"]["id"]) == linked_ids
    body = {"space": "s", "other_id": linked_ids[1 - keep_index], "keep_both": keep_both}
    for _ in range(2):
        assert api.post(f"/v1/memos/{linked_ids[keep_index]}/settle", json=body).status_code == 200
    assert [memory.queries.get_memo("s", fact_id).status for fact_id in linked_ids] == expected
    assert get_conflicts(memory) == []
    with pytest.raises(InvalidInputError, match="no open conflict"):
        memory.editor.settle_conflict("s", linked_ids[1 - keep_index], linked_ids[keep_index])


def test_pinned_fact_is_not_retired_by_settling(memory, linked_ids):
    memory.editor.set_pinned("s", linked_ids[0])
    with pytest.raises(InvalidInputError, match="pinned"):
        memory.editor.settle_conflict("s", linked_ids[1], linked_ids[0])
    assert get_conflicts(memory) == [(BUS, BICYCLE)]


def test_link_from_review_is_removed_by_undo(memory):
    for system in ("Ubuntu", "Fedora"):
        memory.editor.add_fact("s", f"I run {system} on my desktop")
    memory.consolidation.compact_spaces()
    assert len(get_conflicts(memory)) == 1
    memory.consolidation.undo_run("s", None)
    assert get_conflicts(memory) == []


def test_link_is_copied_to_branch_and_export(memory, linked_ids, tmp_path):
    (path := tmp_path / "all.jsonl").write_text("".join(memory.archive.export_spaces(None)), "utf-8")
    memory.archive.import_export_file(path, "copy")
    turn_ids = [turn_id for (turn_id,) in execute_sql(memory, "SELECT id FROM turn WHERE space = 's'")]
    with get_database(memory).write("branch") as tx:
        fork.create_branch(tx, fork.ForkState("s", "main", "main", time.time()), turn_ids)
    assert get_conflicts(memory, "copy") == get_conflicts(memory, "branch") == [(BUS, BICYCLE)]


def test_linked_fact_is_omitted_for_a_character_who_did_not_witness_it(memory, linked_ids):
    memory.editor.set_audience("s", linked_ids[1], ["Mira"])
    assert len(get_fact_lines(memory, static={"char": "Mira"})) == 2
    prompt = assemble_prompt(memory, QUESTION, static={"char": "Tom"})
    assert [item.text for item in prompt.injected if item.kind == "fact"] == [f"[2026-01-10] {BUS}"]
    assert "[Later" not in prompt.turn_block


def test_agenda_entry_is_followed_by_later_fact(memory):
    plan_id = add_fact(memory, "User sees the vet.", 0, span="event", day="2026-01-11")
    add_fact(memory, "The vet may close early.", 30, plan_id)
    [item] = assemble_prompt(memory, build_user_message("Hi")).injected
    assert item.text.endswith("User sees the vet. [Later, 2026-02-09: The vet may close early.]")
