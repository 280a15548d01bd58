"""Sample lorebooks and character cards in each supported format."""

import base64
import io
import json
import struct
import zipfile
import zlib

WORLD_INFO = {
    "name": "Harbour",
    "x_editor": {"zoom": 2},
    "entries": {
        "0": {
            "uid": 0,
            "key": ["lighthouse", "/bea(con|m)/i"],
            "keysecondary": ["night"],
            "selective": True,
            "selectiveLogic": 2,
            "comment": "The lighthouse",
            "content": "{{char}} keeps the lighthouse on Gull Rock.\r\n",
            "order": 7,
            "position": 4,
            "depth": 2,
            "probability": 40,
            "sticky": 3,
            "group": "places",
            "scanDepth": None,
            "delayUntilRecursion": False,
            "characterFilter": {"names": [], "tags": [], "isExclude": False},
            "x_colour": [1, {"a": None}],
        },
        "7": {"uid": 7, "key": [], "content": "潮は一日に二度満ちる。", "constant": True},
        "3": {"uid": 3, "key": ["ferry"], "content": "The ferry sank.", "disable": True},
        "4": {"uid": 4, "key": ["ferry"], "content": "The ferry sank.", "disable": True},
        "5": {"uid": 5, "key": ["odd"], "content": "half \ud83d and \0"},
        "6": {"uid": 6, "key": ["blank"], "content": ""},
    },
}

CHARACTER_BOOK = {
    "name": "Ilse's book",
    "scan_depth": 5,
    "extensions": {"x_book": True},
    "entries": [
        {
            "id": "a1",
            "keys": ["Brine"],
            "content": "@@depth 2\nBrine is Ilse's one-eyed cat.",
            "name": "Brine",
            "enabled": True,
            "insertion_order": 3,
            "case_sensitive": True,
            "priority": 9,
            "use_regex": True,
            "position": "after_char",
            "extensions": {"probability": 100, "exclude_recursion": True, "x_tool": {"v": 1}},
            "x_entry": "kept",
        },
        {"keys": ["wreck"], "content": "A wreck.", "enabled": False, "insertion_order": 1, "extensions": {}},
    ],
}

CHARACTER = {
    "name": "Ilse",
    "description": "{{char}} keeps a lighthouse and distrusts {{user}}.",
    "personality": "dry",
    "scenario": "A storm is coming.",
    "first_mes": "Shut the door.",
    "mes_example": "",
}
LOREBOOK_V3 = {"spec": "lorebook_v3", "data": CHARACTER_BOOK, "x_top": 1}


def build_card(version):
    data = CHARACTER | {"character_book": CHARACTER_BOOK, "extensions": {"x_card": 1}}
    return {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0", "data": data, "x_top": 1}


def encode_json(document):
    return json.dumps(document).encode()


def encode_png(**documents):
    """Return a 1x1 PNG with one base64 tEXt chunk for each of `documents`."""

    def build_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    text_chunks = [
        build_chunk(b"tEXt", keyword.encode() + b"\0" + base64.b64encode(encode_json(document)))
        for keyword, document in documents.items()
    ]
    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            header,
            build_chunk(b"IDAT", zlib.compress(b"\0\0")),
            *text_chunks,
            build_chunk(b"IEND", b""),
        ]
    )


def encode_charx(document):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("card.json", encode_json(document))
    return buffer.getvalue()
