"""Encoded binary data is skipped in extraction, embedding and prompts, and the text around it is read."""

import base64
import random

import pytest

from memoryd.core.blobs import replace_blobs
from tests.helpers.extraction import add_messages, execute_sql, get_current_facts

DATA = random.Random(0).randbytes(60_000)
ENCODED = base64.b64encode(DATA).decode()
WRAPPED = base64.encodebytes(DATA[:1000]).decode()
MESSAGE = f"Look: ![photo](data:image/png;base64,{ENCODED}) My cat is Miso"


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (MESSAGE, "Look: ![photo]([image]) My cat is Miso"),
        ('<audio src="data:audio/ogg;codecs=opus;base64,AAAA">', '<audio src="[audio]">'),
        (f"data:image/png;base64,{WRAPPED}Thanks for looking", "[image]\nThanks for looking"),
        ("a data:image/svg+xml," + "%3Cpath/%3E" * 40 + " b", "a [image] b"),
        (f'{{"file": "{ENCODED}"}} what is it?', '{"file": "[data]"} what is it?'),
        (f"這是{DATA.hex()}嗎", "這是[data]嗎"),
        (f"Attached:\n{WRAPPED}Thanks for looking", "Attached:\n[data]\nThanks for looking"),
    ],
    ids=range(7),
)
def test_blob_is_replaced(text, expected_text):
    assert replace_blobs(text) == expected_text


@pytest.mark.parametrize(
    "text",
    [
        "My data: none. A URI starts with data:image/png;base64, and then the bytes.",
        f"The checksum is {DATA[:64].hex()}",
        "https://example.com/" + "a-long-title/" * 10 + "?page=2",
        "N" + "o" * 300 + "!\n" + "-" * 300,
        "昨天我们在河边散步了3个小时和Miso" * 100,
    ],
    ids=range(5),
)
def test_other_text_is_unchanged(text):
    assert replace_blobs(text) == text


def test_text_after_a_picture_is_extracted_and_recalled(extracting_memory, llm):
    add_messages(extracting_memory, MESSAGE)
    extracting_memory.learner.extract_due_chats()
    assert len(llm.requests) == 1
    assert get_current_facts(extracting_memory) == ["User's cat is Miso"]
    while extracting_memory.recall.index_pending():
        pass
    assert execute_sql(extracting_memory, "SELECT content FROM message") == [(MESSAGE,)]
    (hit,) = extracting_memory.recall.search("default", "pet", kinds=["message"])
    assert hit.text == "Look: ![photo]([image]) My cat is Miso"


@pytest.mark.parametrize("stored_chat", [True, False])
def test_prompt_has_the_text_without_the_picture(memory, api, stored_chat):
    add_messages(memory, MESSAGE)
    messages = [{"role": "user", "content": "What is my cat called?"}]
    prompt = api.post("/v1/context", json={"messages": messages, "stored_chat": stored_chat}).text
    assert "My cat is Miso" in prompt
    assert ENCODED[:40] not in prompt
