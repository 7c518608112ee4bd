"""Sources: numbered documents, from a set of files or from nothing."""

import bisect
import collections
import concurrent.futures
import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..runtime.errors import UsageError
from . import formats
from .tokenizer import Tokenizer

# Shuffling visits every file all the time, and each source of a mixture must leave room for the others.
_MOST_OPEN_FILES = max(16, os.sysconf("SC_OPEN_MAX") // 32) if hasattr(os, "sysconf") else 64
_REQUESTS = 64  # At a time, for the records of files in a bucket.
_NOTHING = np.empty(0, np.int32)


class Source(Protocol):
    """A Grain random-access source of documents. A document that is filtered out is empty."""

    name: str
    digest: str
    checksum: str
    """Of the files whose digests do not cover all of them. Empty if there are none."""
    is_slow: bool
    """Whether a stream should announce its next documents to `expect`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> np.ndarray: ...

    def expect(self, index: int) -> None:
        """Begins to fetch a document that will be asked for."""

    def describe(self, index: int) -> str:
        """Where a person finds the document."""

    def close(self) -> None:
        """Closes what is open. The source stays usable."""


def parse_mixture(flag: str, text: str) -> list[tuple[str, float]]:
    """Splits "pattern,weight;pattern,weight". A lone pattern needs no weight."""
    parts = [part.strip() for part in text.split(";") if part.strip()]
    if not parts:
        raise UsageError(f"{flag} is empty. Name some files, or set dataset_type=synthetic.")
    if len(parts) == 1 and not re.search(r",\s*[-+.\deE]*$", parts[0]):
        return [(parts[0], 1.0)]
    mixture = []
    for part in parts:
        pattern, _, number = part.rpartition(",")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not pattern.strip() or not 0 <= weight < math.inf:
            raise UsageError(f"{flag}: {part!r} is not a pattern, a comma and a weight of 0 or more.")
        mixture.append((pattern.strip(), weight))
    if not any(weight for _, weight in mixture):
        raise UsageError(f"{flag}: every weight is 0.")
    return mixture


@dataclasses.dataclass
class FileSource:
    """The records of some files, in order, tokenized and between their BOS and EOS."""

    name: str
    files: Sequence[formats.RecordFile]
    tokenizer: Tokenizer
    min_tokens: int
    vocab_size: int

    def __post_init__(self) -> None:
        self._files = [file for file in self.files if file.records]
        self.digest = hashlib.sha256("".join(file.digest for file in self._files).encode()).hexdigest()[:16]
        checksums = "".join(file.checksum for file in self._files)
        self.checksum = checksums and hashlib.sha256(checksums.encode()).hexdigest()[:16]
        self._starts = [0, *itertools.accumulate(file.records for file in self._files)]
        self._readers: collections.OrderedDict[int, formats.Reader] = collections.OrderedDict()
        self._remote = [file.is_remote for file in self._files]
        self.is_slow = any(self._remote)
        self._fetching: dict[int, concurrent.futures.Future[bytes]] = {}
        self._pool: concurrent.futures.Executor | None = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        which, record = self._place(index)
        fetching, encoder = self._fetching.pop(index, None), self.tokenizer.load()
        tokens = encoder.encode(fetching.result() if fetching else self._reader(which).read(record))
        if len(tokens) < self.min_tokens:
            return _NOTHING
        parts = [part for part in (encoder.bos, tokens, encoder.eos) if len(part)]
        document = np.concatenate(parts, dtype=np.int32)
        if (largest := document.max()) >= self.vocab_size:
            problem = f"token {largest} is beyond vocab_size={self.vocab_size}"
            raise self._files[which].error(self._reader(which).number(record), problem)
        return document if len(document) > 1 else _NOTHING  # One token alone has nothing to predict.

    def expect(self, index: int) -> None:
        which, record = self._place(index)
        if self._remote[which] and index not in self._fetching:
            self._pool = self._pool or concurrent.futures.ThreadPoolExecutor(_REQUESTS, "maxtext-data")
            self._fetching[index] = self._pool.submit(self._reader(which).fetcher(record))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool, self._fetching = None, {}
        while self._readers:
            self._readers.popitem()[1].close()

    def describe(self, index: int) -> str:
        which, record = self._place(index)
        return self._files[which].place(self._reader(which).number(record))

    def _place(self, index: int) -> tuple[int, int]:
        which = bisect.bisect_right(self._starts, index) - 1
        return which, index - self._starts[which]

    def _reader(self, which: int) -> formats.Reader:
        if which not in self._readers:
            if len(self._readers) >= _MOST_OPEN_FILES:
                self._readers.popitem(last=False)[1].close()
            self._readers[which] = formats.open_reader(self._files[which])
        self._readers.move_to_end(which)
        return self._readers[which]


@dataclasses.dataclass
class SyntheticSource:
    """Random documents that fill one row each. Low ids are commoner, so there is something to learn."""

    name: str
    length: int
    vocab_size: int

    def __post_init__(self) -> None:
        self.digest, self.checksum, self.is_slow = f"vocab_size={self.vocab_size}", "", False

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> np.ndarray:
        # A hash, unlike NumPy's generators, is certain to give the same values in every version.
        noise = hashlib.shake_128(f"{self.name}/{index}".encode()).digest(4 * (self.length + 1))
        uniform = np.frombuffer(noise, "<u4") / 2**32
        return (uniform * uniform * self.vocab_size).astype(np.int32)

    def expect(self, index: int) -> None:
        pass

    def describe(self, index: int) -> str:
        return f"{self.name}, document {index}"

    def close(self) -> None:
        pass


def rebuild(fields: dict[str, Any]) -> Source:
    """The inverse of `dataclasses.asdict`, for either kind of source."""
    if "files" not in fields:
        return SyntheticSource(**fields)
    files = [
        formats.RecordFile(**file | {"column": formats.Column(**file["column"])}) for file in fields["files"]
    ]
    tokenizer = Tokenizer(**fields["tokenizer"])
    return FileSource(fields["name"], files, tokenizer, fields["min_tokens"], fields["vocab_size"])
