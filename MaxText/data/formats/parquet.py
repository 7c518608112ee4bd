"""Parquet. It decodes a page at a time, so a shuffled read needs a copy of the column."""

from collections.abc import Iterator
from typing import BinaryIO

from ...runtime.errors import UsageError
from ..extras import require
from .records import BadRecord, Record, RecordFile


def scan(file: RecordFile, stored: BinaryIO) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet", f"Reading {file.name}")
    parquet = require("pyarrow.parquet", "parquet", f"Reading {file.name}")
    number = 1
    try:
        # With no buffer size, a whole row group is read at once, and that may be the whole file.
        table = parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
        if file.column.name not in table.schema_arrow.names:
            raise UsageError(f"{file.name}: {file.column.missing(table.schema_arrow.names)}.")
        for batch in table.iter_batches(256, columns=[file.column.name], use_threads=False):
            for value in batch.column(0).to_pylist():
                yield Record(number, file.column.payload(value))
                number += 1
    except BadRecord as problem:
        raise file.error(number, problem) from None
    except (arrow.ArrowInvalid, UnicodeError) as error:
        raise UsageError(f"{file.name} is cut short or damaged: {error}") from None
