"""The OpenAI-compatible routes, with and without a space in the path."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import APIRouter, FastAPI, Request, Response

from memoryd.core.errors import InvalidInputError
from memoryd.llm.compatibility import get_nested, parse_json
from memoryd.memory import Memory
from memoryd.server.auth import AccessScope, MemoryDep, TokenAccessDep
from memoryd.server.proxy.addressing import extract_request_target
from memoryd.server.proxy.relay import CancellableResponse
from memoryd.server.proxy.service import ChatProxy, ChatRequest, encode_body
from memoryd.server.proxy.user_fields import UserFieldResolver

# The body is parsed without a model, so that every field is forwarded unchanged.
_MESSAGES = {"type": "array", "minItems": 1, "items": {"type": "object"}}
_SCHEMA = {"type": "object", "required": ["messages"], "properties": {"messages": _MESSAGES}}
_CHAT_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    if hasattr(app.state, "proxy"):
        await app.state.proxy.close()
        await asyncio.to_thread(app.state.user_resolver.close)
        del app.state.proxy


router = APIRouter(tags=["proxy"], lifespan=_manage_lifespan)


def _get_proxy(request: Request, memory: Memory) -> ChatProxy:
    if not hasattr(request.app.state, "proxy"):
        request.app.state.proxy = ChatProxy(memory)
        request.app.state.user_resolver = UserFieldResolver(memory)
    proxy: ChatProxy = request.app.state.proxy
    return proxy


async def _proxy_chat(space: str | None, request: Request, memory: Memory, access: AccessScope) -> Response:
    raw_body = await request.body()
    body = parse_json(raw_body)
    messages = get_nested(body, "messages")
    if not (
        messages
        and isinstance(messages, list)
        and all(isinstance(get_nested(m, "role"), str) for m in messages)
    ):
        raise InvalidInputError(
            'Send a JSON object whose "messages" is a list of messages, each with a "role".'
        )
    proxy, field_count = _get_proxy(request, memory), len(body)
    target = await extract_request_target(
        space, body, request.headers, access, request.app.state.user_resolver
    )
    chat_request = ChatRequest(
        request.headers, body, raw_body if len(body) == field_count else encode_body(body), target
    )
    return CancellableResponse(partial(proxy.handle_chat, chat_request))


@router.post("/v1/chat/completions", openapi_extra=_CHAT_BODY)
async def complete_chat(request: Request, memory: MemoryDep, access: TokenAccessDep) -> Response:
    """Chat with memory. The space comes from the field `space`, the header X-Memoryd-Space or the token."""
    return await _proxy_chat(None, request, memory, access)


@router.post("/spaces/{space:path}/v1/chat/completions", openapi_extra=_CHAT_BODY)
async def complete_chat_in_space(
    space: str, request: Request, memory: MemoryDep, access: TokenAccessDep
) -> Response:
    """Chat with the memory of this space."""
    return await _proxy_chat(space, request, memory, access)


@router.get("/v1/models")
async def list_models(request: Request, memory: MemoryDep, access: TokenAccessDep) -> Response:
    """The upstream's models."""
    return CancellableResponse(partial(_get_proxy(request, memory).relay_models, request.headers))


@router.get("/spaces/{space:path}/v1/models")
async def list_models_in_space(
    space: str, request: Request, memory: MemoryDep, access: TokenAccessDep
) -> Response:
    """The upstream's models."""
    if not access.can_access_space(f"{space}/"):  # a token for the accounts under this space is enough
        access.authorize_space(space)
    return await list_models(request, memory, access)
