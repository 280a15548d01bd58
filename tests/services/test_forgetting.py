"""`forget`: target selection, erasure from the database and backups, and tombstones that block re-import."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.core.text import normalize_text
from memoryd.core.types import MemoKind
from memoryd.formats.entry import LorebookEntry
from memoryd.recall.index.terms import Lexicon
from memoryd.services.archive import backups
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.forgetting.prefilter import Prefilter
from memoryd.services.spaces import SpaceChange
from memoryd.store.database import SpaceTransaction
from memoryd.store.erasure import erase
from memoryd.store.memos import views
from memoryd.store.messages import messages, turns
from memoryd.store.transfer import fork
from tests.helpers.database import get_database
from tests.helpers.extraction import (
    add_messages,
    day_to_datetime,
    execute_sql,
    get_current_facts,
    get_fact_id,
    get_fact_statuses,
)
from tests.helpers.processes import wait_until
from tests.helpers.sample_memory import (
    SECRET,
    build_response_with_lore,
    call_after_each_write,
    find_files_containing,
    populate_memory,
)
from tests.helpers.source_files import MIRA_SPACE, build_dialogue, create_source_poller, save_chat

pytestmark = pytest.mark.postgres

MEDICINE_FACT, BIKE_FACT = "User's medicine is Zorblaxin", "User's bike is red"


@pytest.fixture
def populated_memory(extracting_memory, llm):
    llm.respond = build_response_with_lore
    return populate_memory(extracting_memory)


def forget_target(memory, space="default", **target):
    return memory.forgetting.erase_target(space, ErasureTarget(**target))


def get_turn_texts(memory, space="default"):
    query = "SELECT text FROM turn WHERE space = :space AND text != '' ORDER BY id"
    return [text for (text,) in execute_sql(memory, query, space=space)]


def dump_tables(memory):
    return str([execute_sql(memory, f"SELECT * FROM {name}") for name in ("message", "turn", "memo")])


def join_memo_texts(memory, kind):
    with get_database(memory).read() as session:
        return " ".join(memo.text for memo in views.list_memos(session, "default", kind))


@pytest.mark.parametrize("target_kind", ["search", "fact", "message", "profile line"])
def test_forget_erases_all_copies_and_rebuilds_derived_memos(populated_memory, home, target_kind):
    assert all(
        "Zorblaxin" in join_memo_texts(populated_memory, kind)
        for kind in (MemoKind.LORE, MemoKind.RECAP, MemoKind.PROFILE)
    )
    populated_memory.archive.create_backup(), populated_memory.archive.create_migration_backup()
    line = next(
        line for line in populated_memory.queries.get_profile("default").lines if line.text == MEDICINE_FACT
    )
    targets = {
        "search": {"text": "zorblaxin"},
        "fact": {"ids": [get_fact_id(populated_memory, MEDICINE_FACT)]},
        "message": {"messages": ["m1.0"]},
        "profile line": {"ids": [line.id]},
    }
    result = forget_target(populated_memory, **targets[target_kind])
    assert result.counts["message"] == 1
    assert "Zorblaxin" not in result.model_dump_json()
    assert not any(
        "Zorblaxin" in hit.text for hit in populated_memory.recall.search("default", "medicine Zorblaxin")
    )
    assert (
        (BIKE_FACT in get_current_facts(populated_memory))
        == (BIKE_FACT in [item.text for item in result.similar])
        == (target_kind != "message")
    )
    assert join_memo_texts(populated_memory, MemoKind.LORE) == "The Quay has a bakery"
    for step in (
        populated_memory.consolidation.compact_spaces,
        lambda: populated_memory.consolidation.undo_run("default"),
        lambda: populated_memory.consolidation.undo_run("default"),
        populated_memory.consolidation.compact_spaces,
    ):
        assert "Zorblaxin" not in dump_tables(populated_memory)
        assert find_files_containing(home, "Zorblaxin", "Quillhaven") == []
        step()
    assert len(list(home.backup_directory.glob("*.db"))) == 2
    assert "Oslo" in join_memo_texts(populated_memory, MemoKind.RECAP)
    assert "Miso" in populated_memory.queries.get_profile("default").text


def test_plan_is_read_only_and_stale_fingerprint_is_rejected(populated_memory):
    original_dump = dump_tables(populated_memory)
    plan = populated_memory.forgetting.plan_erasure("default", ErasureTarget(text="Zorblaxin"))
    assert {MEDICINE_FACT, f"{SECRET}, I keep it at the Quay"} <= {item.text for item in plan.items}
    assert dump_tables(populated_memory) == original_dump
    assert "frontend" in plan.out_of_reach[0]
    add_messages(populated_memory, "Zorblaxin again")
    with pytest.raises(InvalidInputError, match="changed since"):
        populated_memory.forgetting.erase_target(
            "default", ErasureTarget(text="Zorblaxin"), expected_fingerprint=plan.fingerprint
        )
    assert MEDICINE_FACT in get_current_facts(populated_memory)


def test_forgotten_text_is_rejected_by_import_api_and_sql(memory, home, tmp_path):
    import_path = tmp_path / "chat.json"
    import_path.write_text(
        json.dumps([{"role": "user", "content": text} for text in (SECRET, "Good morning all")])
    )
    memory.importer.import_path(import_path)
    add_messages(memory, "Zorblaxin makes me dizy", id="typo", chat="api")
    forget_target(memory, text="Zorblaxin")
    memory.importer.import_path(import_path)
    add_messages(memory, SECRET.upper(), chat="another")
    add_messages(memory, "Zorblaxin makes me dizzy", id="typo", chat="api")
    execute_sql(memory, "INSERT INTO message (role, content) VALUES ('user', :text)", text=SECRET)
    memory.consolidation.compact_spaces()
    assert get_turn_texts(memory) == ["Good morning all"]


@pytest.mark.parametrize(
    ("query", "matching_text", "other_text"),
    [
        ("cat", "My CAT's bowl", "Education and cats"),
        ("my cat", "I fed my  cat", "Your cat is loud"),
        ("I live in Lisbon", "She lives in sunny Lisbon", "Lisbon is far"),
        ("red door", "The door was red", "A red " + "and very long " * 9 + "road to the door"),
        ("北京", "我住在北京很久了", "我住在南京"),
        ("Лиссабон", "Это ЛИССАБОН!", "Это Порту"),
        ("100%_x", "It is 100%_x", "It is 100 of them"),
    ],
)
def test_text_target_erases_only_matching_messages(memory, query, matching_text, other_text):
    add_messages(memory, matching_text, other_text)
    forget_target(memory, text=query)
    assert get_turn_texts(memory) == [other_text]


def test_similar_messages_are_listed_but_not_erased(memory):
    add_messages(memory, "I have two cats", "A kitten came by")
    plan = forget_target(memory, text="cat")
    assert plan.counts == {}
    assert [item.text for item in plan.similar] == ["I have two cats"]


@pytest.mark.parametrize(
    "target", [{}, {"text": " "}, {"text": "the"}, {"text": "?"}, {"text": "a cat", "everything": True}]
)
def test_ambiguous_target_is_rejected(memory, target):
    add_messages(memory, "Is the cat in?")
    with pytest.raises(InvalidInputError):
        forget_target(memory, **target)


def test_target_ids_must_be_unambiguous_and_in_space(memory):
    add_messages(memory, "One thing", id="1"), add_messages(memory, "Another", id="1", chat="b")
    other_space_fact = memory.editor.add_fact("other", "Not yours")
    for target in (
        {"ids": [other_space_fact.id]},
        {"ids": [2**70]},
        {"messages": ["9" * 30]},
        {"chat": "none"},
    ):
        with pytest.raises(NotFoundError):
            forget_target(memory, **target)
    with pytest.raises(InvalidInputError, match="Name the chat"):
        forget_target(memory, messages=["1"])
    forget_target(memory, messages=["1"], chat="b")
    assert get_turn_texts(memory) == ["One thing"]


@pytest.mark.parametrize("keep_replies", [False, True])
def test_dependent_reply_is_erased_unless_keep_replies_is_set(memory, keep_replies):
    chat_texts = [
        "My doctor is nice",
        "Good",
        SECRET,
        "Zorblaxin can make you sleepy",
        "Thanks",
        "Zorblaxin is new",
    ]
    for index, text in enumerate(chat_texts):
        add_messages(memory, text, role="assistant" if index % 2 else "user", id=f"m{index}", day=index)
    result = forget_target(memory, messages=["m2"], keep_replies=keep_replies)
    assert get_turn_texts(memory) == [
        text for text in chat_texts if text != SECRET and (keep_replies or text != chat_texts[3])
    ]
    assert chat_texts[5] in [item.text for item in result.similar]


def test_forget_searches_reasoning_and_tool_output(memory, home):
    add_messages(memory, "<think>They take Zorblaxin.</think>Sleep well", role="assistant")
    add_messages(memory, '{"drug": "Zorblaxin"}', role="tool")
    forget_target(memory, text="Zorblaxin")
    memory.ingestion.ingest_pending_changes()
    assert get_turn_texts(memory) == ["Sleep well"]
    assert "Zorblaxin" not in dump_tables(memory)
    assert find_files_containing(home, "Zorblaxin") == []


def test_supersession_chain_is_relinked_around_forgotten_fact(extracting_memory):
    for day, city in enumerate(("Oslo", "Rome", "Lima")):
        add_messages(extracting_memory, f"My city is {city}", day=day)
        extracting_memory.consolidation.compact_spaces()
    forget_target(extracting_memory, text="Rome")
    assert get_fact_statuses(extracting_memory) == {
        "User's city is Oslo": "superseded",
        "User's city is Lima": "current",
    }


def test_duplicates_and_manual_edits_are_erased_with_fact(populated_memory):
    edited_fact = populated_memory.editor.edit_memo(
        "default", get_fact_id(populated_memory, "User's job is baker"), "Bakes for a living"
    )
    forget_target(populated_memory, ids=[edited_fact.id, get_fact_id(populated_memory, "User's cat is Miso")])
    assert not any(word in dump_tables(populated_memory) for word in ("is baker", "Bakes", "Miso"))


def test_edited_message_that_no_longer_matches_is_retained(extracting_memory, home):
    for text in ("My medicine is Zorblaxin", "My tea is green"):
        add_messages(extracting_memory, text, id="m", day=0)
        extracting_memory.consolidation.compact_spaces()
        extracting_memory.archive.create_backup()
    forget_target(extracting_memory, text="Zorblaxin")
    assert get_turn_texts(extracting_memory) == ["My tea is green"]
    assert list(get_fact_statuses(extracting_memory)) == ["User's tea is green"]
    assert find_files_containing(home, "Zorblaxin") == []


def test_forgetting_chat_erases_its_copies_and_facts(extracting_memory):
    for chat in ("a", "copy"):
        add_messages(extracting_memory, "My cat is Miso", "ok", chat=chat, day=0)
    add_messages(extracting_memory, "My job is baker", "ok", chat="b", day=1)
    extracting_memory.consolidation.compact_spaces()
    forget_target(extracting_memory, chat="a")
    assert get_turn_texts(extracting_memory) == ["My job is baker", "ok"]
    assert get_current_facts(extracting_memory) == ["User's job is baker"]


def test_forgotten_imported_chat_loses_title_and_is_not_reimported(memory, home, tmp_path):
    def import_chat(text):
        import_path = tmp_path / "Leaving Vexholm.json"
        import_path.write_text(
            json.dumps([{"role": "user", "content": text, "created_at": "2026-01-01T10:00:00Z"}])
        )
        memory.importer.import_path(import_path)

    import_chat(SECRET)
    memory.archive.create_backup()
    (export_path := tmp_path / "export.jsonl").write_text("".join(memory.archive.export_spaces()))
    [(name,)] = execute_sql(memory, "SELECT chat FROM turn")
    forget_target(memory, chat=name)
    assert find_files_containing(home, "Vexholm", "Zorblaxin") == []
    import_chat(SECRET), memory.archive.import_export_file(export_path)
    assert get_turn_texts(memory) == []
    assert find_files_containing(home, "Vexholm") == []


def test_matching_title_is_erased_from_retained_chat(extracting_memory, llm, home, tmp_path, open_memory):
    llm.respond = build_response_with_lore
    import_path = tmp_path / "Leaving Vexholm.json"
    import_path.write_text(json.dumps([{"role": "user", "content": "My cat is Miso"}]))
    extracting_memory.importer.import_path(import_path)
    execute_sql(extracting_memory, "UPDATE turn SET work = 'pending'")
    extracting_memory.consolidation.compact_spaces()
    assert "Vexholm" in str(execute_sql(extracting_memory, "SELECT subject FROM memo"))
    extracting_memory.archive.create_backup()
    external_backup = extracting_memory.archive.create_backup(tmp_path / "outside.db")
    (export_path := tmp_path / "export.jsonl").write_text("".join(extracting_memory.archive.export_spaces()))
    result = forget_target(extracting_memory, text="vexholm")
    assert result.counts == {"chat name": 1}
    assert "Vexholm" not in result.model_dump_json()
    for step in (
        lambda: None,
        lambda: extracting_memory.importer.import_path(import_path),
        lambda: extracting_memory.archive.import_export_file(export_path),
    ):
        step()
        assert get_turn_texts(extracting_memory) == ["My cat is Miso"]
        assert find_files_containing(home, "Vexholm") == []
        assert "Vexholm" not in dump_tables(extracting_memory)
    extracting_memory.archive.restore_backup(external_backup)
    assert "Vexholm" not in dump_tables(open_memory())


@pytest.mark.parametrize("target", [{"everything": True}, {"chat": "Vexholm"}, {"text": "Vexholm"}])
def test_client_supplied_chat_name_is_erased_when_chat_is_empty(memory, home, target):
    add_messages(memory, "I am leaving Vexholm tonight", chat="Vexholm", id="1")
    memory.archive.create_backup()
    assert "name of a chat" not in str(forget_target(memory, **target).out_of_reach)
    assert add_messages(memory, "I am leaving Vexholm tonight", chat="Vexholm") == [None]
    assert add_messages(memory, "I am leaving Vexholm tomorrow", chat="Vexholm", id="1") == [None]
    assert "Vexholm" not in dump_tables(memory)
    assert find_files_containing(home, "Vexholm") == []


def test_retained_chat_and_space_names_are_reported(memory):
    add_messages(memory, "Good morning all", space="Vexholm", chat="In Vexholm")
    result = forget_target(memory, "Vexholm", text="Vexholm")
    assert ["of a chat" in result.out_of_reach[0], "of the space" in result.out_of_reach[1]] == [True, True]
    assert execute_sql(memory, "SELECT chat FROM message") == [("In Vexholm",)]


def test_sillytavern_file_name_is_erased_after_file_is_deleted(memory, home, tmp_path):
    path = save_chat(tmp_path / "data", "Vexholm", build_dialogue("Welcome", SECRET), integrity="i1")
    poll = create_source_poller(memory, kind="sillytavern", path=tmp_path / "data")
    poll()
    forget_target(memory, MIRA_SPACE, everything=True)
    assert (
        "file name"
        in memory.forgetting.plan_erasure(MIRA_SPACE, ErasureTarget(text="Vexholm")).out_of_reach[0]
    )
    path.unlink()
    forget_target(memory, MIRA_SPACE, everything=True)
    assert "Vexholm" not in str(execute_sql(memory, "SELECT * FROM source_chat"))
    assert find_files_containing(home, "Vexholm") == []
    save_chat(
        tmp_path / "data", "Vexholm", build_dialogue("Welcome", f"{SECRET}, edited", "News"), integrity="i1"
    )
    poll()
    assert get_turn_texts(memory, MIRA_SPACE) == ["News"]


@pytest.mark.parametrize("target", [{"everything": True}, {"chat": "main"}])
def test_interrupted_erasure_is_completed_by_next_forget(populated_memory, home, monkeypatch, target):
    with get_database(populated_memory).write("branch") as tx:
        shared_turn_ids = [turn.id for turn in turns.list_chat_turns(tx.session, "default", "main")]
        fork.create_branch(
            tx, fork.ForkState("default", "main", "main", day_to_datetime(9).timestamp()), shared_turn_ids
        )
    monkeypatch.setattr(erase, "_TURN_BATCH_SIZE", 2)

    def raise_interrupt():
        raise KeyboardInterrupt

    with call_after_each_write(populated_memory, raise_interrupt), pytest.raises(KeyboardInterrupt):
        forget_target(populated_memory, **target)
    assert (
        0
        < len(get_turn_texts(populated_memory, "branch"))
        < len(shared_turn_ids)
        == len(get_turn_texts(populated_memory))
    )
    forget_target(populated_memory, **target)
    assert get_turn_texts(populated_memory) == []
    assert get_turn_texts(populated_memory, "branch") == []
    assert get_fact_statuses(populated_memory) == {}
    assert find_files_containing(home, "Zorblaxin", "Miso", "Oslo", "bakery") == []


def test_prefilter_has_no_false_negatives():
    lexicon, rng = Lexicon(["en", "de", "ru"]), random.Random(0)
    fragments = "cat Cats the went GO café CAFE cafe\u0301 Straße ﬁsh fish ＣＡＴ ёлка ЕЛКИ"
    fragments += " ΟΔΟΣ İz 北京 京 😀 x<\u0338 ™ ´"
    separators = [" ", " ", "", "\n", ", ", "'", "\u00a0", "\u200b", "z" * 40]

    def generate_text(max_fragments):
        selected_fragments = rng.choices(fragments.split(" "), k=rng.randint(1, max_fragments))
        return "".join(fragment + rng.choice(separators) for fragment in selected_fragments)

    for phrase in (generate_text(2) for _ in range(150)):
        terms = set(lexicon.extract_terms(phrase))
        prefilter = Prefilter(lexicon, terms, [normalize_text(phrase)])
        for text in [
            *(generate_text(4) for _ in range(100)),
            generate_text(1) + phrase.upper(),
            normalize_text(phrase) + generate_text(1),
        ]:
            matched_terms, may_contain_phrase = prefilter.scan_text(text)
            assert matched_terms == terms.intersection(lexicon.extract_terms(text))
            assert may_contain_phrase or normalize_text(phrase) not in normalize_text(text)


@pytest.mark.parametrize("target_kind", ["search", "fact"])
def test_facts_quoting_forgotten_sentence_are_erased(memory, home, target_kind):
    add_messages(
        memory, "I take Zorblaxin every day, and I work at the Quillhaven clinic. My daughter is called Ines."
    )
    memory.consolidation.compact_spaces()
    medicine_fact, job_fact, daughter_fact = (
        next(fact for fact in memory.queries.list_facts("default") if word in fact.text)
        for word in ("Zorblaxin", "Quillhaven", "Ines")
    )
    assert len({medicine_fact.id, job_fact.id, daughter_fact.id}) == 3
    forget_target(
        memory, **({"text": "Zorblaxin"} if target_kind == "search" else {"ids": [medicine_fact.id]})
    )
    assert get_current_facts(memory) == [daughter_fact.text]
    assert find_files_containing(home, "Zorblaxin", "Quillhaven") == []


def test_forgotten_question_is_erased_from_fact_that_quotes_it(memory, home):
    add_messages(memory, "What is your Quillhaven parrot called?", role="assistant", id="asked", day=0)
    add_messages(memory, "Mango", day=0.001)
    memory.consolidation.compact_spaces()
    assert "Quillhaven" in get_current_facts(memory)[0]
    forget_target(memory, messages=["asked"])
    memory.consolidation.compact_spaces()
    assert get_turn_texts(memory) == ["Mango"]
    assert find_files_containing(home, "Quillhaven") == []


def test_erasing_branch_turns_preserves_copies_in_other_chat(extracting_memory):
    turn_ids = add_messages(extracting_memory, "My cat is Miso", "My job is baker", chat="deleted", day=0)
    add_messages(extracting_memory, "My cat is Miso", chat="kept", day=0)
    extracting_memory.consolidation.compact_spaces()
    extracting_memory.forgetting.erase_turns("default", turn_ids)
    assert get_turn_texts(extracting_memory) == ["My cat is Miso"]
    assert list(get_fact_statuses(extracting_memory)) == ["User's cat is Miso"]


def test_forget_applies_to_branches_within_token_scope(populated_memory):
    for name in ("branch", "barred"):
        with get_database(populated_memory).write(name) as tx:
            shared_turn_ids = [turn.id for turn in turns.list_chat_turns(tx.session, "default", "main")]
            fork.create_branch(
                tx, fork.ForkState("default", "main", "main", day_to_datetime(9).timestamp()), shared_turn_ids
            )
    add_messages(populated_memory, get_turn_texts(populated_memory)[2], space="unrelated")
    result = populated_memory.forgetting.erase_target(
        "default",
        ErasureTarget(ids=[get_fact_id(populated_memory, MEDICINE_FACT)]),
        lambda space: space != "barred",
    )
    assert get_current_facts(populated_memory, "branch") == get_current_facts(populated_memory)
    assert get_turn_texts(populated_memory, "branch") == get_turn_texts(populated_memory)
    assert "Zorblaxin" not in str(execute_sql(populated_memory, "SELECT * FROM memo WHERE space = 'branch'"))
    assert MEDICINE_FACT in get_current_facts(populated_memory, "barred")
    assert "'unrelated'" in result.out_of_reach[0]
    assert "barred" not in result.model_dump_json()


def test_forgetting_space_erases_all_its_content(populated_memory, home):
    populated_memory.lorebooks.add_entry("default", LorebookEntry(keys=["Vexholm"], text="A town"))
    populated_memory.spaces.update_space("default", SpaceChange(persona="A tall Brindlemere"))
    add_messages(populated_memory, "Stays here", space="other")
    populated_memory.archive.create_backup()
    forget_target(populated_memory, everything=True)
    assert get_fact_statuses(populated_memory) == {}
    assert get_turn_texts(populated_memory) == []
    assert get_turn_texts(populated_memory, "other") == ["Stays here"]
    assert find_files_containing(home, "Zorblaxin", "Miso", "Vexholm", "Brindlemere") == []
    add_messages(populated_memory, "Well, my cat is Miso")
    populated_memory.consolidation.compact_spaces()
    assert get_current_facts(populated_memory) == ["User's cat is Miso"]


def test_forgotten_lore_entry_is_erased_from_lorebook_metadata(memory, home):
    entries = [
        {"uid": n, "key": [name], "content": f"{name} is a town"} for n, name in enumerate(("Vexholm", "Ard"))
    ]
    lorebook_bytes = json.dumps(
        {"entries": dict(enumerate(entries)), "originalData": {"entries": entries}}
    ).encode()
    memory.lorebooks.import_book("default", lorebook_bytes, "Towns")
    forget_target(memory, ids=[memory.lorebooks.list_entries("default")[0].id])
    assert find_files_containing(home, "Vexholm") == []
    memory.lorebooks.import_book("default", lorebook_bytes, "Towns")
    assert [entry.text for entry in memory.lorebooks.list_entries("default")] == ["Ard is a town"]


def test_unerasable_backups_are_deleted_or_reported(memory, home):
    add_messages(memory, SECRET)
    with (
        closing(sqlite3.connect(memory.archive.create_migration_backup())) as backup_connection,
        backup_connection,
    ):
        backup_connection.execute("UPDATE alembic_version SET version_num = '0000'")
    (home.backup_directory / "mine.txt").write_text(SECRET)
    assert "mine.txt" in forget_target(memory, text="Zorblaxin").out_of_reach[-1]
    assert find_files_containing(home, "Zorblaxin") == ["mine.txt"]


def test_forget_route_only_plans_unless_confirmed(api, memory):
    add_messages(memory, SECRET)
    assert api.post("/v1/forget", json={"text": "Zorblaxin"}).json()["erased"] is False
    assert api.post("/v1/forget", json={"everything": True, "spaec": "x", "confirm": True}).status_code == 422
    assert get_turn_texts(memory) == [SECRET]


def test_forget_erases_text_from_running_daemon(start_daemon, cli, home):
    daemon = start_daemon()
    filler_messages = [{"role": "user", "content": f"Note {index} about the weather"} for index in range(40)]
    secret = "I take the medicine Zorblaxin from Quillhaven every day."
    daemon.post(
        "/v1/messages", messages=[*filler_messages, {"role": "user", "content": secret}, *filler_messages]
    )
    wait_until(lambda: not daemon.get("/v1/status")["unindexed"])
    daemon.post("/v1/compact")
    question = [{"role": "user", "content": "Which medicine do I take?"}]
    assert "Zorblaxin" in str(daemon.post("/v1/context", messages=question))
    cli("backup")
    unconfirmed_result = cli("forget", "zorblaxin", check=False, input="")
    assert unconfirmed_result.returncode == 1
    assert secret in unconfirmed_result.stdout
    assert "frontend" in cli("forget", "zorblaxin", "--yes").stdout
    assert find_files_containing(home, "Zorblaxin", "Quillhaven") == []
    responses = [daemon.post("/v1/context", messages=question), daemon.get("/v1/injections")]
    assert "Zorblaxin" not in str([*responses, daemon.post("/v1/recall", query="Zorblaxin")["hits"]])


def test_repeated_forget_clears_write_ahead_log(memory, home):
    if not get_database(memory).path:
        pytest.skip("only SQLite has a write-ahead log file")
    add_messages(memory, "My medicine is Zorblaxin, every day", chat="clinic")
    get_database(memory).engine.dispose()
    sa.event.listen(
        get_database(memory).engine,
        "connect",
        lambda connection, _: connection.execute("PRAGMA busy_timeout = 100"),
    )
    with closing(sqlite3.connect(home.database_path)) as read_connection:
        read_connection.execute("BEGIN").execute("SELECT * FROM message").fetchall()
        assert "forget again" in forget_target(memory, chat="clinic").out_of_reach[-1]
    assert find_files_containing(home, "Zorblaxin")
    forget_target(memory, chat="clinic")
    assert find_files_containing(home, "Zorblaxin") == []


def test_chat_moved_during_forget_leaves_no_orphaned_facts(extracting_memory, monkeypatch):
    def move_chat():
        with get_database(extracting_memory).transaction() as session:
            messages.move_chat(SpaceTransaction.begin(session, "default"), "clinic", "other")

    add_messages(extracting_memory, "My medicine is Zorblaxin", "Hello", chat="clinic")
    extracting_memory.consolidation.compact_spaces()
    monkeypatch.setattr(erase, "_TURN_BATCH_SIZE", 1)
    with call_after_each_write(extracting_memory, move_chat), pytest.raises(InvalidInputError, match="moved"):
        forget_target(extracting_memory, chat="clinic")
    forget_target(extracting_memory, "other", chat="clinic")
    assert get_fact_statuses(extracting_memory, "other") == {}


def test_forget_erases_uningested_row_from_backup(memory):
    execute_sql(memory, "INSERT INTO message (role, content) VALUES ('user', 'My city is Zanzibar')")
    backup = backups.write_backup(get_database(memory), memory.home.backup_directory / "early.db")
    assert b"Zanzibar" in backup.read_bytes()
    memory.forgetting.erase_target("default", ErasureTarget(text="Zanzibar"))
    assert b"Zanzibar" not in backup.read_bytes()
