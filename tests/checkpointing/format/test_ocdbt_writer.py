"""TensorStore reads the index that we write."""

import pytest
import tensorstore as ts

from MaxText.checkpointing.format import ocdbt_writer
from tests.support.states import noise


@pytest.mark.parametrize("count", [1, 200, 40_000], ids=["one key", "one node", "two levels"])
def test_tensorstore_lists_every_key_and_reads_its_bytes(tmp_path, count):
    data = noise((70_000,), "uint8").tobytes()
    values = {f"é{n % 7}/c/{n}": (f"p/{n % 2}", n, n % 300 + 1) if n % 5 else b"%d" % n for n in range(count)}
    for name, content in {"p/0": data, "p/1": data[::-1], **ocdbt_writer.index_files(values)}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/"}).result()
    assert sorted(store.list().result()) == sorted(key.encode() for key in values)
    for key in list(values)[:: 1 + count // 200]:
        expected = values[key]
        if isinstance(expected, tuple):
            expected = (tmp_path / expected[0]).read_bytes()[expected[1] :][: expected[2]]
        assert store.read(key).result().value == expected
