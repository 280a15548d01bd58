"""Context windows, reasoning models and error classification, against imitations of real servers."""

import json
from contextlib import nullcontext

import pytest

from memoryd.core.config import LlmSettings
from memoryd.core.text import estimate_tokens
from memoryd.learn.endpoint_check import run_trial_cases
from memoryd.llm.client import ContextOverflowError, InvalidResponseError, LlmClient, LlmUnavailableError
from tests.helpers.extraction import (
    add_messages,
    build_extraction,
    build_fact,
    build_llm_response,
    parse_chat_lines,
)
from tests.helpers.scripted_llm import Reply, build_error_reply

SCHEMA = {"type": "object", "properties": {"facts": {"type": "array", "items": {"type": "string"}}}}
ANSWER, DRAFT = '{"facts": ["final"]}', '{"facts": ["draft"]}'
SENTENCE = "We walked along the river after lunch, and then we talked about the garden for a while. "
OUTPUT_LIMIT_REPLY = build_error_reply(
    400, "Could not finish the message because max_tokens or model output limit was reached."
)
WINDOW_PAGES = {
    "llama.cpp": ("/props", {"default_generation_settings": {"n_ctx": 4096}}),
    "koboldcpp": ("/api/extra/true_max_context_length", {"value": 4096}),
    "ollama": ("/api/ps", {"models": [{"name": "scripted:latest", "context_length": 4096}]}),
    "lm-studio": ("/api/v0/models", {"data": [{"id": "scripted", "loaded_context_length": 4096}]}),
    "vllm": ("/v1/models", {"data": [{"id": "scripted", "max_model_len": 4096}]}),
}


def build_completion(content, finish_reason="stop", **usage):
    content = content if isinstance(content, str) else json.dumps(content)
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    return Reply(body={"choices": [choice], "usage": usage})


def request_facts(llm, user="I like tea", system="Find facts.", **options):
    client = LlmClient(LlmSettings(base_url=llm.url))
    return client.request_json(system, user, SCHEMA, name="facts", max_tokens=500, **options)


def publish_window(llm, server_name):
    path, body = WINDOW_PAGES[server_name]
    llm.pages[path] = Reply(body=body)


@pytest.mark.parametrize("reserves_reply", [False, True], ids=["ollama", "koboldcpp"])
@pytest.mark.parametrize("window_source", ["lookup", "lookup after loading", "usage"])
def test_every_message_is_read_although_the_server_truncates(open_memory, llm, reserves_reply, window_source):
    read_texts, truncated_requests = set(), []

    def respond(request):
        if window_source == "lookup after loading":
            publish_window(llm, "ollama")
        limit = 4096 - reserves_reply * min(request.body["max_tokens"], 3072)
        prompt_tokens = estimate_tokens(request.system + request.user)
        if prompt_tokens > limit:
            truncated_requests.append(request)
        else:
            read_texts.update(text for _, _, text in parse_chat_lines(request))
        return Reply(build_llm_response(request), usage=(min(prompt_tokens, limit), 20))

    llm.respond = respond
    if window_source == "lookup":
        publish_window(llm, "koboldcpp")
    memory = open_memory(llm={"base_url": llm.url, "context_tokens": 16_384}, learn={"idle_seconds": 0})
    texts = {f"{number} {SENTENCE * 2}".strip() for number in range(110)}
    add_messages(memory, *texts)
    memory.learner.extract_due_chats()
    assert read_texts == texts
    assert len(truncated_requests) == (window_source != "lookup")


@pytest.mark.parametrize("server_name", WINDOW_PAGES)
def test_reported_window_limits_prompt_and_reply(llm, server_name):
    publish_window(llm, server_name)
    llm.respond = lambda _: ANSWER
    with pytest.raises(ContextOverflowError, match="4,096-token"):
        request_facts(llm, SENTENCE * 200)
    request_facts(llm, SENTENCE * 153)
    (request,) = llm.requests
    assert request.body["max_tokens"] < 500


@pytest.mark.parametrize(
    ("user", "usage"),
    [
        (SENTENCE * 100, {"prompt_tokens": 1900}),  # one token per word and punctuation mark
        ("Вчера мы долго гуляли по набережной. " * 100, {"prompt_tokens": 800}),
        ("昨天我们在河边散步了很久。" * 100, {"prompt_tokens": 700}),
        ("कल हम नदी के किनारे टहलने गए थे। " * 100, {"prompt_tokens": 1000}),
        (("=" * 70 + "\n" + " " * 40 + "done\n") * 100, {"prompt_tokens": 400}),
        (SENTENCE * 100, {"prompt_tokens": 300, "cache_read_input_tokens": 2600}),
        (SENTENCE * 100, {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 2600}}),
        (SENTENCE * 100, {"prompt_tokens": 1}),
        (SENTENCE * 100, {}),
    ],
    ids=range(9),
)
def test_caching_and_efficient_tokenizers_are_not_truncation(llm, user, usage):
    llm.queue_replies(build_completion(ANSWER, **usage))
    assert request_facts(llm, user, system=SENTENCE * 50) == {"facts": ["final"]}


@pytest.mark.parametrize("is_truncated", [False, True])
def test_prompt_that_exactly_fills_the_window_is_checked_with_a_lower_limit(llm, is_truncated):
    publish_window(llm, "koboldcpp")
    llm.respond = lambda request: Reply(
        ANSWER, usage=(4096 - (request.body["max_tokens"] if is_truncated else 500), 20)
    )
    with pytest.raises(ContextOverflowError) if is_truncated else nullcontext():
        request_facts(llm, SENTENCE * 120)
    assert [request.body["max_tokens"] for request in llm.requests] == [500, 375]


def test_prompt_tokens_at_a_window_boundary_is_truncation_in_any_language(llm):
    llm.queue_replies(build_completion(ANSWER, prompt_tokens=2048))
    with pytest.raises(ContextOverflowError, match="only part"):
        request_facts(llm, "Вчера мы долго гуляли по набережной. " * 300)


@pytest.mark.parametrize(
    "exhausted_reply",
    [
        build_completion('{"fa', "length", prompt_tokens=600, completion_tokens=2, total_tokens=1400),
        build_completion("", "length"),
        OUTPUT_LIMIT_REPLY,
        build_error_reply(400, "Failed to validate JSON.", code="json_validate_failed", failed_generation=""),
    ],
    ids=["gemini", "no-usage", "openai", "groq"],
)
def test_model_with_hidden_reasoning_passes_the_endpoint_check(llm, exhausted_reply):
    extraction = build_extraction(build_fact("User keeps bees in Lisbon"))
    llm.respond = lambda request: extraction if request.body["max_tokens"] > 4096 else exhausted_reply
    assert "extract plain facts" not in run_trial_cases(LlmSettings(base_url=llm.url)).failed_skills
    assert {request.name for request in llm.requests} == {"extraction"}


@pytest.mark.parametrize(
    ("reply", "expected_usage"),
    [
        (build_completion(ANSWER, prompt_tokens=30, completion_tokens=10, total_tokens=940), [910]),
        (build_completion(ANSWER, prompt_tokens=30, completion_tokens=910, total_tokens=940), [910]),
        (OUTPUT_LIMIT_REPLY, [500, 20]),
    ],
)
def test_usage_includes_reasoning(llm, reply, expected_usage):
    llm.queue_replies(reply, ANSWER)
    completion_counts = []
    request_facts(llm, on_usage=lambda _, completion_tokens: completion_counts.append(completion_tokens))
    assert completion_counts == expected_usage


@pytest.mark.parametrize(
    "reply",
    [
        Reply("", message={"reasoning_content": ANSWER}),
        Reply(ANSWER, message={"reasoning_content": DRAFT}),
        f"<scratchpad>Maybe {DRAFT}? No.</scratchpad>\n{ANSWER}",
        f"<plan>\n```json\n{DRAFT}\n```\n</plan>\n```json\n{ANSWER}\n```",
        f"[PONDER]{DRAFT}[/PONDER]<answer>{ANSWER}</answer>",
        f"{DRAFT}</musing>{ANSWER}",
        f"{ANSWER}</s>",
        '{"facts": ["final"], "note": "</b> {}", "more": [{}]}',
    ],
)
def test_answer_is_found_beside_reasoning(llm, reply):
    llm.queue_replies(reply)
    assert request_facts(llm)["facts"] == ["final"]


@pytest.mark.parametrize(
    "reply",
    [
        Reply("", message={"reasoning_content": f"Maybe {DRAFT}? No."}),
        f"<scratchpad>{DRAFT}",
        f"<scratchpad>{DRAFT}</scratchpad> I cannot tell.",
        f'<scratchpad>{DRAFT}</scratchpad>{{"facts": [',
    ],
)
def test_draft_without_an_answer_is_invalid(llm, reply):
    llm.queue_replies(reply)
    with pytest.raises(InvalidResponseError):
        request_facts(llm)


@pytest.mark.parametrize(
    "phrase", ["spending limit", "invalid api key", "model was not found", "context length"]
)
@pytest.mark.parametrize(
    "build_reply",
    [
        lambda text: build_error_reply(400, "Failed to generate JSON.", failed_generation=f"User's {text}"),
        lambda text: Reply(status=422, body={"detail": [{"msg": "Invalid value", "input": text}]}),
        lambda text: build_error_reply(400, f"Invalid value: {{'input': 'the {text}'}}"),
        lambda text: build_error_reply(400, f'Cannot parse "User\'s {text}" as JSON'),
        lambda text: build_error_reply(400, f"Failed to parse input at pos 3: the {text}"),
        lambda text: build_error_reply(
            400, metadata={"raw": json.dumps({"error": {"message": "Bad", "failed_generation": text}})}
        ),
    ],
)
def test_quoted_text_does_not_classify_an_error(llm, build_reply, phrase):
    llm.respond = lambda _: build_reply(phrase)
    with pytest.raises(InvalidResponseError):
        request_facts(llm)


@pytest.mark.parametrize(
    ("reply", "error_type"),
    [
        (build_error_reply(429, "Request too large for m on tokens per min (TPM)"), ContextOverflowError),
        (build_error_reply(429, "Rate limit reached for m on tokens per min (TPM)"), LlmUnavailableError),
        (build_error_reply(400, "max_tokens is too large: 8000."), ContextOverflowError),
        (
            build_error_reply(400, "Gateway: {'error': {'message': \"This model's context length is 8\"}}"),
            ContextOverflowError,
        ),
        (
            build_error_reply(400, metadata={"raw": '{"error": {"message": "credit balance is too low"}}'}),
            LlmUnavailableError,
        ),
    ],
)
def test_server_description_classifies_an_error(llm, reply, error_type):
    llm.respond = lambda _: reply
    with pytest.raises(error_type):
        request_facts(llm)
    assert len(llm.requests) == 1
