"""What the commands print: tables and JSON on stdout, progress on stderr."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from ..runtime.log import format_bytes

EXIT_FOUND = 1
"""Damage or a difference was found, as with `cmp`."""


def printable(text: object) -> str:
    """Escapes control characters: a checkpoint may come from anyone, and must not drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(*lines: object) -> None:
    for line in lines:
        print(printable(line))


def table(rows: Iterable[Sequence[object]], align: str = "", indent: str = "") -> list[str]:
    """Lines with aligned columns. `align` has a "<" or ">" for each of the first few."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{(align[number : number + 1] or '<')}{width}" for number, width in enumerate(widths)]
    return [indent + "  ".join(map(format, row, formats)).rstrip() for row in cells]


def print_json(value: Any) -> None:
    """Strict JSON, which has no NaN or Infinity: these become strings."""
    print(json.dumps(json.loads(json.dumps(value, default=str), parse_constant=str), indent=2))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_age(seconds: float) -> str:
    """In the largest unit that fits twice: 5400 -> "90 min"."""
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


class Meter:
    """Shows how far long work has come: in place on a terminal, and else as a line now and then.

    with Meter("Verifying", total_bytes) as meter:
        meter.advance(chunk.nbytes)
    """

    def __init__(self, label: str, total_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._label, self._total, self._clock = printable(label), total_bytes, clock
        self._in_place = sys.stderr.isatty()
        self._period = 0.5 if self._in_place else 10.0
        self._started = self._shown = clock()
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if (now := self._clock()) - self._shown < self._period:
                return
            self._shown = now
            percent = math.floor(100 * self._done / max(self._total, 1))
            rate = format_bytes(self._done / (now - self._started))
            line = f"{self._label}: {percent}% of {format_bytes(self._total)}, {rate}/s"
            print(f"\r{line}\x1b[K" if self._in_place else f"{line}\n", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._in_place and self._shown > self._started:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
