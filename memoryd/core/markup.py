"""Finding and removing delimited blocks in chat text. Delimiters in code or in quotes are plain text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

_LITERAL = (
    r"^[ \t]{0,8}(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+)(?s:.*?)(?:(?P=fence)[`~]*[ \t]*\r?$|\Z)"
    r"|(?<!`)(?P<ticks>`{1,3})(?!`).+?(?<!`)(?P=ticks)(?!`)"
    r"|\*\*</?[\w:]{1,30}>\*\*|(?<=\w) <[\w:]{1,30}></[\w:]{1,30}>"  # a bold tag, or an empty pair
    r'|(?<![\\\w])"(?:\\.|[^"\\\n])*+"'
)
_FLAGS = re.IGNORECASE | re.MULTILINE


@dataclass(frozen=True)
class BlockFormat:
    """`opening` and `closing` are regular expressions without capturing groups."""

    opening: str
    closing: str
    leading_only: bool = False  # a block only at the start of the text
    may_be_unclosed: bool = False  # extends to the end of the text; a leading block always may
    may_be_unopened: bool = False  # a chat template can put `opening` in the prompt


@cache
def _compile_scanner(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?P<markup>{pattern})|{_LITERAL}", _FLAGS)


def _is_mentioned(match: re.Match[str]) -> bool:
    """Return True if `match` is used as a word in a sentence, as in: what does <think> mean?"""
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 1]
    if match[0].startswith(("</", "[/")) and match.string.endswith((". ", "! ", "? "), 0, match.start()):
        return False  # it follows the last sentence of a block
    return before in (" ", "(", "'", "“", "‘") and after in (*" .,;:?!)'”’", "")


def find_markup(pattern: str, text: str, start: int = 0) -> re.Match[str] | None:
    """Return the first match of `pattern` from `start` that is not in code, quoted or used as a word."""
    matches = _compile_scanner(pattern).finditer(text, start)
    return next((match for match in matches if match["markup"] and not _is_mentioned(match)), None)


def _find_block_end(block_format: BlockFormat, text: str, start: int) -> int | None:
    """Return the index after the closing delimiter, or None if the block is not closed.

    Backticks inside a block may be unbalanced, so only those adjacent to the delimiter count as quoting it.
    """
    for match in re.compile(block_format.closing, _FLAGS).finditer(text, start):
        if not (text.endswith("`", 0, match.start()) and text.startswith("`", match.end())):
            return match.end()
    return None


@cache
def _join_delimiters(formats: tuple[BlockFormat, ...]) -> str:
    closings = [block_format.closing for block_format in formats if block_format.may_be_unopened]
    return "|".join([*(block_format.opening for block_format in formats), *closings])


def _find_blocks(text: str, formats: tuple[BlockFormat, ...], closed_only: bool) -> Iterator[tuple[int, int]]:
    index = block_end = 0
    is_leading, unclosed_formats = True, set[BlockFormat]()
    while match := find_markup(_join_delimiters(formats), text, index):
        index = match.end()
        is_leading = is_leading and not text[block_end : match.start()].strip()
        opened_format = next(
            (block_format for block_format in formats if re.match(block_format.opening, match[0], _FLAGS)),
            None,
        )
        if opened_format is None:
            block_end, is_leading = index, True
            yield 0, index
        elif opened_format not in unclosed_formats and (is_leading or not opened_format.leading_only):
            end = _find_block_end(opened_format, text, index)
            if end is None and (closed_only or not (is_leading or opened_format.may_be_unclosed)):
                unclosed_formats.add(opened_format)
            else:
                index = block_end = end or len(text)
                yield match.start(), index


def remove_blocks(text: str, formats: tuple[BlockFormat, ...], *, closed_only: bool = False) -> str:
    """Return `text` without the blocks in `formats`. With `closed_only`, an unclosed block is kept."""
    if not re.search(_join_delimiters(formats), text, _FLAGS):
        return text
    parts, index = list[str](), 0
    for start, end in _find_blocks(text, formats, closed_only):
        if start == 0:
            parts.clear()
        parts.append(text[index:start])
        index = end
    return "".join(parts) + text[index:]
