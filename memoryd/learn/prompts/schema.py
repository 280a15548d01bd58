"""Builders and parsers for response schemas.

They use the JSON Schema subset that every server accepts: objects, arrays, strings and enums.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from memoryd.core.text import collapse_whitespace, sanitize_text
from memoryd.core.types import Json
from memoryd.llm.client import InvalidResponseError

STRING_SCHEMA: Json = {"type": "string"}


@dataclass(frozen=True)
class PromptTemplate:
    job: str
    instructions: str
    schema: Json


def build_object_schema(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def build_array_schema(item: Json) -> Json:
    return {"type": "array", "items": item}


def build_enum_schema(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def escape_prompt_text(text: str) -> str:
    """Collapse `text` to one line, so that it cannot imitate another message or section."""
    return collapse_whitespace(text)


def get_text_field(reply: Json, field: str) -> str:
    value = reply.get(field)
    if isinstance(value, dict | list) and value:
        raise InvalidResponseError(f"The LLM's reply has no text in `{field}`.")
    return collapse_whitespace(sanitize_text(str(value))) if value else ""


def get_object_list(reply: Json, field: str, required: bool = True) -> list[Json]:
    items = reply.get(field) if required else reply.get(field) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InvalidResponseError(f"The LLM's reply has no list of objects in `{field}`.")
    return items


def get_text_list(reply: Json, field: str) -> list[str]:
    value = reply.get(field) or []
    items = value if isinstance(value, list) else str(value).split(",")
    return [
        text for item in items if isinstance(item, str) and (text := collapse_whitespace(sanitize_text(item)))
    ]


def parse_numbers(reply: Json, field: str) -> list[int]:
    """Parse the integers in `reply[field]`, accepting 3, "3,5", [3, 5], "K3" and "3-5"."""
    numbers: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:\s*-\s*(\d{1,3})\b)?", str(reply.get(field) or "")):
        numbers += range(int(first), int(last or first) + 1)
    return list(dict.fromkeys(numbers))


def get_referenced_items[T](reply: Json, field: str, items: Sequence[T]) -> list[T]:
    """Return the `items` at the 1-based indexes in `reply[field]`, ignoring indexes out of range."""
    return [items[number - 1] for number in parse_numbers(reply, field) if 1 <= number <= len(items)]
