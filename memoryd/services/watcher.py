"""Polling of the configured sources, one thread each, so that a blocked source does not delay the others."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from typing import Any

import structlog

from memoryd.core.config import Settings, SourceSettings
from memoryd.core.errors import MemorydError, UnavailableError
from memoryd.sources.changes import SyncResult
from memoryd.sources.openwebui import chats
from memoryd.sources.sillytavern.data_directory import SillyTavernSource
from memoryd.sources.table.follower import TableSource
from memoryd.sources.tracking import PruneHandler
from memoryd.store.database import Database
from memoryd.store.messages import messages
from memoryd.store.system import state

log = structlog.get_logger()

_TOPIC_PREFIX = "source "
# After two consecutive slow polls, back off so that polling takes at most a tenth of the time.
_BACKOFF_FACTOR, _MAX_BACKOFF_SECONDS = 9, 300
_SETTINGS_POLL_SECONDS, _JOIN_TIMEOUT_SECONDS = 1, 2


type WatchedSource = SillyTavernSource | TableSource


class SourceWatcher:
    def __init__(
        self, db: Database, name: str, settings: SourceSettings, open_source: Callable[[], WatchedSource]
    ) -> None:
        self._db, self._name, self._settings, self._open_source = db, name, settings, open_source
        self._source: WatchedSource | None = None
        self._has_error = False

    def poll_source(self, stop_event: threading.Event) -> None:
        """Sync the source once. Errors are reported in `memoryd status`, and the next poll retries."""
        try:
            self._source = self._source or self._open_source()
            error_message = self._source.poll_changes(stop_event)
        except (MemorydError, OSError) as error:
            error_message = str(error)
        except Exception as error:
            # The exception text may contain message content, so only its type is reported.
            error_message = f"An unexpected {type(error).__name__} stopped the last read."
        if bool(error_message) != self._has_error:
            self._has_error = bool(error_message)
            (log.warning if error_message else log.info)(
                "source.problem" if error_message else "source.recovered", source=self._name
            )
        state.set_problem(self._db, _TOPIC_PREFIX + self._name, error_message)

    def run(self, stop_event: threading.Event) -> None:
        cpu_seconds = 0.0
        while not stop_event.is_set():
            start_time = time.thread_time()
            self.poll_source(stop_event)
            previous_cpu_seconds, cpu_seconds = cpu_seconds, time.thread_time() - start_time
            backoff_seconds = min(
                min(cpu_seconds, previous_cpu_seconds) * _BACKOFF_FACTOR, _MAX_BACKOFF_SECONDS
            )
            stop_event.wait(max(self._settings.poll_seconds, backoff_seconds))


class SourceService:
    def __init__(
        self, db: Database, settings: Settings, erase_turns: Callable[[str, list[int]], object]
    ) -> None:
        self._db, self._settings, self._erase_turns = db, settings, erase_turns

    def _create_prune_handler(self, settings: SourceSettings) -> PruneHandler:
        """Return a handler that applies `settings.on_delete` to turns pruned or deleted by a source."""

        def handle_pruned_turns(space: str, turn_ids: list[int]) -> None:
            if settings.on_delete == "forget" and turn_ids:
                self._erase_turns(space, turn_ids)
            elif settings.on_delete == "withdraw":
                for chunk in batched(turn_ids, 250):
                    with self._db.write(space) as tx:
                        messages.retract_messages(tx, chunk)

        return handle_pruned_turns

    def open_sillytavern_source(self, settings: SourceSettings) -> SillyTavernSource:
        return SillyTavernSource(
            self._db, settings, self._settings.zone, self._create_prune_handler(settings)
        )

    def record_openwebui_chat(
        self,
        space: str,
        chat_id: str,
        nodes: list[dict[str, Any]],
        is_partial: bool,
        model_space: str | None = None,
    ) -> SyncResult:
        return chats.record_chat(
            self._db, space, chat_id, nodes, is_partial=is_partial, model_space=model_space
        )

    def create_watcher(self, name: str, settings: SourceSettings) -> SourceWatcher:
        def open_source() -> WatchedSource:
            if settings.kind == "sillytavern":
                return self.open_sillytavern_source(settings)
            return TableSource(self._db, name, settings, self._create_prune_handler(settings))

        return SourceWatcher(self._db, name, settings, open_source)

    def _clear_old_problems(self) -> None:
        """Clear the reported problems of sources that are no longer configured."""
        with suppress(UnavailableError), self._db.read() as session:
            for topic in state.get_problems(session):
                if (
                    topic.startswith(_TOPIC_PREFIX)
                    and topic.removeprefix(_TOPIC_PREFIX) not in self._settings.sources
                ):
                    state.set_problem(self._db, topic, None)

    def watch_sources(self, stop_event: threading.Event) -> None:
        """Poll the sources in the settings until `stop_event` is set, restarting when they change."""
        while not stop_event.is_set():
            sources, restart_event = dict(self._settings.sources), threading.Event()
            self._clear_old_problems()
            threads = [
                threading.Thread(
                    target=self.create_watcher(name, settings).run, args=(restart_event,), daemon=True
                )
                for name, settings in sources.items()
            ]
            for thread in threads:
                thread.start()
            while not stop_event.wait(_SETTINGS_POLL_SECONDS) and self._settings.sources == sources:
                pass
            restart_event.set()
            for thread in threads:
                thread.join(_JOIN_TIMEOUT_SECONDS)
