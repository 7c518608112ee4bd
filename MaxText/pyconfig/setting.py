"""A flag as it was written, before its text is read as a value."""

import dataclasses
import difflib
from collections.abc import Iterable

from ..runtime.redaction import redact


@dataclasses.dataclass(frozen=True)
class Setting:
    """A flag's text, and where it was set. A list or a mapping from a file is there as JSON."""

    key: str
    text: str
    origin: str
    is_default: bool = False
    is_nested: bool = False

    def __str__(self) -> str:
        text = redact({self.key: self.text})[self.key]
        text = f"{text[:60]}..." if self.is_nested and len(text) > 60 else text
        return f"{self.key}={text or repr('')} ({self.origin})"


Settings = dict[str, Setting]


def suggestion(word: str, known: Iterable[str], cutoff: float) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""
