"""ArrayRecord files of text or of tf.Example. They have an index of their own, so they are not scanned."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import shutil
from typing import Any, BinaryIO

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from ...runtime.errors import UsageError
from ...runtime.log import logger
from .records import COPY, BadRecord, RecordFile

_SAMPLE_BYTES = 1 << 19


def examine(file: RecordFile, stored: BinaryIO, copy: bool) -> RecordFile:
    """The digest covers the size and both ends of the file; the end lists the offset of every chunk."""
    if copy:  # ArrayRecord's reader takes a path, not an open file.
        with file.caching(COPY) as local:
            shutil.copyfileobj(stored, local, 1 << 24)
    size = os.path.getsize(file.local_path)
    digest = hashlib.sha256(size.to_bytes(8, "little"))
    with open(file.local_path, "rb") as local:
        for start in 0, max(0, size - _SAMPLE_BYTES):
            local.seek(start)
            digest.update(local.read(_SAMPLE_BYTES))
    with contextlib.closing(Reader(file)) as reader:
        if (group := re.search(r"group_size:(\d+)", reader.options)) and int(group[1]) > 1:
            logger.warning("%s has %s, so shuffled reads are slow. Write it with 1.", file.name, group[0])
        if reader.count:
            reader.read(0)  # A wrong column shows in the first record.
        return dataclasses.replace(file, records=reader.count, digest=digest.hexdigest())


class Reader:
    def __init__(self, file: RecordFile) -> None:
        # Grain installs this everywhere but on Windows, where the other formats must still work.
        from array_record.python.array_record_module import ArrayRecordReader

        self._file = file
        try:
            self._reader = ArrayRecordReader(
                file.local_path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15
            )
            if not self._reader.ok():
                self._reader.close()  # Raises the cause.
        except RuntimeError as error:
            raise UsageError(f"{file.name} is cut short or damaged: {error}") from None
        self.count: int = self._reader.num_records()
        self.options: str = self._reader.writer_options_string() or ""
        first = next(filter(None, map(self._raw, range(self.count))), b"")
        self._holds_examples = bool(_features(first))

    def read(self, index: int) -> bytes:
        raw = self._raw(index)
        try:
            return self._file.column.payload(self._value(raw) if self._holds_examples and raw else raw)
        except BadRecord as problem:
            raise self._file.error(index + 1, problem) from None

    def number(self, index: int) -> int:
        return index + 1

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # It repeats the error of a failed read.
            self._reader.close()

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
