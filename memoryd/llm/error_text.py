"""Extraction of a server's own description of an error, without the request or output that it quotes."""

import re
from collections.abc import Iterator
from typing import Any

from memoryd.llm.compatibility import parse_json

_MAX_CHARS = 4000
_MAX_DEPTH = 8
# Other fields, such as Groq's `failed_generation` and pydantic's `input`, contain chat text or model output.
_DESCRIPTION_FIELDS = (
    "error", "choices", "message", "msg", "code", "type", "param", "loc", "status", "reason",
    "detail", "details", "metadata", "raw", "retryDelay",
)  # fmt: skip
# A gateway embeds the upstream error in its own message, as JSON or as a Python literal.
_QUOTED_STRING = re.compile(
    r"""(?P<field>["'](?:error|message|msg|detail)["']:\s*)?"""
    r"""(?<!\w)(?P<quote>["'`])(?P<text>(?:\\.|(?!(?P=quote)(?!\w)).)*+)(?:(?P=quote)|\Z)""",
    re.DOTALL,
)
# llama.cpp and Ollama append the output that they could not parse.
_APPENDED_OUTPUT = re.compile(r"(failed to parse input|error parsing tool call).*", re.DOTALL)


def _remove_quotations(text: str) -> str:
    """Remove quoted phrases from `text`. A quoted single word, such as a parameter name, is kept."""

    def replace_quotation(match: re.Match[str]) -> str:
        if match["field"]:
            return _remove_quotations(match["text"])
        return " " if " " in match["text"] else match[0]

    return _QUOTED_STRING.sub(replace_quotation, _APPENDED_OUTPUT.sub(r"\1", text))


def _iter_descriptions(value: Any, field: str, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, dict):
        for name in _DESCRIPTION_FIELDS:
            yield from _iter_descriptions(value.get(name), name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_descriptions(item, field, depth + 1)
    elif isinstance(value, str):
        if isinstance(nested_value := parse_json(value), dict | list):
            yield from _iter_descriptions(nested_value, field, depth + 1)
        else:
            yield f"{field}: {_remove_quotations(value.lstrip()[:_MAX_CHARS].lower())}"


def decode_error_text(body: bytes) -> str:
    """Return the fields of `body` that describe the error, as lower-case `field: value` lines.

    The result is for matching only: it may still contain chat text or the key.
    """
    return "\n".join(_iter_descriptions(body.decode(errors="replace"), "body", 0)).lower()
