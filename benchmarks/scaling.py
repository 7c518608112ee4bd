"""How costs grow: python -m benchmarks.scaling [PART ...] [--scale 0.125]

validation    `fast` validation of 1,000 leaves on 2,048 virtual devices
planning      one host's plans for Llama 2 7B with Adam on 512 hosts x 8 devices, simulated
coordination  what a host other than process 0 exchanges with the coordination service, as hosts are added
waiting       the coordination service's time and memory while 1,000 simulated hosts wait and vote
encoding      a shard that left its device transposed, against one in order
growth        ten times the bytes, the leaves and the kept steps
iterator      a data position of 5 MB and of 50 MB, with and without the local tier
memory        1 GiB under checkpoint_storage_concurrent_gb=0.125, beside Orbax
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from benchmarks.support import coordinator, simulation
from benchmarks.support.command import parser_for, show
from MaxText import checkpointing
from MaxText.checkpointing.format import zarr
from MaxText.ckpt.bench import Settings, measure
from MaxText.ckpt.bench.results.report import OURS, Operation, Report
from MaxText.ckpt.bench.settings import MODES
from MaxText.runtime.log import format_bytes
from tests.support.processes import run_job
from tests.support.states import Position

T = TypeVar("T")

SAVE, RESTORE = Operation("save"), Operation("restore", "direct", cache="warm")


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """With no cache filled."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def power_of_two(size: float, least: int) -> int:
    return max(least, 2 ** round(np.log2(size)))


def in_job(module: str, *args: str, hosts: int, devices: int = 1) -> list[Any]:
    """The JSON that each process of a job prints."""
    results = run_job(["-m", f"benchmarks.support.{module}", *args], hosts, devices)
    assert not any(result.returncode for result in results), results
    return [json.loads(result.stdout) for result in results]


def validation(args: argparse.Namespace) -> None:
    devices = power_of_two(2048 * args.scale, least=8)
    rows: list[list[object]] = [["hosts", "first call", "again"]]
    for hosts in (1, 2):  # a single process has nobody to compare its layouts with
        times = in_job("validation", hosts=hosts, devices=devices // hosts)
        rows.append([hosts, *(f"{max(seconds):.3f}" for seconds in zip(*times, strict=True))])
    show(f"Fast validation of 1,000 leaves, each of its own shape, on {devices:,} devices; seconds", rows)


def planning(args: argparse.Namespace) -> None:
    hosts = power_of_two(512 * args.scale, least=32)
    rows = [["", "", "seconds", "rounds", "transfers", "programs", "received / needed"]]
    for layout, slices in (("32 slices", 32), (f"{8 * hosts:,}-way FSDP", 1)):
        for what in ("save", *MODES):
            plan = in_fresh_process(simulation.plan, hosts, slices, what)
            exchange = [plan.rounds, plan.transfers, plan.programs, f"{plan.received_over_needed:.2f}"]
            rows.append([layout, what, f"{plan.seconds:.2f}", *(exchange if what != "save" else [""] * 4)])
    show(f"One host's planning for Llama 2 7B with Adam, unscanned, on {hosts} hosts x 8 devices", rows, 2)


def coordination(args: argparse.Namespace) -> None:
    rows = [["", "hosts", "calls", "bytes", "signs of life", "process 0: calls", "bytes"]]
    for hosts in (2, 4, 8) if args.scale >= 1 else (2, 4):
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            leader, *others = in_job("coordination", folder, hosts=hosts)
        for name, counts in leader.items():
            most = [max(other[name][kind] for other in others) for kind in counts]
            rows.append([name, hosts, *most, counts["calls"], counts["bytes"]])
    rows[1:] = sorted(rows[1:], key=lambda row: row[0], reverse=True)
    show("Coordination for 100 arrays: the most of any host but process 0.", rows)


def waiting(args: argparse.Namespace) -> None:
    hosts, seconds = max(2, round(1000 * args.scale)), 160 * args.scale
    rows = [["", "seconds", "requests", "CPU seconds", "memory added"]]
    for name, cost in in_fresh_process(coordinator.measure, hosts, seconds).items():
        memory = format_bytes(max(0, cost.memory_bytes))
        rows.append([name, f"{cost.seconds:.1f}", f"{cost.requests:,}", f"{cost.cpu_seconds:.2f}", memory])
    show(f"The coordination service, with {hosts:,} clients that are threads of one process", rows)


def encoding(args: argparse.Namespace) -> None:
    def save(shard: np.ndarray) -> float:
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            return timed(lambda: checkpointing.save(f"{folder}/saved", dict.fromkeys("abcd", shard)))

    rows = [
        [
            "a chunk of 4 MiB",
            "in order",
            "transposed",
            "by NumPy's own copy",
            "a whole save, transposed / not",
        ]
    ]
    for dtype, shape, axes in (
        ("float32", (4096, 4096), (1, 0)),
        ("uint16", (4096, 8192), (1, 0)),
        ("float32", (1024, 32, 512), (1, 2, 0)),
    ):
        shard = np.ones(shape, dtype)
        turned = np.ascontiguousarray(shard.transpose(axes)).transpose(np.argsort(axes))
        ways = (
            (shard, lambda chunk: zarr.encode(chunk, compressed=False)),
            (turned, lambda chunk: zarr.encode(chunk, compressed=False)),
            (turned, lambda chunk: zarr.encode(np.ascontiguousarray(chunk), compressed=False)),
        )
        times = [
            statistics.median(timed(functools.partial(encode, chunk)) for chunk in np.split(array, 16))
            for array, encode in ways
        ]
        saves = [[save(turned), save(shard)] for _ in range(args.repeats + 1)]
        ratio = np.divide(*np.median(saves[1:], axis=0))
        rows.append([f"{dtype}{list(shape)}", *(f"{1000 * x:.2f}" for x in times), f"{ratio:.2f}"])
    show("Encoding; milliseconds", rows)


def growth(args: argparse.Namespace) -> None:
    rows = [["", "", "one tenth", "all", "ratio"]]

    def add(name: str, operation: str, few: float, many: float) -> None:
        rows.append([name, operation, f"{few:.3f}", f"{many:.3f}", f"{many / few:.1f}"])

    for workload, scale in (("large", args.scale), ("small", 5 * args.scale)):
        few, many = (run(args, workload=workload, scale=scale * share) for share in (0.1, 1))
        name = format_bytes(many.state_bytes) if workload == "large" else f"{many.state_arrays:,} leaves"
        for operation in (SAVE, RESTORE):
            add(name, operation.kind, *(report.result(OURS, operation).job.seconds for report in (few, many)))
    kept = max(1, round(100 * args.scale))
    few_kept, many_kept = (time_with_kept_steps(args, count) for count in (kept, 10 * kept))
    for part in few_kept:
        add(f"{10 * kept:,} kept steps", part, few_kept[part], many_kept[part])
    show("Ten times as much; seconds", rows, names=2)


def time_with_kept_steps(args: argparse.Namespace, count: int) -> dict[str, float]:
    options = checkpointing.Options(checkpoint_period=1, max_num_checkpoints_to_keep=count)
    state = {"weights": np.arange(1024.0)}

    def relaunch(step: int) -> dict[str, float]:
        started = time.perf_counter()
        with checkpointing.CheckpointManager(folder, options) as manager:
            return {
                "start": time.perf_counter() - started,
                "restore": timed(lambda: manager.restore(state)),
                "save and delete": timed(lambda: (manager.save(step, state), manager.wait_until_finished())),
            }

    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        with checkpointing.CheckpointManager(folder, options) as manager:
            for step in range(count):
                manager.save(step, state)
        rounds = [relaunch(count + number) for number in range(2 * args.repeats + 1)]
    return {part: statistics.median(times[part] for times in rounds) for part in rounds[0]}


def iterator(args: argparse.Namespace) -> None:
    rows = [["local tier", "the state as JSON", "save", "restore", "memory added"]]
    for local in (False, True):
        for megabytes in (5 * args.scale, 50 * args.scale):
            save, restore, added = in_fresh_process(time_iterator, args.directory, megabytes, local)
            figures = [f"{save:.2f}", f"{restore:.2f}", format_bytes(added)]
            rows.append(["on" if local else "off", f"{megabytes:g} MB", *figures])
    show("An iterator whose state is a buffer of tokenized documents; seconds", rows)


def time_iterator(directory: str, megabytes: float, local: bool) -> tuple[float, float, int]:
    documents = np.random.default_rng(0).integers(10_000, 50_000, (round(megabytes * 10**6 / 700), 100))
    position, state = Position({"buffer": documents.tolist()}), {"weights": np.arange(8.0)}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        tier = {"local_checkpoint_directory": f"{folder}/local", "local_checkpoint_period": 1}
        options = checkpointing.Options(enable_emergency_checkpoint=local, **tier if local else {})
        with checkpointing.CheckpointManager(f"{folder}/run", options) as manager:
            manager.save(0, state)
            save = timed(
                lambda: (manager.save(1, state, position, force=not local), manager.wait_until_finished())
            )
        with checkpointing.CheckpointManager(f"{folder}/run", options) as manager:
            restore = timed(lambda: manager.restore(state, position))
    return save, restore, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def memory(args: argparse.Namespace) -> None:
    cap = 0.125 * args.scale
    rows = [["", "", "save", "restore, beyond its result"]]
    for arrays in (32, 1):
        flags = [f"checkpoint_storage_concurrent_gb={cap}"]
        report = run(args, scale=args.scale, arrays=arrays, compare=True, flags=flags)
        for name in dict.fromkeys(result.contender for result in report.results()):
            # A bound is about the worst case, so this is no median; and the warm-up counts too.
            save, restore = (
                max(
                    sample.job.peak_memory_bytes
                    for sample in report.samples
                    if (sample.contender, sample.operation.kind) == (name, kind)
                )
                for kind in ("save", "restore")
            )
            extra = max(0, restore - report.state_bytes)
            rows.append([f"{arrays} array(s)", name, format_bytes(save), format_bytes(extra)])
    title = f"The most memory added for {format_bytes(report.state_bytes)}"
    show(f"{title}; ours under a cap of {format_bytes(cap * 2**30)}, Orbax as MaxText sets it up", rows, 2)


def run(args: argparse.Namespace, **settings: Any) -> Report:
    report = measure(args.directory, Settings(repeats=args.repeats, fresh=0, **settings))
    assert report
    return report


def main() -> None:
    parts = {
        part.__name__: part
        for part in (validation, planning, coordination, waiting, encoding, growth, iterator, memory)
    }
    parser = parser_for(__doc__, parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of devices, hosts, bytes and steps (1)")
    parser.add_argument("--repeats", type=int, default=3, help="rounds after the warm-up (3)")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="a folder on the disk to measure")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
