"""Storage of the web UI's browser sessions, as an expiry time for each session hash."""

import time

from memoryd.store.database import Database
from memoryd.store.system import state


class BrowserSessionService:
    def __init__(self, db: Database) -> None:
        self._db = db

    def is_active(self, session_hash: str) -> bool:
        with self._db.read() as session:
            return time.time() < (state.PAGE_SESSIONS.get_value(session, session_hash) or 0)

    def save_session(self, session_hash: str, lifetime_seconds: float) -> None:
        """Create or renew the session `session_hash`, and delete expired sessions."""
        now = time.time()
        with self._db.transaction() as session:
            for stored_hash, expires_at in state.PAGE_SESSIONS.get_all(session).items():
                if expires_at < now:
                    state.PAGE_SESSIONS.set_value(session, stored_hash, None)
            state.PAGE_SESSIONS.set_value(session, session_hash, now + lifetime_seconds)

    def delete_session(self, session_hash: str) -> None:
        with self._db.transaction() as session:
            state.PAGE_SESSIONS.set_value(session, session_hash, None)
