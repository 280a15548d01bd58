"""Parsing of the API's error responses, for its clients."""

import json


def parse_error_message(body: bytes) -> str | None:
    """Return the message in the error response `body`, or None if it is not in memoryd's format."""
    try:
        return str(json.loads(body)["error"]["message"])
    except ValueError, LookupError, TypeError:
        return None
