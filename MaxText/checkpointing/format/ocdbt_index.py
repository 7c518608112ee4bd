"""Where the values of an OCDBT store lie. TensorStore decodes the index's nodes, and checks them."""

import bisect
import contextlib
import functools
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import tensorstore as ts

from ...runtime import threads
from ...runtime.errors import DamageError
from ...runtime.storage import Location
from . import ocdbt as stores


class Span(NamedTuple):
    """Bytes of a file in the store's folder. A length of None means all of them."""

    file: str
    offset: int = 0
    length: int | None = None


class OcdbtIndex:
    """Reads the manifest and each node when they are first needed, once for all threads."""

    def __init__(self, items: Location, read_manifest: Callable[[], bytes]) -> None:
        self._files, self._read_manifest = stores.open_files(items), read_manifest
        self._nodes: dict[str | None, Future[Any]] = {}
        self._lock = threading.Lock()

    def find(self, key: str, what: str) -> Span | bytes | None:
        """Where a value lies; the value itself if it is small enough for the index; None if there is none."""
        *_, found = self._descend(key.encode(), what)
        return _span(found) if isinstance(found, str) else found

    def file_to_blame(self, key: str) -> str:
        """The file that holds a value, or the damaged node above it. Empty if the index lacks the key."""
        file = stores.OCDBT_MANIFEST
        with contextlib.suppress(DamageError):
            for found in self._descend(key.encode(), "the index"):
                if not isinstance(found, bytes):
                    file = _span(found).file if found else ""
        return file

    def _descend(self, key: bytes, what: str) -> Iterator[str | bytes | None]:
        """The reference of each node on the way to a key, before it is read, and last the key's entry."""
        reference = stores.reading(what, functools.partial(self._node, None))
        while reference:
            yield reference
            node = stores.reading(what, functools.partial(self._node, reference))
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
                read = (
                    threads.submit(self._read_node, reference)
                    if reference
                    else threads.submit(self._read_root)
                )
                self._nodes[reference] = read
        return read.result()

    def _read_root(self) -> str | None:
        memory = ts.KvStore.open("memory://").result()
        memory[stores.OCDBT_MANIFEST] = self._read_manifest()
        return ts.ocdbt.dump(memory).result()["versions"][-1]["root"].get("location")

    def _read_node(self, reference: str) -> list[Any] | dict[bytes, str | bytes]:
        """An inner node's children, or a leaf's values by key."""
        node = ts.ocdbt.dump(self._files, reference).result()
        if node["height"]:
            return node["entries"]
        return {
            entry["key"]: entry.get("indirect_value") or entry["inline_value"] for entry in node["entries"]
        }


def _span(reference: str) -> Span:
    _kind, folder, name, offset, length = reference.split(":")
    return Span(urllib.parse.unquote(folder + name), int(offset), int(length))
