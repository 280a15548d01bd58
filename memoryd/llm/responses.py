"""Parsing of LLM responses, and classification of LLM errors.

A server's error text may contain chat text or the key, so it is only matched, never logged or shown.
"""

import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from memoryd.core.errors import JobFailedError
from memoryd.core.markup import find_markup
from memoryd.core.reasoning import strip_reasoning
from memoryd.llm.compatibility import get_content_text, get_nested, is_context_overflow, parse_json
from memoryd.llm.usage import get_reported_tokens, get_unlisted_tokens

MAX_RETRY_DELAY_SECONDS = 24 * 3600.0
_REPETITION_WINDOW_CHARS = 300
_INVALID_OUTPUT_REASON = "json_validate_failed"


class LlmError(JobFailedError):
    """The LLM returned no usable response."""


class LlmUnavailableError(LlmError):
    """The endpoint is unavailable. The request is not the cause, unless `may_be_input_error` is set."""

    def __init__(
        self, message: str, retry_after: float | None = None, may_be_input_error: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.may_be_input_error = may_be_input_error


class ContextOverflowError(LlmError):
    """The prompt or the response exceeded a token limit. A smaller request may succeed."""


class InvalidResponseError(LlmError):
    """The response to this request is invalid. Other requests may succeed."""


class LlmCancelledError(LlmError):
    """The caller cancelled the request."""


_BILLING = re.compile(
    r"insufficient[ _](quota|balance|credit|funds)|credit balance|usage limit|spend(ing)? limit"
)
_BAD_KEY = re.compile(r"api[ _]key.{0,12}(not valid|invalid|expired)|(invalid|incorrect)[ _]api[ _]key")
_NO_MODEL = re.compile(
    r"model_not_found|(unknown|invalid|no such) model|not a valid model|no models? (is )?loaded"
    r"|model\b.{0,120}\b(not found|not exist)"
)
_MODERATED = re.compile(r"moderation|flagged|content[ _](filter|policy|management)")
_RETRY_DELAY = re.compile(r"^retrydelay: ([\d.]+)s", re.MULTILINE)
# One request that exceeds a per-minute quota or the model's output limit never succeeds unchanged.
_OVERSIZED_REQUEST = re.compile(r"request too large|max_(completion_)?tokens\W{0,2}is too large")
_OUTPUT_LIMIT = re.compile("max_tokens or model output limit was reached")
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[{"\]]')
_CLOSING_TAG = r"(?:</[\w:-]{1,40}>|\[/\w{1,40}\]|<\|(?:/|end)\w{1,40}\|>)"
_LEADING_TAG = re.compile(r"(?s)\s*(?:<\|?[\w:-]{1,40}(?:\s[^<>]{0,200})?\|?>|\[(\w{1,40})\](?=.*\[/\1\]))")
_ANSWER_TAG_NAME = re.compile("answer|output|json|response|result|final|solution|tool_call", re.IGNORECASE)


def _parse_retry_delay(headers: Mapping[str, str], text: str) -> float | None:
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif value := headers.get("retry-after"):
            seconds = (
                float(value) if value[0].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
            )
        elif delay := _RETRY_DELAY.search(text):
            seconds = float(delay[1])
        else:
            return None
    except ValueError, OverflowError:
        return None
    return min(max(0.0, seconds), MAX_RETRY_DELAY_SECONDS)


def classify_error(host: str, status: int, text: str, headers: Mapping[str, str]) -> LlmError:
    """Return the `LlmError` for an HTTP error `status` and its `text` from `decode_error_text`."""

    def build_unavailable_error(reason: str, may_be_input_error: bool = False) -> LlmUnavailableError:
        message = f"The LLM at {host} answered {status}: {reason}."
        return LlmUnavailableError(message, _parse_retry_delay(headers, text), may_be_input_error)

    if status == 402 or (status in (400, 403, 429) and _BILLING.search(text)):
        return build_unavailable_error("the account is out of credit or at its spending limit")
    if is_context_overflow(status, text) or (status in (400, 429) and _OVERSIZED_REQUEST.search(text)):
        return ContextOverflowError(
            f"The prompt is too long for the LLM at {host}. Check llm.context_tokens."
        )
    if status in (400, 403) and _MODERATED.search(text):
        return InvalidResponseError(f"The content filter at {host} refused the messages.")
    if status in (401, 403) or _BAD_KEY.search(text):
        return build_unavailable_error("it does not accept the key. Check llm.api_key")
    if _NO_MODEL.search(text):
        return build_unavailable_error("it does not have that model. Check llm.model")
    if status in (400, 422):
        return InvalidResponseError(
            f"The LLM at {host} rejected the request with {status}. Its own log may say why."
        )
    if status in (409, 429):
        return build_unavailable_error("too many requests")
    if status == 408 or status >= 500:
        return build_unavailable_error(
            "it is failing, loading or busy", may_be_input_error=status in (408, 500, 504)
        )
    return build_unavailable_error(
        "this is not a chat endpoint. Check llm.base_url, which usually ends in /v1"
    )


def convert_failed_generation(body: Any, error_text: str, max_tokens: int) -> dict[str, Any] | None:
    """Return the completion that an error `body` stands for, or None if the request itself was rejected.

    OpenAI and Groq answer 400 after generating, and billing, output that is cut off or is not valid JSON.
    """
    output = get_nested(body, "error", "failed_generation")
    # Groq leaves the field empty, or puts this notice in it, if reasoning used up the limit.
    if _OUTPUT_LIMIT.search(error_text) or output == "" or str(output).startswith("max completion tokens"):
        return {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": max_tokens}}
    if isinstance(output, str):
        return {"choices": [{"finish_reason": _INVALID_OUTPUT_REASON, "message": {"content": output}}]}
    return None


def _remove_reasoning(content: str) -> str:
    """Return the part of `content` that holds the answer. Tags inside JSON strings are data.

    A tag of any name counts as reasoning if JSON follows it, or if it opens `content` and is no answer tag.
    """
    if not _JSON_START.match(content.lstrip()):
        content = strip_reasoning(content)
    answer_start = index = 0
    json_index = max((match.start() for match in _JSON_START.finditer(content)), default=0)
    while (closing_tag := find_markup(_CLOSING_TAG, content, index)) and closing_tag.end() <= json_index:
        answer_start = index = closing_tag.end()
    answer = content[answer_start:]
    leading_tag = _LEADING_TAG.match(answer)
    return "" if leading_tag and not _ANSWER_TAG_NAME.search(leading_tag[0]) else answer


def _get_reasoning_text(message: Any) -> str:
    return get_content_text(get_nested(message, "reasoning_content") or get_nested(message, "reasoning"))


def _get_answer_text(message: Any) -> str:
    content = get_content_text(get_nested(message, "content"))
    # LM Studio applies the schema to the reasoning. JSON within other reasoning text is only a draft.
    if not content.strip() and isinstance(parse_json(reasoning := _get_reasoning_text(message)), dict):
        return reasoning
    return _remove_reasoning(content)


def is_reasoning_truncated(reply: Any) -> bool:
    """Return True if `reply` reached its token limit and spent tokens on reasoning, visible or not."""
    message = get_nested(reply, "choices", 0, "message")
    content = get_content_text(get_nested(message, "content"))
    return get_nested(reply, "choices", 0, "finish_reason") == "length" and bool(
        not content.strip()
        or _get_reasoning_text(message)
        or get_reported_tokens(reply, "completion_tokens_details", "reasoning_tokens")
        or get_unlisted_tokens(reply)
        or _remove_reasoning(content) != content
    )


def is_repetition_loop(reply: Any) -> bool:
    """Return True if `reply` repeats itself, ignoring digits, up to its token limit."""
    content = re.sub(r"\d", "", get_content_text(get_nested(reply, "choices", 0, "message", "content")))
    is_repeated = content[-_REPETITION_WINDOW_CHARS:] in content[:-1]
    return is_repeated and bool(content) and get_nested(reply, "choices", 0, "finish_reason") == "length"


def _coerce_to_object(value: Any, schema: Mapping[str, Any]) -> Any:
    """Unwrap the array that KoboldCpp's JSON mode forces.

    It contains the object, or the items of its first array.
    """
    if not isinstance(value, list):
        return value
    properties = schema.get("properties", {})
    first_array_field = next(
        (name for name, subschema in properties.items() if subschema.get("type") == "array"), None
    )
    if len(value) == 1 and isinstance(single_item := value[0], dict):
        item_keys = get_nested(properties, first_array_field or "", "items", "properties") or {}
        if first_array_field is None or single_item.keys() & (properties.keys() - item_keys.keys()):
            return single_item
    return {first_array_field: value} if first_array_field else None


def parse_response_object(reply: Any, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON object in the completion `reply`. The caller validates its fields."""
    choice = get_nested(reply, "choices", 0)
    finish_reason = str(get_nested(choice, "finish_reason"))
    if finish_reason == "length":
        raise ContextOverflowError("The LLM's reply was cut off at its token limit.")
    if finish_reason in ("error", "insufficient_system_resource"):
        raise LlmUnavailableError(
            "The LLM failed in the middle of its reply.", may_be_input_error=finish_reason == "error"
        )
    if finish_reason.startswith(("content_filter", "refusal")) or get_nested(choice, "message", "refusal"):
        raise InvalidResponseError("The LLM, or its content filter, refused the messages.")
    if finish_reason == _INVALID_OUTPUT_REASON:
        raise InvalidResponseError("The endpoint rejected the LLM's reply as invalid JSON.")
    content = _get_answer_text(get_nested(choice, "message"))
    if not content.strip():
        raise InvalidResponseError("The LLM's reply was blank.")
    # Only the first value is tried: a later one could be a fragment of a broken reply.
    json_start = _JSON_START.search(
        content, max(0, content.find("```")) if content.lstrip()[0] not in "{[" else 0
    )
    try:
        value = (
            json.JSONDecoder(strict=False).raw_decode(content, json_start.start())[0] if json_start else None
        )
    except ValueError, RecursionError:
        value = None
    if value is None:
        raise InvalidResponseError("The LLM's reply was not JSON.")
    result = _coerce_to_object(value, schema)
    expected_fields = schema.get("properties")
    if not isinstance(result, dict) or (expected_fields and result.keys().isdisjoint(expected_fields)):
        raise InvalidResponseError("The LLM's reply was JSON, but not of the shape asked for.")
    return result
