"""Per space: the end-user fields that the proxy ignores, and the detection of single-use user ids."""

import shlex
import time
from collections.abc import Sequence

from sqlmodel import Session

from memoryd.core.text import hash_text
from memoryd.core.types import EndUserField
from memoryd.store.database import Database
from memoryd.store.system import state
from memoryd.store.tables import Space

SINGLE_USE_THRESHOLD = 5
PROBLEM_TTL_SECONDS = 7 * 86_400


def has_space(session: Session, space: str) -> bool:
    return session.get(Space, space) is not None


def get_ignored_fields(session: Session, space: str) -> list[EndUserField]:
    return state.IGNORED_USER_FIELDS.get_value(session, space) or []


def set_ignored_fields(session: Session, space: str, fields: Sequence[EndUserField]) -> None:
    state.IGNORED_USER_FIELDS.set_value(session, space, sorted(set(fields)) or None)


def track_user(db: Database, space: str, field: str, user_id: str, is_new: bool) -> None:
    """Keep hashes of the latest new ids in `field`. A second request by any of them resets the list."""
    key, user_hash = f"{field}:{space}", hash_text(user_id)
    with db.read() as session:
        value = state.NEW_USERS.get_value(session, key)
    hashes = value["hashes"] if value else []
    if user_hash in hashes:
        value = None
    elif is_new:
        value = {"hashes": [*hashes, user_hash][-SINGLE_USE_THRESHOLD:], "updated_at": time.time()}
    else:
        return
    with db.transaction() as session:
        state.NEW_USERS.set_value(session, key, value)


def find_single_use_problems(session: Session) -> dict[str, str]:
    """A status problem for each space and field whose latest new ids were each sent only once."""
    problems = {}
    for key, value in state.NEW_USERS.get_all(session).items():
        field, _, space = key.partition(":")
        ignored_fields = get_ignored_fields(session, space)
        is_recent = time.time() - value["updated_at"] < PROBLEM_TTL_SECONDS
        if len(value["hashes"]) >= SINGLE_USE_THRESHOLD and is_recent and field not in ignored_fields:
            options = " ".join(f"--ignore-field {name}" for name in (*ignored_fields, field))
            problems[f"proxy_{field}:{space}"] = (
                f"The last {SINGLE_USE_THRESHOLD} new values of the field `{field}` in the space {space!r} "
                "were each sent once, and each got an empty memory of its own. If they are one person, run "
                f"`memoryd space set --space {shlex.quote(space)} {options}`."
            )
    return problems
