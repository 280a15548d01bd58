"""The part of the extraction prompt that asks who heard each message, in a chat with several characters."""

from dataclasses import replace

from memoryd.core.text import normalize_text
from memoryd.core.types import Json
from memoryd.learn.prompts.schema import (
    STRING_SCHEMA,
    PromptTemplate,
    build_array_schema,
    build_object_schema,
    escape_prompt_text,
    get_object_list,
    get_referenced_items,
    get_text_list,
)
from memoryd.learn.protocol import ExtractionBatch

_INSTRUCTIONS = """
private: messages that only some CHARACTERS witness: a whisper, or while one has left the scene. from: \
message numbers; heard_by: those who do. [] if all hear everything, or if unsure."""
_SCHEMA = build_array_schema(
    build_object_schema(**{"from": STRING_SCHEMA}, heard_by=build_array_schema(STRING_SCHEMA))
)


def _is_group(batch: ExtractionBatch) -> bool:
    return len(batch.characters) > 1


def extend_prompt(prompt: PromptTemplate, batch: ExtractionBatch) -> PromptTemplate:
    if not _is_group(batch):
        return prompt
    schema = build_object_schema(**prompt.schema["properties"], private=_SCHEMA)
    return replace(prompt, instructions=prompt.instructions + _INSTRUCTIONS, schema=schema)


def render_characters(batch: ExtractionBatch) -> list[str]:
    labels = (
        escape_prompt_text(name) + " (did not hear the last message)" * (name in batch.absent)
        for name in batch.characters
    )
    return ["CHARACTERS " + "; ".join(labels)] if _is_group(batch) else []


def parse_witnesses(reply: Json, batch: ExtractionBatch) -> dict[int, list[str]]:
    """Map the id of each private message to its witnesses. An item that names no character is ignored."""
    witnesses: dict[int, list[str]] = {}
    for item in get_object_list(reply, "private", required=False) if _is_group(batch) else ():
        labels = {normalize_text(label).removesuffix(" (ai)") for label in get_text_list(item, "heard_by")}
        # A model may shorten "Mira Vale" to "Mira".
        names = [
            name
            for name in batch.characters
            if labels & {normalize_text(name), normalize_text(name).partition(" ")[0]}
        ]
        if 0 < len(names) < len(batch.characters):
            witnesses |= {message.id: names for message in get_referenced_items(item, "from", batch.messages)}
    return witnesses
