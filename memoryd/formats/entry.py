"""The format-independent model of a lore entry."""

import re
from enum import IntEnum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

_DECORATORS = re.compile(r"\A(?:@@[^\n]*(?:\n|\Z))+")
_NAME_MACRO = re.compile(r"\{\{(char|user)\}\}|<(bot|char|user)>", re.IGNORECASE)


class SecondaryKeyLogic(IntEnum):
    """The condition on an entry's secondary keys, with SillyTavern's numeric values."""

    ANY = 0
    NOT_ALL = 1
    NONE = 2
    ALL = 3


def _coerce_key_list(keys: Any) -> Any:
    """Convert `keys` to a list. Some editors write a single key or a comma-separated string."""
    if isinstance(keys, str):
        return [key.strip() for key in ([keys] if keys.startswith("/") else keys.split(",")) if key.strip()]
    return [key for key in keys if key is not None] if isinstance(keys, list) else keys


KeyList = Annotated[list[str], BeforeValidator(_coerce_key_list)]


class ActivationRules(BaseModel):
    """The conditions that activate an entry. A field that is None uses the `[lore]` setting."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    keys: KeyList = []
    secondary_keys: KeyList = []
    selective: bool = True
    logic: SecondaryKeyLogic = SecondaryKeyLogic.ANY
    constant: bool = False
    disable: bool = False
    order: int | float = 100
    scan_depth: int | None = None
    case_sensitive: bool | None = None
    whole_words: bool | None = None
    ignore_budget: bool = False
    exclude_recursion: bool = False
    prevent_recursion: bool = False
    delay_until_recursion: int = 0


class LorebookEntry(ActivationRules):
    title: str = ""
    text: str = ""


def split_decorators(text: str) -> tuple[list[str], str]:
    """Return the names of the leading `@@` lines of `text`, and the text without those lines."""
    match = _DECORATORS.match(text)
    if not match:
        return [], text
    return [line.split()[0].lstrip("@") for line in match[0].split("\n") if line], text[match.end() :]


def expand_name_macros(text: str, char: str, user: str) -> str:
    """Replace `{{char}}` and `{{user}}`, and the older `<BOT>` and `<USER>`."""
    return _NAME_MACRO.sub(lambda m: user if (m[1] or m[2]).lower() == "user" else char, text)
