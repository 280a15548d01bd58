"""Routes for prompt assembly and the log of injected items."""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, BaseModel, Field

from memoryd.context.assembler import AssembledPrompt, PromptRequest
from memoryd.context.injections import LoggedPrompt
from memoryd.core import limits
from memoryd.core.input_checks import validate_label
from memoryd.core.limits import MAX_INJECTIONS_PER_SPACE
from memoryd.core.parsing import parse_now
from memoryd.memory import Memory
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.search_threads import run_in_search_pool
from memoryd.server.validation import RequestBody
from memoryd.services.spaces import Name, StaticParts

router = APIRouter(tags=["context"])


def _validate_chat_message(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("role"), str):
        raise ValueError("a message needs a role")
    if not isinstance(message.get("content"), str | list | None):
        raise ValueError("content must be a text or a list of parts")
    return message


class ContextBody(StaticParts, RequestBody):
    space: str | None = None
    messages: list[Annotated[dict[str, Any], AfterValidator(_validate_chat_message)]] = Field(
        description="OpenAI-style messages: the whole history, or only the new one."
    )
    budget_tokens: int | None = Field(
        None, ge=1, le=10_000_000, description="Left out: the setting. Null: inject without trimming."
    )
    chat: Name | None = None
    char_space: Name | None = Field(None, description="A further space that `char` reads in this request.")
    stored_chat: bool = True
    stored_static: bool = True
    regenerate: bool = True
    blocks_only: bool = False
    query: str | None = Field(None, max_length=limits.QUERY_CHARS)
    now: str | None = Field(
        None, description="The time of the turn, with its UTC offset. Default: the clock."
    )
    preview: bool = False
    route: str = Field("api", pattern=r"^[a-zA-Z0-9_-]{1,40}$")


class InjectionList(BaseModel):
    injections: list[LoggedPrompt]


def _build_response(body: ContextBody, memory: Memory, space: str) -> Response:
    validate_label("chat", body.chat)
    memory.ingestion.ingest_before_read()
    budget_tokens = body.budget_tokens
    if "budget_tokens" not in body.model_fields_set and not body.blocks_only:
        budget_tokens = memory.settings.context.budget_tokens
    if not body.preview:
        memory.ingestion.record_chat_activity()
    options = body.model_dump(
        include={"chat", "stored_chat", "stored_static", "regenerate", "blocks_only", "query", "char_space"}
    )
    options["now"] = parse_now(body.now, memory.settings.zone)
    route = None if body.preview else body.route
    request = PromptRequest(
        space, body.messages, budget_tokens, static=body.get_provided_parts(), route=route, **options
    )
    # ASCII-escaped JSON preserves any message, even one with a lone surrogate.
    response_json = json.dumps(vars(memory.context.assemble_prompt(request)), default=asdict)
    return Response(response_json, media_type="application/json")


@router.post("/v1/context", response_model=AssembledPrompt)
async def assemble_context(body: ContextBody, memory: MemoryDep, access: AccessDep) -> Response:
    """Fit a chat and the memories relevant to it into a token budget."""
    space = access.authorize_space(body.space)
    if body.char_space:
        body.char_space = access.authorize_space(body.char_space)
    return await run_in_search_pool(space, partial(_build_response, body, memory, space))


@router.get("/v1/injections")
def list_injections(
    memory: MemoryDep,
    access: AccessDep,
    space: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_INJECTIONS_PER_SPACE)] = 20,
) -> InjectionList:
    """What went into the last real prompts, newest first."""
    return InjectionList(injections=memory.context.list_recent_prompts(access.authorize_space(space), limit))
