"""Checks of names and messages that a caller supplies, before they are stored."""

from memoryd.core import limits
from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.parsing import parse_role
from memoryd.core.text import sanitize_text
from memoryd.core.types import Message


def validate_label(field_name: str, label: str | None) -> None:
    """Raise an error that names `field_name` if `label` has invalid characters or is too long."""
    if label and label != sanitize_text(label):
        raise InvalidInputError(f"The {field_name} contains a NUL or an invalid Unicode character.")
    if label and label != limits.truncate_name(label):
        raise TooLargeError(f"The {field_name} is over the limit of {limits.NAME_LIMIT_TEXT}.")


def validate_message(message: Message) -> None:
    """Raise an error for a `message` that ingestion would mark as unreadable."""
    parse_role(message.role)
    validate_label("name", message.name)
    validate_label("message id", message.external_id)
    if len(message.content) > limits.MESSAGE_CHARS:
        raise TooLargeError(f"A message is over the limit of {limits.MESSAGE_CHARS:,} characters.")
