"""Checkpoints on a slow bucket: python -m benchmarks.slow_storage [PART ...]

limits   the stand-in bucket alone, to show that its settings are what holds a client back
streams  4 GiB on a bucket that limits each stream, against as many plain uploads and downloads
pause    the training pause, against the latency and the number of arrays
model    SmolLM2-135M with Adam on 4 hosts in 2 slices: requests beside Orbax, striped against direct
trained  the arrays of --step, since real values decide what compresses: default settings beside Orbax

Requests and bytes are counted by the bucket, listings and small files included. Needs `unshare` and `ip`.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import http.client
import itertools
import math
import multiprocessing
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support.command import parser_for, show
from benchmarks.support.slow_bucket import SlowBucket, isolate, slow_bucket
from MaxText import checkpointing
from MaxText.ckpt.bench import Settings, measure
from MaxText.ckpt.bench.contenders import Orbax, Ours
from MaxText.ckpt.bench.results.report import OURS, Operation, Report, Result
from MaxText.ckpt.bench.settings import MODES
from MaxText.runtime.log import format_bytes
from MaxText.runtime.storage import locate
from tests.support.bucket import BUCKET

MIB = 2**20


def limits(args: argparse.Namespace) -> None:
    rows = [["latency", "bandwidth", "one small read", "16 readers of 4 MiB ranges"]]
    for latency, bandwidth in ((0, math.inf), (args.latency, args.bandwidth)):
        with slow_bucket(latency / 1000, bandwidth * MIB) as bucket:
            small, speed = _probe(bucket)
        rows.append(
            [f"{latency:g} ms", f"{bandwidth:g} MiB/s", f"{small * 1000:.1f} ms", f"{speed:.0f} MiB/s"]
        )
    show("The bucket alone", rows, names=0)


def _call(port: int, method: str, path: str, body: bytes = b"", **headers: str) -> float:
    started, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, headers)
    connection.getresponse().read()
    connection.close()
    return time.perf_counter() - started


def _upload(port: int, name: object, data: bytes) -> float:
    return _call(port, "POST", f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={name}", data)


def _download(port: int, name: object, nbytes: int) -> float:
    return _call(port, "GET", f"/storage/v1/b/{BUCKET}/o/{name}?alt=media", Range=f"bytes=0-{nbytes - 1}")


def _probe(bucket: SlowBucket) -> tuple[float, float]:
    read = functools.partial(_download, bucket.server_port, "probe")
    _upload(bucket.server_port, "probe", bytes(16 * MIB))
    small = statistics.median(read(1) for _ in range(9))
    started = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(read, [4 * MIB] * 64))
    return small, 4 * 64 / (time.perf_counter() - started)


def streams(args: argparse.Namespace) -> None:
    count = locate(SlowBucket.url).capabilities.write_streams
    nbytes = int(args.scale * 4096 / count) * MIB  # a stream
    with (
        slow_bucket(args.latency / 1000, math.inf, args.stream * MIB) as bucket,
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        plain = client.submit(_plain_seconds, bucket.server_port, count, nbytes).result()
        ours = client.submit(_our_seconds, count, nbytes).result()
    total = count * nbytes / MIB
    rows = [["", "plain, MiB/s", "ours, MiB/s", "share"]] + [
        [name, f"{total / floor:.0f}", f"{total / seconds:.0f}", f"{floor / seconds:.0%}"]
        for name, floor, seconds in zip(("first save", "first restore"), plain, ours, strict=True)
    ]
    show(f"{total:,.0f} MiB on {count} streams of {args.stream:g} MiB/s, at {args.latency:g} ms", rows)


def _plain_seconds(port: int, count: int, nbytes: int) -> list[float]:
    """One object a stream, with no checksum, listing or commit."""
    data, times = bytes(nbytes), [time.perf_counter()]
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        for move in (lambda name: _upload(port, name, data), lambda name: _download(port, name, nbytes)):
            list(pool.map(move, range(count)))
            times.append(time.perf_counter())
        list(pool.map(lambda name: _call(port, "DELETE", f"/storage/v1/b/{BUCKET}/o/{name}"), range(count)))
    return np.diff(times).tolist()


def _our_seconds(count: int, nbytes: int) -> list[float]:
    state = {str(number): jnp.full(nbytes // 4, number, jnp.int32) for number in range(count)}
    template = jax.eval_shape(lambda: state)
    options = checkpointing.Options(checkpoint_compression=False)  # these values would shrink to nothing
    with checkpointing.CheckpointManager(f"{SlowBucket.url}/run", options) as manager:
        times = [time.perf_counter()]
        manager.save(0, state)
        manager.wait_until_finished()
        times.append(time.perf_counter())
        state.clear()
        jax.block_until_ready(manager.restore(template).state)
        times.append(time.perf_counter())
    return np.diff(times).tolist()


def pause(args: argparse.Namespace) -> None:
    rows = [["", "arrays", "latency", "pause", "commit", "requests", "restore", "requests"]]
    for share in (0.1, 1):
        for latency in (0, args.latency):
            settings = Settings(
                workload="small", scale=share * args.scale, compare=True, repeats=args.repeats
            )
            with slow_bucket(latency / 1000, args.bandwidth * MIB) as bucket:
                report = _measure(bucket, settings)
            for name in (OURS, "orbax"):
                save, restore = (result for result in report.results() if result.contender == name)
                row = [name, f"{report.state_arrays:,}", f"{latency:g} ms", f"{save.job.pause_seconds:.3f}"]
                for result in (save, restore):
                    row += [f"{result.job.seconds:.2f}", _traffic(bucket, report, result)[0]]
                rows.append(row)
    show(f"Small arrays on 8 devices, at {args.bandwidth:g} MiB/s; seconds", rows)


def model(args: argparse.Namespace) -> None:
    settings = Settings(
        workload="smollm2-135m",
        unscanned=True,
        scale=args.scale,
        hosts=4,
        devices=2,
        slices=2,
        modes=MODES,
        compare=True,
        repeats=args.repeats,
    )
    with slow_bucket(args.latency / 1000, args.bandwidth * MIB) as bucket:
        report = _measure(bucket, settings)
    rows = [["", "", "seconds", "pause", "requests", "bytes"]]
    for result in report.results():
        paused = f"{result.job.pause_seconds:.3f}" if result.operation.kind == "save" else ""
        traffic = _traffic(bucket, report, result)
        rows.append([str(result.operation), result.contender, f"{result.job.seconds:.2f}", paused, *traffic])
    show(f"{report.title}; {args.latency:g} ms, {args.bandwidth:g} MiB/s", rows, names=2)
    direct, striped = (report.result(OURS, Operation("restore", mode)) for mode in ("direct", "striped"))
    print(f"  striped is {direct.job.seconds / striped.job.seconds:.2f} times as fast as direct")


def trained(args: argparse.Namespace) -> None:
    if not args.step:
        print("\n`trained` needs --step.")
        return
    with (
        slow_bucket(args.latency / 1000, args.bandwidth * MIB),
        concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        nbytes, found = client.submit(_contest, args.step, args.scale, args.repeats).result()
    rows = [["", "save", "restore", "stored", "ratio"]]
    for name, (save, restore, stored) in found.items():
        times = [f"{x:.2f} ({x / own:.2f})" for x, own in zip((save, restore), found[OURS], strict=False)]
        rows.append([name, *times, format_bytes(int(stored)), f"{nbytes / stored:.3f}"])
    show(f"{format_bytes(nbytes)} at {args.latency:g} ms and {args.bandwidth:g} MiB/s; seconds", rows)


def _contest(step: str, scale: float, repeats: int) -> tuple[int, dict[str, list[float]]]:
    """The state's size, and each contender's median seconds to save and to restore, and its bytes."""
    stored, mesh = checkpointing.open_checkpoint(step), jax.make_mesh((1,), ("x",))
    leaves = [leaf for leaf in stored.leaves.values() if leaf.shape and not leaf.key_impl]
    leaves = leaves[:: round(1 / scale)]
    sharding = jax.NamedSharding(mesh, jax.P())
    state = {leaf.name: jax.device_put(stored.read(leaf), sharding) for leaf in leaves}
    template = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), state)
    rivals = {OURS: Ours(checkpointing.Options(), ["direct"]), "orbax": Orbax(True, ["direct"])}
    samples: dict[str, list[list[float]]] = {name: [] for name in rivals}
    for number, (name, rival) in itertools.product(range(1 + repeats), rivals.items()):
        folder = locate(f"{SlowBucket.url}/{name}-{number}")
        (folder / "made").write_bytes(b"")
        with rival.saving(folder) as saving:
            started = time.perf_counter()
            saving.start(state)
            saving.wait()
            save = time.perf_counter() - started
        with rival.restoring(folder, template, "direct") as restoring:
            started = time.perf_counter()
            restored = jax.block_until_ready(restoring())
            restore = time.perf_counter() - started
        assert all(np.asarray(restored[x]).tobytes() == np.asarray(state[x]).tobytes() for x in state)
        samples[name].append([save, restore, sum(folder.files().values())])
        folder.remove()
    medians = {name: np.median(each[1:], axis=0).tolist() for name, each in samples.items()}
    return sum(leaf.nbytes for leaf in leaves), medians


def _measure(bucket: SlowBucket, settings: Settings) -> Report:
    """In one long-lived job: a bucket this slow hides what a first call costs. `trained` has compression."""
    settings = dataclasses.replace(settings, fresh=0, flags=["checkpoint_compression=false"])
    report = measure(f"{bucket.url}/bench", settings)
    assert report
    return report


def _traffic(bucket: SlowBucket, report: Report, result: Result) -> tuple[str, str]:
    """The median requests and bytes that reached the bucket while the operation ran."""
    rounds = [
        bucket.requests_between(sample.started, sample.started + sample.job.seconds)
        for sample in report.samples
        if sample.round and (sample.contender, sample.operation) == (result.contender, result.operation)
    ]
    nbytes = statistics.median(sum(request.nbytes for request in requests) for requests in rounds)
    return f"{statistics.median(map(len, rounds)):,.0f}", format_bytes(nbytes)


def main() -> None:
    parts = {"limits": limits, "streams": streams, "pause": pause, "model": model, "trained": trained}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of the states (1)")
    parser.add_argument("--latency", type=float, default=50, help="milliseconds a request (50)")
    parser.add_argument("--bandwidth", type=float, default=100, help="MiB/s for all hosts together (100)")
    parser.add_argument("--stream", type=float, default=4, help="MiB/s for each stream, in `streams` (4)")
    parser.add_argument("--repeats", type=int, default=1, help="rounds after the warm-up (1)")
    parser.add_argument(
        "--step", help="a checkpoint of a real run, for `trained`, which is left out without it"
    )
    args = parser.parse_args()
    isolate("benchmarks.slow_storage")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
