"""Parser for SillyTavern chat files, and the layout of its data directory."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import islice
from pathlib import Path, PurePath

from memoryd.core.errors import InvalidInputError
from memoryd.core.parsing import parse_time
from memoryd.core.text import hash_text
from memoryd.core.types import Message, Role
from memoryd.sources.chat import (
    ParsedChat,
    RawRecord,
    SourceCompleteness,
    build_message,
    decode_filename,
    error_location,
    extract_content_text,
    get_object_field,
    parse_label,
    translate_read_errors,
)
from memoryd.sources.files.json_reader import LocatedRecord, open_text, parse_json_text, read_json_lines

RECORDER = "sillytavern"
CHATS_DIRECTORY, GROUP_CHATS_DIRECTORY = "chats", "group chats"
DEFAULT_ACCOUNT = "default-user"

_AT_SIGN_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?) ?@(\d\d?)h ?(\d\d?)m ?(\d\d?)s(?: ?(\d{1,3})ms)?")
_AUDIENCE_FIELD = "memoryd_audience"  # written by the extension in group chats
_PLACEHOLDERS = ("", "...")


@dataclass(frozen=True)
class SillyTavernChat:
    """The messages and header fields of a chat file."""

    chat: ParsedChat
    integrity: str | None  # survives a rename, but a branch may share it
    parent: str | None  # the chat that it was branched from
    path_digest: str = ""  # distinguishes copies of a file

    @classmethod
    def create_empty(cls, name: str) -> SillyTavernChat:
        return cls(ParsedChat(name, [], SourceCompleteness.PRUNABLE), None, None)


@dataclass(frozen=True)
class ChatFile:
    name: str
    account: str = ""
    character_or_group: str = ""  # the character's card, or the group
    path: Path | None = None  # None outside a data directory

    @property
    def character_key(self) -> str:
        return f"{self.account}/{self.character_or_group}"

    @property
    def key(self) -> str:
        return f"{self.character_key}/{self.name}"


def is_sillytavern_record(record: RawRecord) -> bool:
    return "mes" in record or "chat_metadata" in record or {"user_name", "character_name"} <= record.keys()


def _parse_send_date(value: object, zone: tzinfo) -> datetime | None:
    """Parse `value`, or return None if it is invalid: line order, not the date, orders the messages."""
    try:
        if isinstance(value, str) and (date_match := _AT_SIGN_DATE.fullmatch(value.strip())):
            year, month, day, hour, minute, second, milliseconds = map(int, date_match.groups("0"))
            value = datetime(year, month, day, hour, minute, second, milliseconds * 1000, zone).isoformat()
        return parse_time(value, zone)
    except InvalidInputError, ValueError:
        return None


def _parse_message(record: RawRecord, zone: tzinfo) -> Message | None:
    extra = get_object_field(record, "extra")
    message_type, text = extra.get("type"), extract_content_text(record["mes"])
    # `is_system` alone means hidden from the prompt, which is not deleted. With a type, it is a notice.
    is_notice = message_type == "comment" or (
        message_type and message_type != "narrator" and record.get("is_system")
    )
    if is_notice or extra.get("tool_invocations") or text.strip() in _PLACEHOLDERS:
        return None
    is_user = str(record.get("is_user")).lower() in ("true", "1")
    role = Role.NARRATOR if message_type == "narrator" else Role.USER if is_user else Role.ASSISTANT
    name = None if role is Role.NARRATOR else record.get("name")
    created_at = _parse_send_date(record.get("send_date"), zone)
    return build_message(role, text, name=name, created_at=created_at, audience=record.get(_AUDIENCE_FIELD))


def parse_chat(records: Iterable[LocatedRecord], path: PurePath, zone: tzinfo) -> SillyTavernChat:
    messages = []
    metadata: RawRecord = {}
    for index, (location, record) in enumerate(records):
        with error_location(location):
            if "mes" in record:
                if parsed_message := _parse_message(record, zone):
                    messages.append(parsed_message)
            elif index == 0:
                header = get_object_field(record, "chat_metadata")
                metadata = {key: parse_label(header.get(key)) for key in ("integrity", "main_chat")}
            else:
                raise InvalidInputError('a SillyTavern message needs its "mes".')
    chat = ParsedChat(decode_filename(path.stem), messages, SourceCompleteness.PRUNABLE)
    return SillyTavernChat(chat, metadata.get("integrity"), metadata.get("main_chat"), hash_text(str(path)))


def read_chat_file(path: Path, zone: tzinfo) -> SillyTavernChat:
    with translate_read_errors(path), open_text(path.open("rb")) as stream:
        return parse_chat(read_json_lines(stream), path, zone)


def _is_account_directory(directory: Path) -> bool:
    with suppress(OSError):
        if (directory / GROUP_CHATS_DIRECTORY).is_dir():
            return True
        if (directory / CHATS_DIRECTORY).is_dir() and (
            (directory / "characters").is_dir() or directory.name == DEFAULT_ACCOUNT
        ):
            return True
        for path in islice(directory.glob(f"{CHATS_DIRECTORY}/*/*.jsonl"), 3):
            with suppress(InvalidInputError), open_text(path.open("rb")) as stream:
                first_records = islice(read_json_lines(stream), 1)
                if any(is_sillytavern_record(record) for _, record in first_records):
                    return True
    return False


def find_accounts(path: Path) -> dict[str, Path]:
    """Return the account directories by name. `path` is an account, data or installation directory."""
    path = path.expanduser().resolve()
    for directories in ([path], sorted(path.glob("*/")), sorted(path.glob("data/*/"))):
        account_directories = filter(_is_account_directory, directories)
        if accounts := {decode_filename(directory.name): directory for directory in account_directories}:
            return accounts
    return {}


def format_group_name(group_id: str) -> str:
    return f"group-{group_id}"


def get_character_or_group(card: str | None, group_id: str | None) -> str:
    return format_group_name(group_id) if group_id else (card or "").removesuffix(".png")


def _map_chats_to_groups(directory: Path) -> dict[str, str]:
    """Return the group name for each group chat in the account `directory`."""
    groups_by_chat: dict[str, str] = {}
    for path in directory.glob("groups/*.json"):
        with suppress(InvalidInputError, OSError):  # SillyTavern does not show such a group either
            group = parse_json_text(path.read_text("utf-8-sig", errors="replace"))
            if isinstance(group, dict) and isinstance(chats := group.get("chats") or [], list):
                groups_by_chat |= {
                    str(chat): format_group_name(decode_filename(path.stem))
                    for chat in (*chats, group.get("chat_id"))
                }
    return groups_by_chat


def iter_chat_files(account: str, directory: Path) -> Iterator[ChatFile]:
    for path in directory.glob(f"{CHATS_DIRECTORY}/*/*.jsonl"):
        yield ChatFile(decode_filename(path.stem), account, decode_filename(path.parent.name), path)
    groups_by_chat = _map_chats_to_groups(directory)
    for path in directory.glob(f"{GROUP_CHATS_DIRECTORY}/*.jsonl"):
        # A new chat may be saved before its group lists it, and is skipped until then.
        if path.stem in groups_by_chat:
            yield ChatFile(decode_filename(path.stem), account, groups_by_chat[path.stem], path)


def list_chat_files(path: Path) -> list[ChatFile]:
    """List the chat files at or under `path`, if it is a data directory or inside one."""
    path = path.resolve()
    accounts = find_accounts(path) if path.is_dir() else {}
    for directory in [path, *path.parents][:3]:
        if (
            not accounts
            and directory.name in (CHATS_DIRECTORY, GROUP_CHATS_DIRECTORY)
            and _is_account_directory(directory.parent)
        ):
            accounts = {decode_filename(directory.parent.name): directory.parent}
    files = (file for account, directory in accounts.items() for file in iter_chat_files(account, directory))
    return [file for file in files if file.path and file.path.is_relative_to(path)]
