"""Input size limits, set well above normal use. docs/reliability.md lists them."""

from memoryd.core.errors import TooLargeError

REQUEST_BYTES = 32 * 2**20
REQUEST_NESTING = 64
REQUEST_VALUES = 1_000_000
MESSAGES_PER_CALL = 5_000
MESSAGE_CHARS = 1_000_000
NAME_CHARS = 255
NAME_BYTES = 850  # three names must fit one PostgreSQL index entry, of 2,704 bytes
NAME_LIMIT_TEXT = f"{NAME_CHARS} characters and {NAME_BYTES} bytes"
QUERY_CHARS = 100_000
RECALL_K = 200
INSTRUCTIONS_CHARS = 600  # sent with every extraction request
FACT_CHARS = 300
CUES_PER_FACT = 3
CUE_CHARS = 60
LORE_CHARS = 100_000
LORE_ENTRIES = 50_000
MAX_INJECTIONS_PER_SPACE = 50
UNPACKED_BYTES = 8 * 2**30


def build_nesting_error(subject: str) -> TooLargeError:
    """Return the error for JSON that exceeds `REQUEST_NESTING`. `subject` starts its message."""
    return TooLargeError(f"{subject} is nested more than {REQUEST_NESTING} levels deep.")


def truncate_name(name: str) -> str:
    return name[:NAME_CHARS].encode()[:NAME_BYTES].decode(errors="ignore")


TEMPORARY_FACT_SECONDS = 14 * 86_400  # the lifetime of a temporary fact that names no end
