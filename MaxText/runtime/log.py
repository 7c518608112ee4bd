"""One logger for the whole product, and the way quantities are written in it."""

import logging
import sys
import traceback
from typing import TextIO

from .redaction import redact

logger = logging.getLogger("maxtext")


def _redact_record(record: logging.LogRecord) -> bool:
    """On the logger, so that it holds for a program's own handlers too."""
    if (shown := redact(message := record.getMessage())) != message:
        record.msg, record.args = shown, ()
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


logger.addFilter(_redact_record)


class _Formatter(logging.Formatter):
    default_msec_format = "%s.%03d"

    def __init__(self, timestamps: bool) -> None:
        super().__init__()
        self._timestamps = timestamps

    def format(self, record: logging.LogRecord) -> str:
        """The time comes last, since scripts know our lines by how they begin."""
        level = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        when = f"  [{self.formatTime(record)}]" * getattr(record, "timestamp", self._timestamps)
        first, newline, rest = super().format(record).partition("\n")
        return level + first + when + newline + rest


def log_to_console(quiet: bool = False, timestamps: bool = False) -> None:
    """For entry points: news goes to stdout (unless `quiet`), warnings and errors to stderr."""
    news, trouble = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    news.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble.setLevel(logging.WARNING)
    for handler in (news, trouble):
        handler.setFormatter(_Formatter(timestamps))
    logger.handlers = [news, trouble]
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = lambda kind, error, trace: print_traceback(error)
    logger.propagate = False
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def log_to_stream(stream: TextIO) -> None:
    """After `log_to_console`: every line also goes there, with its time."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(timestamps=True))
    logger.addHandler(handler)


def print_traceback(error: BaseException) -> None:
    sys.stderr.write(redact("".join(traceback.format_exception(error))))


def format_bytes(count: float) -> str:
    """1536 -> "1.5 KiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
