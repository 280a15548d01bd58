"""Authentication of tokens, and authorization of access to spaces."""

import asyncio
import string
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from memoryd.core.config import Settings
from memoryd.core.errors import ForbiddenError, InvalidInputError, UnavailableError
from memoryd.core.input_checks import validate_label
from memoryd.core.paths import HomePaths, write_private_file
from memoryd.core.signing import matches_secret
from memoryd.core.space_names import get_base_space, get_user_space
from memoryd.core.text import hash_text
from memoryd.core.types import DEFAULT_SPACE
from memoryd.memory import Memory
from memoryd.server.end_user import is_unfilled, read_header_user, read_option_header
from memoryd.services.tokens import generate_secret

_SEPARATORS = tuple(string.punctuation + " ")


def matches_prefix(space: str, prefix: str) -> bool:
    """A `prefix` that does not end in a separator matches whole path segments: `ann/x`, but not `anna`."""
    if prefix.endswith(_SEPARATORS):
        return space.startswith(prefix)
    return f"{space}/".startswith(f"{prefix}/")


@dataclass(frozen=True)
class AccessScope:
    is_owner: bool = False
    token_name: str = ""  # empty for the owner
    spaces: Sequence[str] = ()
    prefix: str | None = None
    user_id: str | None = None  # the end user that the request's headers name
    header_space: str | None = None  # the value of X-Memoryd-Space

    def can_access_space(self, space: str) -> bool:
        if self.user_id is not None and get_user_space(space, self.user_id) != space:
            return False
        return (
            self.is_owner
            or space in self.spaces
            or get_base_space(space) in self.spaces
            or bool(self.prefix and matches_prefix(space, self.prefix))
        )

    @property
    def only_space(self) -> str | None:
        return self.spaces[0] if len(self.spaces) == 1 and not self.prefix else None

    def authorize_space(self, name: str | None) -> str:
        """Return `name`, `header_space`, the token's only space or the default. Raise if out of scope."""
        space = name or self.header_space or self.only_space or DEFAULT_SPACE
        if self.user_id is not None:
            space = get_user_space(space, self.user_id)
        validate_label("space", space)
        if not self.can_access_space(space):
            raise ForbiddenError(f"This token does not reach the space {space!r}.")
        return space

    def list_accessible_spaces(self, memory: Memory, name: str | None) -> list[str] | None:
        """Return [`name`] if given, or else all spaces in scope. None means every space, for the owner."""
        if name or self.header_space or self.user_id is not None:
            return [self.authorize_space(name)]
        return (
            None
            if self.is_owner
            else [space for space in memory.spaces.list_space_names() if self.can_access_space(space)]
        )

    def require_owner(self) -> None:
        if not self.is_owner:
            raise ForbiddenError("Only the owner's token can do this.")


def get_owner_token(home: HomePaths, settings: Settings) -> str:
    """Return the configured token, or the one in the token file, which is created if missing."""
    if settings.token:
        return settings.token.get_secret_value()
    try:
        if not home.token_path.exists() or not home.token_path.read_text("utf-8").strip():
            write_private_file(home.token_path, generate_secret() + "\n")
        return home.token_path.read_text("utf-8").strip()
    except OSError as error:
        raise UnavailableError(
            f"Cannot use {home.token_path}: {error.strerror}. Check its directory."
        ) from None


def hash_configured_token(settings: Settings) -> str | None:
    """Lets a command check that it has the same setting `token` as the running daemon."""
    return hash_text(settings.token.get_secret_value()) if settings.token else None


class OwnerTokens(Collection[str]):
    """The owner's token, then `command_token`. A new token file takes effect without a restart."""

    def __init__(self, home: HomePaths, settings: Settings, command_token: str) -> None:
        self._path = None if settings.token else home.token_path
        self._owner_token, self._command_token = get_owner_token(home, settings), command_token

    def __iter__(self) -> Iterator[str]:
        if self._path:
            with suppress(OSError, UnicodeError):  # a missing or unreadable file leaves the last token valid
                self._owner_token = self._path.read_text("utf-8").strip() or self._owner_token
        return iter((self._owner_token, self._command_token))

    def __contains__(self, token: object) -> bool:
        return token in tuple(self)

    def __len__(self) -> int:
        return 2


async def authenticate_token(
    memory: Memory, owner_tokens: Collection[str], secret: str
) -> AccessScope | None:
    """Return the scope of the token `secret`, or None if it is invalid."""
    if not secret:
        return None
    if matches_secret(secret, *owner_tokens):
        return AccessScope(is_owner=True)

    def find_scoped_token() -> AccessScope | None:
        token = memory.tokens.find_token(secret)
        return AccessScope(token_name=token.name, spaces=token.spaces, prefix=token.prefix) if token else None

    # Avoid the routes' thread pool, which may be exhausted by requests waiting on a database lock.
    return await asyncio.to_thread(find_scoped_token)


async def _get_memory(request: Request) -> Memory:
    memory: Memory = request.app.state.memory
    return memory


class _BearerScheme(HTTPBearer):
    """Declares the bearer scheme in OpenAPI. The middleware has already validated the token."""

    async def __call__(self, request: Request) -> AccessScope:  # type: ignore[override]
        access: AccessScope = request.state.access
        return access


TokenAccessDep = Annotated[AccessScope, Depends(_BearerScheme(scheme_name="token"))]


async def _apply_scope_headers(request: Request, access: TokenAccessDep) -> AccessScope:
    user_id, space = read_header_user(request.headers), read_option_header(request.headers, "space")
    if any(value is not None and is_unfilled(value) for value in (user_id, space)):
        raise InvalidInputError(
            "The request's user or space header is blank, unreadable or an unfilled {{macro}}."
        )
    return replace(access, user_id=user_id, header_space=space)


MemoryDep = Annotated[Memory, Depends(_get_memory)]
AccessDep = Annotated[AccessScope, Depends(_apply_scope_headers)]
