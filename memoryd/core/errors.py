"""User-facing errors. Each message is one line that states the cause and, if known, the fix."""


class MemorydError(Exception):
    """Base class of the errors that the user can act on."""

    http_status = 500


class InvalidInputError(MemorydError):
    """A setting, argument, request or file is invalid. Nothing was changed."""

    http_status = 400


class ForbiddenError(MemorydError):
    """The token is not authorized for this space or action."""

    http_status = 403


class NotFoundError(MemorydError):
    """The requested resource does not exist."""

    http_status = 404


class TooLargeError(InvalidInputError):
    """The input exceeds a documented limit."""

    http_status = 413


class JobFailedError(MemorydError):
    """Extraction or consolidation could not be completed. Its rows are kept."""

    http_status = 502


class UnavailableError(MemorydError):
    """The database or a model is unavailable. A later retry may succeed."""

    http_status = 503


def describe_missing_extra(extra: str) -> str:
    """Return the error message for the optional dependency group `extra`, which is not installed."""
    return (
        f"The extra `{extra}` is not installed. In memoryd's source directory, run "
        f"`uv tool install --python 3.14 '.[{extra}]'`, "
        f"or `.venv/bin/pip install -e '.[{extra}]'` if you use make."
    )
