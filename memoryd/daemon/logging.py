"""Logging set-up: console format in a terminal, JSON under systemd.

Logs never contain message text or keys.
"""

import logging
import os
import sys
import traceback

import structlog
from structlog.typing import EventDict, Processor


def _redact_exception(_: object, __: str, event: EventDict) -> EventDict:
    """Replace the exception in `event` with its type and stack locations.

    Its message may contain chat text.
    """
    info = event.pop("exc_info", None)
    error = sys.exception() if info is True else info[1] if isinstance(info, tuple) else info
    if isinstance(error, BaseException):
        frames = traceback.extract_tb(error.__traceback__)
        project_frames = [f for f in frames if f"{os.sep}memoryd{os.sep}" in f.filename] or frames
        event["error"] = type(error).__name__
        event["at"] = [f"{f.filename.rpartition(os.sep)[2]}:{f.lineno} {f.name}" for f in project_frames[-6:]]
    return event


def set_up_logging(level: str) -> None:
    under_systemd = "JOURNAL_STREAM" in os.environ and not sys.stderr.isatty()
    renderer: Processor = (
        structlog.processors.JSONRenderer()
        if under_systemd
        else structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())
    )
    shared_processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
        _redact_exception,
    ]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *shared_processors, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        formatter(
            foreign_pre_chain=shared_processors, processors=[formatter.remove_processors_meta, renderer]
        )
    )
    # Libraries log request contents at debug level, so `level` applies only to memoryd's loggers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("memoryd").setLevel(level.upper())
    # APScheduler warns when a job is still running at its next interval, which is normal for polling.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
