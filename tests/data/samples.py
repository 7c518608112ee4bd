"""Small files in every format, and ways to look at the batches that come of them."""

import json
import random
import re
import struct

import jax
import numpy as np
import pyarrow
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter
from tensorboardX.record_writer import masked_crc32c

from MaxText import pyconfig

BOS, EOS = 256, 257


def texts(count=40, seed=0, longest=30):
    """Distinct documents of many lengths, with characters of one to four bytes."""
    rng = random.Random(seed)
    return [
        f"{seed}.{i}:" + "".join(rng.choices("abcdefgé字😀", k=rng.randrange(longest))) for i in range(count)
    ]


def write_text(path, documents):
    path.write_bytes("".join(f"{text}\n" for text in documents).encode())
    return path


def write_jsonl(path, values, column="text"):
    return write_text(path, [json.dumps({"id": 7, column: value}, ensure_ascii=False) for value in values])


def write_parquet(path, values, column="text"):
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(values)), column: values}), path, row_group_size=7
    )
    return path


def write_records(path, records, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record.encode() if isinstance(record, str) else record)
    writer.close()
    return path


def write_examples(path, values, column="text"):
    return write_records(path, [example({"id": [7], column: value}) for value in values])


def example(features):
    """A tf.Example, encoded here byte by byte so that it checks the product's schema."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, body):
        return bytes([number << 3 | 2]) + varint(len(body)) + body

    def feature(value):
        if isinstance(value, str):
            return field(1, field(1, value.encode()))
        return field(3, field(1, b"".join(map(varint, value))))

    entries = (
        field(1, field(1, name.encode()) + field(2, feature(value))) for name, value in features.items()
    )
    return field(1, b"".join(entries))


def tfrecords(records):
    """As TensorBoard's writer frames them."""
    frames = ((struct.pack("<Q", len(record)), record) for record in records)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for frame in frames for part in frame)


WRITERS = {
    "data.txt": write_text,
    "data.jsonl": write_jsonl,
    "data.parquet": write_parquet,
    "text.array_record": write_records,
    "c4-train.array_record-00000-of-00001": write_examples,
}


def configure(cache, files, **flags):
    defaults = {"run_name": "x", "global_batch_size": 4, "max_target_length": 16, "data_cache_dir": cache}
    flags = {**defaults, **({"grain_train_files": files} if files else {}), **flags}
    return pyconfig.initialize(["base.yml", *(f"{key}={value}" for key, value in flags.items())], {})


def sharding(shape=(1, 1), spec=("rows",)):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return jax.NamedSharding(jax.sharding.Mesh(devices, ("rows", "other")), jax.P(*spec))


def digests(batches, count):
    return [next(batches).digest for _ in range(count)]


def stored(batches):
    """The position as a checkpoint gives it back."""
    return [json.loads(json.dumps(batches.get_state()))]


def targets(batches):
    """Every target with weight, in row order."""
    arrays = ({name: np.asarray(array) for name, array in batch.arrays.items()} for batch in batches)
    return [int(token) for a in arrays for token in a["targets"][a["targets_segmentation"] != 0]]


def one_pass(open_batches, files, **flags):
    """The targets of one epoch in file order."""
    return targets(open_batches(files, num_epoch=1, enable_data_shuffling=False, data_streams=1, **flags))


def as_bytes(documents):
    return [token for text in documents for token in (*text.encode(), EOS)]


def lines_of_every_process(results):
    assert [result.returncode for result in results] == [0] * len(results), results
    (lines,) = {tuple(re.findall(r"^batch .*", result.stdout, re.MULTILINE)) for result in results}
    return list(lines)
