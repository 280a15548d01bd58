"""The LLM client: request options and fallbacks, reply parsing, error classification and cancellation."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from memoryd.core.config import LlmSettings
from memoryd.llm.client import (
    ContextOverflowError,
    InvalidResponseError,
    LlmCancelledError,
    LlmClient,
    LlmError,
    LlmUnavailableError,
)
from memoryd.llm.compatibility import MAX_RESPONSE_BYTES
from tests.helpers.scripted_llm import Reply, ScriptedLlm, build_error_reply, build_hanging_reply

FACT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
SCHEMA = {
    "type": "object",
    "properties": {"facts": {"type": "array", "items": FACT_SCHEMA}, "summary": {"type": "string"}},
}
EXTRACTION = {"facts": [{"text": "Likes tea"}]}
EXTRACTION_JSON = '{"facts": [{"text": "Likes tea"}]}'


@pytest.fixture
def server():
    with ScriptedLlm() as scripted:
        yield scripted


def create_client(server, **settings):
    return LlmClient(LlmSettings(base_url=server.url, **settings))


def request_facts(llm, **options):
    return llm.request_json("Find facts.", "I like tea", SCHEMA, name="facts", max_tokens=500, **options)


def get_json_mode(request):
    return request.body.get("response_format", {}).get("type")


def test_first_request_has_strict_schema_and_background_header(server):
    server.queue_replies(EXTRACTION)
    usage = []
    llm = create_client(server, api_key="sk-1", extra_body={"top_k": 1})
    assert request_facts(llm, on_usage=lambda *tokens: usage.append(tokens)) == EXTRACTION
    (request,) = server.requests
    assert request.body["response_format"]["json_schema"] == {
        "name": "facts",
        "schema": SCHEMA,
        "strict": True,
    }
    assert (request.body["model"], request.body["max_tokens"], request.body["top_k"]) == ("scripted", 500, 1)
    assert (request.headers["authorization"], request.headers["x-memoryd-background"]) == ("Bearer sk-1", "1")
    assert 'JSON object of this shape: {"facts": [{"text": string}]' in request.system
    assert usage == [(100, 20)]


@pytest.mark.parametrize(
    ("accepted_mode", "expected_modes"),
    [("json_object", ["json_schema", "json_object"]), (None, ["json_schema", "json_object", None])],
)
def test_supported_json_mode_is_detected_and_cached(server, accepted_mode, expected_modes):
    server.respond = lambda request: (
        EXTRACTION if get_json_mode(request) == accepted_mode else build_error_reply(400, "unavailable now")
    )
    llm = create_client(server)
    assert request_facts(llm) == request_facts(llm) == EXTRACTION
    assert [get_json_mode(request) for request in server.requests] == [*expected_modes, accepted_mode]


def test_request_rejected_in_every_mode_does_not_change_json_mode(server):
    server.queue_replies(build_error_reply(400), build_error_reply(400), build_error_reply(400), EXTRACTION)
    llm = create_client(server)
    with pytest.raises(InvalidResponseError):
        request_facts(llm)
    assert request_facts(llm) == EXTRACTION
    assert get_json_mode(server.requests[-1]) == "json_schema"


def test_unsupported_parameters_are_replaced_once(server):
    def build_reply(request):
        if "max_tokens" in request.body:
            return build_error_reply(
                400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            )
        if "temperature" in request.body:
            return build_error_reply(400, "Only the default (1) is supported.", param="temperature")
        return build_error_reply(500, "System role not supported") if request.system else EXTRACTION

    server.respond = build_reply
    llm = create_client(server)
    assert request_facts(llm) == request_facts(llm) == EXTRACTION
    last_request = server.requests[-1]
    assert len(server.requests) == 5
    assert last_request.body["max_completion_tokens"] == 500
    assert get_json_mode(last_request) == "json_schema"
    assert last_request.user.startswith("Find facts.")


def test_truncated_reasoning_increases_max_tokens(server):
    server.queue_replies(
        Reply("", finish_reason="length", message={"reasoning_content": "Hmm"}), EXTRACTION, EXTRACTION
    )
    llm = create_client(server)
    assert request_facts(llm) == request_facts(llm) == EXTRACTION
    assert [request.body["max_tokens"] for request in server.requests] == [500, 4596, 4596]


REPETITION_LOOP_REPLY = Reply('{"facts": [' + '{"text": "Likes tea"}, ' * 50, finish_reason="length")


def get_max_facts(request):
    return request.body["response_format"]["json_schema"]["schema"]["properties"]["facts"].get("maxItems")


def test_repetition_loop_enables_bounded_schema(server):
    server.queue_replies(REPETITION_LOOP_REPLY, EXTRACTION, EXTRACTION)
    llm = create_client(server)
    assert request_facts(llm) == request_facts(llm) == EXTRACTION
    assert [get_max_facts(request) for request in server.requests] == [None, 1, 1]


def test_rejected_schema_bounds_are_dropped(server):
    server.respond = lambda request: (
        build_error_reply(400) if get_max_facts(request) else REPETITION_LOOP_REPLY
    )
    with pytest.raises(ContextOverflowError):
        request_facts(create_client(server))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "content",
    [
        f"```json\n{EXTRACTION_JSON}\n```",
        f'The shape is {{"facts": []}}, so:\n```\n{EXTRACTION_JSON}\n```\nAnything else?',
        f'<think>Perhaps {{"facts": []}}</think>\n{EXTRACTION_JSON}',
        f'Perhaps {{"facts": []}}</think>{EXTRACTION_JSON}',
        f"Here [1] it is: {EXTRACTION_JSON} Done.",
        f"[{EXTRACTION_JSON}]",
        '[{"text": "Likes tea"}]',
    ],
)
def test_json_surrounded_by_other_text_is_parsed(server, content):
    server.queue_replies(content)
    assert request_facts(create_client(server)) == EXTRACTION


@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        (Reply(""), InvalidResponseError),
        (Reply(None), InvalidResponseError),
        (Reply("There are no facts."), InvalidResponseError),
        (Reply("{}"), InvalidResponseError),
        (Reply('{"summary": "x" "facts": []}'), InvalidResponseError),
        (Reply('{"facts":' + "[" * 100_000), InvalidResponseError),
        (Reply(f"<think>{EXTRACTION_JSON}"), InvalidResponseError),
        (Reply(EXTRACTION_JSON, message={"refusal": "No."}), InvalidResponseError),
        (Reply(EXTRACTION_JSON, finish_reason="content_filter: PROHIBITED_CONTENT"), InvalidResponseError),
        (Reply(body={"choices": []}), InvalidResponseError),
        (Reply(EXTRACTION_JSON, finish_reason="length"), ContextOverflowError),
        (Reply(EXTRACTION_JSON, finish_reason="insufficient_system_resource"), LlmUnavailableError),
    ],
)
def test_invalid_reply_raises_and_still_records_usage(server, reply, error_type):
    server.queue_replies(reply)
    usage = []
    with pytest.raises(error_type):
        request_facts(create_client(server), on_usage=lambda *tokens: usage.append(tokens))
    assert len(usage) == 1
    assert usage[0][0] > 0


@pytest.mark.parametrize(
    ("reply", "error_type", "expected_error"),
    [
        (build_error_reply(400, type="exceed_context_size_error"), ContextOverflowError, "too long"),
        (
            build_error_reply(400, "'max_tokens' is too large: the maximum context length is 4096"),
            ContextOverflowError,
            "too long",
        ),
        (Reply(body={"error": "Context length exceeded"}), ContextOverflowError, "too long"),
        (build_error_reply(403, "Your input was flagged"), InvalidResponseError, "filter"),
        (build_error_reply(401), LlmUnavailableError, "llm.api_key"),
        (build_error_reply(402), LlmUnavailableError, "credit"),
        (build_error_reply(429, type="insufficient_quota"), LlmUnavailableError, "credit"),
        (
            build_error_reply(400, "You have reached your specified API usage limits"),
            LlmUnavailableError,
            "spending limit",
        ),
        (build_error_reply(404, "model 'x' not found"), LlmUnavailableError, "llm.model"),
        (build_error_reply(404), LlmUnavailableError, "llm.base_url"),
        (Reply(status=307, headers={"Location": "/elsewhere"}), LlmUnavailableError, "llm.base_url"),
        (Reply(body=b"<html>"), LlmUnavailableError, "llm.base_url"),
        (Reply(body={"choices": [{"error": {"code": 429}}]}), LlmUnavailableError, "too many"),
        (Reply(body=b" " * (MAX_RESPONSE_BYTES + 1)), InvalidResponseError, "longer than"),
        (Reply(EXTRACTION_JSON, truncate_body=True), LlmUnavailableError, "dropped"),
    ],
)
def test_error_messages_state_their_cause(server, reply, error_type, expected_error):
    server.respond = lambda request: reply
    with pytest.raises(error_type, match=expected_error):
        request_facts(create_client(server))


@pytest.mark.parametrize(
    ("reply", "retry_after", "may_be_input_error"),
    [
        (build_error_reply(429, headers={"Retry-After": "7"}), 7, False),
        (build_error_reply(429, headers={"Retry-After": "7", "retry-after-ms": "1500"}), 1.5, False),
        (build_error_reply(503, headers={"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), 0, False),
        (build_error_reply(503, headers={"Retry-After": "soon"}), None, False),
        (Reply(status=429, body=[{"error": {"details": [{"retryDelay": "31s"}]}}]), 31, False),
        (build_error_reply(500), None, True),
    ],
)
def test_unavailable_error_reports_retry_after_and_possible_input_error(
    server, reply, retry_after, may_be_input_error
):
    server.queue_replies(reply)
    with pytest.raises(LlmUnavailableError) as exc_info:
        request_facts(create_client(server))
    assert (exc_info.value.retry_after, exc_info.value.may_be_input_error) == (
        retry_after,
        may_be_input_error,
    )
    assert len(server.requests) == 1


@pytest.mark.parametrize("key", ["sk-hush", "sk-hush\nmore", "sk-hushé"])
@pytest.mark.parametrize("status", [400, 401, 500])
def test_error_messages_omit_api_key_and_chat_text(server, key, status):
    server.respond = lambda request: build_error_reply(
        status, f"{request.headers['authorization']} {request.user}"
    )
    with pytest.raises(LlmError) as exc_info:
        request_facts(create_client(server, api_key=key))
    traceback_text = "".join(traceback.format_exception(exc_info.value, limit=0))
    assert "hush" not in traceback_text
    assert "like tea" not in traceback_text


def test_dropped_connection_is_retried_once(server):
    server.queue_replies(
        Reply(drop_connection=True),
        EXTRACTION,
        Reply(drop_connection=True),
        Reply(drop_connection=True),
        EXTRACTION,
    )
    llm = create_client(server)
    assert request_facts(llm) == EXTRACTION
    with pytest.raises(LlmUnavailableError):
        request_facts(llm)


def test_stopped_server_raises_unavailable_error():
    with ScriptedLlm() as server:
        llm = create_client(server, model="any")
    with pytest.raises(LlmUnavailableError, match="Cannot reach") as exc_info:
        request_facts(llm)
    assert not exc_info.value.may_be_input_error


@pytest.mark.parametrize("reply", [build_hanging_reply(), Reply(EXTRACTION_JSON, chunk_delay_seconds=0.1)])
def test_timeout_applies_to_entire_response(server, reply):
    server.queue_replies(reply)
    with pytest.raises(LlmUnavailableError, match="in time") as exc_info:
        request_facts(create_client(server, model="any", timeout_seconds=0.5))
    assert exc_info.value.may_be_input_error


def test_cancellation_closes_connection(server):
    server.queue_replies(build_hanging_reply())
    cancel_event = threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(request_facts, create_client(server), cancel=cancel_event)
        request = server.wait_for()
        cancel_event.set()
        assert isinstance(future.exception(10), LlmCancelledError)
    assert request.disconnected.wait(10)


@pytest.mark.parametrize("models", [[], ["one", "two"]])
def test_model_setting_is_required_unless_server_lists_one_model(server, models):
    server.models = models
    with pytest.raises(LlmUnavailableError, match=f"lists {len(models)} models.*llm.model"):
        request_facts(create_client(server))
    assert create_client(server, model="two").resolve_model_name() == "two"
