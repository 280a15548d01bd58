"""File import: supported formats, repeated imports, size limits and invalid input."""

import json
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.types import UNDATED_BEFORE, ExtractionState, MemoKind
from memoryd.services import importer
from memoryd.sources import changes
from memoryd.sources.files import json_reader
from memoryd.sources.files.detection import FileReader
from memoryd.store.erasure import tombstones
from memoryd.store.system import spaces
from tests.helpers.database import get_database
from tests.helpers.source_files import (
    build_chatgpt_conversation,
    build_chatgpt_node,
    build_claude_conversation,
    build_dialogue,
    build_webui_row,
    get_live_turns,
    get_memo_texts,
    get_turn_texts,
    write_json,
    write_jsonl,
)

VALID_CSV = (
    'role,content,created_at\nuser,"Hi, I live in Zürich",2024-03-05 09:00\nassistant,Nice,2024-03-05 09:01\n'
)


def build_rows(*contents):
    return [{"role": "user", "content": text} for text in contents]


def read_messages(path, **options):
    items = FileReader(UTC, **options).read_path(path)
    return [
        (message.role, message.content, message.created_at)
        for item in items
        for message in item.chat.messages
    ]


def test_imported_history_awaits_approval_and_reimport_adds_nothing(memory, tmp_path):
    path = write_jsonl(tmp_path / "log.jsonl", build_rows("ok", "I play oboe", "ok"))
    assert memory.importer.import_path(path).added_count == 3
    assert memory.importer.import_path(path).added_count == 0
    assert memory.importer.import_path(path.rename(tmp_path / "copy.txt")).added_count == 0
    assert [(turn.text, turn.work) for turn in get_live_turns(memory)] == [
        (text, ExtractionState.HELD) for text in ("ok", "I play oboe", "ok")
    ]
    assert all(turn.said_at < UNDATED_BEFORE for turn in get_live_turns(memory))


def test_reimport_adds_new_rows_and_never_removes_rows(memory, tmp_path):
    path = tmp_path / "log.jsonl"
    for contents in (("a", "b"), ("a", "b", "c"), ("b",)):
        memory.importer.import_path(write_jsonl(path, build_rows(*contents)))
    assert get_turn_texts(memory) == ["a", "b", "c"]


def test_unrelated_files_with_same_name_and_ids_are_separate_chats(memory, tmp_path):
    for directory, contents in (("x", ["I ski", "I skate"]), ("y", ["I swim", "I sail"])):
        messages = [row | {"id": index} for index, row in enumerate(build_rows(*contents))]
        memory.importer.import_path(write_json(tmp_path / directory / "chat.json", {"messages": messages}))
    assert get_turn_texts(memory) == ["I ski", "I skate", "I swim", "I sail"]


def test_existing_id_is_edited_and_rows_keep_their_order_and_space(memory, tmp_path):
    path = tmp_path / "log.csv"
    csv_template = (
        "Space,Chat ID,ID,Sender,Text,Timestamp\nwork,7,2,Bo,{},1700000060\nhome,7,1,bot,Hi,1700000000\n"
    )
    csv_template += "work,7,1,Ann,First,1700000000\n"
    path.write_text(csv_template.format("Secnod"))
    memory.importer.import_path(path)
    path.write_text(csv_template.format("Second"))
    assert memory.importer.import_path(path).edited_count == 1
    assert [(turn.name, turn.role, turn.text) for turn in get_live_turns(memory, "work")] == [
        ("Ann", "user", "First"),
        ("Bo", "user", "Second"),
    ]
    assert [(turn.chat, turn.role) for turn in get_live_turns(memory, "home")] == [("7", "assistant")]


@pytest.mark.parametrize(
    "csv_text",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        "Chat export\n\n" + VALID_CSV + ",,\n  \n",
        'sep=;\nCreated At;Role ;Content;\n05.03.2024 09:00; USER;"Hi, I live in Zürich";\n'
        "05.03.2024 09:01;AI;Nice;",
        "role\tcontent\tdate\ttime\nuser\tHi, I live in Zürich\t2024-03-05\t09:00\n"
        "assistant\tNice\t2024-03-05\t09:01",
        VALID_CSV.replace("2024-03-05 09:00", "45356.375"),
    ],
)
def test_spreadsheet_csv_variants_parse_identically(tmp_path, csv_text):
    (tmp_path / "saved.csv").write_bytes(csv_text.encode())
    assert read_messages(tmp_path / "saved.csv") == [
        ("user", "Hi, I live in Zürich", datetime(2024, 3, 5, 9, 0, tzinfo=UTC)),
        ("assistant", "Nice", datetime(2024, 3, 5, 9, 1, tzinfo=UTC)),
    ]


def test_ambiguous_encoding_and_date_order_require_options(tmp_path):
    path = tmp_path / "saved.csv"
    path.write_bytes(VALID_CSV.replace("2024-03-05", "05/03/2024").encode("cp1252"))
    with pytest.raises(InvalidInputError, match=r"line 2: .*--encoding"):
        read_messages(path)
    with pytest.raises(InvalidInputError, match=r"line 2: .*--day-first"):
        read_messages(path, encoding="cp1252")
    assert read_messages(path, encoding="cp1252", day_first=True)[0][1:] == (
        "Hi, I live in Zürich",
        datetime(2024, 3, 5, 9, tzinfo=UTC),
    )
    assert read_messages(path, encoding="cp1252", day_first=False)[0][2].month == 5


def test_concatenated_csv_keeps_roles_and_skips_repeated_header(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("\ufeffSender,Text\nYou,Hi\nChatGPT,I am a model\n" * 2, "utf-8")
    assert read_messages(path) == [("user", "Hi", None), ("assistant", "I am a model", None)] * 2
    path.write_text("role,text,text\nuser,Hi,\n")
    with pytest.raises(InvalidInputError, match="line 1: two columns are called 'text'"):
        read_messages(path)


def test_chatgpt_entity_markup_is_replaced_by_entity_name(memory, tmp_path):
    node = build_chatgpt_node(
        None, "assistant", 'Try \ue200entity\ue202["city","Bergen","Norway"]\ue201 in May'
    )
    memory.importer.import_path(
        write_json(tmp_path / "conversations.json", [{"id": "c", "mapping": {"a": node}}])
    )
    assert get_turn_texts(memory) == ["Try Bergen in May"]


def test_claude_messages_without_valid_parent_keep_file_order(memory, tmp_path):
    conversation = build_claude_conversation()
    for message in conversation["chat_messages"]:
        message["parent_message_uuid"] = "00000000"
    memory.importer.import_path(write_json(tmp_path / "conversations.json", [conversation]))
    assert get_turn_texts(memory) == ["I keep bees", "First try", "How many hives?"]


def test_naive_timestamp_uses_configured_timezone(memory, tmp_path):
    memory.settings.timezone = ZoneInfo("Asia/Tokyo")
    (tmp_path / "log.csv").write_text(VALID_CSV, "utf-8")
    memory.importer.import_path(tmp_path / "log.csv")
    assert get_live_turns(memory)[0].said_at == datetime(2024, 3, 5, 0, tzinfo=UTC).timestamp()


VALID_RECORD = '{"role": "user", "content": "Fine"}'


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (f'{VALID_RECORD}\n\n{{"role": "user", "cont', "line 3: not valid JSON"),
        (f'{VALID_RECORD}\n{{"role": "wizard", "content": "x"}}', "line 2: role 'wizard'"),
        (
            f'{VALID_RECORD}\n{{"role": "user", "content": "x", "created_at": "soon"}}',
            "line 2: 'soon' is not a date",
        ),
        (f'{VALID_RECORD}\n{{"role": "user"}}', 'line 2: a message needs its "content"'),
        (f"[\n{VALID_RECORD},\n{VALID_RECORD}", "line 3: not valid JSON"),
        (f'{{\n"messages": [\n{VALID_RECORD},\n7]}}', "line 4 .*expected an object"),
        (f"[{VALID_RECORD}, {'9' * 5000}]", "line 1: not valid JSON"),
        (f"[{VALID_RECORD}," + "[" * 100_000, "nested more than"),
        (f"{VALID_RECORD}\n" + "[" * 100_000, "line 2: .*nested more than"),
        (
            f'{VALID_RECORD}\n{{"role": "user", "content": "{"x" * (limits.MESSAGE_CHARS + 1)}"}}',
            "line 2: .*longer than",
        ),
        ('role,content\nuser,Fine\nuser,"never closed\nuser,x\n', "line 3: not valid CSV"),
        ("role,content\nuser,Fine\nuser,one, two\n", "line 3: more fields"),
        ("PK\x03\x04 cut short", "zip is damaged"),
        ("Dear diary", "no chats or facts"),
        ("", "empty"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_file_reports_line_and_reason_and_imports_nothing(memory, tmp_path, content, expected_error):
    (tmp_path / "bad.dat").write_text(content)
    with pytest.raises(InvalidInputError, match=f"bad.dat: .*{expected_error}") as error:
        memory.importer.import_path(tmp_path / "bad.dat")
    assert "\n" not in str(error.value)
    assert get_turn_texts(memory) == []


def test_invalid_file_aborts_directory_import_but_unrelated_file_does_not(memory, tmp_path):
    directory = tmp_path / "logs"
    write_jsonl(directory / "a.jsonl", build_rows("Fine"))
    write_json(directory / "settings.json", {"theme": "dark"})
    (directory / "b.jsonl").write_text(f"{VALID_RECORD}\n{{")
    with pytest.raises(InvalidInputError, match=r"b\.jsonl: line 2"):
        memory.importer.import_path(directory)
    assert get_turn_texts(memory) == []
    (directory / "b.jsonl").unlink()
    assert memory.importer.import_path(directory).skipped_files == [str(directory / "settings.json")]
    assert get_turn_texts(memory) == ["Fine"]


def test_lone_surrogate_is_replaced_without_losing_other_characters(tmp_path):
    path = write_json(tmp_path / "cut.json", build_rows("cut \ud83dé \ude00 \\ud83d 🐝" * 9000))
    assert read_messages(path)[0][1] == "cut \ufffdé \ufffd \\ud83d 🐝" * 9000


def test_oversized_archive_and_record_are_rejected(memory, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conversations.json", " " * 5000)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 4000)
    with pytest.raises(TooLargeError, match="unpacks to more than"):
        memory.importer.import_path(tmp_path / "big.zip")
    monkeypatch.setattr(json_reader, "MAX_RECORD_CHARS", 1000)
    assert (
        memory.importer.import_path(
            write_json(tmp_path / "many.json", {"messages": build_rows(*"abc" * 50)})
        ).added_count
        == 150
    )
    with pytest.raises(TooLargeError, match="one record"):
        memory.importer.import_path(write_json(tmp_path / "one.json", build_rows("x" * 2000)))


def test_long_chat_is_imported_in_batches_and_resumes_after_interrupt(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_BATCH_MESSAGES", 10)
    monkeypatch.setattr(importer, "MAX_PART_MESSAGES", 40)
    contents = [f"message {number % 30}" for number in range(100)]
    path = write_jsonl(tmp_path / "long.jsonl", build_rows(*contents))

    def interrupt_import(completed_count, total_count):
        if total_count and completed_count > 45:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        memory.importer.import_path(path, on_progress=interrupt_import)
    assert memory.importer.import_path(path).added_count == 50
    assert get_turn_texts(memory) == contents


def test_chatgpt_zip_imports_visible_messages_of_active_branch(memory, tmp_path):
    private_conversation = build_chatgpt_conversation() | {"id": "c2", "is_do_not_remember": True}
    private_conversation["mapping"]["ask"] = build_chatgpt_node("hidden", "user", "Keep this out")
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("conversations-000.json", json.dumps([build_chatgpt_conversation()]))
        archive.writestr("conversations-001.json", json.dumps({"conversations": [private_conversation]}))
        archive.writestr("user.json", "{}")
        archive.writestr("file-1-upload.json", "{broken")
    memory.importer.import_path(tmp_path / "export.zip")
    assert get_turn_texts(memory) == ["Is Bergen wet?", "Very.", "And Oslo?"]


def test_newer_export_retracts_messages_and_older_export_is_ignored(memory, tmp_path):
    older_path = write_json(tmp_path / "older.json", [build_chatgpt_conversation()])
    newer_conversation = build_chatgpt_conversation() | {"update_time": 1_700_000_900, "current_node": None}
    newer_conversation["mapping"]["again"] = build_chatgpt_node(
        "root", "user", "Is Tromsø dark?", 1_700_000_900
    )
    for path in (older_path, write_json(tmp_path / "newer.json", [newer_conversation]), older_path):
        memory.importer.import_path(path)
    assert get_turn_texts(memory) == ["Is Tromsø dark?"]


def test_claude_import_follows_newest_leaf_and_skips_reasoning(memory, tmp_path):
    empty_conversation = {"uuid": "k2", "chat_messages": []}
    memory.importer.import_path(
        write_json(tmp_path / "conversations.json", [empty_conversation, build_claude_conversation()])
    )
    assert [(turn.role, turn.text) for turn in get_live_turns(memory)] == [
        ("user", "I keep bees"),
        ("assistant", "How many hives?"),
    ]


def test_open_webui_database_and_export_match_and_separate_accounts(memory, tmp_path):
    chats = [build_webui_row(), build_webui_row("w2", "bo", "I fence"), build_webui_row("w3", "shared-w1")]
    chats.append(build_webui_row("w4", text="Internal") | {"meta": {"internal": True}})
    output = [
        {"type": "reasoning"},
        {"type": "message", "content": [{"type": "output_text", "text": "Foil?"}]},
    ]
    with closing(sqlite3.connect(tmp_path / "webui.db")) as db, db:
        db.execute("CREATE TABLE chat (id, user_id, updated_at, chat, meta)")
        db.execute("CREATE TABLE chat_message (id, chat_id, role, parent_id, content, output, done)")
        db.execute("CREATE TABLE memory (user_id, content, updated_at)")
        for chat in chats:
            db.execute(
                "INSERT INTO chat VALUES (?, ?, ?, ?, ?)",
                [*list(chat.values())[:3], json.dumps(chat["chat"]), json.dumps(chat["meta"])],
            )
        db.execute(
            "INSERT INTO chat_message VALUES ('w2-a', 'w2', 'assistant', 'q', '\"\"', ?, 1)",
            [json.dumps(output)],
        )
        db.execute("INSERT INTO memory VALUES ('bo', 'Bo is left-handed', 1700000000)")
    assert set(memory.importer.import_path(tmp_path / "webui.db").added_by_space) == {
        "openwebui/ann",
        "openwebui/bo",
    }
    assert get_turn_texts(memory, "openwebui/ann") == ["I row on Sundays", "On which lake?"]
    assert get_turn_texts(memory, "openwebui/bo") == ["I fence", "Foil?"]
    assert get_memo_texts(memory, "openwebui/bo") == ["Bo is left-handed"]
    assert memory.importer.import_path(write_json(tmp_path / "chat-export.json", chats[:1])).added_count == 0


def test_imported_facts_are_deduplicated_and_redacted(memory, tmp_path):
    (tmp_path / "facts.csv").write_text("fact,subject,frame\nOwns a kayak,,\nFears the sea,Mira,story\n")
    json_path = write_json(tmp_path / "list.json", {"facts": ["owns a kayak", "My password is hunter2x9"]})
    assert [
        memory.importer.import_path(path).fact_count
        for path in (tmp_path / "facts.csv", json_path, json_path)
    ] == [2, 1, 0]
    assert get_memo_texts(memory)[::2] == ["Fears the sea", "Owns a kayak"]
    assert "hunter2x9" not in str(get_memo_texts(memory))


def test_memoryd_export_is_restored_instead_of_parsed_as_chat(memory, tmp_path):
    memory.importer.import_path(
        write_json(tmp_path / "old.json", {"messages": build_rows("Hello"), "facts": ["Owns a kayak"]})
    )
    (tmp_path / "export.jsonl").write_text("".join(memory.archive.export_spaces()), "utf-8")
    assert memory.importer.import_path(tmp_path / "export.jsonl", "copy").restore_result
    assert get_turn_texts(memory, "copy") == ["Hello"]
    assert get_memo_texts(memory, "copy") == ["Owns a kayak"]


def test_forgotten_text_is_not_imported(memory, tmp_path):
    with get_database(memory).write("default") as tx:
        tombstones.add_tombstones(tx, [tombstones.TombstoneKey("I live at 4 Elm Street")])
    path = write_jsonl(tmp_path / "log.jsonl", build_rows("Hello", "I live at 4 Elm Street"))
    assert [memory.importer.import_path(path).added_count for _ in range(2)] == [1, 0]
    assert get_turn_texts(memory) == ["Hello"]


def test_card_import_adds_lorebook_and_preserves_user_prompt_fields(memory, tmp_path):
    with get_database(memory).write("tale") as tx:
        tx.update_space(prompt={"scenario": "Mine"})
    lorebook = {"entries": [{"keys": ["glade"], "content": "The glade is safe."}]}
    fields = {"name": "Mira", "description": "A ranger", "scenario": "Theirs", "character_book": lorebook}
    memory.importer.import_path(
        write_json(tmp_path / "Mira.json", {"spec": "chara_card_v2", "data": fields}), "tale"
    )
    assert get_memo_texts(memory, "tale", MemoKind.LORE) == ["The glade is safe."]
    with get_database(memory).read() as session:
        assert spaces.get_space(session, "tale").prompt == {
            "scenario": "Mine",
            "char": "Mira",
            "card": "A ranger",
        }


SAMPLE_DOCUMENTS = [
    [build_chatgpt_conversation()],
    [build_claude_conversation()],
    [build_webui_row()],
    [{"chat_metadata": {"main_chat": "a", "integrity": "b"}}, *build_dialogue("Hi", "Ho")],
    [{"space": "s", "messages": [{"id": 1, "role": "user", "content": "x", "created_at": "2024-01-01"}]}],
    [{"facts": [{"text": "x", "subject": "Ann", "frame": "real", "date": 45000}]}],
]
ARBITRARY_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from("qa"),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "id"]), inner)
    ),
    max_leaves=3,
)
PROPERTY_TEST_SETTINGS = settings(max_examples=200)


def iter_json_fields(value):
    """Yield (container, key) for each element of `value`, recursively."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from iter_json_fields(value[key])


def is_parsed_or_rejected_cleanly(path):
    """Return True if `path` parses, or fails with a one-line error that starts with the path."""
    try:
        list(FileReader(UTC).read_path(path))
    except InvalidInputError as error:
        return str(error).startswith(str(path)) and "\n" not in str(error)
    return True


@PROPERTY_TEST_SETTINGS
@given(st.sampled_from(SAMPLE_DOCUMENTS), st.randoms(use_true_random=False), ARBITRARY_VALUES, st.booleans())
def test_arbitrary_field_value_is_parsed_or_rejected(tmp_path, sample, random, field_value, as_lines):
    records = json.loads(json.dumps(sample))
    container, key = random.choice(list(iter_json_fields(records)))
    container[key] = field_value
    assert is_parsed_or_rejected_cleanly((write_jsonl if as_lines else write_json)(tmp_path / "odd", records))


@PROPERTY_TEST_SETTINGS
@given(
    st.sampled_from([VALID_CSV, *map(json.dumps, SAMPLE_DOCUMENTS)]),
    st.floats(0, 1),
    st.binary(max_size=4),
    st.booleans(),
)
def test_corrupted_bytes_are_parsed_or_rejected(tmp_path, sample, offset_fraction, replacement, is_zipped):
    path = tmp_path / "damaged"
    path.write_bytes(sample.encode())
    if is_zipped:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("conversations.json"), sample, zipfile.ZIP_DEFLATED)
    data = path.read_bytes()
    offset = int(offset_fraction * len(data))
    path.write_bytes(
        data[:offset] + (replacement + data[offset + len(replacement) :] if replacement else b"")
    )
    assert is_parsed_or_rejected_cleanly(path)
