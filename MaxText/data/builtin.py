"""The quick start's text: the language reference that ships with Python, so that nothing is downloaded."""

import json
import zlib
from collections.abc import Iterator

from ..runtime.errors import UsageError
from ..runtime.storage import DiskLocation

PREFIX = "builtin:"
_NAMES = ("builtin:pydoc_train", "builtin:pydoc_eval")
_PARAGRAPHS_PER_DOCUMENT = 4
_EVAL_ONE_IN = 20


def write_once(name: str, cache: DiskLocation) -> DiskLocation:
    """The named text as JSON Lines. It is never rewritten, since each Python version words it differently."""
    if name not in _NAMES:
        raise UsageError(f"There is no {name}; there are {' and '.join(_NAMES)}.")
    file = cache / f"{name.removeprefix(PREFIX)}.jsonl"
    if not file.exists():
        documents = _documents(held_out=name.endswith("eval"))
        file.write_bytes("".join(json.dumps({"text": text}) + "\n" for text in documents).encode())
    return file


def _documents(held_out: bool) -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics quote each other at length, so the split is by distinct paragraph.
    distinct = dict.fromkeys(
        part for _, text in sorted(topics.items()) for part in text.strip().split("\n\n")
    )
    paragraphs = [part for part in distinct if (zlib.crc32(part.encode()) % _EVAL_ONE_IN == 0) == held_out]
    for start in range(0, len(paragraphs), _PARAGRAPHS_PER_DOCUMENT):
        yield "\n\n".join(paragraphs[start : start + _PARAGRAPHS_PER_DOCUMENT])
