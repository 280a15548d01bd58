"""Parser for message and fact rows from JSON, CSV or a table, with commonly used column names."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.parsing import parse_date, parse_role, parse_time
from memoryd.core.text import collapse_whitespace, normalize_text, sanitize_text
from memoryd.core.types import Message, Role
from memoryd.sources.chat import (
    ImportedFact,
    RawRecord,
    build_message,
    error_location,
    extract_content_text,
    parse_label,
    parse_message_role,
    quote_value,
)

# Aliases are in order of precedence.
_COLUMN_ALIASES = {
    "content": ("content", "text", "message", "body", "msg", "value"),
    "role": ("role",),
    "speaker": ("sender", "author", "speaker", "from"),
    "name": ("name", "username"),
    "created_at": ("createdat", "timestamp", "datetime", "sentat", "createtime", "created", "ts"),
    "date": ("date",),
    "time": ("time",),
    "id": ("externalid", "messageid", "id"),
    "chat": (
        "chat",
        "chatid",
        "conversation",
        "conversationid",
        "session",
        "sessionid",
        "thread",
        "threadid",
    ),
    "space": ("space",),
    "audience": ("audience",),
    "user_id": (
        *("userid", "useruuid", "enduserid", "accountid", "customerid", "memberid", "personid", "ownerid"),
        *("senderid", "authorid", "fromid", "contactid", "visitorid", "playerid", "patientid", "uid"),
        *("useremail", "email", "user", "account"),
    ),
    "processed": ("factprocessed",),
    "fact": ("fact", "memory"),
    "subject": ("subject",),
    "frame": ("frame",),
}
_COLUMNS_BY_ALIAS = {
    name: (rank, column) for column, names in _COLUMN_ALIASES.items() for rank, name in enumerate(names)
}
# Speaker labels used in saved transcripts. Any other speaker gets the role `user`.
_SPEAKER_ROLES = {"you": "user"} | dict.fromkeys(("chatgpt", "claude", "gemini", "copilot"), "assistant")
_SPREADSHEET_SERIAL_DATE = re.compile(r"[2-7]\d{4}([.,]\d+)?", re.ASCII)
_YEAR_LAST_DATE = re.compile(r"\d\d?([./-])\d\d?\1\d{2,4}\b", re.ASCII)


@lru_cache(maxsize=256)
def _map_columns(names: tuple[str, ...]) -> dict[str, str]:
    matches = ((_COLUMNS_BY_ALIAS.get(re.sub(r"[\W_]", "", normalize_text(name))), name) for name in names)
    sorted_matches = sorted(
        ((ranked_column, name) for ranked_column, name in matches if ranked_column), reverse=True
    )
    return {column: name for (_, column), name in sorted_matches}


def normalize_row(record: RawRecord) -> RawRecord:
    """Return the recognised fields of `record` under their canonical column names."""
    return {column: record[name] for column, name in _map_columns(tuple(record)).items()}


def has_message_columns(names: Iterable[str]) -> bool:
    columns = _map_columns(tuple(names)).keys()
    return "content" in columns and bool(columns & {"role", "speaker"})


def has_fact_column(names: Iterable[str]) -> bool:
    return "fact" in _map_columns(tuple(names))


def find_user_id_column(names: Iterable[str]) -> str | None:
    return _map_columns(tuple(names)).get("user_id")


def read_user_id(row: RawRecord) -> str | None:
    value = row.get("user_id")
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, ("id", "uuid", "email", "name"))), value or None)
    with error_location("user id"):
        return _read_id(value) or None


def _read_id(value: object) -> str:
    # A spreadsheet turns the id 12 into 12.0.
    return re.sub(r"^(\d+)\.0$", r"\1", parse_label(value) or "")


def is_true(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "t", "true", "yes")


def _parse_row_time(row: RawRecord, zone: tzinfo, day_first: bool | None) -> datetime | None:
    parts = [row.get("created_at")] if "created_at" in row else [row.get("date"), row.get("time")]
    text = " ".join(str(part).strip() for part in parts if part is not None).strip()
    if _SPREADSHEET_SERIAL_DATE.fullmatch(text):
        seconds = round(float(text.replace(",", ".")) * 86400)
        return datetime(1899, 12, 30, tzinfo=zone) + timedelta(seconds=seconds)
    if not (date_match := _YEAR_LAST_DATE.match(text)):
        return parse_time(text, zone)
    # Only countries that put the day first write dates with dots.
    if day_first is not None or date_match[1] == ".":
        with suppress(ValueError, OverflowError):
            text = parse_date(text[:100], dayfirst=day_first is not False).isoformat()
    try:
        return parse_time(text, zone)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}, or import with --day-first or --month-first") from None


def _parse_role_and_name(row: RawRecord) -> tuple[str, object]:
    """Return the role and speaker name of `row`. A column such as `sender` may contain either."""
    speaker = parse_label(row.get("speaker"))
    with suppress(InvalidInputError):
        if not row.get("role"):
            normalized_speaker = normalize_text(speaker or "").rstrip(".:")
            return parse_role(_SPEAKER_ROLES.get(normalized_speaker, normalized_speaker)), row.get("name")
    if not row.get("role") and speaker:
        return Role.USER, row.get("name") or speaker
    return parse_message_role(normalize_text(str(row.get("role") or "")).rstrip(".:")), row.get(
        "name"
    ) or speaker


def parse_message(row: RawRecord, zone: tzinfo, day_first: bool | None = None) -> Message:
    if "content" not in row:
        raise InvalidInputError('a message needs its "content".')
    role, name = _parse_role_and_name(row)
    timestamp = _parse_row_time(row, zone, day_first)
    return build_message(
        role,
        extract_content_text(row["content"]),
        name=name,
        created_at=timestamp,
        external_id=_read_id(row.get("id")),
        # Other programs use this column name for a label, such as "public".
        audience=audience if str(audience := row.get("audience")).lstrip().startswith("[") else None,
    )


def parse_fact(row: RawRecord, zone: tzinfo, day_first: bool | None = None) -> ImportedFact:
    text = collapse_whitespace(sanitize_text(extract_content_text(row.get("fact", row.get("content")))))
    if len(text) > limits.FACT_CHARS:
        raise TooLargeError(f"a fact is longer than {limits.FACT_CHARS} characters. Split it.")
    frame = normalize_text(parse_label(row.get("frame")) or "real")
    if frame not in ("real", "story"):
        raise InvalidInputError(f"the frame {quote_value(frame)} is neither real nor story.")
    timestamp = _parse_row_time(row, zone, day_first)
    subject = parse_label(row.get("subject"))
    return ImportedFact(
        text,
        parse_label(row.get("space")),
        subject,
        "story" if frame == "story" else "real",
        timestamp,
        read_user_id(row),
    )
