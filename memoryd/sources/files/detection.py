"""Format detection for a file, directory or zip, and dispatch to the matching parser."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import chain
from pathlib import Path, PurePath
from typing import IO

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError, UnavailableError
from memoryd.core.text import truncate_text
from memoryd.core.types import Role
from memoryd.sources.chat import (
    ImportedFact,
    ParsedChat,
    RawRecord,
    SourceCompleteness,
    UnrecognisedFormatError,
    decode_filename,
    error_location,
    parse_label,
    translate_read_errors,
)
from memoryd.sources.files import chatgpt, claude, csv_reader, json_reader
from memoryd.sources.files.json_reader import LocatedRecord
from memoryd.sources.files.rows import (
    has_fact_column,
    has_message_columns,
    is_true,
    normalize_row,
    parse_fact,
    parse_message,
    read_user_id,
)
from memoryd.sources.files.spool import SpooledList
from memoryd.sources.openwebui import chats
from memoryd.sources.openwebui.database import is_openwebui_database, read_database
from memoryd.sources.sillytavern import chat_files
from memoryd.sources.sillytavern.chat_files import SillyTavernChat
from memoryd.store.transfer.external import ExternalDatabase

_DATA_FILE = re.compile(r"[^.].*\.(json|jsonl|ndjson|csv|tsv|db|sqlite3?|zip)", re.IGNORECASE)
_EXPORT_FILE = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)
_UNRECOGNISED_MESSAGE = (
    "it holds no chats or facts that memoryd recognises. "
    "Messages need the fields or columns role and content, and facts need fact."
)


@dataclass(slots=True)
class ParsedMessageRow:
    """One message of a chat whose other messages may be anywhere in the file."""

    group_key: tuple[object, ...]
    chat: ParsedChat


ParsedItem = ParsedChat | ParsedMessageRow | SillyTavernChat | ImportedFact


@dataclass(frozen=True)
class _RecordContext:
    """The defaults that a row inherits from its file and enclosing objects."""

    group_key: tuple[object, ...]
    chat_name: str
    has_explicit_name: bool = False
    space: str | None = None
    contains_facts: bool = False
    user_id: str | None = None


@dataclass
class FileReader:
    zone: tzinfo
    encoding: str | None = None
    day_first: bool | None = None
    skipped_files: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def read_path(self, path: Path) -> Iterator[ParsedItem]:
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.is_file())
            yield from self._read_files(str(path), files, lambda file: self.read_path(Path(file)))
            return
        with translate_read_errors(path), path.open("rb") as binary_stream:
            magic_bytes = binary_stream.read(16)
            binary_stream.seek(0)
            if magic_bytes.startswith(b"SQLite format 3\0"):
                yield from self._read_database(path)
            elif magic_bytes.startswith(b"PK"):
                yield from self._read_zip(binary_stream)
            else:
                yield from self._read_text(binary_stream, path.absolute())

    def _read_files(
        self,
        location: str,
        paths: list[PurePath] | list[Path],
        read_file: Callable[[PurePath], Iterator[ParsedItem]],
    ) -> Iterator[ParsedItem]:
        data_paths = [path for path in paths if _DATA_FILE.fullmatch(path.name)]
        # An export's other files are settings, feedback and the user's uploads.
        conversation_directories = {path.parent for path in data_paths if _EXPORT_FILE.fullmatch(path.name)}
        export_directories = {
            path.parent for path in paths if path.name in ("user.json", "users.json", "chat.html")
        }
        any_recognised = False
        for path in data_paths:
            is_inside_export = bool(conversation_directories & export_directories & set(path.parents))
            if is_inside_export and not _EXPORT_FILE.fullmatch(path.name):
                continue
            try:
                yield from read_file(path)
                any_recognised = True
            except UnrecognisedFormatError:
                self.skipped_files.append(decode_filename(str(path)))
        if not any_recognised:
            raise UnrecognisedFormatError(
                f"{location}: {_UNRECOGNISED_MESSAGE}" if location else _UNRECOGNISED_MESSAGE
            )

    def _read_zip(self, binary_stream: IO[bytes]) -> Iterator[ParsedItem]:
        with open_zip(binary_stream) as archive:
            members = {
                PurePath(member.filename): member for member in archive.infolist() if not member.is_dir()
            }

            def read_member(path: PurePath) -> Iterator[ParsedItem]:
                with error_location(str(path)), archive.open(members[path]) as member:
                    yield from self._read_text(member, path)

            yield from self._read_files("", sorted(members), read_member)

    def _read_database(self, path: Path) -> Iterator[ParsedItem]:
        database = ExternalDatabase(path)
        try:
            if "forget_mark" in database.list_tables():
                raise InvalidInputError(
                    "this is memoryd's own database. Use `memoryd restore`, or import an export."
                )
            if is_openwebui_database(database):
                yield from read_database(database, self.zone, self.notices)
                return
            tables = {
                name: name.lower() in ("fact", "facts") and not has_message_columns(columns)
                for name, columns in database.list_tables().items()
                if _is_header(columns) or name.lower() in ("fact", "facts")
            }
            if not tables:
                raise UnrecognisedFormatError(_UNRECOGNISED_MESSAGE)
            for name, contains_facts in tables.items():
                rows = (
                    (f"table {name}, row {row_number}", row)
                    for row_number, row in enumerate(database.stream_rows(name), 1)
                )
                yield from self._parse_records(
                    rows,
                    _RecordContext((path, name), decode_filename(path.stem), contains_facts=contains_facts),
                )
        except UnavailableError as error:
            raise InvalidInputError(str(error)) from None

    def _read_text(self, binary_stream: IO[bytes], path: PurePath) -> Iterator[ParsedItem]:
        name = decode_filename(path.stem)
        with json_reader.open_text(binary_stream, self.encoding) as stream:
            prefix = stream.read(4096).lstrip()
            stream.seek(0)
            if not prefix:
                raise UnrecognisedFormatError("it is empty.")
            if "\0" in prefix[:8]:
                raise UnrecognisedFormatError(
                    "it is not UTF-8 text. Save it as UTF-8, or name its --encoding."
                )
            if prefix.startswith("```"):
                raise InvalidInputError("line 1: remove the code fence (```) around the data.")
            is_json = prefix.startswith(("{", "[", "//", "/*"))
            records = (
                json_reader.read_records(stream) if is_json else csv_reader.read_records(stream, _is_header)
            )
            if (first_record := next(records, None)) is None:
                raise UnrecognisedFormatError(_UNRECOGNISED_MESSAGE)
            if chat_files.is_sillytavern_record(first_record[1]):
                yield chat_files.parse_chat(chain([first_record], records), path, self.zone)
            elif _is_recognised(first_record[1]):
                yield from self._parse_records(chain([first_record], records), _RecordContext((path,), name))
            else:
                raise UnrecognisedFormatError(f"{first_record[0]}: {_UNRECOGNISED_MESSAGE}")

    def _parse_records(
        self, records: Iterable[LocatedRecord], record_context: _RecordContext
    ) -> Iterator[ParsedItem]:
        for record_number, (location, record) in enumerate(records, 1):
            # Items of a streamed list report their own line numbers.
            is_streamed = any(isinstance(value, SpooledList) for value in record.values())
            with nullcontext() if is_streamed else error_location(location):
                yield from self._parse_record(record, record_number, record_context)

    def _parse_record(
        self, record: RawRecord, record_number: int, record_context: _RecordContext
    ) -> Iterator[ParsedItem]:
        if parse_conversation := _get_conversation_parser(record):
            if chat := parse_conversation(record, self.zone):
                yield chat
            return
        row = normalize_row(record)
        space, chat_name = parse_label(row.get("space")) or record_context.space, parse_label(row.get("chat"))
        user_id = read_user_id(row) or record_context.user_id
        if list_keys := _get_list_keys(record):
            title = record.get("name") or record.get("title") or record.get("id")
            title = parse_label(truncate_text(title, limits.NAME_CHARS) if isinstance(title, str) else title)
            name = (
                chat_name
                or title
                or (
                    record_context.chat_name
                    if record_number == 1
                    else f"{record_context.chat_name}/{record_number}"
                )
            )
            for key in list_keys:
                inner_context = _RecordContext(
                    (*record_context.group_key, record_number),
                    name,
                    bool(chat_name),
                    space,
                    key in ("facts", "memories"),
                    user_id,
                )
                yield from self._parse_records(json_reader.iter_list_objects(record, key), inner_context)
        elif record_context.contains_facts or ("fact" in row and "role" not in row):
            yield parse_fact(row | {"space": space, "user_id": user_id}, self.zone, self.day_first)
        else:
            message = parse_message(row, self.zone, self.day_first)
            has_explicit_name = bool(chat_name) or record_context.has_explicit_name
            chat = ParsedChat(
                chat_name or record_context.chat_name,
                [message],
                SourceCompleteness.PARTIAL,
                space,
                is_ordered=False,
                has_explicit_name=has_explicit_name,
            )
            chat.user_id = user_id
            if message.external_id and is_true(row.get("processed")):
                chat.processed_ids.add(message.external_id)
            yield ParsedMessageRow(
                (space, chat.name) if has_explicit_name else (space, *record_context.group_key), chat
            )


def _get_conversation_parser(record: RawRecord) -> Callable[[RawRecord, tzinfo], ParsedChat | None] | None:
    if "mapping" in record:
        return chatgpt.parse_conversation
    if "chat_messages" in record:
        return claude.parse_conversation
    body = record["chat"] if isinstance(record.get("chat"), dict) else record
    return chats.parse_conversation if isinstance(body.get("history"), dict) else None


def _get_list_keys(record: RawRecord) -> list[str]:
    """Return the keys of `record` that hold lists of rows."""
    if has_message_columns(record):
        return []
    return [key for key in json_reader.STREAMED_LIST_KEYS if isinstance(record.get(key), list | SpooledList)]


def _is_header(names: list[str]) -> bool:
    return has_message_columns(names) or has_fact_column(names)


def _is_recognised(record: RawRecord) -> bool:
    if _get_conversation_parser(record) or _is_header(list(record)) or record.get("role") == Role.USER:
        return True
    for key in _get_list_keys(record):
        if key not in ("data", "results"):
            return True
        try:
            return any(
                _is_recognised(inner_record) for _, inner_record in json_reader.iter_list_objects(record, key)
            )
        except InvalidInputError:
            return False
    return False


@contextmanager
def open_zip(binary_stream: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Open a zip after checking its declared sizes, which extraction never exceeds."""
    try:
        with zipfile.ZipFile(binary_stream) as archive:
            data_members = [
                member
                for member in archive.infolist()
                if _DATA_FILE.fullmatch(PurePath(member.filename).name)
            ]
            if sum(member.file_size for member in data_members) > limits.UNPACKED_BYTES:
                raise TooLargeError(f"it unpacks to more than {limits.UNPACKED_BYTES // 2**30} GB.")
            if any(member.flag_bits & 1 for member in data_members):
                raise InvalidInputError("it is protected by a password. Unpack it and import the directory.")
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        raise InvalidInputError(f"the zip is damaged or incomplete ({error}). Download it again.") from None
