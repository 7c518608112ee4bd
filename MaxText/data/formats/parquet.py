"""Parquet. It decodes a page at a time, so a shuffled read needs a copy of the column."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO

from ...runtime.errors import UsageError
from ..extras import require
from .records import BadRecord, Record, RecordFile


class Table:
    def __init__(self, file: RecordFile, stored: BinaryIO) -> None:
        self._file, self._number = file, 1
        self._arrow = require("pyarrow", "parquet", f"Reading {file.name}")
        parquet = require("pyarrow.parquet", "parquet", f"Reading {file.name}")
        with self._naming_problems():
            # With no buffer size, a whole row group is read at once, and that may be the whole file.
            self._table = parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
        if file.column.name not in (names := self._table.schema_arrow.names):
            raise UsageError(f"{file.name}: {file.column.missing(names)}.")

    def scan(self) -> Iterator[Record]:
        column = self._file.column
        with self._naming_problems():
            for batch in self._table.iter_batches(256, columns=[column.name], use_threads=False):
                values = batch.column(0)
                if values.type in (self._arrow.string(), self._arrow.large_string()):
                    values = values.cast(self._arrow.large_binary())  # The column checks the encoding.
                for value in values.to_pylist():
                    yield Record(self._number, column.payload(value))
                    self._number += 1

    def share_read(self) -> float:
        return self._number / self._table.metadata.num_rows

    @contextlib.contextmanager
    def _naming_problems(self) -> Iterator[None]:
        try:
            yield
        except BadRecord as problem:
            raise self._file.error(self._number, problem) from None
        except (self._arrow.ArrowInvalid, UnicodeError) as error:
            raise UsageError(f"{self._file.name} is cut short or damaged: {error}") from None
