import tracemalloc

import google_crc32c
import pytest

from MaxText.checkpointing.format.native import checksum_of_file
from MaxText.runtime.storage import locate


@pytest.mark.parametrize("size", [0, 10, 8 * 2**20 + 1])
def test_checking_a_file_takes_little_memory_since_many_threads_do_it_at_once(tmp_path, size):
    content = (b"0123456" * size)[:size]
    (tmp_path / "file").write_bytes(content)
    tracemalloc.start()
    try:
        found = checksum_of_file(locate(tmp_path / "file"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == google_crc32c.value(content)
    assert peak < 2**20
