"""Handling of a proxied chat request. If memory fails, the request is forwarded without it."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import structlog
from starlette.datastructures import Headers
from starlette.types import Send

from memoryd.context.assembler import AssembledPrompt, PromptRequest, contains_memory_block
from memoryd.context.tokens import count_value_tokens
from memoryd.context.window import ChatMessage, add_message_text, find_last_user_index, split_system_messages
from memoryd.core.errors import TooLargeError
from memoryd.core.types import Role
from memoryd.llm.compatibility import BACKGROUND_HEADER
from memoryd.memory import Memory
from memoryd.server.proxy.addressing import RequestTarget
from memoryd.server.proxy.frontend_text import extract_user_text
from memoryd.server.proxy.relay import relay_response
from memoryd.server.proxy.reply import ReplyParser
from memoryd.server.proxy.transcript import RequestType, build_exchange, classify_request
from memoryd.server.proxy.upstream import UpstreamClient, UpstreamResponse
from memoryd.server.proxy.write_queue import ProxyWriteQueue, describe_error
from memoryd.server.search_threads import run_in_search_pool
from memoryd.sources.proxy.recorder import RECORDER

log = structlog.get_logger()

HEARTBEAT_SECONDS = 1
DEFAULT_REPLY_TOKENS = 512

NO_BUDGET_MESSAGE = (
    "A chat went on without memory, because its system prompt, newest message and max_tokens filled the "
    "model's window. Shorten them or raise the window."
)
OVERFLOW_MESSAGE = (
    "The upstream refused a prompt with memory as too long, so it went on without. "
    "Set proxy.context_tokens to the model's window."
)
RECALL_TIMEOUT_MESSAGE = (
    "Recall took longer than proxy.recall_timeout_seconds, so a chat went on without memory."
)


@dataclass(frozen=True)
class ChatRequest:
    headers: Headers
    body: dict[str, Any]  # without memoryd's own fields
    raw_body: bytes  # `body` encoded, for forwarding without memory
    target: RequestTarget

    @property
    def messages(self) -> list[ChatMessage]:
        return list(self.body["messages"])

    @property
    def has_system_prompt(self) -> bool:
        return bool(split_system_messages(self.messages)[0])

    def encode_with_messages(self, messages: list[ChatMessage]) -> bytes:
        return encode_body(self.body | {"messages": messages})


def encode_body(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def _count_reserved_tokens(body: dict[str, Any], context_tokens: int) -> int:
    """Return the tokens to reserve for the reply and tool definitions.

    A limit of `context_tokens` or more, which some clients send, is replaced by a default.
    """
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    reply_tokens = (
        max_tokens
        if isinstance(max_tokens, int) and 0 < max_tokens < context_tokens
        else min(DEFAULT_REPLY_TOKENS, context_tokens // 4)
    )
    return reply_tokens + sum(
        count_value_tokens(body[field]) for field in ("tools", "functions") if body.get(field)
    )


def _merge_system_into_user(prompt: AssembledPrompt) -> list[ChatMessage]:
    """Merge the added system message into the last user message, for templates with no system role."""
    system_messages, chat_messages = split_system_messages(prompt.messages)
    if (user_index := find_last_user_index(chat_messages)) is not None:
        chat_messages[user_index] = add_message_text(
            chat_messages[user_index], system_messages[0]["content"], prepend=True
        )
    return chat_messages


class ChatProxy:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.upstream = UpstreamClient(memory.settings)
        self._write_queue = ProxyWriteQueue(memory)

    def drain_writes(self) -> None:
        self._write_queue.drain_writes()

    async def close(self) -> None:
        await asyncio.to_thread(self._write_queue.close)
        await self.upstream.close()

    async def relay_models(self, headers: Headers, send: Send) -> None:
        self.upstream.check_for_loop(headers)
        await relay_response(await self.upstream.send_request("models", headers), send)

    async def handle_chat(self, request: ChatRequest, send: Send) -> None:
        self.upstream.check_for_loop(request.headers)
        if BACKGROUND_HEADER in request.headers:
            # memoryd's own background call. Counting it as live chat would make memoryd cancel it.
            await relay_response(await self._send_upstream(request, request.raw_body), send)
            return
        self._memory.ingestion.record_chat_activity()
        heartbeat = asyncio.create_task(self._defer_background_jobs())
        try:
            await self._handle_live_chat(request, send)
        finally:
            heartbeat.cancel()
            self._memory.ingestion.record_chat_activity()
            self._write_queue.flush()
            self.upstream.refresh_windows()

    async def _defer_background_jobs(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._memory.ingestion.record_chat_activity()

    async def _send_upstream(self, request: ChatRequest, raw_body: bytes) -> UpstreamResponse:
        return await self.upstream.send_request("chat/completions", request.headers, raw_body)

    async def _handle_live_chat(self, request: ChatRequest, send: Send) -> None:
        space = request.target.space
        request_type = classify_request(request.body, request.messages, request.target.task)
        if request_type is not RequestType.FRONTEND_TASK:
            self._write_queue.report_problem("space", request.target.error_message)
        if request_type is RequestType.FRONTEND_TASK or space is None:
            self._write_queue.increment_counter(
                "frontend_tasks" if request_type is RequestType.FRONTEND_TASK else "without_space"
            )
            await relay_response(await self._send_upstream(request, request.raw_body), send)
            return
        upstream_response = await self._send_with_memory(request, space)
        if (
            request_type is RequestType.UNRECORDED
            or request.target.is_temporary
            or not upstream_response.response.is_success
        ):
            await relay_response(upstream_response, send)
        else:
            await self._relay_and_record(request, space, request_type, upstream_response, send)

    async def _send_with_memory(self, request: ChatRequest, space: str) -> UpstreamResponse:
        # Ignore assistant messages: an echoed memory block must not disable injection for the rest of the
        # chat.
        client_messages = [message for message in request.messages if message["role"] != Role.ASSISTANT]
        prompt = (
            None
            if contains_memory_block(client_messages)
            else await self._try_assemble_prompt(request, space)
        )
        if prompt and prompt.injected:
            upstream_response = await self._send_prompt(request, prompt)
            self._write_queue.report_problem(
                "window", OVERFLOW_MESSAGE if upstream_response.is_context_overflow else None
            )
            self._write_queue.increment_counter(
                "too_long_with_memory" if upstream_response.is_context_overflow else "injected"
            )
            if not upstream_response.is_context_overflow:
                return upstream_response
            await upstream_response.response.aclose()
        return await self._send_upstream(request, request.raw_body)

    async def _send_prompt(self, request: ChatRequest, prompt: AssembledPrompt) -> UpstreamResponse:
        upstream_response = await self._send_upstream(request, request.encode_with_messages(prompt.messages))
        if (
            upstream_response.rejects_system_role
            and split_system_messages(prompt.messages)[0]
            and not request.has_system_prompt
        ):
            await upstream_response.response.aclose()
            return await self._send_upstream(
                request, request.encode_with_messages(_merge_system_into_user(prompt))
            )
        return upstream_response

    async def _try_assemble_prompt(self, request: ChatRequest, space: str) -> AssembledPrompt | None:
        context_tokens = await self.upstream.get_context_window(request.body.get("model"))
        await self._write_queue.wait_for_writes(space)

        def assemble_prompt() -> AssembledPrompt:
            reserved_tokens = _count_reserved_tokens(request.body, context_tokens) if context_tokens else 0
            prompt_request = PromptRequest(
                space,
                request.messages,
                context_tokens,
                reserved_tokens,
                stored_static=False,
                route=RECORDER,
                extract_user_text=extract_user_text,
            )
            return self._memory.context.assemble_prompt(prompt_request)

        try:
            async with asyncio.timeout(self._memory.settings.proxy.recall_timeout_seconds):
                prompt = await run_in_search_pool(space, assemble_prompt)
        except TooLargeError:
            outcome, error_message = "no_room", NO_BUDGET_MESSAGE
        except TimeoutError:
            outcome, error_message = "recall_slow", RECALL_TIMEOUT_MESSAGE
        except Exception as error:
            outcome = "recall_failed"
            error_message = f"A chat went on without memory: {describe_error(error)}"
        else:
            self._write_queue.report_problem("recall", None)
            return prompt
        log.warning("proxy_went_on_without_memory", outcome=outcome, problem=error_message)
        self._write_queue.increment_counter(outcome)
        self._write_queue.report_problem("recall", error_message)
        return None

    async def _relay_and_record(
        self,
        request: ChatRequest,
        space: str,
        request_type: RequestType,
        upstream_response: UpstreamResponse,
        send: Send,
    ) -> None:
        parser, is_recorded = ReplyParser(upstream_response.is_stream), False

        def record_once() -> None:
            nonlocal is_recorded
            if not is_recorded:
                is_recorded, reply = True, parser.get_text()
                if not parser.has_error:
                    self._write_queue.enqueue_exchange(
                        space, request.target.chat, build_exchange(request.messages, request_type, reply)
                    )

        async def handle_chunk(chunk: bytes) -> None:
            had_text = parser.has_text
            parser.feed_chunk(chunk)
            # Clients disconnect at the [DONE] event and may query this exchange at once, so record it first.
            if parser.has_ended and had_text and not is_recorded:
                record_once()
                await self._write_queue.wait_for_writes(space)

        try:
            await relay_response(upstream_response, send, handle_chunk)
        finally:
            record_once()
