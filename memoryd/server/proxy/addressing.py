"""Resolution of the space, chat and task of a proxied request."""

from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers

from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.input_checks import validate_label
from memoryd.core.space_names import get_user_space
from memoryd.server.auth import AccessScope
from memoryd.server.end_user import EndUser, is_unfilled, read_header_user, read_option_header
from memoryd.server.proxy.user_fields import UserFieldResolver
from memoryd.sources.openwebui import chats

NO_SPACE_MESSAGE = (
    "A chat request named no space, so it went on without memory and was not recorded. "
    "Use the base URL /spaces/NAME/v1, the header X-Memoryd-Space, or a token for one space."
)
UNEXPANDED_MACRO_MESSAGE = (
    "A chat request's space or user was blank or an unfilled {{macro}}, so it went on without memory and "
    "was not recorded. Check the frontend's extra headers or body fields."
)


@dataclass(frozen=True)
class RequestTarget:
    space: str | None
    error_message: str | None = None  # set if `space` is None
    chat: str | None = None
    task: str = ""
    is_temporary: bool = False


def _pop_option(name: str, body: dict[str, Any], headers: Headers) -> str | None:
    """Remove the memoryd option `name` from `body` and return it, falling back to its header."""
    value = body.pop(f"memoryd_{name}", None)
    if name == "space":  # also under the name that the other routes use
        unprefixed_value = body.pop("space", None)
        value = unprefixed_value if value is None else value
    if value is None:
        return read_option_header(headers, name)
    if not isinstance(value, str | int):
        raise InvalidInputError(f"The field memoryd_{name} must be text.")
    return str(value)


async def extract_request_target(
    path_space: str | None,
    body: dict[str, Any],
    headers: Headers,
    access: AccessScope,
    resolver: UserFieldResolver,
) -> RequestTarget:
    """Read memoryd's fields and remove them from `body`. Raise if the space is outside `access`."""
    requested_space, user_id, chat, task = (
        _pop_option(name, body, headers) for name in ("space", "user", "chat", "task")
    )
    space = next(
        (name for name in (path_space, requested_space, access.only_space) if name is not None), None
    )
    if space is None:
        return RequestTarget(None, NO_SPACE_MESSAGE)
    user_id = read_header_user(headers) if user_id is None else user_id
    validate_label("space", space)
    try:
        user, is_new = (
            await resolver.resolve_user(space, body) if user_id is None else (EndUser(user_id), False)
        )
    except UnavailableError as error:
        return RequestTarget(None, f"A chat went on without memory and was not recorded: {error}")
    if is_unfilled(space) or (user and is_unfilled(user.id)):
        return RequestTarget(None, UNEXPANDED_MACRO_MESSAGE)
    target_space = get_user_space(space, user.id) if user else space
    if not access.can_access_space(target_space):
        access.authorize_space(space)
    chat_names = [
        name for name in (chat, headers.get("x-openwebui-chat-id")) if name and not is_unfilled(name)
    ]
    chat = next(iter(chat_names), None)
    validate_label("space", target_space)
    validate_label("chat", chat)
    if user:
        resolver.track_user(space, user, is_new)
    return RequestTarget(
        target_space,
        chat=chat,
        task="" if task is None or is_unfilled(task) else task.strip().lower(),
        is_temporary=any(map(chats.is_temporary, chat_names)),
    )
