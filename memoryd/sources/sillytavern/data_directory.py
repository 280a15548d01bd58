"""Synchronization with a SillyTavern data directory."""

import re
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path
from tempfile import TemporaryDirectory

from memoryd.core.config import SourceSettings
from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.sources import sync, tracking
from memoryd.sources.changes import SyncContext, SyncResult
from memoryd.sources.chat import translate_read_errors
from memoryd.sources.files.detection import open_zip
from memoryd.sources.sillytavern import chat_files, groups
from memoryd.sources.sillytavern.chat_files import CHATS_DIRECTORY, GROUP_CHATS_DIRECTORY, RECORDER, ChatFile
from memoryd.sources.sillytavern.chat_mapping import ChatMapper
from memoryd.sources.tracking import PruneHandler, get_file_signature
from memoryd.store.database import Database
from memoryd.store.tables import SourceChat

_BACKUP_MEMBER = re.compile(r"(.*/)?(chats/[^/]+|group chats|groups)/[^./][^/\n]*\.jsonl?")
_BACKUP_NAME = re.compile(r"([\w-]+)-\d{8}-\d{6}\b")


def find_chat_files(path: Path, exit_stack: ExitStack) -> list[ChatFile]:
    """List the chat files in the data directory or zip at `path`.

    A zip is extracted to a temporary directory that is deleted when `exit_stack` closes.
    """
    with translate_read_errors(path):
        if not (path.is_file() and zipfile.is_zipfile(path)):
            return chat_files.list_chat_files(path)
        # A SillyTavern backup contains one account's directory. Only the zip's filename names the account.
        account = (
            name_match[1] if (name_match := _BACKUP_NAME.match(path.name)) else chat_files.DEFAULT_ACCOUNT
        )
        directory = Path(exit_stack.enter_context(TemporaryDirectory())) / account
        with path.open("rb") as stream, open_zip(stream) as archive:
            archive.extractall(
                directory, [name for name in archive.namelist() if _BACKUP_MEMBER.fullmatch(name)]
            )
        return chat_files.list_chat_files(directory)


def sync_chat_file(
    mapper: ChatMapper,
    file: ChatFile,
    zone: tzinfo,
    sync_context: SyncContext,
    on_progress: Callable[[int], None] = lambda count: None,
    include_branches: bool = True,
    descendant_names: tuple[str, ...] = (),
) -> Iterator[SyncResult]:
    """Sync `file` if it has changed, syncing a new branch's parent first.

    New branches are skipped unless `include_branches` is set. `descendant_names` prevents cycles.
    """
    record, signature = mapper.get_record(file), get_file_signature(file.path)
    if (
        not file.path
        or not signature
        or file.name in descendant_names
        or (record and record.data.get("stamp") == signature)
    ):
        return
    parsed_file = chat_files.read_chat_file(file.path, zone)
    parsed_file.chat.live_audience = groups.list_present_members(file)
    if parsed_file.parent and not record:
        if not include_branches:
            return
        if "/" not in parsed_file.parent:
            parent = replace(
                file, name=parsed_file.parent, path=file.path.with_name(f"{parsed_file.parent}.jsonl")
            )
            with suppress(InvalidInputError):  # the error is reported when the parent itself is synced
                yield from sync_chat_file(
                    mapper,
                    parent,
                    zone,
                    sync_context,
                    on_progress,
                    descendant_names=(*descendant_names, file.name),
                )
    yield mapper.sync_file(file, parsed_file, sync_context, signature, on_progress)


def iter_sync_order(files: Iterable[ChatFile]) -> Iterator[tuple[ChatFile, bool]]:
    """Yield (file, include_branches), oldest first, in two passes so that parents precede their branches."""
    sorted_files = sorted(files, key=lambda file: (get_file_signature(file.path) or [0], file.key))
    return ((file, include_branches) for include_branches in (False, True) for file in sorted_files)


class SillyTavernSource:
    def __init__(
        self, db: Database, settings: SourceSettings, zone: tzinfo, prune_handler: PruneHandler
    ) -> None:
        if settings.path is None:
            raise InvalidInputError("A SillyTavern source needs `path`: its data directory.")
        self._db, self._path, self._zone, self._prune_handler = db, settings.path, zone, prune_handler
        self._mapper = ChatMapper(
            db, settings.space or RECORDER, share_identity=bool(settings.share_identity)
        )
        self._sync_context: SyncContext | None = None
        self._signatures: dict[str, list[int] | None] | None = None
        self._errors_by_key: dict[str, str] = {}
        self._missing_keys: set[str] = set()

    def poll_changes(self, stop_event: threading.Event) -> str | None:
        """Sync the files that have changed. Return a message if any errors are unresolved."""
        if not (accounts := chat_files.find_accounts(self._path)):
            raise InvalidInputError(
                f"{self._path} is missing, unreadable or not SillyTavern's data directory."
            )
        files = [file for account in accounts.items() for file in chat_files.iter_chat_files(*account)]
        signatures = {file.key: get_file_signature(file.path) for file in files}
        if signatures != self._signatures or self._errors_by_key or self._missing_keys:
            previous_signatures = self._signatures or {}
            changed_files = [
                f
                for f in files
                if signatures[f.key] != previous_signatures.get(f.key) or f.key in self._errors_by_key
            ]
            self._errors_by_key = {}
            for file, include_branches in iter_sync_order(changed_files):
                if stop_event.is_set():
                    return None
                try:
                    self._sync_file(file, include_branches)
                except InvalidInputError as error:
                    self._errors_by_key[file.key] = str(error)
            self._detect_deletions(accounts)
            self._sync_context = tracking.finish_first_read(
                self._db, self._mapper.source, self._get_sync_context()
            )
            self._signatures = signatures
        return tracking.summarize_errors(list(self._errors_by_key.values()))

    def resolve_chat_file(self, handle: str, chat: str, card: str | None, group: str | None) -> ChatFile:
        """Return the file of the chat named `chat`, which may not exist yet."""
        if (directory := chat_files.find_accounts(self._path).get(handle)) is None:
            raise NotFoundError(f"The SillyTavern data directory has no account {handle!r}.")
        if not (character_or_group := chat_files.get_character_or_group(card, group)):
            raise InvalidInputError("Name the character's `card` or the `group`.")
        file_names = (character_or_group, chat)
        if any(name in ("", ".", "..") or not set(name).isdisjoint("/\\\0") for name in file_names):
            raise InvalidInputError("A card, group or chat must be a plain file name.")
        chat_directory = (
            directory / GROUP_CHATS_DIRECTORY if group else directory / CHATS_DIRECTORY / character_or_group
        )
        return ChatFile(chat, handle, character_or_group, chat_directory / f"{chat}.jsonl")

    def get_character_space(self, file: ChatFile) -> str:
        return self._mapper.get_character_space(file)

    def get_source_chat(self, file: ChatFile) -> SourceChat:
        """Return the stored mapping of `file` to a space and chat, or the default for a new file."""
        default_record = SourceChat(
            source="", key=file.key, space=self._mapper.get_character_space(file), chat=file.name
        )
        return self._mapper.get_record(file) or default_record

    def get_card_space(self, handle: str, card: str) -> str:
        """Return the space of the one-to-one chats of `card` in the account `handle`."""
        return self._mapper.get_character_space(self.resolve_chat_file(handle, "any", card, None))

    def sync_now(self, file: ChatFile, fresh: bool | None = None) -> SourceChat:
        try:
            self._sync_file(file)
        except InvalidInputError as error:
            # A chat that is already mapped can still use its memory. The watcher reports the error.
            if not isinstance(error, sync.RecorderConflictError) and not self._mapper.get_record(file):
                raise
        return self.get_source_chat(file) if fresh is None else self._mapper.set_fresh(file, fresh)

    def _get_sync_context(self) -> SyncContext:
        if self._sync_context is None or self._sync_context.first_read:
            self._sync_context = tracking.load_sync_context(self._db, RECORDER, self._mapper.source)
        return self._sync_context

    def _sync_file(self, file: ChatFile, include_branches: bool = True) -> None:
        for result in sync_chat_file(
            self._mapper, file, self._zone, self._get_sync_context(), include_branches=include_branches
        ):
            self._prune_handler(result.space, result.pruned_ids)

    def _detect_deletions(self, accounts: dict[str, Path]) -> None:
        """Mark a chat deleted once its file is missing in two consecutive polls; one miss may be a rename."""
        previously_missing, self._missing_keys = self._missing_keys, set()
        for record in self._mapper.list_records():
            directory, path = accounts.get(record.key.partition("/")[0]), record.data.get("path")
            # A missing account or chats directory may only be unmounted.
            if (
                not directory
                or not path
                or record.data.get("gone")
                or not Path(path).is_relative_to(directory)
            ):
                continue
            if (directory / Path(path).relative_to(directory).parts[0]).is_dir() and _is_deleted(Path(path)):
                if record.key in previously_missing:
                    tracking.mark_chat_deleted(self._db, record, self._prune_handler)
                else:
                    self._missing_keys.add(record.key)


def _is_deleted(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
