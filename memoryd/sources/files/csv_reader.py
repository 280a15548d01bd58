"""CSV parser that detects the separator and allows rows above the header."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.sources.chat import UnrecognisedFormatError, error_location, quote_value
from memoryd.sources.files.json_reader import LocatedRecord, encode_utf8

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 20
_MAX_LINE_CHARS = 4 * limits.MESSAGE_CHARS

csv.field_size_limit(_MAX_LINE_CHARS)


def _read_lines(stream: IO[str]) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_CHARS), ""), 1):
        with error_location(f"line {line_number}"):
            if len(line) == _MAX_LINE_CHARS:
                raise TooLargeError(f"it is longer than {_MAX_LINE_CHARS:,} characters.")
            encode_utf8(line)
        yield line.removeprefix("\ufeff")


def read_records(stream: IO[str], is_header: Callable[[list[str]], bool]) -> Iterator[LocatedRecord]:
    """Yield the rows below the first line that `is_header` accepts, or nothing if there is no such line."""
    lines = _read_lines(stream)
    candidates = (
        (line_number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1)
        for separator in _SEPARATORS
    )
    if not (header_match := next((candidate for candidate in candidates if is_header(candidate[2])), None)):
        return
    header_line, separator, header = header_match
    duplicate_names = (name for name, count in Counter(header).items() if name.strip() and count > 1)
    if duplicate_name := next(duplicate_names, None):
        raise InvalidInputError(
            f"line {header_line}: two columns are called {quote_value(duplicate_name)}. Rename one."
        )
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    column_count = max(index for index, name in enumerate(header, 1) if name.strip())
    row_count = 0
    while True:
        location = f"line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InvalidInputError(f"{location}: not valid CSV ({error}). Check its quotes.") from None
        if cells is None and not row_count:
            raise UnrecognisedFormatError("it has column names but no rows.")
        if cells is None:
            return
        if any(cell.strip() for cell in cells[column_count:]):
            raise InvalidInputError(
                f"{location}: more fields than column names. Quote any text that holds {separator!r}."
            )
        # Concatenated files repeat the header.
        if any(cell.strip() for cell in cells) and cells != header:
            row_count += 1
            yield location, dict(zip(header, cells, strict=False))
