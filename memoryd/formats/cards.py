"""Parsing of V1, V2 and V3 character cards from JSON, PNG or CHARX files."""

import base64
import io
import json
import struct
import zipfile
import zlib
from typing import Any, NoReturn

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.types import Json

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZIP_END_SIGNATURE = b"PK\x05\x06"
_DESCRIPTION_FIELDS = ("description", "personality", "scenario", "first_mes")


def read_document(data: bytes) -> Json:
    """Return the JSON object in `data`, a card or lorebook file in JSON, PNG or CHARX format."""
    if data.startswith(_PNG_SIGNATURE):
        data = _extract_png_json(data)
    elif data.startswith(b"PK") or (data.startswith(b"\xff\xd8") and _ZIP_END_SIGNATURE in data):
        data = _extract_charx_json(data)  # which may follow a JPEG cover
    if len(data) > limits.REQUEST_BYTES:
        raise TooLargeError(
            f"A card or lorebook may hold {limits.REQUEST_BYTES // 2**20} MB of JSON at most."
        )
    try:
        document = json.loads(data, parse_constant=_reject_constant)
    except UnicodeError:
        raise InvalidInputError("The file is not UTF-8 JSON, a PNG card or a CHARX card.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"The file is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidInputError("The file holds no card or lorebook: its JSON is not an object.")
    _check_nesting(document)
    return document


def get_card_fields(document: Json) -> Json | None:
    """Return the character's fields, or None if `document` is not a card."""
    if str(document.get("spec")).startswith("chara_card") and isinstance(document.get("data"), dict):
        return dict(document["data"])
    is_flat_card = "name" in document and "entries" not in document
    return document if is_flat_card and any(field in document for field in _DESCRIPTION_FIELDS) else None


def extract_prompt_parts(document: Json) -> dict[str, str]:
    """Return the parts that the card `document` adds to the static tier of a prompt."""
    fields = get_card_fields(document)
    if fields is None:
        raise InvalidInputError("The file is not a character card.")
    text_fields = {name: value.strip() for name, value in fields.items() if isinstance(value, str)}
    personality = text_fields.get("personality") and "{{char}}'s personality: " + text_fields["personality"]
    examples = text_fields.get("mes_example") and "Example dialogue:\n" + text_fields["mes_example"]
    return {
        "char": text_fields.get("nickname") or text_fields.get("name", ""),
        "system": text_fields.get("system_prompt", ""),
        "scenario": text_fields.get("scenario", ""),
        "card": "\n\n".join(filter(None, (text_fields.get("description"), personality, examples))),
    }


def _extract_png_json(data: bytes) -> bytes:
    texts: dict[bytes, bytes] = {}
    offset = len(_PNG_SIGNATURE)
    while offset + 8 <= len(data):
        chunk_size, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IEND":
            break
        if offset + chunk_size + 12 > len(data):
            raise InvalidInputError("The PNG file is truncated. Download or export it again.")
        if chunk_type == b"tEXt":
            keyword, _, text = data[offset + 8 : offset + 8 + chunk_size].partition(b"\0")
            texts[keyword.lower()] = text
        offset += chunk_size + 12
    encoded = texts.get(b"ccv3") or texts.get(b"chara")
    if not encoded:
        raise InvalidInputError("The PNG holds no character card. Image hosts and editors often strip it.")
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise InvalidInputError("The card inside the PNG is damaged: it is not valid base64.") from None


def _extract_charx_json(data: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, archive.open("card.json") as card:
            return card.read(limits.REQUEST_BYTES + 1)
    except KeyError:
        raise InvalidInputError("The archive is not a CHARX card: it has no card.json.") from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError) as error:
        raise InvalidInputError(f"The CHARX archive cannot be read: {error}.") from None


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _check_nesting(document: Json) -> None:
    level: list[Any] = [document]
    for _ in range(limits.REQUEST_NESTING):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise limits.build_nesting_error("The file's JSON")
