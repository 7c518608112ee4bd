"""Measures the data pipeline: python -m benchmarks.data_pipeline [speed] [restore] [memory]

Times are CPU seconds of the whole process, and medians of interleaved runs, so a busy machine matters little.
The data is made from Python's language reference in a temporary folder; `memory` needs 2.3 GB there.
"""

import argparse
import concurrent.futures
import functools
import itertools
import json
import multiprocessing
import pathlib
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import grain
import jax
import numpy as np
import sentencepiece
from array_record.python.array_record_module import ArrayRecordWriter

from MaxText import data, pyconfig
from MaxText.data import position
from MaxText.data.pipeline import read_recipe
from MaxText.data.rows import Rows
from MaxText.data.streaming.schedule import Schedule

ROWS, LENGTH = 32, 2048
ROUNDS = 7


def documents() -> Iterator[str]:
    """Endless passages of log-normal length, about 2 KB on average, like pages of the web."""
    text, rng = "".join(topics.values()), random.Random(0)
    while True:
        length = min(1 + int(rng.lognormvariate(7.1, 1.0)), len(text) // 2)
        start = rng.randrange(len(text) - length)
        yield text[start : start + length]


def write_jsonl(path: pathlib.Path, size: float) -> pathlib.Path:
    with path.open("w") as file:
        for text in documents():
            size -= file.write(json.dumps({"text": text}) + "\n")
            if size <= 0:
                break
    return path


def batch_sharding() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("rows",)), jax.P("rows"))


def configure(file: pathlib.Path, **flags: object) -> pyconfig.Config:
    flags = {"global_batch_size": ROWS, "max_target_length": LENGTH, "grain_prefetch_batches": 0, **flags}
    flags |= {"run_name": "benchmark", "grain_train_files": file, "data_cache_dir": file.parent / "cache"}
    return pyconfig.initialize(["base.yml", *(f"{key}={value}" for key, value in flags.items())], {})


def ours(file: pathlib.Path, **flags: object) -> data.Batches:
    return data.train_batches(configure(file, **flags), batch_sharding())


def plain_grain(file: pathlib.Path, encode: Callable[[bytes], np.ndarray]) -> Iterator[int]:
    """One stream that reads, shuffles, tokenizes, filters, packs, batches and puts on the device."""

    def shift(tokens: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": tokens[:-1], "targets": tokens[1:]}

    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(file)))
    examples = source.shuffle(0).repeat().map(encode).filter(lambda tokens: len(tokens) > 2).map(shift)
    rows = grain.experimental.ConcatThenSplitIterDataset(
        examples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"inputs": LENGTH, "targets": LENGTH},
    )
    sharding = batch_sharding()
    for batch in rows.batch(ROWS):
        jax.block_until_ready(jax.device_put(batch, sharding))
        yield np.count_nonzero(batch["targets_segment_ids"])


def cpu_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def speed(folder: pathlib.Path) -> None:
    texts = list(itertools.islice(documents(), 70_000))
    records = folder / "speed.array_record"
    writer = ArrayRecordWriter(str(records), "group_size:1")
    for text in texts:
        writer.write(text.encode())
    writer.close()
    jsonl = write_jsonl(folder / "speed.jsonl", sum(map(len, texts)))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:500]), model_prefix=folder / "sp", vocab_size=2000, minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "sp.model"))
    piece_flags = {
        "tokenizer_type": "sentencepiece",
        "tokenizer_path": folder / "sp.model",
        "vocab_size": 2000,
    }

    def encode_bytes(record: bytes) -> np.ndarray:
        return np.concatenate([[256], np.frombuffer(record, np.uint8), [257]], dtype=np.int32)

    def encode_pieces(record: bytes) -> np.ndarray:
        return np.array(pieces.encode(record.decode(), add_bos=True, add_eos=True), np.int32)

    for name, encode, flags, steps in (
        ("bytes", encode_bytes, {}, 100),
        ("sentencepiece", encode_pieces, piece_flags, 15),
    ):
        with ours(records, **flags) as same_file, ours(jsonl, **flags) as lines:
            contenders = {
                "plain Grain, ArrayRecord": plain_grain(records, encode),
                "ours, ArrayRecord": (batch.tokens for batch in same_file),
                "ours, JSON Lines": (batch.tokens for batch in lines),
            }
            rates = token_rates(contenders, steps)
        for label, rate in rates.items():
            ratio = rate / rates["plain Grain, ArrayRecord"]
            print(f"{name:14} {label:25} {rate / 1e6:6.2f} M tokens/s  {ratio:.2f}x")


def token_rates(contenders: dict[str, Iterator[int]], steps: int) -> dict[str, float]:
    rates: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(1 + ROUNDS):
        for label, counts in contenders.items():
            seconds, tokens = cpu_seconds(functools.partial(sum, itertools.islice(counts, steps)))
            rates[label].append(tokens / seconds)
    return {label: statistics.median(each[1:]) for label, each in rates.items()}  # The first round warms up.


def restore(folder: pathlib.Path) -> None:
    """The positions are real ones. To get there in a minute, batches are small and go to no device."""
    config = configure(
        write_jsonl(folder / "restore.jsonl", 150e6), global_batch_size=4, max_target_length=128
    )
    recipe, settings = read_recipe(config, "grain_train_files")
    rows = Rows(recipe, position.beginning(recipe, Schedule(4, 4), range(4)), range(4))
    states = {
        step: position.encode(position.Fingerprint.of(recipe, settings), rows.get_state())
        for step, _ in enumerate(itertools.islice(rows, 10**6), 1)
        if step in (10, 10**6)
    }

    def resume(state: dict[str, Any]) -> str:
        with data.train_batches(config, batch_sharding()) as batches:
            batches.set_states([state])
            return next(batches).digest

    times: dict[int, list[float]] = {step: [] for step in states}
    for _, step in itertools.product(range(101), states):
        times[step].append(cpu_seconds(functools.partial(resume, states[step]))[0])
    for step, state in states.items():
        milliseconds, size = 1000 * statistics.median(times[step]), len(json.dumps(state))
        print(f"step {step:9,}: open, restore and first batch in {milliseconds:.2f} ms, from {size} bytes")


def start_and_read(file: pathlib.Path) -> tuple[float, float]:
    """Seconds to open the data, and this process's peak memory in MiB after 300 batches."""
    jax.devices()
    seconds, batches = cpu_seconds(lambda: ours(file, grain_prefetch_batches=2))
    with batches:
        sum(batch.tokens for batch in itertools.islice(batches, 300))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder: pathlib.Path) -> None:
    spawn = multiprocessing.get_context("spawn")
    for size in 200e6, 2e9:
        file = write_jsonl(folder / f"{size:.0f}.jsonl", size)
        for start in "first", "second":
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as fresh:
                seconds, peak = fresh.submit(start_and_read, file).result()
            print(
                f"{size / 1e6:5.0f} MB of JSON Lines, {start:6} start: {seconds:6.3f} s, peak {peak:.0f} MiB"
            )


def main() -> None:
    parts = {"speed": speed, "restore": restore, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    names = parser.parse_args().parts or parts
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder))


if __name__ == "__main__":
    main()
