"""Running the real trainer on a very small model, and reading what it left."""

import json
import os
import pathlib
import tempfile
import zlib

from MaxText import checkpointing
from MaxText.runtime.storage import locate
from tests.support.processes import QUICK, Job

# Shared by all runs, so that each program is compiled once.
CACHE = pathlib.Path(tempfile.gettempdir()) / f"maxtext-tests-{os.environ.get('USER', 'cache')}"

FLAGS = {
    "grain_train_files": "builtin:pydoc_train",
    "dtype": "float32",
    "remat_policy": "none",
    "base_emb_dim": 24,
    "base_mlp_dim": 48,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "base_num_decoder_layers": 1,
    "max_target_length": 16,
    "global_batch_size": 24,
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 100_000,
    "warmup_steps_fraction": 0.00002,
    "steps": 12,
    "checkpoint_period": 4,
    "enable_tensorboard": False,
    "jax_cache_dir": CACHE / "jax",
    "data_cache_dir": CACHE / "data",
}


class Run:
    """One run's folder, on a disk or in a bucket, and the flags that all its launches share."""

    def __init__(self, folder, env=QUICK, **flags):
        self.env = env
        self.checkpoints, self.metrics_file = f"{folder}/checkpoints", f"{folder}/metrics.jsonl"
        self.flags = {**FLAGS, "checkpoint_dir": self.checkpoints, "metrics_file": self.metrics_file, **flags}

    def arguments(self, **flags):
        """A flag that is None is left out."""
        flags = self.flags | flags
        return ["base.yml", *(f"{key}={value}" for key, value in flags.items() if value is not None)]

    def start(self, processes=1, devices=1, env=None, **flags):
        command = ["-m", "MaxText.train", *self.arguments(**flags)]
        return Job(command, processes, devices, self.env | (env or {}))

    def train(self, processes=1, devices=1, status=0, **flags):
        """Returns all that process 0 printed."""
        with self.start(processes, devices, **flags) as job:
            results = job.wait()
            assert [result.returncode for result in results] == [status] * processes, job.transcript()
        return results[0].stdout + results[0].stderr

    def lines(self):
        return [json.loads(line) for line in locate(self.metrics_file).read_bytes().splitlines()]

    def history(self):
        """(step, batch digest, loss) for every line about a step."""
        return [
            (line["step"], line["data/batch_digest"], line["learning/loss"])
            for line in self.lines()
            if "step" in line
        ]

    def steps(self):
        return sorted(int(name) for name in locate(self.checkpoints).children() if name.isdigit())

    def bits(self, step=""):
        """A checksum of each array of a step; by default, of the newest."""
        stored = checkpointing.open_checkpoint(f"{self.checkpoints}/{step}")
        return {
            name: zlib.crc32(stored.read(leaf).tobytes())
            for name, leaf in stored.leaves.items()
            if leaf.has_chunks
        }


def assert_close(history, expected, tolerance=1e-5):
    """The same batches, and nearly the same losses, as on another mesh."""
    assert [row[:2] for row in history] == [row[:2] for row in expected]
    assert max(abs(row[2] - other[2]) for row, other in zip(history, expected, strict=True)) < tolerance
