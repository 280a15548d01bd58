"""Spaces with one identity share the user's real facts and profile, and nothing else."""

import json

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.services.forgetting.service import ErasureTarget
from memoryd.services.spaces import SpaceChange
from memoryd.store.messages import messages
from memoryd.store.transfer import fork
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    execute_sql,
    get_current_facts,
    get_fact_id,
    get_requests,
)

pytestmark = pytest.mark.postgres

OSLO, ROME = "User's city is Oslo", "User's city is Rome"


@pytest.fixture
def memory(extracting_memory):
    for space in ("ann", "bea"):
        set_identity(extracting_memory, space, "me")
    return extracting_memory


def set_identity(memory, space, identity):
    memory.spaces.update_space(space, SpaceChange(identity=identity))


def compact_space(memory, space):
    memory.learner.compact_spaces([space])


def extract_message(memory, space, text, day=0, **options):
    [turn_id] = add_messages(memory, text, space=space, day=day, **options)
    compact_space(memory, space)
    return turn_id


def get_blocks(memory, space, question="Which city do I live in?"):
    while memory.recall.index_pending():
        pass
    request = PromptRequest(space, [{"role": "user", "content": question}], blocks_only=True)
    prompt = memory.context.assemble_prompt(request)
    return prompt.stable_block + prompt.turn_block


def search_texts(memory, space, query):
    return [hit.text for hit in memory.recall.search(space, query)]


def test_only_real_facts_and_the_profile_are_shared(memory, llm, api):
    assert "peanuts" not in get_blocks(memory, "bea")  # fills the caches that the write must invalidate
    llm.queue_replies(
        build_extraction(
            build_fact("User is allergic to peanuts", kind="constraint"),
            build_fact("User stole the amulet", kind="story"),
            lore=[{"title": "Varn", "keys": ["Varn"], "text": "Varn hides the amulet.", "from": "1"}],
            summary="They discussed the amulet.",
        )
    )
    extract_message(memory, "ann", "I am allergic to peanuts. Varn must not learn about the amulet.")
    question = "What about peanuts, Varn and the amulet?"
    assert "amulet" in get_blocks(memory, "ann", question)
    assert "peanuts" in (blocks := get_blocks(memory, "bea", question))
    assert "amulet" not in blocks
    assert "peanuts" not in get_blocks(memory, "other", question)
    assert search_texts(memory, "bea", question) == ["User is allergic to peanuts"]
    assert search_texts(memory, "bea", "food intolerance") == ["User is allergic to peanuts"]
    assert memory.queries.get_profile("bea").text == "User is allergic to peanuts"

    detail = api.get(
        f"/v1/memos/{get_fact_id(memory, 'User is allergic to peanuts', 'bea')}?space=bea"
    ).json()
    assert (detail["space"], detail["messages"]) == ("ann", [])
    assert (
        api.get(f"/v1/memos/{get_fact_id(memory, 'User stole the amulet', 'ann')}?space=bea").status_code
        == 404
    )


def test_reading_another_space_of_the_identity_repeats_nothing(memory):
    extract_message(memory, "ann", "My city is Oslo")
    memory.editor.add_fact("ann", "User is allergic to peanuts", category="constraint")
    memory.editor.add_fact("ann", "User has a dentist appointment tomorrow")

    def count_occurrences():
        blocks = get_blocks(memory, "bea", "Which city is my dentist in?")
        return [blocks.count(text) for text in (OSLO, "peanuts", "dentist")]

    assert all(expected_counts := count_occurrences())
    memory.spaces.update_space("bea", SpaceChange(reads=["ann"]))
    assert count_occurrences() == expected_counts
    assert search_texts(memory, "bea", "peanuts").count("User is allergic to peanuts") == 1
    assert len(memory.agenda.get_agenda("bea").upcoming) == 1


def test_correction_and_retraction_apply_to_every_space(memory, llm):
    extract_message(memory, "ann", "My city is Oslo")
    assert "Oslo" in get_blocks(memory, "ann")
    turn_id = extract_message(memory, "bea", "My city is Rome", day=1)
    assert OSLO in get_requests(llm, "extraction")[-1].user
    assert get_current_facts(memory, "ann") == get_current_facts(memory, "bea") == [ROME]
    assert "Rome" in get_blocks(memory, "ann")
    assert memory.queries.get_profile("ann").text == ROME

    with get_database(memory).write("bea") as tx:
        messages.retract_messages(tx, [turn_id])
    assert get_current_facts(memory, "ann") == get_current_facts(memory, "bea") == [OSLO]
    assert "Rome" not in get_blocks(memory, "ann")


def test_identity_has_one_profile_that_is_built_once(memory, llm):
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "bea", "My dog is Rex")
    request_count = len(llm.requests)
    set_identity(memory, "cy", "me")
    assert len(execute_sql(memory, "SELECT DISTINCT profile_basis FROM space")) == 1
    compact_space(memory, "ann")
    assert len(llm.requests) == request_count
    assert memory.queries.get_profile("ann") == memory.queries.get_profile("bea")
    assert execute_sql(memory, "SELECT count(*) FROM memo WHERE kind = 'profile' AND ended IS NULL") == [(2,)]


def test_shared_fact_is_edited_and_withdrawn_from_any_space(memory):
    extract_message(memory, "ann", "My city is Oslo")
    edited_fact = memory.editor.edit_memo("bea", get_fact_id(memory, OSLO, "bea"), ROME)
    assert (edited_fact.space, get_current_facts(memory, "ann")) == ("ann", [ROME])
    memory.editor.withdraw_memo("bea", edited_fact.id)
    assert get_current_facts(memory, "ann") == []
    assert "Rome" not in get_blocks(memory, "ann")
    with pytest.raises(NotFoundError):
        memory.editor.restore_memo("other", edited_fact.id)


def test_joining_reconciles_existing_facts_and_leaving_separates_them(memory):
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "cy", "My city is Rome", day=1)
    assert "Rome" not in get_blocks(memory, "ann")
    set_identity(memory, "cy", "me")
    memory.learner.consolidate_due_spaces()
    assert get_current_facts(memory, "bea") == [ROME]
    assert "Rome" in get_blocks(memory, "ann")

    set_identity(memory, "cy", "")
    for space, expected, unexpected in (("ann", OSLO, "Rome"), ("bea", OSLO, "Rome"), ("cy", ROME, "Oslo")):
        assert get_current_facts(memory, space, history=True) == [expected]
        assert unexpected not in get_blocks(memory, space)
    memory.learner.consolidate_due_spaces()
    assert memory.queries.get_profile("bea").text == OSLO


def test_private_fact_stays_private_when_edited_corrected_or_extracted_again(memory):
    extract_message(memory, "ann", "My city is Oslo", id="first")
    extract_message(memory, "bea", "My dog is Rex")
    assert "Oslo" in get_blocks(memory, "bea")
    with pytest.raises(InvalidInputError, match="stored in the space 'ann'"):
        memory.editor.set_private("bea", get_fact_id(memory, OSLO, "bea"))
    memory.editor.set_private("ann", get_fact_id(memory, OSLO, "ann"))
    assert "Oslo" not in get_blocks(memory, "bea")

    extract_message(memory, "ann", "My city is Bergen", id="first")
    extract_message(memory, "ann", "My city is Rome", day=1)
    memory.editor.edit_memo("ann", get_fact_id(memory, ROME, "ann"), "User's city is Milan")
    compact_space(memory, "ann")
    assert "Milan" in get_blocks(memory, "ann")
    assert get_current_facts(memory, "bea", history=True) == ["User's dog is Rex"]
    assert "city" not in get_blocks(memory, "bea")

    memory.editor.set_private("ann", get_fact_id(memory, "User's city is Milan", "ann"), False)
    assert "Milan" in get_blocks(memory, "bea")


def test_private_correction_does_not_reach_the_space_of_the_corrected_fact(memory):
    extract_message(memory, "bea", "My city is Oslo")
    extract_message(memory, "ann", "My city is Rome", day=1)
    memory.editor.set_pinned("bea", memory.queries.get_profile("bea").lines[0].id)
    memory.editor.set_private("ann", get_fact_id(memory, ROME, "ann"))
    assert get_current_facts(memory, "ann") == [ROME]
    assert get_current_facts(memory, "bea", history=True) == [OSLO]
    assert "Rome" not in get_blocks(memory, "bea")


@pytest.mark.parametrize("selector", ["text", "ids", "everything"])
def test_forget_reaches_shared_facts_with_their_sources_and_profile_lines(memory, selector):
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "bea", "My dog is Rex")  # the profile is now stored in bea
    assert "Oslo" in get_blocks(memory, "bea")
    space, value = {
        "text": ("bea", "Oslo"),
        "ids": ("bea", [get_fact_id(memory, OSLO, "bea")]),
        "everything": ("ann", True),
    }[selector]
    memory.forgetting.erase_target(space, ErasureTarget(**{selector: value}))
    assert "Oslo" not in str(execute_sql(memory, "SELECT text FROM memo UNION SELECT text FROM turn"))
    assert "Oslo" not in get_blocks(memory, "bea")
    assert get_current_facts(memory, "ann") == ["User's dog is Rex"]


def test_forget_reports_other_spaces_messages_and_respects_the_token_scope(memory):
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "ann", "The dragon burns Oslo", day=9, chat="story")
    plan = memory.forgetting.plan_erasure("bea", ErasureTarget(text="Oslo"))
    assert [item.text for item in plan.items if item.kind == "message"] == ["My city is Oslo"]
    assert any("same identity" in warning for warning in plan.remaining_matches)

    plan = memory.forgetting.erase_target("bea", ErasureTarget(text="Oslo"), lambda space: space == "bea")
    assert plan.counts.keys() == {"fact", "profile"}
    assert any("does not reach" in warning for warning in plan.remaining_matches)
    assert get_current_facts(memory, "bea") == []
    assert execute_sql(memory, "SELECT count(*) FROM message") == [(2,)]


def test_forget_reports_matching_instructions_and_erases_them_with_the_space(memory):
    memory.spaces.update_space("ann", SpaceChange(instructions="Omit my asthma."))
    [warning] = memory.forgetting.plan_erasure("ann", ErasureTarget(text="asthma")).remaining_matches
    assert "instructions" in warning
    memory.forgetting.erase_target("ann", ErasureTarget(everything=True))
    assert memory.spaces.get_space("ann").instructions is None


def test_moved_chat_keeps_its_links_only_within_the_identity(memory):
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "ann", "My city is Rome", day=1, chat="second")
    memory.spaces.move_chat("ann", "second", "bea")
    assert get_current_facts(memory, "ann") == [ROME]
    memory.spaces.move_chat("bea", "second", "other")
    assert get_current_facts(memory, "bea") == [OSLO]
    assert "Rome" not in get_blocks(memory, "ann")


def test_branch_inherits_identity_and_instructions_without_duplicates(memory):
    memory.spaces.update_space("ann", SpaceChange(instructions="Track injuries."))
    turn_id = extract_message(memory, "ann", "My city is Oslo")
    with get_database(memory).write("ann/branch") as tx:
        fork.create_branch(tx, fork.ForkState("ann", "main", "main", until=tx.now), [turn_id])
    branch = memory.spaces.get_space("ann/branch")
    assert (branch.identity, branch.instructions) == ("me", "Track injuries.")
    assert get_current_facts(memory, "bea") == [OSLO]
    assert memory.queries.get_profile("bea").text == OSLO

    set_identity(memory, "ann", "")
    assert get_current_facts(memory, "bea") == []
    assert get_current_facts(memory, "ann/branch") == [OSLO]


def test_export_carries_identity_private_facts_and_links(memory, api, cli, tmp_path, monkeypatch):
    memory.spaces.update_space("ann", SpaceChange(instructions="Track injuries."))
    extract_message(memory, "ann", "My city is Oslo")
    extract_message(memory, "bea", "My city is Rome", day=1)
    memory.editor.add_fact("ann", "User sees a therapist", private=True)
    (path := tmp_path / "export.jsonl").write_bytes(api.get("/v1/export").content)
    monkeypatch.setenv("MEMORYD_HOME", str(tmp_path / "second_home"))
    monkeypatch.delenv("MEMORYD_DATABASE_URL", raising=False)
    cli("import", path)
    facts = json.loads(cli("facts", "--space", "bea", "--all", "--json").stdout)["facts"]
    assert [(fact["text"], fact["successor_id"]) for fact in facts] == [(ROME, None), (OSLO, facts[0]["id"])]
    assert "identity: me\ninstructions: Track injuries." in cli("space", "list", "--space", "ann").stdout


@pytest.mark.parametrize(
    ("space", "same_account_space", "other_account_space"),
    [
        ("sillytavern/ann/Ilse", "sillytavern/ann/Wren", "sillytavern/bob/Ilse"),
        ("openwebui/ann", "openwebui/ann:llama", "shop/openwebui/bob"),
    ],
)
def test_identity_never_includes_two_accounts(memory, space, same_account_space, other_account_space):
    set_identity(memory, space, "me")
    set_identity(memory, same_account_space, "me")
    with pytest.raises(InvalidInputError, match="another account"):
        set_identity(memory, other_account_space, "me")


def test_scoped_token_joins_only_an_identity_that_it_reaches(api):
    token = api.post("/v1/tokens", json={"name": "app", "prefix": "app/"}).json()["token"]
    for space, identity, expected_status in (
        ("app/a", "me", 403),
        ("app/a", "sillytavern/bob", 403),
        ("app/a", "ours", 200),
        ("app/b", "ours", 200),
    ):
        body, headers = {"space": space, "identity": identity}, {"Authorization": f"Bearer {token}"}
        assert api.patch("/v1/spaces", json=body, headers=headers).status_code == expected_status
