"""A sample memory with every row type, and a byte search of the home directory."""

from contextlib import contextmanager
from unittest.mock import patch

from tests.helpers.database import get_database
from tests.helpers.extraction import STATEMENT_PATTERN, add_messages, build_llm_response, parse_chat_lines

SECRET = "My medicine is Zorblaxin, prescribed at Quillhaven. My bike is red"


def find_files_containing(home, *words):
    """Return the names of the files under `home` that contain any of `words`, ignoring case."""
    contents = {
        path.name: path.read_bytes().lower() for path in home.data_directory.rglob("*") if path.is_file()
    }
    return [name for name, data in contents.items() if any(word.lower().encode() in data for word in words)]


def build_response_with_lore(request):
    """Extend `build_llm_response` with a summary that copies the chat, and lore for each "Quay"."""
    response = build_llm_response(request)
    if request.name == "extraction":
        lines = parse_chat_lines(request)
        response["summary"] = " ".join(text for _, _, text in lines)
        response["lore"] = [
            {"title": "Quay", "keys": ["Quay"], "text": STATEMENT_PATTERN.sub(r"\2", text), "from": number}
            for number, _, text in lines
            if "Quay" in text
        ]
    return response


def populate_memory(memory):
    """Add five days of messages to `memory`, compact after each day, and return `memory`."""
    texts_by_day = [
        ["My city is Oslo", "The Quay has a bakery"],
        [f"{SECRET}, I keep it at the Quay"],
        ["My city is Rome", "My cat is Miso"],
        ["My job is baker"],
        ["My cat is Miso"],
    ]
    for day, texts in enumerate(texts_by_day):
        for number, text in enumerate(texts):
            add_messages(memory, text, day=day + number / 100, id=f"m{day}.{number}")
        memory.consolidation.compact_spaces()
    return memory


@contextmanager
def call_after_each_write(memory, action):
    """Call `action` after each write transaction of `memory`, that is, between the steps of a long job."""
    original_write = get_database(memory).write

    @contextmanager
    def write_then_call(space):
        with original_write(space) as tx:
            yield tx
        action()

    with patch.object(get_database(memory), "write", write_then_call):
        yield
