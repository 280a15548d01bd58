"""Imports separate users, respect opt-outs, and approve only the history in the imported file."""

import csv
import json
import sqlite3
from contextlib import closing

import pytest
from sqlmodel import select

from memoryd.core.errors import InvalidInputError
from memoryd.core.space_names import get_user_space
from memoryd.core.types import ExtractionState, MemoOrigin
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.store.tables import Memo
from tests.helpers.database import get_database
from tests.helpers.source_files import (
    build_claude_conversation,
    get_live_turns,
    get_memo_texts,
    get_turn_texts,
    write_json,
    write_jsonl,
)

ANN_SPACE, BOB_SPACE = get_user_space("default", "ann"), get_user_space("default", "bob")


def build_rows(*values, columns=("user_id", "role", "content")):
    return [dict(zip(columns, row, strict=True)) for row in values]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_database(path, **tables):
    with closing(sqlite3.connect(path)) as database, database:
        for name, rows in tables.items():
            database.execute(f"CREATE TABLE {name} ({', '.join(rows[0])})")
            for row in rows:
                values = [json.dumps(value) if isinstance(value, dict) else value for value in row.values()]
                database.execute(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", values)
    return path


def write_nested_json(path, rows):
    column = next(iter(rows[0]))
    return write_json(path, [{column: row.pop(column), "messages": [row]} for row in rows])


@pytest.mark.parametrize(
    ("write_file", "column"),
    [
        (write_jsonl, "user_id"),
        (write_json, "userId"),
        (write_csv, "Account ID"),
        (write_nested_json, "user"),
        (lambda path, rows: write_database(path, log=rows), "customer_id"),
    ],
)
def test_rows_are_imported_into_their_user_space(memory, tmp_path, write_file, column):
    values = [("ann", "user", "I ski"), ("bob", "user", "I sail"), ("ann", "assistant", "Where?")]
    path = write_file(tmp_path / "log", build_rows(*values, columns=(column, "role", "content")))
    assert [memory.importer.import_path(path).added_count for _ in range(2)] == [3, 0]
    assert get_turn_texts(memory, ANN_SPACE) == ["I ski", "Where?"]
    assert get_turn_texts(memory, BOB_SPACE) == ["I sail"]
    assert get_turn_texts(memory) == []


def test_explicit_space_is_split_only_for_multiple_users(memory, tmp_path):
    rows = build_rows(("ann", "user", "I ski"), (None, "assistant", "Where?"))
    assert set(memory.importer.import_path(write_jsonl(tmp_path / "one", rows), "diary").added_by_space) == {
        "diary"
    }
    path = write_jsonl(tmp_path / "two", build_rows(("ann", "user", "I ski"), ("bob", "user", "I sail")))
    assert set(memory.importer.import_path(path, "bot").added_by_space) == {
        get_user_space("bot", id) for id in ("ann", "bob")
    }


def test_reply_is_assigned_to_only_user_of_chat_or_rejected(memory, tmp_path):
    values = [
        (1, "ann", "user", "I ski"),
        (2, "bob", "user", "I sail"),
        (1, None, "assistant", "Which slope?"),
        (2, "bot", "assistant", "Which boat?"),
    ]
    with pytest.raises(InvalidInputError, match="several users, and replies without a user id"):
        memory.importer.import_path(write_jsonl(tmp_path / "log", build_rows(*(row[1:] for row in values))))
    assert get_turn_texts(memory, ANN_SPACE) == []
    rows = build_rows(*values, columns=("chat", "user_id", "role", "content"))
    memory.importer.import_path(write_jsonl(tmp_path / "log", rows))
    assert get_turn_texts(memory, ANN_SPACE) == ["I ski", "Which slope?"]
    assert get_turn_texts(memory, BOB_SPACE) == ["I sail", "Which boat?"]


def test_replies_with_the_bots_own_id_get_no_space(memory, tmp_path):
    values = [("ann", "user", "I ski"), ("Bot", "assistant", "Where?")]
    memory.importer.import_path(write_jsonl(tmp_path / "log", build_rows(*values)))
    assert memory.spaces.list_space_names() == [ANN_SPACE]
    assert get_turn_texts(memory, ANN_SPACE) == ["I ski", "Where?"]
    with pytest.raises(InvalidInputError, match="several users"):
        memory.importer.import_path(write_jsonl(tmp_path / "log", build_rows(*values, ("bob", "user", "Hi"))))


@pytest.mark.parametrize(
    ("accounts", "expected_spaces"), [(["ann", "ann"], {"default"}), (["ann", "bob"], {ANN_SPACE, BOB_SPACE})]
)
def test_claude_export_is_split_only_for_multiple_accounts(memory, tmp_path, accounts, expected_spaces):
    conversations = [
        build_claude_conversation() | {"uuid": f"k{index}", "account": {"uuid": account}}
        for index, account in enumerate(accounts)
    ]
    report = memory.importer.import_path(write_json(tmp_path / "conversations.json", conversations))
    assert set(report.added_by_space) == expected_spaces


def test_open_webui_reply_keeps_ordinary_details_blocks(memory, tmp_path):
    recipe = "<details><summary>Recipe</summary>Two eggs</details>"
    row = build_chat(
        {"content": "Omelette?"}, build_reply(f'<details id="1" type="reasoning">Hm</details>{recipe}')
    )
    memory.importer.import_path(write_json(tmp_path / "chats.json", [row]))
    assert get_turn_texts(memory, "openwebui/ann") == ["Omelette?", recipe]


def test_reply_forgotten_without_its_details_block_is_not_imported_again(memory, tmp_path):
    def import_reply(text):
        row = build_chat({"content": "Omelette?"}, build_reply(text))
        memory.importer.import_path(write_json(tmp_path / "chats.json", [row]))

    import_reply("Not with your Zorblaxin.")
    memory.forgetting.erase_target("openwebui/ann", ErasureTarget(text="Zorblaxin"))
    import_reply("Not with your Zorblaxin.<details>Two eggs</details>")
    assert get_turn_texts(memory, "openwebui/ann") == ["Omelette?"]


def test_facts_are_imported_into_their_user_space(memory, tmp_path):
    rows = build_rows(("ann", "Skis"), ("bob", "Sails"), columns=("user_id", "memory"))
    memory.importer.import_path(write_json(tmp_path / "facts.json", {"results": rows}))
    assert get_memo_texts(memory, ANN_SPACE) == ["Skis"]
    assert get_memo_texts(memory, BOB_SPACE) == ["Sails"]


def build_chat(*nodes, owner="ann", meta=None, **body):
    """Build an Open WebUI chat row from `nodes`. The messages get the ids "0", "1" and so on."""
    messages = {
        str(index): {"role": "user", "parentId": str(index - 1), "timestamp": 1_700_000_000 + index} | node
        for index, node in enumerate(nodes)
    }
    history = {"messages": messages, "currentId": str(len(nodes) - 1)}
    return {"id": f"chat-{owner}", "user_id": owner, "meta": meta or {}, "chat": {"history": history} | body}


def build_reply(text):
    return {"role": "assistant", "content": text}


SHARED_CHAT = build_chat(
    {"content": "Plan a dinner"},
    build_reply("For how many?"),
    {"content": "I am allergic to shellfish", "user_id": "bob"},
    build_reply("No shellfish") | {"user_id": "bob"},
    {"content": "I like figs", "user_id": "ann"},
    build_reply("Figs, and no shellfish"),
)


def test_shared_chat_message_is_assigned_to_its_author(memory, tmp_path):
    expected = ["Plan a dinner", "For how many?", "I like figs"]
    memory.importer.import_path(write_json(tmp_path / "export.json", [SHARED_CHAT]))
    assert get_turn_texts(memory, "openwebui/ann") == expected
    assert get_turn_texts(memory, "openwebui/bob") == []
    memory.importer.import_path(write_database(tmp_path / "webui.db", chat=[SHARED_CHAT]))
    assert get_turn_texts(memory, "openwebui/ann") == expected
    assert get_turn_texts(memory, "openwebui/bob") == ["I am allergic to shellfish"]


def test_internal_copied_and_excluded_messages_are_not_imported(memory, tmp_path):
    chat = build_chat(
        {"content": "Copied by cloning"},
        {"content": "Written with the Filter disabled"},
        build_reply("Its reply"),
        {"content": "A timer's prompt", "meta": {"internal": True, "type": "timer"}},
        {"content": "I row"},
        meta={"memoryd_excluded": ["1"]},
        branchPointMessageId="0",
    )
    memory.importer.import_path(write_json(tmp_path / "export.json", [chat]))
    assert get_turn_texts(memory, "openwebui/ann") == ["I row"]


@pytest.mark.parametrize(
    ("filter_id", "valves"),
    [("memoryd", {"enabled": False}), ("renamed", {"enabled": False}), ("memoryd", "gAAAAencrypted")],
)
def test_opted_out_account_is_skipped(memory, tmp_path, filter_id, valves):
    path = write_database(
        tmp_path / "webui.db",
        chat=[SHARED_CHAT, build_chat({"content": "I fence"}, owner="bob")],
        memory=[{"user_id": "bob", "content": "Is left-handed"}],
        function=[{"id": "renamed", "content": 'post("/v1/sources/openwebui/sync")'}],
        user=[
            {"id": "ann", "settings": None},
            {"id": "bob", "settings": {"functions": {"valves": {filter_id: valves}}}},
        ],
    )
    report = memory.importer.import_path(path)
    assert set(report.added_by_space) == {"openwebui/ann"}
    assert "Skipped the account bob" in report.notices[0]


def test_model_written_memories_are_imported_with_agent_origin(memory, tmp_path):
    creators = {"Typed": "manual", "Updated": "tool", "Reviewed": "background_review", "Added": "manual"}
    tool_call = {"type": "function_call", "name": "add_memory", "arguments": json.dumps({"content": "Added"})}
    path = write_database(
        tmp_path / "webui.db",
        chat=[build_chat(build_reply("Saved") | {"output": [tool_call]})],
        memory=[
            {"user_id": "ann", "content": text, "meta": {"created_by": creator}}
            for text, creator in creators.items()
        ],
    )
    memory.importer.import_path(path)
    with get_database(memory).read() as session:
        origins = dict(session.exec(select(Memo.text, Memo.origin)).all())
    assert origins == dict.fromkeys(creators, MemoOrigin.AGENT) | {"Typed": MemoOrigin.USER}


def test_yes_option_approves_only_history_in_imported_file(memory, cli, llm, tmp_path, monkeypatch):
    def import_row(space, text, *options):
        row = {"space": space, "chat": "main", "role": "user", "content": text}
        cli("import", write_jsonl(tmp_path / "log.jsonl", [row]), *options, input="")

    def get_extraction_states(space):
        return {turn.text: turn.work for turn in get_live_turns(memory, space)}

    monkeypatch.setenv("MEMORYD_LLM__BASE_URL", llm.url)
    import_row("other", "Exported")
    (tmp_path / "export.jsonl").write_text("".join(memory.archive.export_spaces(["other"])), "utf-8")
    for space in ("default", "other"):
        import_row(space, "Declined")
    cli("import", tmp_path / "export.jsonl", "--yes")
    import_row("default", "Approved", "--yes")
    assert get_extraction_states("other") == {
        "Exported": ExtractionState.PENDING,
        "Declined": ExtractionState.HELD,
    }
    assert get_extraction_states("default") == {
        "Declined": ExtractionState.HELD,
        "Approved": ExtractionState.PENDING,
    }
    import_row("default", "Declined", "--yes")
    assert get_extraction_states("default")["Declined"] == ExtractionState.PENDING
