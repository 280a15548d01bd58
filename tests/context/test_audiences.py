"""A character's prompt holds only what it witnessed."""

import asyncio
import json

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.config import SourceSettings
from memoryd.core.types import Message
from memoryd.server.mcp import create_server
from memoryd.store.system import tokens
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    build_extraction,
    build_fact,
    build_llm_response,
    day_to_datetime,
    execute_sql,
    get_fact_id,
    get_fact_statuses,
    get_requests,
    parse_chat_lines,
)
from tests.helpers.page_client import PageClient
from tests.helpers.source_files import (
    MIRA_SPACE,
    build_chat_line,
    create_source_poller,
    get_live_turns,
    save_chat,
    write_json,
    write_jsonl,
)

QUESTION = "What is my hideout, and which city is mine?"
GROUP_SPACE = "sillytavern/default-user/group-17"


def add_message(memory, text, audience=None, day=0, role="user", name=None, space="default"):
    message = Message(role, text, name, day_to_datetime(day), audience=audience)
    return memory.ingestion.add_messages(space, "main", [message])[0]


def assemble_text(memory, char, question=QUESTION, space="default", budget=None, **options):
    """Return all text of the prompt for `char`, including the items that were left out."""
    while memory.recall.index_pending():
        pass
    messages, static = [{"role": "user", "content": question}], {"char": char} if char else {}
    return repr(
        memory.context.assemble_prompt(PromptRequest(space, messages, budget, static=static, **options))
    )


def get_audiences(memory, space="default"):
    return {fact.text: fact.audience for fact in memory.queries.list_facts(space)}


@pytest.fixture
def group_memory(extracting_memory):
    """Return a memory with one public fact and one that only Mira knows."""
    add_message(extracting_memory, "My city is Oslo")
    add_message(extracting_memory, "My hideout is Ravenloft", ["Mira"], day=1)
    extracting_memory.consolidation.compact_spaces()
    return extracting_memory


@pytest.mark.parametrize("options", [{}, {"budget": 4000, "stored_chat": True}], ids=["blocks", "window"])
def test_secret_reaches_only_its_witness(group_memory, options):
    for char, knows_secret in (("Mira", True), ("Tom", False), ("mira", True), (None, True)):
        text = assemble_text(group_memory, char, **options)
        assert "Oslo" in text
        assert ("Ravenloft" in text) == knows_secret


def test_other_space_without_char_reads_only_public_memory(group_memory):
    with get_database(group_memory).write("other") as tx:
        tx.update_space(reads=["default"])
    text = assemble_text(group_memory, None, space="other")
    assert "Oslo" in text
    assert "Ravenloft" not in text
    assert "Ravenloft" in assemble_text(group_memory, "Mira", space="other")


def test_mcp_tools_of_another_space_omit_a_shared_secret(group_memory, api):
    for space in ("default", "other"):
        api.patch("/v1/spaces", json={"space": space, "identity": "me"}).raise_for_status()
    while group_memory.recall.index_pending():
        pass

    def call_api(method, path, body=None, params=None):
        return api.request(method, path, json=body, params=params).raise_for_status().json()

    for space, knows_secret in (("default", True), ("other", False)):
        for tool, arguments in (("recall", {"query": QUESTION}), ("profile", {})):
            text = repr(asyncio.run(create_server(space, call_api).call_tool(tool, arguments)))
            assert "Oslo" in text
            assert ("Ravenloft" in text) == knows_secret
    [secret] = [fact for fact in group_memory.queries.list_facts("default") if "Ravenloft" in fact.text]
    response = api.post(f"/v1/memos/{secret.id}/withdraw", json={"space": "other", "origin": "agent"})
    assert response.status_code == 403
    assert "Ravenloft" not in response.text


def test_secret_correction_is_not_appended_to_a_public_message(group_memory):
    add_message(group_memory, "My city is Bern", ["Mira"], day=2)
    group_memory.consolidation.compact_spaces()
    assert "Bern" in assemble_text(group_memory, "Mira")
    text = assemble_text(group_memory, "Tom")
    assert "Oslo" in text
    assert "Bern" not in text


def test_excerpt_does_not_quote_a_question_that_was_not_witnessed(memory):
    add_message(memory, "Which poison did you buy in Ravenloft?", role="assistant", name="Mira", audience=[])
    add_message(memory, "Nightshade berries.", day=0.001)
    question = "Tell me about the nightshade berries"
    assert 'asked "Which poison' in assemble_text(memory, "Mira", question)
    text = assemble_text(memory, "Tom", question)
    assert "Nightshade berries." in text
    assert "Ravenloft" not in text


def test_secret_told_again_reaches_the_second_witness(group_memory):
    add_message(group_memory, "My hideout is Ravenloft", ["Tom"], day=2)
    group_memory.consolidation.compact_spaces()
    facts = group_memory.queries.list_facts("default")
    assert sorted(fact.audience for fact in facts if "Ravenloft" in fact.text) == [["Mira"], ["Tom"]]
    assert "Ravenloft" not in assemble_text(group_memory, "Ilse")


def test_lore_summaries_and_recaps_follow_their_sources(llm_memory, llm):
    def respond(request):
        if request.name != "extraction":
            return build_llm_response(request)
        text = parse_chat_lines(request)[0][2]
        title = text.split()[-1]
        return build_extraction(
            lore=[{"title": title, "keys": [title], "text": text, "from": "1"}], summary=text
        )

    llm.respond = respond
    for day in range(8):
        is_secret = day % 2
        text = f"On day {day} we rode to {'Ravenloft' if is_secret else 'Oslo'}"
        add_message(llm_memory, text, ["Mira"] if is_secret else None, day)
    llm_memory.consolidation.compact_spaces()
    public_requests = get_requests(llm, "extraction")[::2]
    assert not any("Ravenloft" in request.user for request in public_requests)
    recap_audiences = execute_sql(llm_memory, "SELECT audience FROM memo WHERE kind = 'recap'")
    assert {audience for (audience,) in recap_audiences} == {None, '["Mira"]'}
    assert "rode to Ravenloft" in assemble_text(llm_memory, "Mira", "Remember Oslo and Ravenloft?")
    text = assemble_text(llm_memory, "Tom", "Remember Oslo and Ravenloft?")
    assert "kind='recap'" in text
    assert "rode to Ravenloft" not in text


def test_llm_narrows_a_whisper_but_cannot_widen_an_audience(llm_memory, llm):
    fact = build_fact("User's hideout is Ravenloft", 2, kind="story")
    llm.respond = lambda _: (
        build_extraction(fact) | {"private": [{"from": "2", "heard_by": ["mira", "Ilse"]}]}
    )
    add_message(llm_memory, "Good evening, both of you.", ["Mira Vale", "Tom"])
    add_message(llm_memory, "I whisper to Mira: my hideout is Ravenloft", ["Mira Vale", "Tom"], day=0.001)
    llm_memory.consolidation.compact_spaces()
    assert "CHARACTERS Mira Vale; Tom\n" in get_requests(llm, "extraction")[0].user
    assert get_audiences(llm_memory) == {"User's hideout is Ravenloft": ["Mira Vale"]}
    assert "Ravenloft" in assemble_text(llm_memory, "Mira Vale")
    assert "Ravenloft" not in assemble_text(llm_memory, "Tom", budget=4000, stored_chat=True)


@pytest.mark.postgres
def test_changing_the_column_updates_derived_memos_without_extraction(group_memory, llm):
    request_count = len(llm.requests)
    assert "Oslo" in assemble_text(group_memory, "Mira")
    execute_sql(group_memory, """UPDATE message SET audience = '["Tom"]'""")
    group_memory.ingestion.ingest_pending_changes()
    assert "Ravenloft" in assemble_text(group_memory, "Tom")
    assert "Oslo" not in assemble_text(group_memory, "Mira")
    assert not group_memory.status.get_status(["default"]).pending
    assert len(llm.requests) == request_count


def test_invalid_audience_is_rejected(memory, api):
    def post_audience(audience):
        message = {"id": 1, "role": "user", "content": f"Hello {audience}", "audience": audience}
        return api.post("/v1/messages", json={"messages": [message]})

    assert "none of them blank" in post_audience([" "]).text
    assert post_audience("Mira").status_code == 422
    assert post_audience(["Tom", "Mira"]).is_success
    assert post_audience(None).is_success  # an edit, which keeps the audience
    execute_sql(memory, "INSERT INTO message (role, content, audience) VALUES ('user', 'Psst', 'Mira')")
    memory.ingestion.ingest_pending_changes()
    assert [turn.audience for turn in get_live_turns(memory)] == ['["Mira", "Tom"]']
    [(problem,)] = execute_sql(memory, "SELECT problem FROM turn WHERE state = 'unreadable'")
    assert "JSON array of names" in problem


def test_user_corrects_who_knows_a_fact(group_memory, cli):
    fact_id = get_fact_id(group_memory, "User's city is Oslo")
    assert cli("audience", fact_id, "Tom").stdout == "Known to Tom.\n"
    assert "Oslo" not in assemble_text(group_memory, "Mira", budget=4000, stored_chat=True)
    fact_id = group_memory.editor.edit_memo("default", fact_id, "User's city is Oslo, Norway").id
    assert "Oslo" not in assemble_text(group_memory, "Mira")
    page = PageClient(group_memory)
    assert "known to Tom" in page.open_path(f"/ui/memo/{fact_id}").text
    page.submit_form("Set audience", names="")
    assert "Oslo, Norway" in assemble_text(group_memory, "Mira")
    assert get_fact_statuses(group_memory)["User's city is Oslo"] == "superseded"


def test_export_keeps_audiences(group_memory, tmp_path):
    group_memory.editor.set_audience("default", get_fact_id(group_memory, "User's city is Oslo"), ["Tom"])
    (path := tmp_path / "export.jsonl").write_text("".join(group_memory.archive.export_spaces(["default"])))
    group_memory.archive.import_export_file(path, "copy")
    assert get_audiences(group_memory, "copy") == get_audiences(group_memory)
    assert [turn.witnesses for turn in get_live_turns(group_memory, "copy")] == ['["Tom"]', '["Mira"]']


def test_character_filter_of_imported_lore_selects_by_char(memory):
    entries = {
        str(uid): {
            "constant": True,
            "content": text,
            "characterFilter": {"names": ["Mira"], "isExclude": uid},
        }
        for uid, text in enumerate(["The vault is in Ravenloft.", "The vault is a myth."])
    }
    memory.lorebooks.import_book("default", json.dumps({"entries": entries}).encode(), "book")
    for char, expected, unexpected in (("Mira", "Ravenloft", "myth"), ("Tom", "myth", "Ravenloft")):
        text = assemble_text(memory, char)
        assert expected in text
        assert unexpected not in text


def test_sillytavern_group_records_who_was_present(memory, tmp_path):
    account_directory, lines = tmp_path / "data/default-user", [build_chat_line("History", 0)]
    write_json(account_directory / "characters/tom1.png", {"name": "Tom", "description": ""})
    poll_source = create_source_poller(memory, kind="sillytavern", path=tmp_path / "data")

    def save_group(muted_cards, *new_lines):
        group = {
            "chats": ["party", "fork"],
            "members": ["Mira.png", "tom1.png"],
            "disabled_members": muted_cards,
        }
        write_json(account_directory / "groups/17.json", group)
        lines.extend(new_lines)
        write_jsonl(account_directory / "group chats/party.jsonl", lines)
        poll_source()

    save_group([])
    save_group(["tom1.png"], build_chat_line("While Tom is muted", 1))
    save_group(["Mira.png"], build_chat_line("A muted speaker", 2, user=False))
    save_group(["Mira.png", "tom1.png"], build_chat_line("All muted", 3))
    save_group([], build_chat_line("Saved before the extension's record", 4))
    lines[-1]["memoryd_audience"] = ["Tom"]
    save_group([])
    expected = [None, '["Mira"]', '["Mira", "Tom"]', '["Mira", "Tom"]', '["Tom"]']
    assert [turn.audience for turn in get_live_turns(memory, GROUP_SPACE)] == expected
    header = {"chat_metadata": {"main_chat": "party"}}
    write_jsonl(account_directory / "group chats/fork.jsonl", [header, *lines[:2]])
    poll_source()
    assert [turn.audience for turn in get_live_turns(memory, f"{GROUP_SPACE}/fork")] == expected[:2]


def test_character_brings_its_own_space_into_a_group(memory, api, tmp_path):
    memory.settings.sources["st"] = SourceSettings(kind="sillytavern", path=tmp_path / "data")
    save_chat(tmp_path / "data", "one", [])
    memory.editor.add_fact(MIRA_SPACE, "User's hideout is Ravenloft", frame="story")
    body = {"handle": "default-user", "group": "17", "chat": "party", "speaker_card": "Mira.png"}
    assert api.post("/v1/sources/sillytavern/sync", json=body).json()["char_space"] == MIRA_SPACE
    assert "Ravenloft" in assemble_text(memory, "Mira", space=GROUP_SPACE, char_space=MIRA_SPACE)
    assert "Ravenloft" not in assemble_text(memory, "Tom", space=GROUP_SPACE)
    with get_database(memory).transaction() as session:
        headers = {"Authorization": f"Bearer {tokens.create_token(session, 'group', prefix=GROUP_SPACE)}"}
    body = {"space": GROUP_SPACE, "messages": [], "char_space": MIRA_SPACE}
    assert api.post("/v1/context", json=body, headers=headers).status_code == 403


def test_imported_rows_keep_their_audience(memory, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('role,content,audience\nuser,One,"[""Mira""]"\nuser,Two,\nuser,Three,public\n')
    memory.importer.import_path(path, "default")
    assert [turn.audience for turn in get_live_turns(memory)] == ['["Mira"]', None, None]
