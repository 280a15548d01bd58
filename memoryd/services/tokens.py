"""Creation, lookup and revocation of scoped tokens."""

from collections.abc import Sequence
from contextlib import suppress

from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.core.input_checks import validate_label
from memoryd.store.database import Database, Session
from memoryd.store.system import tokens
from memoryd.store.system.tokens import generate_secret
from memoryd.store.tables import Token

__all__ = ["TokenService", "generate_secret"]


class TokenService:
    def __init__(self, db: Database) -> None:
        self._db = db

    def create_token(self, name: str, spaces: Sequence[str], prefix: str | None) -> str:
        """Store a token for `spaces` and the spaces under `prefix`. Return its secret."""
        for label in (name, prefix, *spaces):
            validate_label("token's name, space or prefix", label)
        with self._db.transaction() as session:
            return tokens.create_token(session, name, spaces, prefix)

    def find_token(self, secret: str) -> Token | None:
        with self._db.read() as session:
            return tokens.find_token(session, secret)

    def list_tokens(self) -> Sequence[Token]:
        with self._db.read() as session:
            return tokens.list_tokens(session)

    def revoke_token(self, name: str) -> None:
        validate_label("token's name", name)
        with self._db.transaction() as session:
            tokens.revoke_token(session, name)

    def ensure_token(self, name: str, *, prefix: str, installed_token: str | None, replace: bool) -> str:
        """Return `installed_token` if it is valid for `prefix` and `replace` is False, else a new token."""
        with self._db.transaction() as session:
            stored_token = tokens.find_token(session, installed_token) if installed_token else None
            if installed_token and stored_token and stored_token.prefix == prefix:
                return _replace_token(session, stored_token.name, (), prefix) if replace else installed_token
            return _replace_token(session, name, (), prefix)

    def create_token_if_missing(
        self, name: str, *, spaces: Sequence[str] = (), prefix: str | None = None, replace: bool
    ) -> str | None:
        """Create the token `name`. Return None if it exists, and so may be in use, unless `replace`."""
        with self._db.transaction() as session:
            existing_token = next(
                (token for token in tokens.list_tokens(session) if token.name == name), None
            )
            if replace or not existing_token:
                return _replace_token(session, name, spaces, prefix)
            if (existing_token.spaces, existing_token.prefix) != (list(spaces), prefix):
                raise InvalidInputError(
                    f"The token {name!r} reaches other spaces. Replace it with --new-token."
                )
        return None


def _replace_token(session: Session, name: str, spaces: Sequence[str], prefix: str | None) -> str:
    validate_label("name", name)
    with suppress(NotFoundError):
        tokens.revoke_token(session, name)
    return tokens.create_token(session, name, spaces, prefix)
