"""ArrayRecord files of text or of tf.Example. They have an index of their own, so they are not parsed."""

import contextlib
import dataclasses
import filecmp
import functools
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ...runtime.errors import UsageError
from ...runtime.log import logger
from ...runtime.storage import PARTIAL_SUFFIX, DiskLocation, Location, locate
from .records import COPY, TOKEN_ID, BadRecord, Column, RecordFile
from .room import Room

_SAMPLE_BYTES = 1 << 19


def examine(file: RecordFile, stored: BinaryIO, room: Room) -> RecordFile:
    """Positions of formats 1 and 2 know only the digest, of the size and both ends."""
    if file.is_remote and not file.name.startswith("gs://"):  # ArrayRecord's reader knows no other bucket.
        room.expect_whole_copies(locate(file.name))
        with file.caching(COPY) as local:
            shutil.copyfileobj(stored, local, 1 << 24)
    location = locate(file.path)
    size, version = location.size(), repr(location.version())
    file = dataclasses.replace(file, checksum=_checksum(location, version), version=version)
    digest = hashlib.sha256(size.to_bytes(8, "little"))
    for start in 0, max(0, size - _SAMPLE_BYTES):
        digest.update(location.read_range(start, min(size, _SAMPLE_BYTES)))
    with contextlib.closing(Reader(file)) as reader:
        if (group := re.search(r"group_size:(\d+)", reader.options)) and int(group[1]) > 1:
            logger.warning("%s has %s, so shuffled reads are slow. Write it with 1.", file.name, group[0])
        if reader.count:
            reader.read(0)  # A wrong column shows in the first record.
        return dataclasses.replace(file, records=reader.count, digest=digest.hexdigest())


@functools.cache
def _checksum(location: Location, version: str) -> str:
    return f"{location.crc32c():08x}"


class Reader:
    def __init__(self, file: RecordFile) -> None:
        # Grain installs this everywhere but on Windows, where the other formats must still work.
        from array_record.python.array_record_module import ArrayRecordReader

        self._file, self._location = file, locate(file.path)
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):  # Its client has another name for this.
            os.environ.setdefault("CLOUD_STORAGE_EMULATOR_ENDPOINT", emulator)
        try:
            self._reader = ArrayRecordReader(
                file.path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15
            )
            if not self._reader.ok():
                self._reader.close()  # Raises the cause.
        except RuntimeError as error:
            raise UsageError(f"{file.name} is cut short or damaged: {error}") from None
        self._require_unchanged()
        self.count: int = self._reader.num_records()
        self.options: str = self._reader.writer_options_string() or ""
        first = next(filter(None, map(self._raw, range(self.count))), b"")
        self._holds_examples = bool(_features(first))

    def read(self, index: int) -> bytes:
        raw = self._raw(index)
        if self._location.capabilities.file_system:  # In a bucket, that would double the requests.
            self._require_unchanged()
        try:
            return self._file.column.payload(self._value(raw) if self._holds_examples and raw else raw)
        except BadRecord as problem:
            raise self._file.error(index + 1, problem) from None

    def fetcher(self, index: int) -> Callable[[], bytes]:
        return functools.partial(self.read, index)

    def number(self, index: int) -> int:
        return index + 1

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # It repeats the error of a failed read.
            self._reader.close()

    def _require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # An open file may be moved.
            version = repr(self._location.version())
            if version != self._file.version and _checksum(self._location, version) != self._file.checksum:
                raise UsageError(f"{self._file.path} has changed since this launch began.")

    def _raw(self, index: int) -> bytes:
        try:
            return self._reader.read([index])[0]
        except RuntimeError as error:
            raise self._file.error(index + 1, f"the file is damaged ({error})") from None

    def _value(self, raw: bytes) -> object:
        column, features = self._file.column, _features(raw)
        if not features:
            raise BadRecord("the record is not a tf.Example, as the first in the file is")
        if column.name not in features:
            raise column.missing(features)
        feature = features[column.name]
        texts = list(feature.bytes_list.value)
        if len(texts) > 1:
            raise BadRecord(f"column {column.name!r} holds {len(texts)} texts, not one")
        return texts[0] if texts else list(feature.int64_list.value or feature.float_list.value)


class RemoteReader:
    """Opening takes several requests, so the first thread that reads does it, and not the one that asks."""

    def __init__(self, file: RecordFile) -> None:
        self._open, self._lock = functools.cache(lambda: Reader(file)), threading.Lock()

    def read(self, index: int) -> bytes:
        with self._lock:
            reader = self._open()
        return reader.read(index)

    def fetcher(self, index: int) -> Callable[[], bytes]:
        return functools.partial(self.read, index)

    def number(self, index: int) -> int:
        return index + 1

    def close(self) -> None:
        """The connection ends when the last fetcher has gone."""


class HoldsOtherData(FileExistsError):
    """A file is never replaced, since a run may depend on it."""


def write(target: DiskLocation, records: Iterable[bytes]) -> int:
    """Writes a file for shuffled reading, which appears whole. Returns the number of records.

    Raises:
        HoldsOtherData: `target` exists, with other bytes.
    """
    from array_record.python.array_record_module import ArrayRecordWriter

    partial, count = target.parent / f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}", 0
    target.parent.make_folder()
    try:
        with contextlib.closing(ArrayRecordWriter(partial.path, "group_size:1")) as writer:
            for record in records:
                writer.write(record)
                count += 1
        if not target.exists():
            partial.sync()
            partial.rename(target)
        elif not filecmp.cmp(partial.path, target.path, shallow=False):
            raise HoldsOtherData(target.path)
    except RuntimeError as error:
        raise OSError(f"Cannot write {target}: {error}") from None
    finally:
        partial.remove_file()
    return count


def example(column: Column, payload: bytes) -> bytes:
    """The tf.Example with this one feature."""
    made = _example_type()()
    feature = made.features.feature.add(key=column.name).value
    if column.tokenized:
        feature.int64_list.value.extend(np.frombuffer(payload, TOKEN_ID).tolist())
    else:
        feature.bytes_list.value.append(payload)
    return made.SerializeToString()


def _features(raw: bytes) -> dict[str, Any]:
    """The features of a tf.Example by name; none if this is something else."""
    try:
        return {entry.key: entry.value for entry in _example_type().FromString(raw).features.feature}
    except message.DecodeError:
        return {}


@functools.cache
def _example_type() -> Any:
    """tf.Example's schema, declared here so that reading it takes no TensorFlow."""
    Field = descriptor_pb2.FieldDescriptorProto
    one, many = Field.LABEL_OPTIONAL, Field.LABEL_REPEATED
    messages: dict[str, list[tuple[Any, Any, str]]] = {
        "Example": [(one, "Features", "features")],
        "Features": [(many, "Entry", "feature")],
        "Entry": [(one, Field.TYPE_STRING, "key"), (one, "Feature", "value")],
        "Feature": [(one, "Bytes", "bytes_list"), (one, "Floats", "float_list"), (one, "Ints", "int64_list")],
        "Bytes": [(many, Field.TYPE_BYTES, "value")],
        "Floats": [(many, Field.TYPE_FLOAT, "value")],
        "Ints": [(many, Field.TYPE_INT64, "value")],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        declared = schema.message_type.add(name=name)
        for number, (label, kind, field) in enumerate(fields, 1):
            typed = {"type": Field.TYPE_MESSAGE, "type_name": kind} if kind in messages else {"type": kind}
            declared.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
