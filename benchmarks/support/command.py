"""What the scripts share: a command line that picks parts, and tables."""

import argparse
from collections.abc import Callable, Mapping, Sequence

from MaxText.ckpt.output import table

Parts = Mapping[str, Callable[[argparse.Namespace], None]]


def parser_for(description: str | None, parts: Parts) -> argparse.ArgumentParser:
    def part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", type=part, default=list(parts), help="all, if none is named")
    return parser


def show(title: str, rows: Sequence[Sequence[object]], names: int = 1) -> None:
    """The first row is the header, and the first `names` columns hold no figures."""
    print(f"\n{title}", *table(rows, "<" * names + ">" * len(rows[0]), indent="  "), sep="\n", flush=True)
