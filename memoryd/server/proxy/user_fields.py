"""Applies a space's `ignore_fields` to a chat request, and tracks the user ids that remain."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from memoryd.core.errors import UnavailableError
from memoryd.core.space_names import get_user_space
from memoryd.memory import Memory
from memoryd.server.end_user import EndUser, read_body_user


class UserFieldResolver:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="proxy-users")

    async def resolve_user(self, space: str, body: dict[str, Any]) -> tuple[EndUser | None, bool]:
        """The end user in `body`, and whether their space is new. Raises Unavailable on a failed read."""
        if read_body_user(body) is None:
            return None, False
        try:
            async with asyncio.timeout(self._memory.settings.proxy.recall_timeout_seconds):
                return await asyncio.to_thread(self._read_user, space, body)
        except TimeoutError:
            raise UnavailableError("The database read exceeded proxy.recall_timeout_seconds.") from None

    def _read_user(self, space: str, body: dict[str, Any]) -> tuple[EndUser | None, bool]:
        user = read_body_user(body, self._memory.spaces.get_ignored_fields(space))
        return user, user is not None and not self._memory.spaces.has_space(get_user_space(space, user.id))

    def track_user(self, space: str, user: EndUser, is_new: bool) -> None:
        """Writes in the background, so that no reply waits for the database lock."""
        if user.field:
            self._writer.submit(self._memory.spaces.track_end_user, space, user.field, user.id, is_new)

    def close(self) -> None:
        self._writer.shutdown()
