"""Signing and constant-time comparison of secrets."""

import hmac


def sign_text(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(errors="replace"), "sha256").hexdigest()[:32]


def matches_secret(provided: str, *secrets: str) -> bool:
    """Return whether `provided` equals one of `secrets`. Each comparison takes constant time."""
    return any(hmac.compare_digest(provided.encode(errors="replace"), secret.encode()) for secret in secrets)
