"""Google's MaxText as a small job on CPU, stock or on our checkpoints."""

import importlib.util
import json
import pathlib
import socket

from tests.support.processes import QUICK, REPOSITORY, Job

STOCK, OURS = "maxtext.trainers.pre_train.train", "MaxText.upstream"

DENSE = {"decoder_block": "llama2"}
EXPERTS = {
    "decoder_block": "mixtral",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "base_moe_mlp_dim": 64,
    "sparse_matmul": False,
    "megablox": False,
}
_SMALL = {
    "base_emb_dim": 32,
    "base_mlp_dim": 64,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "max_target_length": 32,
    "per_device_batch_size": 2,
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": 100,
    "attention": "dot_product",
    "hardware": "cpu",
    "dataset_type": "synthetic",
    "sharding_tolerance": 1.0,
    "run_name": "run",
    "log_config": False,
    "jax_cache_dir": "''",
}
_CLOUD = (
    "enable_tensorboard",
    "enable_goodput_recording",
    "monitor_goodput",
    "monitor_step_time_deviation",
    "enable_gcp_goodput_metrics",
    "enable_gcp_step_deviation_metrics",
    "enable_rolling_window_goodput",
    "managed_mldiagnostics_on_demand_profiling",
)


def installed_at():
    spec = importlib.util.find_spec("maxtext")
    return spec and spec.origin and pathlib.Path(spec.origin).parent


def require_isolation():
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "Other people's programs must run under tests/upstream/isolated.sh."


def write_text_records(folder):
    """Returns the flags that make Grain read them."""
    from array_record.python.array_record_module import ArrayRecordWriter
    from maxtext.input_pipeline.protos import example_pb2

    words = (REPOSITORY / "LICENSE").read_text().split()
    writer = ArrayRecordWriter(str(path := folder / "text.array_record"), "group_size:1")
    for start in range(len(words) - 12):
        example = example_pb2.Example()
        example.features.feature["text"].bytes_list.value.append(" ".join(words[start : start + 12]).encode())
        writer.write(example.SerializeToString())
    writer.close()
    return {"dataset_type": "grain", "grain_train_files": path, "grain_worker_count": 0, "num_epoch": 100}


class Run:
    """A run's folder, with the flags that all its launches share."""

    def __init__(self, folder, processes=1, devices=2, **flags):
        require_isolation()
        folder.mkdir(exist_ok=True)
        self.folder, self.checkpoints = folder, folder / "run" / "checkpoints"
        self.processes, self.devices, self._metrics = processes, devices, folder / "metrics.jsonl"
        self.flags = {
            **_SMALL,
            **DENSE,
            **dict.fromkeys(_CLOUD, False),
            "tokenizer_path": installed_at() / "assets/tokenizers/tokenizer.llama2",
            "skip_jax_distributed_system": processes == 1,
            "base_output_directory": folder,
            "metrics_file": self._metrics,
            **flags,
        }

    def start(self, program, config=None, **flags):
        """`program` is a module, or Python's own arguments."""
        self._metrics.unlink(missing_ok=True)
        given = [f"{name}={value}" for name, value in (self.flags | flags).items()]
        command = ["-m", program] if isinstance(program, str) else program
        arguments = [*command, config or installed_at() / "configs/base.yml", *given]
        return Job(arguments, self.processes, self.devices, self._environment, self.folder, timeout=900)

    def _environment(self, process):
        joining = {  # how MaxText learns of a job on CPU
            "JAX_COORDINATOR_ADDRESS": "127.0.0.1",
            "JAX_PROCESS_COUNT": str(self.processes),
            "PROCESSES_IN_JOB": str(self.processes),
            "JOB_INDEX": "0",
            "JOB_COMPLETION_INDEX": str(process),
        }
        offline = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "HF_HOME": str(self.folder / "hf")}
        return QUICK | offline | (joining if self.processes > 1 else {})

    def launch(self, program, status=0, **flags):
        """Returns what process 0 has logged."""
        with self.start(program, **flags) as job:
            results = job.wait()
            assert [result.returncode for result in results] == [status] * self.processes, job.transcript()
        return results[0].stdout + results[0].stderr

    def losses(self):
        """The last launch's, by step, in full precision."""
        rows = map(json.loads, self._metrics.read_text().splitlines())
        return {int(row["step"]): row["learning/loss"] for row in rows}

    def steps(self):
        return sorted(int(path.name) for path in self.checkpoints.iterdir() if path.name.isdigit())
