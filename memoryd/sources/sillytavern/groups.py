"""The current members of a SillyTavern group, for messages on which the extension recorded no audience."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath

from memoryd.core.audience import parse_audience
from memoryd.core.errors import InvalidInputError
from memoryd.formats import cards
from memoryd.sources.files.json_reader import parse_json_text
from memoryd.sources.sillytavern.chat_files import GROUP_CHATS_DIRECTORY, ChatFile, format_group_name


@lru_cache(256)
def _read_card_name(path: Path, _modified_ns: int) -> str:
    fields = cards.get_card_fields(cards.read_document(path.read_bytes())) or {}
    return str(fields.get("name") or "").strip()


def _get_member_name(account_directory: Path, card: object) -> str:
    """Return the display name of the member with the file name `card`, or else that name's stem."""
    path = account_directory / "characters" / PurePath(str(card)).name
    with suppress(InvalidInputError, OSError, ValueError):
        if name := _read_card_name(path, path.stat().st_mtime_ns):
            return name
    return path.name.removesuffix(".png")


def list_present_members(file: ChatFile) -> list[str] | None:
    """Return the names of the unmuted members of the group of `file`, or None if it has no known members.

    If all are muted, the user is choosing each speaker by hand, so all count as present.
    """
    if not file.path or file.path.parent.name != GROUP_CHATS_DIRECTORY:
        return None
    directory, group_id = file.path.parent.parent, file.character_or_group.removeprefix(format_group_name(""))
    with suppress(InvalidInputError, OSError):
        group = parse_json_text(
            (directory / f"groups/{group_id}.json").read_text("utf-8-sig", errors="replace")
        )
        if isinstance(group, dict) and isinstance(members := group.get("members"), list) and members:
            muted = value if isinstance(value := group.get("disabled_members"), list) else []
            present_members = [card for card in members if card not in muted] or members
            return parse_audience([_get_member_name(directory, card) for card in present_members])
    return None
