"""Adaptation of a response schema to a request: its outline in the prompt, and length limits."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from memoryd.core.text import estimate_tokens

TOKENS_PER_ITEM = 18  # input tokens per item allowed in a bounded list


def _iter_field_names(schema: Mapping[str, Any]) -> Iterator[str]:
    for name, subschema in schema.get("properties", {}).items():
        yield name
        yield from _iter_field_names(subschema.get("items", subschema))


def _format_schema(schema: Mapping[str, Any]) -> str:
    if "properties" in schema:
        return (
            "{"
            + ", ".join(
                f'"{name}": {_format_schema(subschema)}' for name, subschema in schema["properties"].items()
            )
            + "}"
        )
    if "items" in schema:
        return f"[{_format_schema(schema['items'])}]"
    if "enum" in schema:
        return " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    return str(schema.get("type", "string"))


def append_schema_hint(system: str, schema: Mapping[str, Any]) -> str:
    """Append an outline of `schema` to the prompt `system`, unless it already describes it.

    Servers do not show the schema to the model, and some require the word JSON in the prompt.
    """
    if "json" in system.lower() and all(name in system for name in _iter_field_names(schema)):
        return system
    return f"{system}\n\nReply with one JSON object of this shape: {_format_schema(schema)}"


def add_length_limits(schema: dict[str, Any], user: str, max_chars: int = 1800) -> dict[str, Any]:
    """Return `schema` with `maxItems` and `maxLength` proportional to `user`.

    Not every server accepts them.
    """
    if "properties" in schema:
        properties = schema["properties"].items()
        return schema | {
            "properties": {
                name: add_length_limits(subschema, user, max_chars) for name, subschema in properties
            }
        }
    if "items" in schema:
        max_items = 1 + estimate_tokens(user) // TOKENS_PER_ITEM
        return schema | {
            "maxItems": max_items,
            "items": add_length_limits(schema["items"], user, max_chars=400),
        }
    return (
        schema | {"maxLength": min(max_chars, max(100, len(user)))}
        if schema == {"type": "string"}
        else schema
    )
