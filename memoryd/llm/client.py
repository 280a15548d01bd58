"""A client that requests JSON objects from OpenAI-compatible endpoints and detects their options."""

import asyncio
import json
import math
import re
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx

from memoryd.core.config import MIN_CONTEXT_TOKENS, LlmSettings
from memoryd.core.errors import InvalidInputError
from memoryd.core.text import estimate_tokens
from memoryd.llm import compatibility
from memoryd.llm.compatibility import BACKGROUND_HEADER, filter_objects, get_nested
from memoryd.llm.context_window import is_prompt_truncated, is_window_filled, look_up_windows, select_window
from memoryd.llm.error_text import decode_error_text
from memoryd.llm.http import create_async_client, is_local
from memoryd.llm.request_schema import add_length_limits, append_schema_hint
from memoryd.llm.responses import (
    ContextOverflowError,
    InvalidResponseError,
    LlmCancelledError,
    LlmError,
    LlmUnavailableError,
    classify_error,
    convert_failed_generation,
    is_reasoning_truncated,
    is_repetition_loop,
    parse_response_object,
)
from memoryd.llm.usage import count_billed_tokens, get_reported_tokens

__all__ = [
    "ContextOverflowError",
    "InvalidResponseError",
    "LlmCancelledError",
    "LlmClient",
    "LlmError",
    "LlmUnavailableError",
]

JSON_MODES = ("json_schema", "json_object", None)
THINKING_TOKENS = 4096
MIN_REPLY_TOKENS = 256
MODEL_LIST_TIMEOUT_SECONDS = 15
CANCEL_POLL_SECONDS = 0.05
WINDOW_LOOKUP_TIMEOUT_SECONDS = 3
WINDOW_CACHE_SECONDS = 600
INFERRED_WINDOW_SECONDS = 3600

_FORMAT_ERROR_PATTERN = re.compile("response_format|json_schema|json_object|grammar")


@dataclass(frozen=True)
class RequestOptions:
    """The request options that a server and model accept."""

    json_mode: str | None = JSON_MODES[0]
    token_limit_field: str = "max_tokens"
    supports_temperature: bool = True
    supports_system_role: bool = True
    thinking_tokens: int = 0  # added to the token limit, which includes reasoning
    is_bounded: bool = False  # the schema limits lengths, to stop a small model's repetition loop

    def get_fallback_options(self, error: LlmError, error_text: str) -> RequestOptions | None:
        """Return the options to try after `error`, or None.

        Each fallback drops a feature, so retries terminate.
        """
        if isinstance(error, ContextOverflowError):
            return replace(self, thinking_tokens=0) if self.thinking_tokens else None
        if isinstance(error, LlmUnavailableError) and not error.may_be_input_error:
            return None
        if self.is_bounded and isinstance(error, InvalidResponseError):
            return replace(self, is_bounded=False)
        if not (self.json_mode and _FORMAT_ERROR_PATTERN.search(error_text)):
            if self.token_limit_field == "max_tokens" and "max_tokens" in error_text:
                return replace(self, token_limit_field="max_completion_tokens")
            if self.supports_temperature and "temperature" in error_text:
                return replace(self, supports_temperature=False)
            if self.supports_system_role and compatibility.SYSTEM_ROLE_ERROR_PATTERN.search(error_text):
                return replace(self, supports_system_role=False)
            if isinstance(error, LlmUnavailableError):
                return None
        # Many servers reject a JSON mode without naming it in the error.
        return (
            replace(self, json_mode=JSON_MODES[JSON_MODES.index(self.json_mode) + 1])
            if self.json_mode
            else None
        )


class _ErrorResponseError(Exception):
    """An error response with the server's `text` and `body`, which must not leave this module."""

    def __init__(self, error: LlmError, text: str, body: Any) -> None:
        self.error, self.text, self.body = error, text, body


class LlmClient:
    def __init__(self, settings: LlmSettings) -> None:
        if settings.base_url is None:
            raise InvalidInputError("No LLM is configured. Set llm.base_url, or run `memoryd init`.")
        self._settings = settings
        self._base_url = settings.base_url
        self._host = compatibility.format_host(settings.base_url)
        self._model = settings.model
        self._options = RequestOptions()
        self._closed = threading.Event()
        self._server_window: int | None = None
        self._inferred_window = self._settings.context_tokens
        self._server_window_expires_at = self._inferred_window_expires_at = 0.0

    def get_context_tokens(self) -> int:
        """Return `llm.context_tokens`, reduced to the server's reported or inferred window."""
        return max(MIN_CONTEXT_TOKENS, min(self._settings.context_tokens, self._window or 10**9))

    @property
    def _window(self) -> int | None:
        is_inferred = time.monotonic() < self._inferred_window_expires_at
        return self._server_window or (self._inferred_window if is_inferred else None)

    def refresh_window(self, cancel: threading.Event | None = None, force: bool = False) -> bool:
        """Ask the server for its context window if the last answer has expired or `force` is set.

        Return whether it was asked.
        """

        async def get_json(url: str) -> Any:
            with suppress(_ErrorResponseError, LlmError, httpx.HTTPError, TimeoutError):
                async with asyncio.timeout(WINDOW_LOOKUP_TIMEOUT_SECONDS):
                    return await self._send_request(url, None)
            return None

        if not force and time.monotonic() < self._server_window_expires_at:
            return False
        with suppress(LlmUnavailableError):
            windows = self._run_request(look_up_windows(self._base_url, get_json), math.inf, cancel)
            self._server_window = select_window(windows, self._model)
        self._server_window_expires_at = time.monotonic() + WINDOW_CACHE_SECONDS
        return True

    def close(self) -> None:
        """Cancel every call in progress."""
        self._closed.set()

    def resolve_model_name(self, cancel: threading.Event | None = None) -> str:
        """Return the configured model, or else the only model that the server lists."""
        if model := self._model:
            return model
        deadline = time.monotonic() + min(MODEL_LIST_TIMEOUT_SECONDS, self._settings.timeout_seconds)
        try:
            model_list = self._run_request(self._send_request("models", None), deadline, cancel)
        except LlmCancelledError:
            raise
        except _ErrorResponseError as rejection:
            if isinstance(rejection.error, LlmUnavailableError):
                raise LlmUnavailableError(str(rejection.error), rejection.error.retry_after) from None
            model_list = None
        except LlmError as error:
            raise LlmUnavailableError(str(error)) from None
        names = [
            entry["id"]
            for entry in filter_objects(get_nested(model_list, "data"))
            if isinstance(entry.get("id"), str)
        ]
        if len(names) != 1:
            examples = f", such as {', '.join(ascii(name[:80]) for name in names[:3])}" if names else ""
            raise LlmUnavailableError(
                f"The LLM at {self._host} lists {len(names)} models{examples}. Name one in llm.model."
            )
        self._model = str(names[0])
        return self._model

    def request_json(
        self,
        system: str,
        user: str,
        schema: dict[str, Any],
        *,
        name: str,
        max_tokens: int,
        cancel: threading.Event | None = None,
        on_usage: Callable[[int, int], None] = lambda prompt, completion: None,
    ) -> dict[str, Any]:
        """Send the prompts `system` and `user`, and return the model's JSON object for `schema`.

        `on_usage` receives the prompt and completion token counts of every response, valid or not.
        """
        system = append_schema_hint(system, schema)
        model = self.resolve_model_name(cancel)
        was_window_requested = self.refresh_window(cancel)
        options = self._options
        can_add_thinking_tokens, can_add_bounds = not options.thinking_tokens, not options.is_bounded
        reduced_limit = None
        while True:
            request_schema = add_length_limits(schema, user) if options.is_bounded else schema
            token_limit = self._fit_token_limit(
                system + user, reduced_limit or max_tokens + options.thinking_tokens
            )
            body = self._build_request_body(
                options, model, system, user, {"name": name, "schema": request_schema}, token_limit
            )
            deadline = time.monotonic() + self._settings.timeout_seconds
            try:
                reply = self._run_request(self._send_request("chat/completions", body), deadline, cancel)
            except _ErrorResponseError as rejection:
                if not (reply := convert_failed_generation(rejection.body, rejection.text, token_limit)):
                    fallback_options = options.get_fallback_options(rejection.error, rejection.text)
                    if not fallback_options:
                        self._model = self._settings.model  # the server may have changed its only model
                        raise rejection.error from None
                    options = fallback_options
                    continue
            self._options = options
            on_usage(*count_billed_tokens(reply, system + user))
            if was_window_requested and self._server_window is None and is_local(self._base_url):
                self.refresh_window(force=True)  # Ollama and LM Studio report only a loaded model's window
            if not reduced_limit and is_window_filled(reply, token_limit, self._server_window):
                reduced_limit = token_limit * 3 // 4  # an exact fit is a coincidence if it does not recur
                continue
            self._raise_if_truncated(reply, system, user, token_limit)
            if can_add_thinking_tokens and is_reasoning_truncated(reply):
                options, can_add_thinking_tokens = replace(options, thinking_tokens=THINKING_TOKENS), False
            elif can_add_bounds and options.json_mode == "json_schema" and is_repetition_loop(reply):
                options, can_add_bounds = replace(options, is_bounded=True), False
            else:
                return parse_response_object(reply, schema)

    def _fit_token_limit(self, prompt: str, max_tokens: int) -> int:
        """Reduce `max_tokens` to what the server's window leaves after `prompt`.

        KoboldCpp would cut the prompt to make room. Raise `ContextOverflowError` if no reply fits.
        """
        if (window := self._window) is None:
            return max_tokens
        if (available_tokens := window - estimate_tokens(prompt) * 11 // 10) < MIN_REPLY_TOKENS:
            raise ContextOverflowError(
                f"The prompt is too long for the {window:,}-token context window of the LLM at {self._host}."
            )
        return min(max_tokens, available_tokens)

    def _raise_if_truncated(self, reply: Any, system: str, user: str, token_limit: int) -> None:
        """Raise `ContextOverflowError` if the server cut the prompt, and record the smaller window."""
        if is_prompt_truncated(reply, system, user, token_limit, self._server_window):
            self.refresh_window(force=True)
            self._inferred_window = max(MIN_CONTEXT_TOKENS, get_reported_tokens(reply, "prompt_tokens"))
            self._inferred_window_expires_at = time.monotonic() + INFERRED_WINDOW_SECONDS
            raise ContextOverflowError(
                f"The LLM at {self._host} read only part of the prompt. Increase its context window."
            )

    def _build_request_body(
        self,
        options: RequestOptions,
        model: str,
        system: str,
        user: str,
        json_schema: dict[str, Any],
        max_tokens: int,
    ) -> bytes:
        messages = (
            [("system", system), ("user", user)]
            if options.supports_system_role
            else [("user", f"{system}\n\n{user}")]
        )
        body: dict[str, Any] = {
            "model": model,
            "messages": [{"role": role, "content": content} for role, content in messages],
            options.token_limit_field: max_tokens,
        }
        if options.supports_temperature:
            body["temperature"] = 0
        if options.json_mode:
            body["response_format"] = {"type": options.json_mode}
        if options.json_mode == "json_schema":
            body["response_format"]["json_schema"] = json_schema | {"strict": True}
        return json.dumps(body | self._settings.extra_body, default=str).encode()

    def _run_request[T](
        self, request: Coroutine[Any, Any, T], deadline: float, cancel: threading.Event | None
    ) -> T:
        """Run `request` as an asyncio task: a blocking read supports neither `cancel` nor `deadline`."""

        async def await_response() -> T:
            request_task = asyncio.create_task(request)
            while not request_task.done():
                # On exit, asyncio.run cancels the task, which closes its connection.
                if self._closed.is_set() or (cancel and cancel.is_set()):
                    request_task.cancel()
                    raise LlmCancelledError("The call to the LLM was cancelled.")
                if time.monotonic() > deadline:
                    message = f"The LLM at {self._host} did not answer in time. A slow one needs a higher"
                    raise LlmUnavailableError(f"{message} llm.timeout_seconds.", may_be_input_error=True)
                await asyncio.wait([request_task], timeout=CANCEL_POLL_SECONDS)
            return request_task.result()

        try:
            return asyncio.run(await_response())
        except InvalidInputError as error:
            raise LlmUnavailableError(str(error)) from None
        except compatibility.CONNECTION_DROPPED_ERRORS:
            raise LlmUnavailableError(
                f"The LLM at {self._host} dropped the connection.", may_be_input_error=True
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            message = f"Cannot reach the LLM at {self._host} ({type(error).__name__})."
            raise LlmUnavailableError(f"{message} Check that it is running, and llm.base_url.") from None

    async def _send_request(self, path: str, body: bytes | None) -> Any:
        async with create_async_client(self._base_url, self._settings.api_key) as client:
            headers = {BACKGROUND_HEADER: "1", "Content-Type": "application/json"}
            request = client.build_request("POST" if body else "GET", path, content=body, headers=headers)
            response = await compatibility.send_with_retry(client, request)
            data = await compatibility.read_limited_body(response)
        if data is None:
            raise InvalidResponseError(
                f"The LLM's reply was longer than {compatibility.MAX_RESPONSE_BYTES // 2**20} MB."
            )
        status, reply = response.status_code, compatibility.parse_json(data)
        if response.is_success and (error := compatibility.get_embedded_error(reply)):
            code = get_nested(error, "code")
            status = code if isinstance(code, int) and 400 <= code < 600 else 500
        elif response.is_success:
            if isinstance(reply, dict):
                return reply
            message = f"The answer from {self._host} is not that of an OpenAI-compatible server."
            raise LlmUnavailableError(
                f"{message} Check llm.base_url, which usually ends in /v1.", may_be_input_error=True
            )
        text = decode_error_text(data)
        raise _ErrorResponseError(classify_error(self._host, status, text, response.headers), text, reply)
