"""Per-space settings: the static prompt, the frame, the recorder, instructions and what the space shares."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from memoryd.core import limits
from memoryd.core.errors import ForbiddenError, InvalidInputError
from memoryd.core.input_checks import validate_label
from memoryd.core.space_names import get_sillytavern_identity
from memoryd.core.text import sanitize_text
from memoryd.core.types import EndUserField
from memoryd.store import end_users
from memoryd.store.database import Database, Session, SpaceTransaction
from memoryd.store.memos import sharing, visibility
from memoryd.store.messages import messages, turns
from memoryd.store.system import spaces
from memoryd.store.tables import Space

_MAX_READ_SPACES = 50
_DEFAULT_IDENTITY = "me"

Text = Annotated[str, Field(max_length=limits.MESSAGE_CHARS)]
Name = Annotated[str, Field(max_length=limits.NAME_CHARS)]


class StaticParts(BaseModel):
    """The static parts of a prompt. None keeps the stored value, and an empty string clears it."""

    system: Text | None = None
    scenario: Text | None = None
    card: Text | None = None
    persona: Text | None = None
    char: Name | None = None
    user: Name | None = None

    def get_provided_parts(self) -> dict[str, str]:
        parts = {name: getattr(self, name) for name in StaticParts.model_fields}
        return {name: sanitize_text(text) for name, text in parts.items() if text is not None}


class SpaceChange(StaticParts):
    frame: Literal["auto", "real", "story"] | None = None
    recorder: Literal["proxy", "sillytavern", "openwebui", "table", "any"] | None = None
    reads: list[Name] | None = Field(default=None, max_length=_MAX_READ_SPACES)
    identity: Name | None = Field(
        default=None,
        description="Spaces with one identity share the user's real facts. An empty string clears it.",
    )
    instructions: str | None = Field(
        default=None,
        max_length=limits.INSTRUCTIONS_CHARS,
        description="What the LLM should remember or omit. An empty string restores the default.",
    )
    ignore_fields: list[EndUserField] | None = Field(
        default=None, description="End-user fields that the proxy ignores in this space."
    )


class SpaceView(BaseModel):
    name: str
    frame: str
    recorder: str | None  # the only integration that stores messages in the space
    reads: list[str]
    identity: str | None
    instructions: str | None
    ignore_fields: list[EndUserField]
    prompt: dict[str, str]
    messages: int
    chats: dict[str, int]


class SpaceService:
    def __init__(self, db: Database) -> None:
        self._db = db

    def list_space_names(self) -> list[str]:
        with self._db.read() as session:
            return [space.name for space in spaces.list_spaces(session)]

    def get_parent_space(self, name: str) -> str | None:
        """Return the space that the space `name` was forked from, if any."""
        with self._db.read() as session:
            return spaces.get_space(session, name).parent

    def has_space(self, name: str) -> bool:
        with self._db.read() as session:
            return end_users.has_space(session, name)

    def get_ignored_fields(self, name: str) -> list[EndUserField]:
        with self._db.read() as session:
            return end_users.get_ignored_fields(session, name)

    def track_end_user(self, name: str, field: str, user_id: str, is_new: bool) -> None:
        """Record that `field` of a request to the space `name` held `user_id`, to detect single-use ids."""
        end_users.track_user(self._db, name, field, user_id, is_new)

    def list_spaces(self, can_access_space: Callable[[str], bool]) -> list[SpaceView]:
        with self._db.read() as session:
            return [
                _build_space_view(session, space)
                for space in spaces.list_spaces(session)
                if can_access_space(space.name)
            ]

    def get_space(self, name: str) -> SpaceView:
        with self._db.read() as session:
            return _build_space_view(session, spaces.get_space(session, name))

    def list_member_names(self, name: str) -> list[str]:
        """Return `name` and the other spaces that have its identity."""
        with self._db.read() as session:
            return visibility.list_member_names(session, name)

    def get_default_identity(self, name: str) -> str:
        """Return the identity that the space `name` joins when sharing is enabled without naming one."""
        with self._db.read() as session:
            return next((a.identity for a in sharing.find_accounts(session, [name])), _DEFAULT_IDENTITY)

    def update_space(
        self, name: str, change: SpaceChange, can_access_space: Callable[[str], bool] = lambda _: True
    ) -> SpaceView:
        """Apply `change` to the space `name`. A new frame affects only future extractions."""
        validate_label("space", name)
        with self._db.write(name) as tx:
            prompt = spaces.get_space(tx.session, name).prompt | change.get_provided_parts()
            tx.update_space(prompt={part: text for part, text in prompt.items() if text})
            if change.frame:
                tx.update_space(frame=change.frame)
            if change.recorder:
                tx.update_space(recorder=None if change.recorder == "any" else change.recorder)
            if change.ignore_fields is not None:
                end_users.set_ignored_fields(tx.session, name, change.ignore_fields)
            if change.reads is not None:
                read_spaces = [other for other in dict.fromkeys(change.reads) if other != name]
                if unknown_spaces := set(read_spaces) - {
                    space.name for space in spaces.list_spaces(tx.session)
                }:
                    raise InvalidInputError(
                        f"There is no space {min(unknown_spaces)!r} to read. See `memoryd space list`."
                    )
                tx.update_space(reads=read_spaces)
            if change.instructions is not None:
                tx.update_space(instructions=sanitize_text(change.instructions).strip() or None)
            if change.identity is not None:
                _change_identity(tx, change.identity.strip() or None, can_access_space)
            return _build_space_view(tx.session, spaces.get_space(tx.session, name))

    def set_character_sharing(self, prefix: str, shared: bool) -> None:
        """Add each SillyTavern character under `prefix` to its account's identity, or remove it from that."""
        for name in self.list_space_names():
            handle, _, character = name.removeprefix(f"{prefix}/").partition("/")
            if name.startswith(f"{prefix}/") and character and "/" not in character:
                identity = get_sillytavern_identity(prefix, handle)
                with self._db.write(name) as tx:
                    if tx.identity in (None, identity):
                        _change_identity(tx, identity if shared else None, lambda _: True)

    def get_identity(self, name: str) -> str | None:
        with self._db.read() as session:
            return spaces.get_space(session, name).identity

    def move_chat(self, name: str, chat: str, target_space: str) -> int:
        """Move `chat` from the space `name` to `target_space`. Return the number of messages moved."""
        validate_label("chat", chat)
        with self._db.write(name) as tx:
            return messages.move_chat(tx, chat, target_space)


def _authorize_identity(session: Session, identity: str, can_access_space: Callable[[str], bool]) -> None:
    """Raise `ForbiddenError` unless the caller can already read the facts of `identity`, or may create it."""
    if members := sharing.list_identity_spaces(session, identity):
        is_allowed = any(map(can_access_space, members))
    else:
        # A name with a slash is reserved for the account of that name, whose spaces join it automatically.
        is_allowed = "/" not in identity or can_access_space(identity)
    if not is_allowed:
        raise ForbiddenError(f"This token does not reach the identity {identity!r}.")


def _change_identity(
    tx: SpaceTransaction, identity: str | None, can_access_space: Callable[[str], bool]
) -> None:
    """Set the identity of `tx.space`, and of those of its branches that had the same one."""
    if identity == tx.identity:
        return
    if identity:
        validate_label("identity", identity)
        _authorize_identity(tx.session, identity, can_access_space)
    sharing.set_identity(tx, identity)
    for branch in spaces.list_branch_names(tx.session, tx.space):
        if can_access_space(branch) and (branch_tx := tx.lock_space(branch)).identity == tx.identity:
            _change_identity(branch_tx, identity, can_access_space)


def _build_space_view(session: Session, space: Space) -> SpaceView:
    message_counts = turns.count_messages_by_chat(session, space.name)
    return SpaceView(
        name=space.name,
        frame=space.frame,
        recorder=space.recorder,
        reads=space.reads,
        identity=space.identity,
        instructions=space.instructions,
        ignore_fields=end_users.get_ignored_fields(session, space.name),
        prompt=space.prompt,
        messages=sum(message_counts.values()),
        chats=message_counts,
    )
