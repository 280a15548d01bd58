"""Conversion of lore entries from and to SillyTavern's World Info schema and the character card schema.

An imported entry is stored unmodified. Export overwrites only the changed fields, so a round trip is exact.
"""

import copy
from typing import Any, Literal

from memoryd.core.text import sanitize_text
from memoryd.core.types import Json
from memoryd.formats.entry import LorebookEntry

EntryDialect = Literal["world_info", "card"]

# Entry field: its World Info name, and its card names by precedence. "x.y" is y inside the object x.
_SUPPORTED_FIELDS = {
    "title": ("comment", ("comment", "name")),
    "text": ("content", ("content",)),
    "keys": ("key", ("keys",)),
    "secondary_keys": ("keysecondary", ("secondary_keys",)),
    "selective": ("selective", ("selective",)),
    "constant": ("constant", ("constant",)),
    "disable": ("disable", ("enabled",)),
    "order": ("order", ("insertion_order",)),
    "logic": ("selectiveLogic", ("extensions.selectiveLogic",)),
    "scan_depth": ("scanDepth", ("extensions.scan_depth",)),
    "case_sensitive": ("caseSensitive", ("extensions.case_sensitive", "case_sensitive")),
    "whole_words": ("matchWholeWords", ("extensions.match_whole_words",)),
    "ignore_budget": ("ignoreBudget", ("extensions.ignore_budget",)),
    "exclude_recursion": ("excludeRecursion", ("extensions.exclude_recursion",)),
    "prevent_recursion": ("preventRecursion", ("extensions.prevent_recursion",)),
    "delay_until_recursion": ("delayUntilRecursion", ("extensions.delay_until_recursion",)),
}

# World Info fields that are preserved but not interpreted, with their names in a card entry's `extensions`.
_PASSTHROUGH_FIELDS = {
    "position": "position",
    "displayIndex": "display_index",
    "probability": "probability",
    "useProbability": "useProbability",
    "depth": "depth",
    "role": "role",
    "outletName": "outlet_name",
    "group": "group",
    "groupOverride": "group_override",
    "groupWeight": "group_weight",
    "useGroupScoring": "use_group_scoring",
    "automationId": "automation_id",
    "vectorized": "vectorized",
    "sticky": "sticky",
    "cooldown": "cooldown",
    "delay": "delay",
    "triggers": "triggers",
    "matchPersonaDescription": "match_persona_description",
    "matchCharacterDescription": "match_character_description",
    "matchCharacterPersonality": "match_character_personality",
    "matchCharacterDepthPrompt": "match_character_depth_prompt",
    "matchScenario": "match_scenario",
    "matchCreatorNotes": "match_creator_notes",
}

ID_FIELD: dict[EntryDialect, str] = {"world_info": "uid", "card": "id"}


def get_field_names(field: str, dialect: EntryDialect) -> tuple[str, ...]:
    world_info, card = _SUPPORTED_FIELDS[field]
    return (world_info,) if dialect == "world_info" else card


def parse_entry(raw_entry: Json, dialect: EntryDialect) -> LorebookEntry:
    """Parse `raw_entry` in `dialect`. Raise pydantic's ValidationError for a field of the wrong type."""
    fields: Json = {"selective": dialect == "world_info"}
    for field in _SUPPORTED_FIELDS:
        values = (_get_field(raw_entry, name) for name in get_field_names(field, dialect))
        if (value := next((v for v in values if v is not None and v != ""), None)) is not None:
            fields[field] = _sanitize_value(value)
    entry = LorebookEntry.model_validate(fields)
    if dialect == "card" and "disable" in fields:
        entry.disable = not entry.disable
    return entry


def serialize_entry(
    entry: LorebookEntry, dialect: EntryDialect, original: Json | None, original_dialect: EntryDialect
) -> Json:
    if original is not None and original_dialect == dialect:
        raw_entry = copy.deepcopy(original)
        original_values = parse_entry(original, dialect).model_dump(mode="json")
    else:
        raw_entry, original_values = convert_passthrough_fields(original or {}, original_dialect, dialect), {}
    for field, value in entry.model_dump(mode="json").items():
        if field not in original_values or original_values[field] != value:
            if dialect == "card" and field == "disable":
                value = not value
            primary_name, *alias_names = get_field_names(field, dialect)
            present_aliases = [name for name in alias_names if name in raw_entry and original_values]
            for name in (primary_name, *present_aliases):
                _set_field(raw_entry, name, value)
    return raw_entry


def convert_passthrough_fields(original: Json, source: EntryDialect, target: EntryDialect) -> Json:
    """Return the uninterpreted and unknown fields of `original`, in the `target` dialect."""
    remaining_fields = copy.deepcopy(original)
    for field in _SUPPORTED_FIELDS:
        _pop_field(remaining_fields, get_field_names(field, source)[0])
    if source == "card":
        is_before_card = remaining_fields.pop("position", None) == "before_char"
        remaining_fields["position"] = 0 if is_before_card else 1
        for name, card_name in _PASSTHROUGH_FIELDS.items():
            if (value := _pop_field(remaining_fields, f"extensions.{card_name}")) is not None:
                remaining_fields[name] = value
    remaining_fields.pop(ID_FIELD[source], None)
    if target == "world_info":
        return {"position": 0, "addMemo": True} | remaining_fields
    card = {
        name: remaining_fields.pop(name) for name in ("priority", "use_regex") if name in remaining_fields
    }
    extensions = (
        remaining_fields.pop("extensions") if isinstance(remaining_fields.get("extensions"), dict) else {}
    )
    return {
        "use_regex": False,
        "position": "after_char" if remaining_fields.get("position") else "before_char",
        "extensions": extensions
        | {_PASSTHROUGH_FIELDS.get(name, name): value for name, value in remaining_fields.items()},
    } | card


def _sanitize_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_sanitize_value(item) for item in value]
    return sanitize_text(value) if isinstance(value, str) else value


def _resolve_field_path(raw_entry: Json, name: str) -> tuple[Json, str]:
    parent_name, _, field_name = name.rpartition(".")
    parent = raw_entry.get(parent_name) if parent_name else raw_entry
    return parent if isinstance(parent, dict) else {}, field_name


def _get_field(raw_entry: Json, name: str) -> Any:
    parent, field_name = _resolve_field_path(raw_entry, name)
    return parent.get(field_name)


def _pop_field(raw_entry: Json, name: str) -> Any:
    parent, field_name = _resolve_field_path(raw_entry, name)
    return parent.pop(field_name, None)


def _set_field(raw_entry: Json, name: str, value: Any) -> None:
    parent, field_name = _resolve_field_path(raw_entry, name)
    parent[field_name] = value
    if "." in name:
        raw_entry["extensions"] = parent
