"""Scoped tokens. Only a hash is stored."""

import hashlib
import secrets
import time
from collections.abc import Sequence

from sqlmodel import Session, select

from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.store.tables import Token


def generate_secret() -> str:
    return "md_" + secrets.token_urlsafe(32)


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_token(session: Session, name: str, spaces: Sequence[str] = (), prefix: str | None = None) -> str:
    """Store a token limited to `spaces` and to space names that start with `prefix`. Return its secret."""
    if not spaces and not prefix:
        raise InvalidInputError("A token needs at least one space or a prefix.")
    if session.get(Token, name):
        raise InvalidInputError(f"A token named {name!r} exists. Revoke it or choose another name.")
    secret = generate_secret()
    token = Token(
        name=name,
        digest=_hash_secret(secret),
        spaces=list(spaces),
        prefix=prefix or None,
        created_at=time.time(),
    )
    session.add(token)
    return secret


def find_token(session: Session, secret: str) -> Token | None:
    return session.exec(select(Token).where(Token.digest == _hash_secret(secret))).first()


def list_tokens(session: Session) -> Sequence[Token]:
    return session.exec(select(Token).order_by(Token.name)).all()


def revoke_token(session: Session, name: str) -> None:
    if not (token := session.get(Token, name)):
        raise NotFoundError(f"There is no token named {name!r}.")
    session.delete(token)
    session.flush()
