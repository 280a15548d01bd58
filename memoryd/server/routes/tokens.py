"""Owner-only routes that manage scoped tokens."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from memoryd.core import limits
from memoryd.server.auth import AccessDep, MemoryDep
from memoryd.server.validation import RequestBody

router = APIRouter(tags=["tokens"])

Label = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARS)]


class TokenScope(RequestBody):
    name: Label
    spaces: list[Label] = Field([], max_length=1000)
    prefix: Label | None = None


class TokenView(TokenScope):
    created_at: datetime


class TokenList(BaseModel):
    tokens: list[TokenView]


class NewToken(TokenScope):
    token: str


@router.post("/v1/tokens")
def create_token(body: TokenScope, memory: MemoryDep, access: AccessDep) -> NewToken:
    """Make a token for the named spaces, and those under `prefix`. It is shown only this once."""
    access.require_owner()
    spaces = list(dict.fromkeys(body.spaces))
    secret = memory.tokens.create_token(body.name, spaces, body.prefix)
    return NewToken(name=body.name, spaces=spaces, prefix=body.prefix, token=secret)


@router.get("/v1/tokens")
def list_tokens(memory: MemoryDep, access: AccessDep) -> TokenList:
    access.require_owner()
    return TokenList(
        tokens=[
            TokenView(
                name=token.name,
                spaces=token.spaces,
                prefix=token.prefix,
                created_at=datetime.fromtimestamp(token.created_at, UTC),
            )
            for token in memory.tokens.list_tokens()
        ]
    )


@router.delete("/v1/tokens/{name:path}", status_code=204)
def revoke_token(name: str, memory: MemoryDep, access: AccessDep) -> None:
    """Revoke a token, with immediate effect."""
    access.require_owner()
    memory.tokens.revoke_token(name)
