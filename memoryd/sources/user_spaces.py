"""Assignment of imported chats, rows and facts to the spaces of their users."""

from collections import defaultdict

from memoryd.core.errors import InvalidInputError
from memoryd.core.space_names import get_user_space
from memoryd.core.types import DEFAULT_SPACE, Role
from memoryd.sources.chat import ParsedChat, quote_value


class RowOwners:
    """Which user each row of one chat belongs to. Replies often have no user id, or the bot's own."""

    def __init__(self, chat: ParsedChat) -> None:
        self.space, self._chat_name, self._is_named = chat.space, chat.name, chat.has_explicit_name
        self._author_ids: set[str | None] = set()  # of the rows with the role `user`
        self._reply_ids: set[str | None] = set()

    def add_row(self, row: ParsedChat) -> None:
        role = row.messages[0].role
        if role == Role.USER:
            self._author_ids.add(row.user_id)
        elif role not in (Role.SYSTEM, Role.TOOL):
            self._reply_ids.add(row.user_id)

    def get_user_ids(self) -> set[str | None]:
        """Raise `InvalidInputError` if a reply could belong to more than one user."""
        # Among labelled replies, one without a user id answers an author without one.
        has_anonymous_user = None in self._author_ids and len(self._reply_ids) > 1
        has_unattributed_reply = (None in self._reply_ids and not has_anonymous_user) or self._has_bot_id()
        if len(self._author_ids) > 1 and has_unattributed_reply:
            raise InvalidInputError(
                f"The chat {quote_value(self._chat_name)} has several users, and replies without a user id. "
                "Give each reply the id of the user it answers, or give each user a separate chat."
            )
        return self._author_ids | set(map(self._get_reply_owner, self._reply_ids))

    def get_owner(self, row: ParsedChat) -> str | None:
        return row.user_id if row.messages[0].role == Role.USER else self._get_reply_owner(row.user_id)

    def _has_bot_id(self) -> bool:
        """Return whether all replies have one id that is not an author's, which is then the bot's own."""
        return len(self._reply_ids) == 1 and self._reply_ids.isdisjoint({None, *self._author_ids})

    def _get_reply_owner(self, user_id: str | None) -> str | None:
        has_one_author = len(self._author_ids) == 1 and None not in self._author_ids
        is_for_author = has_one_author and (self._is_named or not user_id or self._has_bot_id())
        return next(iter(self._author_ids)) if is_for_author else user_id


class UserSpaces:
    """Chooses the space of each imported chat or fact. `override` is the value of `--space`."""

    def __init__(self, override: str | None) -> None:
        self._override = override
        self._user_ids: dict[str | None, set[str | None]] = defaultdict(set)

    def add_user(self, space: str | None, user_id: str | None) -> None:
        self._user_ids[self._override or space].add(user_id)

    def get_space(self, space: str | None, user_id: str | None) -> str:
        """A space named explicitly is used as it is, unless several users would share it."""
        space = self._override or space
        if user_id is None or (space and len(self._user_ids[space]) == 1):
            return space or DEFAULT_SPACE
        return get_user_space(space or DEFAULT_SPACE, user_id)
