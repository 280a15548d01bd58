"""Replacement of encoded binary data in chat text, which has no meaning for a model or a search."""

import re

_MIN_BLOB_CHARS = 256
_MIN_LINE_CHARS = 60  # PEM wraps base64 at 64 columns, and MIME at 76
_BASE64 = "[A-Za-z0-9+/]"
_WRAPPED_BASE64 = rf"(?:{_BASE64}{{{_MIN_LINE_CHARS},}}+\r?\n){{3,}}+(?:{_BASE64}++={{0,2}}(?=$|[\r)\"'>]))?"
_BLOB = re.compile(
    r"\bdata:(?:(?P<media>image|audio|video)/|[a-z]{1,20}/)[\w.+-]{1,100}(?:;[\w.=+-]{1,100}){0,5}"
    rf"(?:(?<=;base64),(?:{_WRAPPED_BASE64}|[\w+/=%-]++)|,[^\s\"')>]{{{_MIN_BLOB_CHARS},}}+)"
    rf"|^{_WRAPPED_BASE64}"
    rf"|(?<![\w+/=%.-])(?P<run>[\w+/=%.-]{{{_MIN_BLOB_CHARS},}}+)",
    re.ASCII | re.MULTILINE,
)


def _get_placeholder(match: re.Match[str]) -> str:
    if match["run"] and not (re.search("[0-9]", match["run"]) and re.search("[A-Za-z]", match["run"])):
        return match[0]  # a ruler or an elongated word
    return f"[{match['media'] or 'data'}]" + ("\n" if match[0].endswith("\n") else "")


def replace_blobs(text: str) -> str:
    """Replace each data URI and each long base64 or hexadecimal run with `[image]`, `[data]` or the like."""
    may_contain_blob = "data:" in text or max(map(len, text.split()), default=0) >= _MIN_LINE_CHARS
    return _BLOB.sub(_get_placeholder, text) if may_contain_blob else text
