"""Views that preview the prompt for a message and list recent prompts."""

from typing import Annotated

from fastapi import Form, Response

from memoryd.context.assembler import PromptRequest
from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.server.ui.page_context import FormCheckbox, FormText, PageContext, PageContextDep
from memoryd.server.ui.security import create_owner_router

router = create_owner_router()

_RECENT_PROMPT_COUNT = 10


def _render_prompt_page(page_context: PageContext, **values: object) -> Response:
    return page_context.render_page(
        "prompt",
        recent=page_context.memory.context.list_recent_prompts(page_context.space, _RECENT_PROMPT_COUNT),
        **values,
    )


@router.get("/prompt")
def show_recent_prompts(page_context: PageContextDep) -> Response:
    return _render_prompt_page(
        page_context,
        prompt=None,
        text="",
        budget=page_context.memory.settings.context.budget_tokens,
        go_on=False,
    )


@router.post("/prompt")
def preview_prompt(
    page_context: PageContextDep,
    budget: Annotated[int, Form(ge=1, le=10_000_000)],
    text: FormText = "",
    go_on: FormCheckbox = False,
) -> Response:
    if not text.strip():
        raise InvalidInputError("Type a message to try.")
    if len(text) > limits.QUERY_CHARS:
        raise TooLargeError(f"The message is over the limit of {limits.QUERY_CHARS:,} characters.")
    request = PromptRequest(
        page_context.space, [{"role": "user", "content": text}], budget, stored_chat=go_on
    )
    return _render_prompt_page(
        page_context,
        prompt=page_context.memory.context.assemble_prompt(request),
        text=text,
        budget=budget,
        go_on=go_on,
    )
