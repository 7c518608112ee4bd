"""CPU seconds that a GiB costs on its way to and from S3 over TLS. The server is SeaweedFS, on loopback.

python -m benchmarks.s3_cpu
"""

import concurrent.futures
import os
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from MaxText import checkpointing
from MaxText.runtime.storage import Location, locate, tensorstores
from tests.support import bucket

FILE_BYTES, CHUNK_BYTES, FILES, STREAMS, ROUNDS = 16 * 2**20, 8 * 2**20, 32, 32, 5
Pair = tuple[Callable[[], object], Callable[[], object]]


def transfers(put: Callable[[str], object], get: Callable[[str, int], object]) -> Pair:
    def run(work: Callable[..., object], calls: list[tuple[object, ...]]) -> None:
        with concurrent.futures.ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(lambda call: work(*call) is None, calls))

    names = [str(number) for number in range(FILES)]
    ranges = [(name, offset) for name in names for offset in range(0, FILE_BYTES, CHUNK_BYTES)]
    return lambda: run(put, [(name,) for name in names]), lambda: run(get, ranges)


def contenders(folder: Location) -> dict[str, Pair]:
    data, store = os.urandom(FILE_BYTES), tensorstores.open_store(folder.kvstore_spec())
    state = {"w": np.random.default_rng(0).random(FILES * FILE_BYTES // 4, np.float32)}
    return {
        "our client": transfers(
            lambda name: (folder / name).create([memoryview(data)]),
            lambda name, at: (folder / name).read_range(at, CHUNK_BYTES),
        ),
        "TensorStore": transfers(
            lambda name: store.write(name, data).result(),
            lambda name, at: store.read(name, byte_range=slice(at, at + CHUNK_BYTES)).result().value,
        ),
        "a whole save and load": (
            lambda: checkpointing.save(
                folder / "step", state, checkpointing.Options(checkpoint_compression=False)
            ),
            lambda: checkpointing.load(folder / "step", state),
        ),
    }


def cost(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return (time.process_time() - start) * 2**30 / (FILES * FILE_BYTES)


def main() -> None:
    bucket.hide_aws_settings()
    with (
        tempfile.TemporaryDirectory() as scratch,
        bucket.seaweedfs(f"{sys.prefix}/seaweedfs/bin/weed", pathlib.Path(scratch)) as port,
    ):
        os.environ.update(bucket.s3_environment(port) | bucket.tls_environment(pathlib.Path(scratch)))
        folder = locate(f"s3://{bucket.BUCKET}/cpu")
        for name, pair in contenders(folder).items():
            rounds = []
            for _ in range(ROUNDS):
                rounds.append([cost(work) for work in pair])
                folder.remove()
            up, down = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {up:.2f} up, {down:.2f} down", flush=True)


if __name__ == "__main__":
    main()
