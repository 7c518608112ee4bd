"""The real trainer is killed and launched again, and must equal a run that never stopped."""

import json
import re
import signal
import sys

from .workers import Record, Setting, require, run

_STEPS = 300
_FLAGS = f"""
    quickstart.yml dtype=bfloat16 remat_policy=full head_dim=64 base_num_query_heads=4 base_num_kv_heads=2
    steps={_STEPS} checkpoint_period=7 eval_interval=0 enable_tensorboard=false jax_cache_dir=
"""
_SMALL = "per_device_batch_size=1 max_target_length=16 base_num_decoder_layers=1"
_DETERMINISTIC = "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0"


def check(setting: Setting, record: Record) -> None:
    _train(setting, "undisturbed")
    _train(setting, "killed", kill_after="Saved step 21 ")
    log = _train(setting, "killed", "checkpoint_device_snapshot=true")
    resumed = re.search(r"Resumed from step (\d+)", log)
    require(resumed and int(resumed[1]) < _STEPS - 1, f"The run was not resumed in its middle:\n{log[:2000]}")

    wanted, found = _history(setting, "undisturbed"), _history(setting, "killed")
    require(len(wanted) == len(found) == _STEPS, f"The runs recorded {len(wanted)} and {len(found)} steps.")
    for one, other in zip(found, wanted, strict=True):
        require(one == other, f"(step, batch, loss) is {one}, where the undisturbed run has {other}.")
    runs = [setting.folder / name / "checkpoints" for name in ("killed", "undisturbed")]
    command = [sys.executable, "-m", "MaxText.ckpt", "diff", *runs]
    status, log = run(command, setting, setting.environment(), lambda line: False)
    require(status == 0, f"The last checkpoints differ:\n{log}")
    record({"steps": _STEPS, "resumed_from": int(resumed[1]), "last_loss": found[-1][2]})


def _train(setting: Setting, name: str, *flags: str, kill_after: str | None = None) -> str:
    folder, environment = setting.folder, setting.environment()
    environment["XLA_FLAGS"] = f"{environment.get('XLA_FLAGS', '')} {_DETERMINISTIC}"
    command = [
        *(sys.executable, "-u", "-m", "MaxText.train", *_FLAGS.split(), *flags),
        *(_SMALL.split() if setting.small else ["max_target_length=512"]),
        *(f"run_name={name}", f"base_output_directory={folder}", f"metrics_file={folder}/{name}.jsonl"),
        f"data_cache_dir={folder}/data",
    ]
    status, log = run(command, setting, environment, lambda line: kill_after and kill_after in line)
    expected = -signal.SIGKILL if kill_after else 0
    require(status == expected, f"The trainer ended with {status}:\n{log[-4000:]}")
    return log


def _history(setting: Setting, name: str) -> list[tuple]:
    lines = map(json.loads, (setting.folder / f"{name}.jsonl").read_text(encoding="utf-8").splitlines())
    return [(x["step"], x["data/batch_digest"], x["learning/loss"]) for x in lines if "learning/loss" in x]
