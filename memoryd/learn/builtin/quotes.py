"""Rendering and parsing of quotation sequences, such as: Ana on 2031-04-02: "…" "…" Ben: "…"."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from memoryd.core.text import collapse_whitespace, truncate_text
from memoryd.learn.builtin.clauses import split_sentences

_MAX_QUOTE_CHARS = 200
_QUOTE = re.compile(r' ?(?:(?P<day>\d{4}-\d\d-\d\d): )?(?:(?P<head>[^"]{1,80}): )?"(?P<words>[^"]*)"')


@dataclass(frozen=True, slots=True)
class Quote:
    attribution: str  # speaker and date; empty for unquoted prose
    text: str

    def __str__(self) -> str:
        return render_quotes([self])


def build_quote(attribution: str, text: str) -> Quote:
    return Quote(
        truncate_text(attribution.replace('"', "'"), 70),
        truncate_text(collapse_whitespace(text).replace('"', "'"), _MAX_QUOTE_CHARS),
    )


def render_quotes(quotes: Iterable[Quote]) -> str:
    return " ".join(
        f"{attribution}: " + " ".join(f'"{quote.text}"' for quote in group)
        if attribution
        else " ".join(q.text for q in group)
        for attribution, group in groupby(quotes, lambda quote: quote.attribution)
    )


def parse_quotes(text: str) -> Iterator[Quote]:
    """Yield the quotations in the rendered `text`, then any remaining prose by sentence.

    Each quotation comes with its preceding date.
    """
    offset, attribution, day = 0, "", ""
    while (match := _QUOTE.match(text, offset)) and (attribution or match["head"]):
        offset, attribution, day = match.end(), match["head"] or attribution, match["day"] or day
        yield Quote(f"{attribution} on {day}" if day else attribution, match["words"])
    yield from (Quote("", sentence) for sentence in split_sentences(text[offset:]))
