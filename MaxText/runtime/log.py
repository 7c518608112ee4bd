"""One logger for the whole product, and the way quantities are written in it."""

import logging
import sys

logger = logging.getLogger("maxtext")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


def log_to_console(quiet: bool = False) -> None:
    """For entry points: news goes to stdout (unless `quiet`), warnings and errors to stderr."""
    news, trouble = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    news.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble.setLevel(logging.WARNING)
    trouble.setFormatter(_Formatter())
    logger.handlers = [news, trouble]
    logger.propagate = False
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def format_bytes(count: float) -> str:
    """1536 -> "1.5 KiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
