"""Signed single-use codes for login links. A code does not reveal the token that signed it."""

import hashlib
import secrets
import threading
from collections.abc import Collection

from itsdangerous import BadSignature, TimestampSigner

LINK_LIFETIME_MINUTES = 10


def _create_signer(tokens: Collection[str]) -> TimestampSigner:
    return TimestampSigner(tokens, salt="login", key_derivation="hmac", digest_method=hashlib.sha256)


def create_login_link(url: str, token: str) -> str:
    return f"{url}/ui/login?code={_create_signer([token]).sign(secrets.token_hex(4)).decode()}"


class LoginCodeRegistry:
    """Tracks used codes in memory, which suffices because the signing token changes at each daemon start."""

    def __init__(self) -> None:
        self._used_nonces: set[bytes] = set()
        self._lock = threading.Lock()

    def redeem_code(self, code: str, tokens: Collection[str]) -> bool:
        """Mark `code` as used. Return whether it was signed by one of `tokens`, unused and unexpired."""
        try:
            nonce = _create_signer(tokens).unsign(code, max_age=LINK_LIFETIME_MINUTES * 60)
        except BadSignature:
            return False
        with self._lock:
            is_unused = nonce not in self._used_nonces
            self._used_nonces.add(nonce)
        return is_unused
