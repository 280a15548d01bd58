"""The naming rules for the spaces of end users and frontend accounts."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from memoryd.core import limits
from memoryd.core.text import hash_text

# Users get a path level of their own, so that no user id spells the name of an unrelated space.
USERS_SEGMENT = "openwebui"
SILLYTAVERN_PREFIX = "sillytavern"
_MODEL_SEPARATOR = ":"  # never in a quoted user id


class Account(NamedTuple):
    frontend: str
    name: str
    identity: str  # the default identity of its spaces


def get_account_space(user_id: str, prefix: str = USERS_SEGMENT) -> str:
    """Return the space of `user_id` directly under `prefix`. An id that exceeds the name limit is hashed."""
    space = f"{prefix}/{quote(user_id, safe='@', errors='replace')}"
    return space if space == limits.truncate_name(space) else f"{prefix}/{hash_text(user_id)}"


def get_user_space(base_space: str, user_id: str) -> str:
    """Return the space of the end user `user_id` of `base_space`, which may already be that space."""
    if get_base_space(base_space) and get_account_space(user_id, base_space.rpartition("/")[0]) == base_space:
        return base_space
    prefix = base_space if base_space == USERS_SEGMENT else f"{base_space}/{USERS_SEGMENT}"
    return get_account_space(user_id, prefix)


def get_base_space(space: str) -> str | None:
    """Return the space whose end user has `space`, or None if `space` is not an end user's."""
    prefix = space.rpartition("/")[0]
    if prefix == USERS_SEGMENT:
        return USERS_SEGMENT
    base_space, _, segment = prefix.rpartition("/")
    return base_space if base_space and segment == USERS_SEGMENT else None


def get_model_space(account_space: str, model: str) -> str:
    """Return the space of `model` for the account with `account_space`. It has the same base space."""
    space = f"{account_space}{_MODEL_SEPARATOR}{quote(model, safe='@:', errors='replace')}"
    is_valid = space == limits.truncate_name(space)
    return space if is_valid else f"{account_space}{_MODEL_SEPARATOR}{hash_text(model)}"


def get_sillytavern_identity(prefix: str, handle: str) -> str:
    return limits.truncate_name(f"{prefix}/{handle}")


def parse_account(space: str, sillytavern_prefixes: Iterable[str]) -> Account | None:
    """Return the end user or SillyTavern account that `space` belongs to, if its name shows one."""
    if get_base_space(space):
        prefix, _, segment = space.rpartition("/")
        user_id = segment.partition(_MODEL_SEPARATOR)[0]
        return Account(USERS_SEGMENT, user_id, f"{prefix}/{user_id}")
    for prefix in sorted(sillytavern_prefixes, key=len, reverse=True):
        if space.startswith(f"{prefix}/"):
            handle = space.removeprefix(f"{prefix}/").partition("/")[0]
            return Account(prefix, handle, get_sillytavern_identity(prefix, handle))
    return None
