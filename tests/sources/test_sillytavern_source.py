"""The SillyTavern source: chat file parsing, edits and deletions, branches, fresh starts and imports."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlmodel import select

from memoryd.core.types import ExtractionState, MemoKind, MemoOrigin
from memoryd.formats.entry import LorebookEntry
from memoryd.sources import changes
from memoryd.sources.sillytavern import chat_files
from memoryd.store.erasure import tombstones
from memoryd.store.memos import memos
from memoryd.store.messages import extraction_queue, turns
from memoryd.store.system import spaces
from memoryd.store.tables import Memo, Vectors
from memoryd.store.transfer import fork
from tests.helpers.database import get_database
from tests.helpers.extraction import build_extraction, build_fact, build_llm_response, parse_chat_lines
from tests.helpers.source_files import (
    MIRA_SPACE,
    build_chat_line,
    build_dialogue,
    create_source_poller,
    get_live_turns,
    get_memo_texts,
    get_problem_messages,
    get_turn_texts,
    record_extraction,
    save_chat,
    write_json,
    write_jsonl,
)

CHAT_TEXTS = ["Welcome", "I carry a sword", "A fine blade", "I now carry an axe", "Heavy"]


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data/default-user/chats").mkdir(parents=True)
    return tmp_path / "data"


@pytest.fixture
def poll_source(memory, data_directory):
    return create_source_poller(memory, kind="sillytavern", path=data_directory)


@pytest.fixture
def extracted_chat_path(memory, data_directory, poll_source):
    """Save, ingest and extract a chat, and return the path of its file."""
    path = save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS), integrity="i1")
    poll_source()
    for text in CHAT_TEXTS[::2]:
        record_extraction(memory, MIRA_SPACE, text)
    record_extraction(memory, MIRA_SPACE, CHAT_TEXTS[1], "Ann carries a sword")
    record_extraction(memory, MIRA_SPACE, CHAT_TEXTS[3], "Ann carries an axe", replaces="Ann carries a sword")
    return path


def set_fresh(memory, chat, fresh):
    source = memory.sources.open_sillytavern_source(memory.settings.sources["app"])
    return source.sync_now(source.resolve_chat_file("default-user", chat, "Mira.png", None), fresh).space


@pytest.mark.parametrize(
    ("send_date", "expected_utc"),
    [
        ("2026-05-29T14:35:54.920Z", "2026-05-29 14:35:54.920"),
        (1780065361960, "2026-05-29 14:36:01.960"),
        ("1780065361960", "2026-05-29 14:36:01.960"),
        ("June 19, 2023 2:20pm", "2023-06-19 12:20"),
        ("May 3, 2023 12:05am", "2023-05-02 22:05"),
        ("2024-07-12@01h31m37s123ms", "2024-07-11 23:31:37.123"),
        ("2024-7-12@01h31m37s", "2024-07-11 23:31:37"),
        ("2024-6-5 @14h 56m 50s 682ms", "2024-06-05 12:56:50.682"),
    ],
)
def test_all_send_date_formats_are_parsed(tmp_path, send_date, expected_utc):
    path = write_jsonl(tmp_path / "a.jsonl", [build_chat_line("Hi", 0, send_date=send_date)])
    [message] = chat_files.read_chat_file(path, ZoneInfo("Europe/Berlin")).chat.messages
    assert message.created_at == datetime.fromisoformat(expected_utc).replace(tzinfo=UTC)


def test_line_order_is_preserved_and_non_story_lines_are_skipped(memory, data_directory, poll_source):
    lines = [
        build_chat_line("Chosen\u2028greeting", 0, False, swipes=["Other", "Chosen"], swipe_id=1),
        build_chat_line("Wrong date", 99_999_999),
        build_chat_line("Hidden", 2, is_system=True),
        build_chat_line("A note", 3, is_system=True, extra={"type": "comment"}),
        build_chat_line("Tool", 3, is_system=True, extra={"tool_invocations": [{}]}),
        build_chat_line("Night falls", 4, False, extra={"type": "narrator"}),
        build_chat_line("<think>Hmm</think>No date", 5, False, send_date="never"),
        build_chat_line("...", 6, False),
        build_chat_line("Same", 6),
        build_chat_line("Same", 6),
    ]
    save_chat(data_directory, "one", lines)
    poll_source()
    stored_turns = get_live_turns(memory, MIRA_SPACE)
    assert [turn.text for turn in stored_turns] == [
        "Chosen\u2028greeting",
        "Wrong date",
        "Hidden",
        "Night falls",
        "No date",
        "Same",
        "Same",
    ]
    assert stored_turns[3].role == "narrator"
    assert stored_turns[-1].said_at - stored_turns[0].said_at == pytest.approx(360, abs=1)


def test_accounts_characters_and_groups_have_separate_spaces(memory, data_directory, poll_source):
    save_chat(data_directory, "one", build_dialogue("To Mira"))
    save_chat(data_directory, "one", build_dialogue("To her twin"), card="Mira1")
    save_chat(data_directory, "one", build_dialogue("From Bo"), account="bo")
    write_json(data_directory / "default-user/groups/17.json", {"chats": ["party"]})
    write_jsonl(data_directory / "default-user/group chats/party.jsonl", build_dialogue("No header"))
    write_jsonl(data_directory / "default-user/backups/chat_mira.jsonl", build_dialogue("A backup"))
    poll_source()
    with get_database(memory).read() as session:
        recorder_by_space = {space.name: space.recorder for space in spaces.list_spaces(session)}
    assert {name: get_turn_texts(memory, name) for name in recorder_by_space} == {
        MIRA_SPACE: ["To Mira"],
        f"{MIRA_SPACE}1": ["To her twin"],
        "sillytavern/bo/Mira": ["From Bo"],
        "sillytavern/default-user/group-17": ["No header"],
    }
    assert set(recorder_by_space.values()) == {"sillytavern"}


def test_existing_messages_await_approval_and_new_messages_do_not(memory, data_directory, poll_source):
    save_chat(data_directory, "one", build_dialogue("Old"))
    poll_source()
    save_chat(data_directory, "one", build_dialogue("Old", "New"))
    save_chat(data_directory, "dropped in", build_dialogue(*map(str, range(50)), start=100))
    poll_source()
    assert [
        turn.text for turn in get_live_turns(memory, MIRA_SPACE) if turn.work != ExtractionState.HELD
    ] == ["New"]


@pytest.mark.parametrize(
    "updated_texts",
    [
        [*CHAT_TEXTS[:3], "I now carry a song", CHAT_TEXTS[4]],
        [*CHAT_TEXTS[:3], CHAT_TEXTS[4]],
        CHAT_TEXTS[:3],
    ],
    ids=["edited", "deleted inside", "deleted at the end"],
)
def test_editing_or_deleting_message_restores_superseded_fact(
    memory, data_directory, poll_source, extracted_chat_path, updated_texts
):
    save_chat(data_directory, "one", build_dialogue(*updated_texts), integrity="i1")
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == updated_texts
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries a sword"]


@pytest.mark.parametrize(
    "modify_file",
    [
        lambda data_directory, path: save_chat(
            data_directory, "one", build_dialogue(*CHAT_TEXTS)[4:], integrity="i1"
        ),
        lambda data_directory, path: save_chat(
            data_directory, "one", [record | {"is_system": True} for record in build_dialogue(*CHAT_TEXTS)]
        ),
        lambda data_directory, path: path.write_text(""),
        lambda data_directory, path: path.unlink(),
        lambda data_directory, path: path.rename(path.with_name("renamed.jsonl")),
    ],
    ids=["pruned", "hidden", "emptied", "deleted", "renamed"],
)
def test_pruning_hiding_deleting_or_renaming_chat_preserves_memory(
    memory, data_directory, poll_source, extracted_chat_path, modify_file
):
    original_turns = get_live_turns(memory, MIRA_SPACE)
    modify_file(data_directory, extracted_chat_path)
    poll_source()
    poll_source()
    assert get_live_turns(memory, MIRA_SPACE) == original_turns
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries an axe"]


def test_renamed_character_keeps_space_and_chat_edits_still_apply(
    memory, data_directory, poll_source, extracted_chat_path
):
    shutil.rmtree(extracted_chat_path.parent)
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS), card="Myra", integrity="i1")
    poll_source()
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS[:3]), card="Myra", integrity="i1")
    save_chat(data_directory, "two", build_dialogue("Again", start=50), card="Myra")
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == [*CHAT_TEXTS[:3], "Again"]


def test_new_chat_with_reused_file_name_preserves_old_chat(
    memory, data_directory, poll_source, extracted_chat_path
):
    save_chat(data_directory, "one", build_dialogue("Welcome", "Who are you?", start=50), integrity="i2")
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == [*CHAT_TEXTS, "Welcome", "Who are you?"]


def test_on_delete_withdraw_retracts_deleted_chat(memory, data_directory, extracted_chat_path):
    poll_source = create_source_poller(memory, kind="sillytavern", path=data_directory, on_delete="withdraw")
    renamed_path = extracted_chat_path.rename(extracted_chat_path.with_name("renamed.jsonl"))
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == CHAT_TEXTS
    renamed_path.unlink()
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == CHAT_TEXTS
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == []
    assert get_memo_texts(memory, MIRA_SPACE) == []


def test_on_delete_forget_erases_deleted_chat(memory, data_directory, extracted_chat_path):
    poll_source = create_source_poller(memory, kind="sillytavern", path=data_directory, on_delete="forget")
    extracted_chat_path.unlink()
    poll_source()
    poll_source()
    save_chat(data_directory, "restored", build_dialogue(*CHAT_TEXTS))
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == []
    assert get_memo_texts(memory, MIRA_SPACE) == []


def test_forgotten_message_is_not_reimported_after_edit(
    memory, data_directory, poll_source, extracted_chat_path
):
    memory.forgetting.erase_turns(MIRA_SPACE, [get_live_turns(memory, MIRA_SPACE)[1].id])
    for second_text in (CHAT_TEXTS[1], "I carry a long sword"):
        save_chat(
            data_directory,
            "one",
            build_dialogue(CHAT_TEXTS[0], second_text, *CHAT_TEXTS[2:], "More"),
            integrity="i1",
        )
        poll_source()
        assert get_turn_texts(memory, MIRA_SPACE) == [CHAT_TEXTS[0], *CHAT_TEXTS[2:], "More"]


def test_source_recovers_from_missing_directory_and_corrupt_file(memory, data_directory, extracted_chat_path):
    poll_source = create_source_poller(memory, kind="sillytavern", path=data_directory, on_delete="withdraw")
    moved_directory = data_directory.rename(data_directory.with_name("away"))
    poll_source()
    assert "is missing" in get_problem_messages(memory)[0]
    moved_directory.rename(data_directory)
    extracted_chat_path.write_text(extracted_chat_path.read_text()[:-9])
    save_chat(data_directory, "two", build_dialogue("Still read", start=50))
    poll_source()
    assert "one.jsonl: line 6: not valid JSON" in get_problem_messages(memory)[0]
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS), integrity="i1")
    poll_source()
    assert get_problem_messages(memory) == []
    assert get_turn_texts(memory, MIRA_SPACE) == [*CHAT_TEXTS, "Still read"]
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries an axe"]


def test_space_recorded_by_proxy_is_skipped(memory, data_directory, poll_source):
    with get_database(memory).write(MIRA_SPACE) as tx:
        tx.update_space(recorder="proxy")
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS))
    poll_source()
    assert get_turn_texts(memory, MIRA_SPACE) == []
    assert "recorded by proxy" in get_problem_messages(memory)[0]


def test_branch_inherits_memory_up_to_fork_and_then_diverges(
    memory, data_directory, poll_source, extracted_chat_path
):
    save_chat(data_directory, "earlier", build_dialogue("Long before", start=-50))
    save_chat(data_directory, "later", build_dialogue("Long after", start=50))
    poll_source()
    record_extraction(
        memory,
        MIRA_SPACE,
        "Long before",
        "The inn is old",
        kind=MemoKind.LORE_NOTE,
        subject="Inn",
        data={"keys": ["inn"]},
    )
    memory.lorebooks.add_entry(MIRA_SPACE, LorebookEntry(keys=["glade"], text="The glade is safe"))
    with get_database(memory).write(MIRA_SPACE) as tx:
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey("My address is 4 Elm Street")])
        for vectors in tx.session.exec(select(Vectors)):
            vectors.model, vectors.data = "model", b"vector"
    branch_lines = [
        build_chat_line("I now carry a bow", 70),
        build_chat_line("My address is 4 Elm Street", 71),
    ]
    save_chat(
        data_directory,
        "fork",
        build_dialogue(*CHAT_TEXTS[:3]) + branch_lines,
        integrity="i1",
        main_chat="one",
    )
    poll_source()
    branch_space = f"{MIRA_SPACE}/fork"
    assert get_turn_texts(memory, branch_space) == ["Long before", *CHAT_TEXTS[:3], "I now carry a bow"]
    assert get_memo_texts(memory, branch_space) == ["Ann carries a sword"]
    assert get_memo_texts(memory, branch_space, MemoKind.LORE) == ["The glade is safe", "The inn is old"]
    assert [
        turn.text for turn in get_live_turns(memory, branch_space) if turn.work != ExtractionState.DONE
    ] == ["I now carry a bow"]
    with get_database(memory).read() as session:
        assert spaces.get_space(session, branch_space).parent == MIRA_SPACE
        assert len(session.exec(select(Vectors).where(Vectors.model.is_(None))).all()) == 1
    save_chat(
        data_directory,
        "fork",
        build_dialogue(CHAT_TEXTS[0], "I carry nothing"),
        integrity="i1",
        main_chat="one",
    )
    poll_source()
    assert get_memo_texts(memory, branch_space) == []
    assert get_turn_texts(memory, MIRA_SPACE) == ["Long before", *CHAT_TEXTS, "Long after"]
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries an axe"]


def test_branches_copy_later_parent_results_without_reextraction(memory, data_directory):
    save_chat(data_directory, "twig", build_dialogue(*CHAT_TEXTS[:2]), main_chat="fork")
    save_chat(data_directory, "fork", build_dialogue(*CHAT_TEXTS[:3]), main_chat="its old name")
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS))
    memory.importer.import_path(data_directory)
    branch_spaces = [f"{MIRA_SPACE}/fork", f"{MIRA_SPACE}/fork/twig"]
    for text in CHAT_TEXTS:
        record_extraction(memory, MIRA_SPACE, text, f"Heard: {text}")
        fork.copy_parent_results(get_database(memory))
        assert {turn.work for space in branch_spaces for turn in get_live_turns(memory, space)} == {
            ExtractionState.DONE
        }
    assert [get_memo_texts(memory, space) for space in branch_spaces] == [
        sorted(f"Heard: {text}" for text in CHAT_TEXTS[:message_count]) for message_count in (3, 2)
    ]


@pytest.mark.parametrize("extract_parent_first", [True, False])
def test_branch_summarizes_its_part_of_batch_that_spans_fork(
    extracting_memory, llm, data_directory, extract_parent_first
):
    def build_summary_reply(request):
        if request.name != "extraction":
            return build_llm_response(request)
        chat_texts = [text for _, _, text in parse_chat_lines(request)]
        return build_extraction(
            build_fact(f"Ann, in {len(chat_texts)} lines, said: {chat_texts[1]}", 2, "Ann"),
            summary=" / ".join(chat_texts),
        )

    llm.respond = build_summary_reply
    poll_source = create_source_poller(extracting_memory, kind="sillytavern", path=data_directory)
    poll_source()
    lines = [record | {"send_date": None} for record in build_dialogue(*CHAT_TEXTS)]
    save_chat(data_directory, "one", lines)
    poll_source()
    if extract_parent_first:
        extracting_memory.learner.extract_due_chats()
    save_chat(data_directory, "fork", lines[:3], main_chat="one")
    poll_source()
    extracting_memory.learner.extract_due_chats()
    assert get_memo_texts(extracting_memory, MIRA_SPACE, MemoKind.SUMMARY) == [" / ".join(CHAT_TEXTS)]
    assert get_memo_texts(extracting_memory, f"{MIRA_SPACE}/fork", MemoKind.SUMMARY) == [
        " / ".join(CHAT_TEXTS[:3])
    ]
    assert get_memo_texts(extracting_memory, f"{MIRA_SPACE}/fork") == [
        f"Ann, in 5 lines, said: {CHAT_TEXTS[1]}"
    ]


def test_long_branch_summary_awaits_approval(memory, data_directory, poll_source):
    lines = build_dialogue(*map(str, range(30)))
    save_chat(data_directory, "one", lines)
    poll_source()
    with get_database(memory).write(MIRA_SPACE) as tx:
        parent_turns = turns.list_chat_turns(
            tx.session, MIRA_SPACE, get_live_turns(memory, MIRA_SPACE)[0].chat
        )
        memos.add_memo(
            tx, Memo(space=MIRA_SPACE, kind=MemoKind.SUMMARY, text="They count", said_at=0), parent_turns
        )
        extraction_queue.mark_extracted(tx, parent_turns, MemoOrigin.BUILTIN)
    save_chat(data_directory, "fork", lines[:25], main_chat="one")
    poll_source()
    assert {(turn.work, turn.owes) for turn in get_live_turns(memory, f"{MIRA_SPACE}/fork")} == {
        (ExtractionState.HELD, MemoKind.SUMMARY)
    }


def test_branch_extracts_message_retracted_by_parent(memory, data_directory, poll_source):
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS[:2]))
    save_chat(data_directory, "fork", build_dialogue(*CHAT_TEXTS[:2]), main_chat="one")
    poll_source()
    record_extraction(memory, MIRA_SPACE, CHAT_TEXTS[0])
    save_chat(data_directory, "one", build_dialogue(CHAT_TEXTS[0]))
    poll_source()
    fork.copy_parent_results(get_database(memory))
    assert [turn.work for turn in get_live_turns(memory, f"{MIRA_SPACE}/fork")] == [
        ExtractionState.DONE,
        ExtractionState.PENDING,
    ]


def test_orphaned_branch_is_not_linked_to_later_chat_with_same_greeting(memory, data_directory, poll_source):
    save_chat(data_directory, "later", build_dialogue("Hello", "The king is dead", start=50))
    save_chat(data_directory, "latest", build_dialogue("Welcome", "Who rules now?", start=90))
    save_chat(data_directory, "fork", build_dialogue(*CHAT_TEXTS[:2]), main_chat="deleted")
    poll_source()
    assert get_turn_texts(memory, f"{MIRA_SPACE}/fork") == CHAT_TEXTS[:2]


def test_branch_history_still_awaits_approval_after_parent_moves(memory, data_directory, poll_source):
    lines = build_dialogue(*map(str, range(30)))
    save_chat(data_directory, "one", lines)
    save_chat(data_directory, "fork", lines, main_chat="one")
    poll_source()
    set_fresh(memory, "one", True)
    fork.copy_parent_results(get_database(memory))
    assert {turn.work for turn in get_live_turns(memory, f"{MIRA_SPACE}/fork")} == {ExtractionState.HELD}


def test_fresh_start_moves_chat_to_new_space_and_is_reversible(
    memory, data_directory, poll_source, extracted_chat_path
):
    memory.lorebooks.add_entry(MIRA_SPACE, LorebookEntry(keys=["glade"], text="The glade is safe"))
    save_chat(data_directory, "two", build_dialogue("Hello", "I am a baker", start=50))
    poll_source()
    record_extraction(memory, MIRA_SPACE, "I am a baker", "Ann is a baker")
    fresh_space = set_fresh(memory, "two", True)
    save_chat(data_directory, "two", build_dialogue("Hello", "I am a baker", "Bread!", start=50))
    poll_source()
    assert get_turn_texts(memory, fresh_space) == ["Hello", "I am a baker", "Bread!"]
    assert get_memo_texts(memory, fresh_space) == ["Ann is a baker"]
    assert get_memo_texts(memory, fresh_space, MemoKind.LORE) == ["The glade is safe"]
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries an axe"]
    assert set_fresh(memory, "two", False) == MIRA_SPACE
    assert get_turn_texts(memory, fresh_space) == []
    assert get_memo_texts(memory, MIRA_SPACE) == ["Ann carries an axe", "Ann is a baker"]


def test_chat_can_start_fresh_before_it_is_saved(memory, data_directory, poll_source, extracted_chat_path):
    fresh_space = set_fresh(memory, "two", True)
    poll_source()
    save_chat(data_directory, "two", build_dialogue("Hello", start=50), integrity="i2")
    poll_source()
    assert get_turn_texts(memory, fresh_space) == ["Hello"]
    assert get_turn_texts(memory, MIRA_SPACE) == CHAT_TEXTS


def test_import_deduplicates_watched_chats_and_backup_retracts_nothing(
    memory, data_directory, poll_source, tmp_path
):
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS[:3]), integrity="i1")
    backup = shutil.make_archive(tmp_path / "backup", "zip", data_directory / "default-user")
    assert memory.importer.import_path(tmp_path / backup).added_count == 3
    path = save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS), integrity="i1")
    poll_source()
    assert [
        memory.importer.import_path(import_path).added_count
        for import_path in (data_directory, path, tmp_path / backup)
    ] == [0, 0, 0]
    assert get_turn_texts(memory, MIRA_SPACE) == CHAT_TEXTS


def test_backup_is_imported_to_its_account_and_reverts_no_edits(
    memory, data_directory, poll_source, tmp_path
):
    save_chat(data_directory, "one", build_dialogue(*CHAT_TEXTS), account="bo")
    backup = tmp_path / shutil.make_archive(tmp_path / "bo-20260529-143554", "zip", data_directory / "bo")
    memory.importer.import_path(backup)
    assert get_turn_texts(memory, MIRA_SPACE) == []
    assert get_turn_texts(memory, "sillytavern/bo/Mira") == CHAT_TEXTS
    save_chat(data_directory, "one", build_dialogue("Welcome", "I carry a harp"), account="bo")
    poll_source()
    memory.importer.import_path(backup)
    assert get_turn_texts(memory, "sillytavern/bo/Mira") == ["Welcome", "I carry a harp"]


def test_standalone_chat_file_is_imported_to_given_space(memory, tmp_path):
    path = write_jsonl(tmp_path / "saved.jsonl", build_dialogue(*CHAT_TEXTS))
    memory.importer.import_path(path, "tale")
    assert (
        memory.importer.import_path(
            write_jsonl(path, build_dialogue(*CHAT_TEXTS[:4], "Light")), "tale"
        ).edited_count
        == 1
    )
    assert (
        memory.importer.import_path(
            write_jsonl(tmp_path / "copy.jsonl", build_dialogue(*CHAT_TEXTS[:4])), "tale"
        ).added_count
        == 0
    )
    memory.importer.import_path(
        write_jsonl(tmp_path / "b/saved.jsonl", build_dialogue("Other", "chat", start=50)), "tale"
    )
    assert get_turn_texts(memory, "tale") == [*CHAT_TEXTS[:4], "Light", "Other", "chat"]


def test_concurrent_watchers_store_each_message_once(memory, data_directory, monkeypatch):
    monkeypatch.setattr(changes, "_BATCH_MESSAGES", 5)
    expected_texts = [f"line {number}" for number in range(60)]
    save_chat(data_directory, "one", build_dialogue(*expected_texts))
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda poll_source: poll_source(),
                [create_source_poller(memory, kind="sillytavern", path=data_directory) for _ in range(3)],
            )
        )
    assert get_problem_messages(memory) == []
    assert get_turn_texts(memory, MIRA_SPACE) == expected_texts


@pytest.mark.parametrize("seed", range(3))
def test_stored_chat_matches_file_after_random_edits(memory, data_directory, poll_source, seed):
    rng = random.Random(seed)
    lines = build_dialogue("Welcome")
    for step in range(1, 40):
        new_line = build_chat_line(
            rng.choice(["ok", "yes", f"text {step}"]), step // 3, user=rng.random() < 0.5
        )
        index = rng.randint(1, len(lines))
        change = rng.choice(["append", "append", "append", "insert", "edit", "delete", "swap"])
        if change in ("append", "insert"):
            lines.insert(len(lines) if change == "append" else index, new_line)
        elif change == "swap":
            lines[index : index + 2] = lines[index : index + 2][::-1]
        else:
            lines[index : index + 1] = [new_line] if change == "edit" else []
        save_chat(data_directory, "one", lines)
        poll_source()
        assert get_turn_texts(memory, MIRA_SPACE) == [record["mes"] for record in lines]
