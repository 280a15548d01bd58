"""Import of a file or directory. All input is parsed and validated before anything is written."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from memoryd.core import limits
from memoryd.core.config import Settings
from memoryd.core.errors import InvalidInputError
from memoryd.core.input_checks import validate_label
from memoryd.core.legacy_text import to_legacy_text
from memoryd.core.text import hash_text, truncate_text
from memoryd.core.types import DEFAULT_SPACE
from memoryd.formats.cards import extract_prompt_parts, get_card_fields, read_document
from memoryd.services.archive.service import ArchiveService
from memoryd.services.lorebooks import LorebookImportReport, LorebookService
from memoryd.services.spaces import SpaceChange, SpaceService
from memoryd.sources import diff, sync
from memoryd.sources.changes import (
    SyncContext,
    SyncResult,
    get_visible_entries,
    match_stored_digests,
    to_diff_entries,
)
from memoryd.sources.chat import (
    ImportedFact,
    ParsedChat,
    UnrecognisedFormatError,
    decode_filename,
    error_location,
    translate_read_errors,
)
from memoryd.sources.files import facts
from memoryd.sources.files.detection import FileReader, ParsedItem, ParsedMessageRow
from memoryd.sources.files.spool import SpooledList
from memoryd.sources.sillytavern import chat_files, data_directory
from memoryd.sources.sillytavern.chat_files import ChatFile, SillyTavernChat
from memoryd.sources.sillytavern.chat_mapping import ChatMapper
from memoryd.sources.user_spaces import RowOwners, UserSpaces
from memoryd.store.database import Database
from memoryd.store.messages import source_chats
from memoryd.store.system import spaces
from memoryd.store.tables import SourceChat

# A longer chat of rows is split into separately named parts, to bound the memory that a diff needs.
MAX_PART_MESSAGES, _MAX_PART_CHARS = 50_000, 20_000_000

# Called with the number of messages done and the total, which is None while they are being counted.
ProgressCallback = Callable[[int, int | None], None]


@dataclass
class ImportReport:
    read_count: int = 0  # messages in the file, whether or not they were new
    chats: set[tuple[str, str]] = field(default_factory=set)  # (space, chat) pairs
    added_count: int = 0
    edited_count: int = 0
    retracted_count: int = 0
    fact_count: int | None = None  # new facts; None if the input had no facts
    added_by_space: Counter[str] = field(default_factory=Counter)  # messages added to each space
    skipped_files: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    turn_ids: set[int] = field(default_factory=set)  # the stored turns that the file contains, new or not
    lorebook: LorebookImportReport | None = None
    has_card: bool = False
    restore_result: object = None  # set if the input was a memoryd export

    def add_result(self, result: SyncResult) -> None:
        self.chats.add((result.space, result.chat))
        self.added_count += result.added_count
        self.edited_count += result.edited_count
        self.retracted_count += result.retracted_count
        self.added_by_space[result.space] += result.added_count


class _SpooledItems:
    """Validated items, spooled to disk until they are written."""

    def __init__(self, items: Iterable[ParsedItem], space: str | None, on_progress: ProgressCallback) -> None:
        self._spool = SpooledList[ParsedItem]()
        self._offsets_by_group: dict[object, array[int]] = defaultdict(lambda: array("q"))
        self._sillytavern_offsets: list[tuple[bool, int]] = []
        self._fact_offsets = array("q")
        self._owners: dict[object, RowOwners] = {}
        self._spaces = UserSpaces(space)
        self.message_count = 0
        for item in items:
            offset = self._spool.append(item)
            if isinstance(item, ImportedFact):
                self._fact_offsets.append(offset)
                self._spaces.add_user(item.space, item.user_id)
                continue
            if isinstance(item, SillyTavernChat):
                self._sillytavern_offsets.append((item.parent is not None, offset))
            else:
                self._offsets_by_group[
                    item.group_key if isinstance(item, ParsedMessageRow) else offset
                ].append(offset)
            if isinstance(item, ParsedMessageRow):
                if item.group_key not in self._owners:
                    self._owners[item.group_key] = RowOwners(item.chat)
                self._owners[item.group_key].add_row(item.chat)
            elif isinstance(item, ParsedChat) and item.user_id:
                self._spaces.add_user(item.space, item.user_id)
            self.message_count += len((item if isinstance(item, ParsedChat) else item.chat).messages)
            on_progress(self.message_count, None)
        for owners in self._owners.values():
            for user_id in owners.get_user_ids():
                self._spaces.add_user(owners.space, user_id)

    def iter_facts(self) -> Iterator[ImportedFact]:
        for offset in self._fact_offsets:
            if isinstance(fact := self._spool[offset], ImportedFact):
                yield replace(fact, space=self._spaces.get_space(fact.space, fact.user_id))

    def iter_sillytavern_chats(self) -> Iterator[SillyTavernChat]:
        """Yield the SillyTavern chats with branches last, so that their parents are stored first."""
        return (
            item
            for _, offset in sorted(self._sillytavern_offsets)
            if isinstance(item := self._spool[offset], SillyTavernChat)
        )

    def iter_chats(self) -> Iterator[ParsedChat]:
        for group_key, offsets in self._offsets_by_group.items():
            if owners := self._owners.get(group_key):
                yield from self._split_by_user(offsets, owners)
            elif isinstance(chat := self._spool[offsets[0]], ParsedChat):
                yield replace(chat, space=self._spaces.get_space(chat.space, chat.user_id))

    def _read_rows(self, offsets: Iterable[int]) -> Iterator[ParsedChat]:
        return (item.chat for offset in offsets if isinstance(item := self._spool[offset], ParsedMessageRow))

    def _split_by_user(self, offsets: array[int], owners: RowOwners) -> Iterator[ParsedChat]:
        offsets_by_user = dict.fromkeys(owners.get_user_ids(), offsets)
        if len(offsets_by_user) > 1:
            offsets_by_user = defaultdict(lambda: array("q"))
            for offset, row in zip(offsets, self._read_rows(offsets), strict=True):
                offsets_by_user[owners.get_owner(row)].append(offset)
        for user_id, user_offsets in offsets_by_user.items():
            for chat in _join_rows(self._read_rows(user_offsets)):
                yield replace(chat, space=self._spaces.get_space(chat.space, user_id))


def _join_rows(rows: Iterable[ParsedChat]) -> Iterator[ParsedChat]:
    """Join the one-message chats in `rows` into parts of at most MAX_PART_MESSAGES messages."""
    chat, char_count, part_number = None, 0, 1
    for row in rows:
        if chat and (len(chat.messages) == MAX_PART_MESSAGES or char_count > _MAX_PART_CHARS):
            yield chat
            part_number += 1
            chat, char_count = replace(row, name=f"{row.name}, part {part_number}"), 0
        elif chat:
            chat.messages += row.messages
            chat.processed_ids |= row.processed_ids
        chat = chat or row
        char_count += len(row.messages[0].content)
    if chat:
        yield chat


class Importer:
    def __init__(
        self,
        db: Database,
        settings: Settings,
        archive: ArchiveService,
        lorebooks: LorebookService,
        space_service: SpaceService,
    ) -> None:
        self._db, self._settings = db, settings
        self._archive, self._lorebooks, self._spaces = archive, lorebooks, space_service

    def import_path(
        self,
        path: Path,
        space: str | None = None,
        *,
        encoding: str | None = None,
        day_first: bool | None = None,
        on_progress: ProgressCallback = lambda done, total: None,
    ) -> ImportReport:
        """Import the contents of `path` as backfill. `space` replaces the spaces that the file names."""
        validate_label("space", space)
        _check_encoding(encoding)
        path, report = path.expanduser(), ImportReport()
        with translate_read_errors(path):
            path.stat()
            if not (path.is_file() or path.is_dir()):
                raise InvalidInputError("it is neither a file nor a directory.")
        if path.is_file() and self._archive.is_export_file(path):
            report.restore_result = restored = self._archive.import_export_file(path, space)
            report.turn_ids = restored.turn_ids
            return report
        with ExitStack() as exit_stack:
            if files := data_directory.find_chat_files(path, exit_stack):
                self._import_data_directory(files, space, report, on_progress)
                return report
        reader = FileReader(self._settings.zone, encoding, day_first, report.skipped_files, report.notices)
        try:
            spooled_items = _SpooledItems(reader.read_path(path), space, on_progress)
        except UnrecognisedFormatError:
            if not self._try_import_lore(path, space or DEFAULT_SPACE, report):
                raise
            return report
        self._write_items(spooled_items, space, report, on_progress)
        return report

    def _write_items(
        self,
        spooled_items: _SpooledItems,
        space: str | None,
        report: ImportReport,
        on_progress: ProgressCallback,
    ) -> None:
        report.read_count = spooled_items.message_count
        advance = _create_progress_counter(on_progress, spooled_items.message_count)
        for chat in spooled_items.iter_chats():
            if chat.messages:
                source_chat = self._resolve_source_chat(chat.space or DEFAULT_SPACE, chat)
                report.add_result(
                    result := sync.sync_chat(self._db, source_chat, chat, SyncContext(), on_progress=advance)
                )
                report.turn_ids |= self._find_turn_ids(result, chat)
        mapper = ChatMapper(self._db, target_space=space or DEFAULT_SPACE)
        for parsed_file in spooled_items.iter_sillytavern_chats():
            report.add_result(
                result := mapper.sync_file(
                    ChatFile(parsed_file.chat.name), parsed_file, SyncContext(), on_progress=advance
                )
            )
            report.turn_ids |= self._find_turn_ids(result)
        for target_space, added_count in facts.import_facts(self._db, spooled_items.iter_facts()).items():
            report.fact_count = (report.fact_count or 0) + added_count
            report.added_by_space[target_space] += 0

    def _find_turn_ids(self, result: SyncResult, chat: ParsedChat | None = None) -> set[int]:
        """The ids of the stored chat's turns; with `chat`, only of those that it contains."""
        with self._db.read() as session:
            stored_turns = source_chats.list_turn_metadata(session, result.space, result.chat)
        if chat is None or result.added_count == len(stored_turns):
            return {turn.id for turn in stored_turns}
        chat_diff = diff.compare_chats(
            to_diff_entries(stored_turns),
            match_stored_digests(get_visible_entries(chat), stored_turns),
            chat.completeness,
        )
        return {stored_turns[index].id for index in chat_diff.unchanged.values()}

    def _resolve_source_chat(self, space: str, chat: ParsedChat) -> SourceChat:
        """Return the mapping for `chat`.

        Filenames are not unique, so an unnamed chat is matched by content.
        """
        if chat.has_explicit_name:
            return sync.build_source_chat(space, chat.name)
        visible_entries = messages, entries = get_visible_entries(chat)
        legacy_opening = [
            entry._replace(digest=hash_text(to_legacy_text(message.content)))
            for message, entry in zip(messages[:2], entries[:2], strict=True)
        ]
        key, legacy_key = (hash_text(repr((space, opening))) for opening in (entries[:2], legacy_opening))

        def measure_overlap(source_chat: SourceChat) -> float | None:
            record = source_chats.get_source_chat(session, source_chat.source, source_chat.key) or source_chat
            if not (stored_turns := source_chats.list_turn_metadata(session, record.space, record.chat)):
                return None
            common_count = diff.count_common_entries(
                to_diff_entries(stored_turns), match_stored_digests(visible_entries, stored_turns)
            )
            return common_count / max(1, min(len(stored_turns), len(entries)))

        with self._db.read() as session:
            records = (source_chats.get_source_chat(session, "opening", each) for each in (key, legacy_key))
            if previous_record := next(filter(None, records), None):
                source_chat = sync.build_source_chat(space, previous_record.chat)
                if measure_overlap(source_chat) == 1:
                    return source_chat
            for name in source_chats.generate_numbered_names(chat.name):
                overlap = measure_overlap(source_chat := sync.build_source_chat(space, name))
                if overlap is None or overlap >= 0.5:
                    break
        if not previous_record:
            with self._db.transaction() as session:
                source_chats.save_source_chat(
                    session, SourceChat(source="opening", key=key, space=space, chat=source_chat.chat)
                )
        return source_chat

    def _import_data_directory(
        self, files: list[ChatFile], space: str | None, report: ImportReport, on_progress: ProgressCallback
    ) -> None:
        zone = self._settings.zone
        for path in (file.path for file in files if file.path):
            report.read_count += len(chat_files.read_chat_file(path, zone).chat.messages)
            on_progress(report.read_count, None)
        mapper = ChatMapper(self._db, self._get_space_prefix(files[0]), target_space=space)
        advance = _create_progress_counter(on_progress, report.read_count)
        for file, include_branches in data_directory.iter_sync_order(files):
            for result in data_directory.sync_chat_file(
                mapper, file, zone, SyncContext(), advance, include_branches
            ):
                report.add_result(result)
        for record in filter(None, map(mapper.get_record, files)):
            report.add_result(SyncResult(record.space, record.chat))  # include the unchanged chats
        for chat_space, chat_name in report.chats:
            report.turn_ids |= self._find_turn_ids(SyncResult(chat_space, chat_name))

    def _get_space_prefix(self, file: ChatFile) -> str:
        """Return the space prefix of the configured source that contains `file`, or the default prefix."""
        for source in self._settings.sources.values():
            directory = source.path.expanduser().resolve() if source.path else None
            if source.space and directory and file.path and file.path.is_relative_to(directory):
                return source.space
        return chat_files.RECORDER

    def _try_import_lore(self, path: Path, space: str, report: ImportReport) -> bool:
        """Import `path` as a lorebook or character card. Return False if it is neither."""
        if not path.is_file() or path.stat().st_size > 4 * limits.REQUEST_BYTES:
            return False
        data = path.read_bytes()
        try:
            document = read_document(data)
        except InvalidInputError:
            if not data.startswith(b"\x89PNG"):
                return False
            with error_location(decode_filename(str(path))):
                raise
        card = get_card_fields(document)
        if card is None and "entries" not in document and document.get("spec") != "lorebook_v3":
            return False
        with error_location(decode_filename(str(path))):
            if card is None or card.get("character_book"):
                report.lorebook = self._lorebooks.import_book(space, data, decode_filename(path.stem))
        if card is not None:
            with self._db.read() as session:
                stored_prompt = spaces.get_space(session, space).prompt
            # Prompt parts that are already set are not overwritten.
            parts = {
                name: text
                for name, text in extract_prompt_parts(document).items()
                if name not in stored_prompt
            }
            parts["char"] = truncate_text(
                parts.get("char") or stored_prompt.get("char", ""), limits.NAME_CHARS
            )
            truncated_parts = {name: text[: limits.MESSAGE_CHARS] for name, text in parts.items()}
            self._spaces.update_space(space, SpaceChange.model_validate(truncated_parts))
            report.has_card = True
        report.added_by_space[space] = 0
        return True


def _create_progress_counter(on_progress: ProgressCallback, total: int) -> Callable[[int], None]:
    done_count = 0

    def advance_progress(count: int) -> None:
        nonlocal done_count
        done_count += count
        on_progress(done_count, total)

    return advance_progress


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InvalidInputError(f"{encoding!r} is not an encoding. Try cp1252 or utf-16.") from None
