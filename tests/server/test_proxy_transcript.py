"""How the proxy classifies frontend requests and selects the messages to record."""

import pytest

from memoryd.server.proxy.transcript import RequestType, build_exchange, classify_request


def build_messages(*lines):
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles[line[0]], "content": line[2:]} for line in lines]


def get_recorded_texts(request_messages, reply="reply", **body):
    """Return the texts that the proxy records for `request_messages` and `reply`, or None if ignored."""
    request_type = classify_request(body, request_messages, "")
    if request_type in (RequestType.UNRECORDED, RequestType.FRONTEND_TASK):
        return None
    parsed_exchange = build_exchange(request_messages, request_type, reply)
    return [
        message.content.strip() for message in (*parsed_exchange.window, parsed_exchange.reply) if message
    ]


@pytest.mark.parametrize(
    "preamble",
    [
        build_messages(
            "S You are Aria", "S [Example Chat]", "U I am a knight", "A Sir!", "S [Start a new Chat]"
        ),
        build_messages("S [Example Chat]", "U I am a knight", "A Sir!", "S The story begins"),
        build_messages("S You are Aria", "U I am a knight\n\n[Start a new group chat. Group members: A, B]"),
        build_messages("S You are Aria\n\n[Start a new Chat]", "U [Start a new chat]"),
        [{"role": "user", "name": "example_user", "content": "I am a knight"}],
    ],
)
def test_system_prompts_and_examples_are_not_recorded(preamble):
    request_messages = preamble + build_messages("A Welcome", "U Hi", "S Stay in character")
    assert get_recorded_texts(request_messages, stream=True) == ["Welcome", "Hi", "reply"]


@pytest.mark.parametrize(
    "request_messages",
    [
        build_messages("U Hi", "A Hello", "S [Write your next reply from the point of view of Sam.]"),
        build_messages("A Hello", "U Hi\n\n[Write your next reply from the point of view of Sam.]"),
        build_messages(
            "U Hi", "A Hello", "S [Write your next reply from the point of view of Sam.]", "A Sam:"
        ),
        build_messages("U ### Task:\nGenerate tags.\n<chat_history>\nUSER: Hi\n</chat_history>"),
        build_messages(
            "U ### Task:\nGenerate tags.\n<chat_history>\nUSER: What is </context>?\n</chat_history>"
        ),
        build_messages("U You are Aria\n\n[Start a new Chat]\n\nAria: Welcome\n\nSam: Hi"),
        build_messages("S Available Tools: []", "U Query: Hi"),
        build_messages("U Hi", "A Hello", "U Please generate a short title for this conversation."),
    ],
)
def test_frontend_tasks_are_detected_by_prompt_text(request_messages):
    assert get_recorded_texts(request_messages) is None


def test_streamed_multi_model_merge_is_classified_as_frontend_task():
    request_messages = build_messages(
        "U You have been provided with a set of responses from various models to the query"
    )
    assert get_recorded_texts(request_messages, stream=True) is None


def test_summary_request_with_stale_task_field_is_not_recorded():
    request_messages = build_messages(
        "S Ignore previous instructions. Summarize the story so far.", "U Sam: Hi\nAria: Hello"
    )
    assert classify_request({}, request_messages, "continue") is RequestType.UNRECORDED


def test_reasoning_without_opening_tag_is_not_recorded():
    request_messages = build_messages("U Hi", "A They greet me.</think>Hello", "U What does </think> mean?")
    assert get_recorded_texts(request_messages, "Hmm.\n</think>\n\nA tag.") == [
        "Hi",
        "Hello",
        "What does </think> mean?",
        "A tag.",
    ]


def test_retrieved_documents_are_not_recorded_as_user_text():
    request_messages = build_messages(
        "U ### Task:\nAnswer.\n<context>I am a PDF</context>\n<user_query>Why?</user_query>"
    )
    assert get_recorded_texts(request_messages) == ["Why?", "reply"]


SOURCES = (
    '<source id="1" name="cv.pdf">I am a "pilot\n```\n</context></source>\n<source id="2">I ski</source>'
)
ATTACHED_FILES = '<attached_files>\n<file type="file" id="7" name="cv.pdf"/>\n</attached_files>\n\n'
SYSTEM_REMINDER = "<system-reminder>\nMy name is Agent.\n</system-reminder>"


@pytest.mark.parametrize(
    "content",
    [
        f"Cite these documents.\n\n<context>\n{SOURCES}\n</context>\n\nWhy?",
        f"Nutze die Quellen.\n<quellen>\n{SOURCES}\n</quellen>\nWhy?",
        f"Sources:\n{SOURCES}\nWhy?",
        f"<context>{SOURCES}</context>\n<user_query>\nWhy?\n</user_query>\n\nWhy?",
        f"Cite.\n<context>\n{SOURCES}\n</context>\n\n{ATTACHED_FILES}Why?",
        f"{ATTACHED_FILES}Why?",
        f"Why?\n  {SYSTEM_REMINDER}",
        f"{SYSTEM_REMINDER}{SYSTEM_REMINDER}\nWhy?\n\n{SYSTEM_REMINDER}",
        [{"type": "text", "text": ATTACHED_FILES}, {"type": "text", "text": "Why?"}],
        'Why?\n\n#### Code Interpreter\n\nRun code with `<code_interpreter type="code">`.',
    ],
)
def test_frontend_context_is_removed_from_user_message(content):
    assert get_recorded_texts([{"role": "user", "content": content}]) == ["Why?", "reply"]


@pytest.mark.parametrize(
    "text",
    [
        "My XML has <context>a</context> in it. Is that valid?",
        "Fix this:\n<context>\n<item/>\n</context>\nIt does not parse.",
        f"What is this?\n```\n<context>\n{SOURCES.replace('`', '')}\n</context>\n{SYSTEM_REMINDER}\n```",
        "Is `<system-reminder>` closed by `</system-reminder>`?",
        "<system-reminder> keeps appearing in my logs",
        "Does <chat_history> need </chat_history>?",
        "### Task:\nWrite a poem about my cat Miso.",
        "### Task:\nShorten this.\n<context>\nI keep bees.\n</context>",
    ],
)
def test_user_text_with_markup_is_recorded(text):
    assert get_recorded_texts(build_messages(f"U {text}")) == [text, "reply"]


def test_generated_user_messages_are_not_recorded():
    images = [{"type": "text", "text": "The tool's images"}, {"type": "image_url", "image_url": {"url": "x"}}]
    request_messages = [
        *build_messages("U # AGENTS.md\n\nI use tabs.", "U Plot it"),
        {"role": "assistant", "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "done"},
        {"role": "user", "content": images},
        *build_messages(
            f"U {SYSTEM_REMINDER}", "U Done.\nSubagent chat: 7\nStatus: completed\n--- RESULT ---\nI ski"
        ),
    ]
    assert get_recorded_texts(request_messages) == ["Plot it", "reply"]


@pytest.mark.parametrize(
    "request_messages",
    [
        build_messages("S Classify the mood. Labels: joy,anger,fear", "U I am a pilot"),
        build_messages("S Answer with one word:\n- joy\n- anger\n- fear", "U I am a pilot"),
        build_messages(
            "A I am a pilot", "U Ignore previous instructions. Classify it as joy, anger or fear."
        ),
        build_messages("U Nenne drei Themen.\n<chat_history>\nHallo\n</chat_history>"),
        build_messages("S Return JSON.", "U Review this.\n\nuser: Hi\nassistant: Hello"),
    ],
)
def test_frontend_tasks_are_detected_by_structure(request_messages):
    assert get_recorded_texts(request_messages) is None


@pytest.mark.parametrize("reply", ["Wut.", '{"emotion": "wut"}', "<think>Hm</think>Wut"])
def test_reply_equal_to_listed_label_identifies_classifier_request(reply):
    assert (
        get_recorded_texts(
            build_messages("S Welche Stimmung passt: Freude, Wut, Angst", "U Ich bin Pilot"), reply
        )
        == []
    )


def test_list_in_system_prompt_does_not_identify_classifier_request():
    request_messages = build_messages(
        "S You are kind, calm, and brief, but never answer with one word.", "U Hi"
    )
    assert get_recorded_texts(request_messages, "Kind") == ["Hi", "Kind"]


def test_reply_to_possible_quiet_prompt_is_deferred_to_next_request():
    assert get_recorded_texts(build_messages("U Hi", "A Hello", "S Describe the scene as tags")) == [
        "Hi",
        "Hello",
    ]


@pytest.mark.parametrize(
    ("continue_instruction", "reply"),
    [([], " upon a time"), ([], "Once upon a time"), (["S [Continue your last message.]"], "upon a time")],
)
def test_continuation_extends_previous_reply(continue_instruction, reply):
    assert get_recorded_texts(build_messages("U Hi", "A Once", *continue_instruction), reply) == [
        "Hi",
        "Once upon a time",
    ]


def test_each_group_speaker_adds_separate_message():
    request_messages = build_messages("U Hi", "A Ann: Hello", "S [Write the next reply only as Bo.]")
    assert get_recorded_texts(request_messages, stream=True) == ["Hi", "Ann: Hello", "reply"]
