import ast
import io

import numpy as np
import pytest
import zstandard

from MaxText.checkpointing.format.chunk_table import ChunkTable, Row
from MaxText.runtime.errors import DamageError

PLAIN = [Row(0, 7, "d/a", 0, 5), Row(1, 8, None, 0, 6)]


@pytest.mark.parametrize("rows", [[], PLAIN, [Row(0, 7, "d/a", 0, 5, b"x" * 16, True, 3, 2)]])
def test_a_table_is_read_without_the_parser_that_threads_cannot_share(rows, monkeypatch):
    data = ChunkTable.of(rows).encode()
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        table = ChunkTable.decode(data)
    assert table.rows() == rows


def test_unknown_columns_are_ignored_and_a_table_that_is_cut_short_is_damage():
    known, stream = ChunkTable.of(PLAIN)._rows, io.BytesIO()
    rows = np.zeros(2, [("later", "<f4", (3,)), *known.dtype.descr])
    rows[list(known.dtype.names)] = known
    np.save(stream, rows)
    np.save(stream, np.array(["d/a"], "S"))
    whole = stream.getvalue()
    assert ChunkTable.decode(zstandard.compress(whole)).rows() == PLAIN
    for length in range(1, len(whole)):
        with pytest.raises(DamageError):
            ChunkTable.decode(zstandard.compress(whole[:length]))
