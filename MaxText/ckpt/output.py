"""What the commands print: tables and JSON on stdout, progress on stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ..runtime.redaction import redact

EXIT_FOUND = 1
"""Damage or a difference was found, as with `cmp`."""
_SECONDS_BETWEEN_LINES = 10.0


def printable(text: object) -> str:
    """Hides secrets, and escapes control characters: a checkpoint must not drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in redact(str(text)))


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
    print(json.dumps(redact(json.loads(json.dumps(value, default=str), parse_constant=str)), indent=2))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_age(seconds: float) -> str:
    """In the largest unit that fits twice: 5400 -> "90 min"."""
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def progress_bar(label: str, total_bytes: int) -> Any:
    """A tqdm bar for work that turns out to be long: in place on a terminal, and else a line now and then."""
    import tqdm

    seconds, file = (0.5, sys.stderr) if sys.stderr.isatty() else (_SECONDS_BETWEEN_LINES, _Lines())
    return tqdm.tqdm(
        file=file,
        desc=printable(label),
        total=total_bytes,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=seconds,
        mininterval=seconds,
        leave=False,
        bar_format="{desc}: {percentage:.0f}% of {total_fmt}B, {rate_fmt}, {remaining} left",
    )


class _Lines:
    """Takes what tqdm would draw and erase on a terminal, and prints each drawing as a line."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)
