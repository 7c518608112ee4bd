"""What all formats share: the facts about a file, and the checks on a record."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from ...runtime.errors import UsageError
from ...runtime.log import format_bytes
from ...runtime.storage import PARTIAL_SUFFIX, locate

MAX_RECORD_BYTES = 64 << 20
TOKEN_ID = np.dtype("<i4")
COPY = "records"
CONVERT = "python -m MaxText.data.convert 'PATTERN' OUT"

# Columns that give away data for instruction tuning.
_DIALOGUES = {
    "chat": [{"messages"}, {"conversations"}, {"conversation"}],
    "prompt and completion": [
        *({"prompt", answer} for answer in ("completion", "response")),
        *({"instruction", answer} for answer in ("output", "response")),
        {"question", "answer"},
        {"chosen", "rejected"},
    ],
}


class BadRecord(ValueError):
    """What is wrong with a record. Whoever knows the file and the line turns it into a `UsageError`."""


def too_large() -> BadRecord:
    return BadRecord(f"the record is larger than {format_bytes(MAX_RECORD_BYTES)}; split it")


def _dialogue(kind: str) -> str:
    return (
        f"These are {kind} records, but this trainer learns from plain text, with a loss on every token. "
        "Write each as one text, as tokenizer.apply_chat_template(messages, tokenize=False) in transformers "
        "does, and set add_bos=false add_eos=false if that text has its own marks"
    )


@dataclasses.dataclass(frozen=True)
class Column:
    """The part of a record to train on: text, or token ids."""

    name: str
    tokenized: bool

    def missing(self, present: Collection[str]) -> BadRecord:
        names = ", ".join(map(repr, sorted(present))) or "none"
        problem = f"there is no column {self.name!r} (train_data_columns); the columns are {names}"
        kinds = [kind for kind, signs in _DIALOGUES.items() if any(sign <= set(present) for sign in signs)]
        return BadRecord(f"{problem}. {_dialogue(kinds[0])}" if kinds else problem)

    def payload(self, value: object) -> bytes:
        """A value in the one form that leaves this package: UTF-8, or an array of `TOKEN_ID`."""
        if value is None or value in ("", b"", []):
            return b""
        payload = self._ids(value) if self.tokenized else self._text(value)
        if len(payload) > MAX_RECORD_BYTES:
            raise too_large()
        return payload

    def _text(self, value: object) -> bytes:
        if isinstance(value, str | bytes):
            return _utf8(value)
        advice = ""
        if isinstance(value, list):
            is_chat = isinstance(value[0], dict)
            advice = f". {_dialogue('chat')}" if is_chat else "; for token ids, set tokenize_train_data=false"
        raise BadRecord(f"column {self.name!r} holds {value!r:.40}, which is not text{advice}")

    def _ids(self, value: object) -> bytes:
        if isinstance(value, str | bytes):
            raise BadRecord("the record is text, but tokenize_train_data=false asks for token ids")
        if not isinstance(value, list) or set(map(type, value)) != {int}:
            raise BadRecord(f"column {self.name!r} holds {value!r:.40}, which is not a list of integers")
        for token in min(value), max(value):
            if not 0 <= token < 2**31:
                raise BadRecord(f"{token} is not a token id")
        return np.array(value, TOKEN_ID).tobytes()


def _utf8(value: str | bytes) -> bytes:
    """Half a surrogate pair, as of an emoji that a length limit cut through, becomes U+FFFD."""
    try:
        text = value if isinstance(value, str) else value.decode(errors="surrogatepass")
    except UnicodeError as error:
        raise not_unicode(error) from None
    try:
        return text.encode()
    except UnicodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def not_unicode(error: UnicodeError) -> BadRecord:
    return BadRecord(f"the text is not valid Unicode ({error}); save the file as UTF-8")


@dataclasses.dataclass(frozen=True)
class RecordFile:
    """An examined file. `digest` identifies its contents; `cached` has the sizes of the files in `folder`.

    An ArrayRecord file's `digest` covers only its ends. It also has the `checksum` of all its bytes, and the
    `version` of `path` that had them.
    """

    name: str
    column: Column
    folder: str
    format: str
    records: int = 0
    digest: str = ""
    cached: dict[str, int] = dataclasses.field(default_factory=dict)
    checksum: str = ""
    version: str = ""

    @property
    def path(self) -> str:
        """Where the records are read."""
        return f"{self.folder}/{COPY}" if COPY in self.cached else self.name

    @property
    def is_remote(self) -> bool:
        """Whether each record costs a request, so that they should be fetched ahead."""
        return not locate(self.path).capabilities.file_system

    def place(self, number: int) -> str:
        """A line, row or record, counted from 1."""
        unit = {"parquet": "row", "arrayrecord": "record", "tfrecord": "record"}.get(self.format, "line")
        return f"{self.name}, {unit} {number}"

    def error(self, number: int, problem: object) -> UsageError:
        return UsageError(f"{self.place(number)}: {problem}.")

    @contextlib.contextmanager
    def caching(self, name: str) -> Iterator[BinaryIO]:
        """Writes a file in `folder` and adds it to `cached`. It appears whole, so hosts may race."""
        os.makedirs(self.folder, exist_ok=True)
        partial = f"{self.folder}/{name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
        try:
            with open(partial, "wb") as file:
                yield file
                self.cached[name] = file.tell()
            os.replace(partial, f"{self.folder}/{name}")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)


class Record(NamedTuple):
    """A record as a scan finds it: `raw` is the bytes at `start` from which `payload` was parsed."""

    number: int
    payload: bytes
    start: int = 0
    raw: bytes = b""


class Reader(Protocol):
    """An open file, for one thread."""

    def read(self, index: int) -> bytes:
        """The payload of a record."""

    def fetcher(self, index: int) -> Callable[[], bytes]:
        """For a remote file: `read`, as a call that any thread can make, even after `close`."""

    def number(self, index: int) -> int:
        """The line, row or record at which a person would look for it."""

    def close(self) -> None: ...
