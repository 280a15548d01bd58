"""JSON Lines export, and its atomic import."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError
from memoryd.core.types import MemoKind
from memoryd.core.validation import get_first_error
from memoryd.store.database import Database, Session, SpaceTransaction
from memoryd.store.erasure import chat_names
from memoryd.store.messages import source_chats
from memoryd.store.transfer import dump, export_records, load
from memoryd.store.transfer.export_records import ExportRecord

_MAX_LINE_BYTES = 2 * limits.REQUEST_BYTES
_PARSER: TypeAdapter[ExportRecord] = TypeAdapter(Annotated[ExportRecord, Field(discriminator="type")])


def is_export_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            first_bytes = file.readline(100)
    except OSError:
        return False
    return b"".join(first_bytes.split()).startswith(b'{"type":"memoryd-export"')


def stream_jsonl(session: Session, spaces: Sequence[str], is_full_export: bool) -> Iterator[str]:
    record_count = 0
    for record in chain(
        [dump.build_header(session, is_full_export)],
        *(dump.stream_space_records(session, space) for space in spaces),
    ):
        record_count += 1
        yield to_json(record, inf_nan_mode="null").decode() + "\n"
    yield export_records.EndRecord(lines=record_count).model_dump_json() + "\n"


def _parse_record(text: bytes) -> ExportRecord:
    if len(text) >= _MAX_LINE_BYTES:
        raise InvalidInputError(f"it is over the limit of {_MAX_LINE_BYTES // 2**20} MB")
    try:
        return _PARSER.validate_json(text)
    except ValidationError as error:
        first_error = get_first_error(error.errors())
        if first_error.type == "json_invalid":
            raise InvalidInputError("it is not valid JSON") from None
        raise InvalidInputError(
            f"bad {'.'.join(first_error.location[1:]) or 'type'}: {first_error.reason}"
        ) from None


def _validate_record_order(
    record: ExportRecord, previous_record: ExportRecord | None, line_number: int
) -> None:
    if (
        isinstance(record, export_records.HeaderRecord)
        and not 1 <= record.version <= export_records.EXPORT_VERSION
    ):
        raise InvalidInputError(
            f"it has version {record.version} of the format, which this memoryd cannot read"
        )
    if (
        previous_record is None
        or isinstance(record, export_records.HeaderRecord)
        or isinstance(previous_record, export_records.EndRecord)
    ):
        is_in_order = previous_record is None and isinstance(record, export_records.HeaderRecord)
    elif isinstance(record, export_records.SpaceRecord | export_records.EndRecord):
        is_in_order = True
    else:
        is_in_order = (
            type(previous_record)
            in export_records.RECORD_ORDER[: export_records.RECORD_ORDER.index(type(record)) + 1]
        )
    if not is_in_order:
        raise InvalidInputError(f"a {record.type} line cannot stand here")
    if isinstance(record, export_records.EndRecord) and record.lines != line_number - 1:
        raise InvalidInputError(
            f"it counts {record.lines:,} lines before it, but there are {line_number - 1:,}"
        )


def _read_records(path: Path) -> Iterator[ExportRecord]:
    previous_record, line_number = None, 0
    try:
        with path.open("rb") as file:
            for line_number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                _validate_record_order(record := _parse_record(text), previous_record, line_number)
                yield (previous_record := record)
        if not isinstance(previous_record, export_records.EndRecord):
            raise InvalidInputError("the file is cut short after it")
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}, line {line_number}: {error}. Nothing was imported.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None


@dataclass
class ExportImportReport:
    spaces: list[str] = field(default_factory=list)
    added: Counter[str] = field(default_factory=Counter)  # by kind
    forgotten_count: int = 0  # items skipped because they match a tombstone
    turn_ids: set[int] = field(default_factory=set)  # of the export's messages, new or not

    def __str__(self) -> str:
        labels = {"message": "messages", MemoKind.FACT: "facts", MemoKind.LORE: "lore entries"}
        counts_text = ", ".join(f"{name} {self.added[kind]:,}" for kind, name in labels.items())
        target_text = repr(self.spaces[0]) if len(self.spaces) == 1 else f"{len(self.spaces)} spaces"
        summary = (
            f"Restored {target_text}: {counts_text}."
            if self.added.total()
            else f"The export adds nothing to {target_text}."
        )
        return summary + (
            f" Left out as forgotten: {self.forgotten_count:,}." if self.forgotten_count else ""
        )


def _replace_chat_names(
    space_records: Iterator[ExportRecord], space: str, replacement_names: dict[tuple[str, str], str]
) -> Iterator[ExportRecord]:
    """Yield `space_records` with erased chat names set to `replacement_names`.

    An older export still has the original names.
    """
    for record in space_records:
        if isinstance(record, export_records.MessageRecord | export_records.SourceChatRecord):
            record.chat = replacement_names.get((space, record.chat), record.chat)
        elif isinstance(record, export_records.MemoRecord) and record.kind in (
            MemoKind.SUMMARY,
            MemoKind.RECAP,
        ):
            record.subject = replacement_names.get((space, record.subject), record.subject)
        yield record


def import_jsonl(db: Database, path: Path, space: str | None) -> ExportImportReport:
    """Import the export at `path` in one transaction. `space` renames the export's only space."""
    # Validate the whole file in a first pass, before the database is locked.
    names, replacement_names = list[str](), dict[tuple[str, str], str]()
    message_times = defaultdict[tuple[str, str], set[float]](set)  # by space and chat
    with db.read() as session:
        for record in _read_records(path):
            if isinstance(record, export_records.SpaceRecord):
                names.append(record.name)
            elif isinstance(record, export_records.MessageRecord):
                message_times[names[-1], record.chat].add(record.said_at)
            elif isinstance(record, export_records.SourceChatRecord) and space in (None, names[-1]):
                name = chat_names.get_replacement_name(session, record.source, record.key)
                replacement_names |= {(names[-1], record.chat): name} if name else {}
    if space and len(names) > 1:
        raise InvalidInputError(
            f"{path} holds {len(names)} spaces. Leave out --space, or export one of them alone."
        )
    report, section_index, memo_ids = ExportImportReport(), 0, dict[int, int]()

    def get_section_index(record: ExportRecord) -> int:
        nonlocal section_index
        section_index += isinstance(record, export_records.SpaceRecord | export_records.EndRecord)
        return section_index

    with db.transaction() as session:
        for section_records in (group for _, group in groupby(_read_records(path), get_section_index)):
            first_record = next(section_records)
            if isinstance(first_record, export_records.HeaderRecord):
                load.import_state(session, first_record.state)
            elif isinstance(first_record, export_records.SpaceRecord):
                loader = load.SpaceLoader(
                    SpaceTransaction.begin(session, space or first_record.name), first_record, memo_ids
                )
                report.forgotten_count += loader.load_records(
                    _replace_chat_names(section_records, first_record.name, replacement_names)
                    if replacement_names
                    else section_records
                )
                report.added += loader.added_counts
                report.spaces.append(space or first_record.name)
    with db.read() as session:
        for (name, chat), times in message_times.items():
            stored = source_chats.list_turn_metadata(
                session, space or name, replacement_names.get((name, chat), chat)
            )
            report.turn_ids.update(turn.id for turn in stored if turn.said_at in times)
    return report
