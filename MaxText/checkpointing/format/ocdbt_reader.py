"""Where the values of an OCDBT store lie. TensorStore decodes the index's nodes, and checks them.

Format 1 is read this way. Format 2 has a chunk table, and keeps its OCDBT index for stock Orbax.
"""

import bisect
import contextlib
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ...runtime.concurrency import threads
from ...runtime.errors import DamageError
from ...runtime.storage import Location, tensorstores
from .manifest import MAX_FILE_BYTES
from .ocdbt_writer import MANIFEST
from .range_reader import Span, Wanted, fetch, reading, twice_if_damaged


class OcdbtIndex:
    """Reads the manifest and each node when they are first needed, once for all threads."""

    def __init__(self, folder: Location, read_manifest: Callable[[], bytes]) -> None:
        self._folder, self._read_manifest = folder, read_manifest
        self._nodes: dict[str | None, Future[Any]] = {}
        self._lock = threading.Lock()

    def find(self, key: str, what: str) -> Span | bytes | None:
        """Where a value lies; the value itself if it is small enough for the index; None if there is none."""
        *_, found = self._descend(key.encode(), what)
        return _span(found) if isinstance(found, str) else found

    def file_to_blame(self, key: str) -> str:
        """The file that holds a value, or the damaged node above it. Empty if the index lacks the key."""
        file = MANIFEST
        with contextlib.suppress(DamageError):
            for found in self._descend(key.encode(), "the index"):
                if not isinstance(found, bytes):
                    file = _span(found).file if found else ""
        return file

    def _descend(self, key: bytes, what: str) -> Iterator[str | bytes | None]:
        """The reference of each node on the way to a key, before it is read, and last the key's entry."""
        reference = reading(what, lambda: self._node(None))
        while reference:
            yield reference
            node = reading(what, lambda: self._node(reference))  # noqa: B023
            if isinstance(node, dict):
                yield node.get(key)
                return
            child = node[max(0, bisect.bisect_right(node, key, key=lambda child: child["key"]) - 1)]
            prefix = child["subtree_common_prefix"]
            reference = child["location"] if key.startswith(prefix) else None
            key = key.removeprefix(prefix)
        yield None

    def _node(self, reference: str | None) -> Any:
        with self._lock:
            read = self._nodes.get(reference)
            if read is None or (read.done() and read.exception()):
                read = self._nodes[reference] = threads.start("reading an index", self._read, reference)
        return read.result()

    def _read(self, reference: str | None) -> str | list[Any] | dict[bytes, str | bytes] | None:
        """The root's reference, an inner node's children, or a leaf's values by key."""
        if reference is None:
            return _dump({MANIFEST: self._read_manifest()})["versions"][-1]["root"].get("location")
        span = _span(reference)

        def decode() -> Any:
            (stored,) = fetch(self._folder, [Wanted(span.file, span, MAX_FILE_BYTES)])
            return _dump({span.file: b"".join(stored)}, f"{reference.rsplit(':', 2)[0]}:0:{span.length}")

        node = twice_if_damaged(decode, lambda: [self._folder / span.file])
        if node["height"]:
            return node["entries"]
        return {
            entry["key"]: entry.get("indirect_value") or entry["inline_value"] for entry in node["entries"]
        }


def _dump(files: dict[str, bytes], node: str | None = None) -> Any:
    """From memory: reading a disk itself, TensorStore reports a device that has gone as a missing file."""
    import tensorstore

    with tensorstores.os_errors():
        return tensorstore.ocdbt.dump(tensorstores.in_memory(files), node).result()


def _span(reference: str) -> Span:
    _kind, folder, name, offset, length = reference.split(":")
    return Span(urllib.parse.unquote(folder + name), int(offset), int(length))
