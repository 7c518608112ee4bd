"""The trainer in one process: it stops and continues as if it had never stopped."""

import json
import os
import pathlib
import re
import shutil
import signal
import struct

import pytest
from tensorboardX.proto import event_pb2

from MaxText import checkpointing
from tests.support.processes import run_job
from tests.support.states import files_in, flip_bit
from tests.support.training import Run, assert_close

pytestmark = pytest.mark.slow

EVALUATING = {"grain_eval_files": "builtin:pydoc_eval", "eval_interval": 3, "eval_steps": 2}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("reference"))
    run.output = run.train(devices=8)
    return run


def branch(reference, folder, step, **flags):
    """The reference run as it was when `step` was its newest checkpoint."""
    shutil.copytree(pathlib.Path(reference.checkpoints).parent, folder, dirs_exist_ok=True)
    for later in reference.steps():
        if later > step:
            shutil.rmtree(folder / f"checkpoints/{later}")
    return Run(folder, **flags)


def test_it_learns_and_says_little(reference):
    history = reference.history()
    assert [step for step, _, _ in history] == list(range(12))
    assert history[-1][2] < history[0][2] - 1
    assert len({digest for _, digest, _ in history}) == 12
    assert reference.steps() == [0, 4, 8, 11]
    assert [line["checkpoint/step"] for line in reference.lines() if "checkpoint/save_seconds" in line] == [
        0,
        4,
        8,
        11,
    ]
    assert len(reference.output.splitlines()) == 4 + 12 + 4 + 1
    assert re.search(r"^step 3  loss \d\.\d{4}  [\d,]+ tokens/s$", reference.output, re.MULTILINE)
    assert re.search(r"^Saved step 4 .* KiB, pause [\d.]+ s, total [\d.]+ s", reference.output, re.MULTILINE)


@pytest.mark.parametrize("in_background", [True, False])
def test_six_steps_a_stop_and_six_more_are_twelve_steps(reference, tmp_path, in_background):
    run = Run(tmp_path, async_checkpointing=in_background, **EVALUATING if in_background else {})
    run.train(devices=8, steps=6)
    output = run.train(devices=8)
    assert f"Resumed from step 5 in {run.checkpoints}" in output
    assert "Changed since that checkpoint: steps 6 -> 12." in output
    assert "WARNING" not in output
    assert run.history() == reference.history()
    assert run.bits() == reference.bits()
    assert [line["step"] for line in run.lines() if "eval/avg_loss" in line] == [2, 5, 8, 11] * in_background


def test_a_resume_is_exact_with_all_of_the_compilers_optimizations_too(tmp_path):
    whole = Run(tmp_path / "whole", env={})
    whole.train(devices=2)
    run = branch(whole, tmp_path / "resumed", 4, env={})
    assert "Resumed from step 4" in run.train(devices=2)
    assert (run.history(), run.bits()) == (whole.history(), whole.bits())


@pytest.mark.parametrize("devices", [2, 1])
def test_a_run_from_eight_devices_continues_on_fewer(reference, tmp_path, devices):
    run = branch(reference, tmp_path, 4)
    with open(run.metrics_file, "a") as file:
        file.write('{"step": 12, "learning/lo')  # torn by a kill
    run.train(
        devices=devices, **{"ici_tensor_parallelism": 2, "sharding_tolerance": 1} if devices == 2 else {}
    )
    assert_close(run.history(), reference.history())


def test_a_finished_job_says_so_and_changes_nothing(reference, tmp_path):
    run = branch(reference, tmp_path, 11)
    output = run.train(learning_rate_schedule_steps=10)
    assert "WARNING: The learning rate is 0 from step 10 on" in output
    assert "Nothing to do: 12 steps are done" in output
    assert "learning_rate_schedule_steps 100000 -> 10" in output
    assert (run.history(), run.steps()) == (reference.history(), reference.steps())


def test_a_model_that_does_not_fit_gets_the_diff_and_the_flag(reference, tmp_path):
    output = branch(reference, tmp_path, 11).train(base_mlp_dim=96, status=2)
    assert re.search(r"mlp/wi_0/kernel +stored float32\[24,1,48\] +wanted float32\[24,1,96\]", output)
    assert "base_mlp_dim=48 then, 96 now" in output
    assert "Traceback" not in output


def test_a_damaged_step_costs_only_the_steps_since_the_one_before(reference, tmp_path):
    run = branch(reference, tmp_path, 8)
    flip_bit(max(files_in(tmp_path / "checkpoints/8"), key=os.path.getsize), 1500)
    assert "WARNING: Falling back to step 4 from the damaged step 8" in run.train(devices=8)
    assert (run.history(), run.bits(8)) == (reference.history(), reference.bits(8))


def test_the_load_paths(reference, tmp_path):
    full = Run(tmp_path / "full", load_full_state_path=f"{reference.checkpoints}/4/items")
    full.train(devices=8)
    assert (full.history(), full.bits()) == (reference.history()[5:], reference.bits())

    tuned = Run(tmp_path / "params", load_parameters_path=reference.checkpoints, steps=1)
    tuned.train(devices=8)
    ((step, digest, loss),) = tuned.history()
    assert (step, digest) == reference.history()[0][:2]
    assert loss < reference.history()[0][2] - 1

    lost = Run(tmp_path / "lost", load_parameters_path=f"{reference.checkpoints}/5")
    assert f"{reference.checkpoints} has steps 0, 4, 8, 11" in lost.train(status=2)
    assert lost.steps() == []


def test_a_fork_does_not_cut_its_parents_metrics(reference, tmp_path):
    parent = branch(reference, tmp_path, 11)
    fork = Run(
        tmp_path / "fork", load_full_state_path=f"{parent.checkpoints}/4", metrics_file=parent.metrics_file
    )
    assert "holds the metrics of another run" in fork.train(status=2)
    assert parent.lines() == reference.lines()


def test_a_frozen_model_is_tuned_resumed_and_evaluated_without_a_write(reference, tmp_path):
    run = Run(tmp_path, trainable_parameters_mask="decoder_norm", **EVALUATING)
    assert "parameters, of which 24 are trained" in run.train(
        load_parameters_path=reference.checkpoints, steps=2, rope_max_timescale=50
    )
    assert "Resumed from step 1" in run.train(steps=3)
    base, tuned = reference.bits(), run.bits()
    assert [name for name in tuned if name.startswith("params") and tuned[name] != base[name]] == [
        "params.params.decoder.decoder_norm.scale"
    ]
    assert sum(".mu." in name for name in tuned) == 1

    before = {file: file.stat().st_mtime_ns for file in files_in(tmp_path)}
    output = run.train(eval_only=True, base_mlp_dim=None)
    assert "base_mlp_dim=48, rope_max_timescale=50.0." in output
    (wanted,) = [line["eval/avg_loss"] for line in run.lines() if "eval/avg_loss" in line]
    assert f"\neval loss {wanted:.6f}\n" in output
    assert {file: file.stat().st_mtime_ns for file in files_in(tmp_path)} == before


def test_an_evaluator_on_two_processes_waits_for_the_run_and_its_scores_decide_what_is_kept(tmp_path):
    ranking = {"checkpoint_keep_best": 1, "checkpoint_best_metric": "eval/avg_loss", "eval_follow": True}
    run = Run(tmp_path, **EVALUATING | ranking | {"eval_interval": -1, "checkpoint_best_mode": "max"})
    with run.start(processes=2, eval_only=True, base_mlp_dim=None) as evaluator:
        run.train(steps=6)
        assert [result.returncode for result in evaluator.wait()] == [0, 0], evaluator.transcript()
    lines = list(map(json.loads, (tmp_path / "checkpoints/evaluations.jsonl").read_text().splitlines()))
    reader = checkpointing.CheckpointManager(run.checkpoints, checkpointing.Options(read_only=True))
    scores = {step: info.metrics["eval/avg_loss"] for step, info in reader.infos().items()}
    assert [(line["step"], line["eval/avg_loss"]) for line in lines] == list(scores.items())
    assert scores[0] > scores[4] > scores[5]
    run.train(steps=7)
    assert run.steps() == [0, 6]


def test_signals_during_compilation_training_and_evaluation_save_and_exit_75(reference, tmp_path):
    run = Run(tmp_path, checkpoint_period=1000, save_checkpoint_on_start=False)
    endless_evaluation = {
        **EVALUATING,
        "eval_interval": 3,
        "eval_steps": -1,
        "grain_eval_files": "builtin:pydoc_train",
    }
    for number, moment, flags in [
        (signal.SIGTERM, "^Devices", {}),
        (signal.SIGTERM, "^step 1 ", endless_evaluation),
        (signal.SIGINT, "^step 11 ", {}),
    ]:
        with run.start(devices=8, steps=10**6, **flags) as job:
            job.wait_for(moment)
            job.signal(0, number)
            (result,) = job.wait()
        assert result.returncode == 75, result.stderr
        assert f"Stopped after step {run.steps()[-1]}, which is saved." in result.stdout
        assert run.history()[-1][0] == run.steps()[-1]
    assert run.steps()[:2] == [0, 2]
    assert not any("eval/avg_loss" in line for line in run.lines())
    assert run.history()[:12] == reference.history()


def test_a_second_ctrl_c_leaves_at_once_even_from_a_blocked_read(reference, tmp_path):
    run = branch(reference, tmp_path, 4)
    os.remove(tmp_path / "checkpoints/4/iter/metadata")
    os.mkfifo(tmp_path / "checkpoints/4/iter/metadata")
    with run.start() as job:
        job.wait_for("^Checkpoints")
        job.signal(0, signal.SIGINT)
        job.wait_for("Ctrl-C again leaves at once")
        job.signal(0, signal.SIGINT)
        assert job.wait()[0].returncode == 130
    output = run.train(checkpoint_timeout_seconds=2, status=1)
    assert re.search(r"ERROR: Process 0 has made no progress for \d s while restoring step 4", output)
    assert run.steps() == [0, 4]


def test_a_poisoned_state_is_never_saved(reference, tmp_path):
    run = branch(reference, tmp_path, 4, checkpoint_period=1, max_num_checkpoints_to_keep=1)
    output = run.train(learning_rate=1e30, status=2)
    assert (
        "Step 5 is not finite: learning/param_norm is inf. It was not saved; the newest checkpoint is step 4"
        in output
    )
    assert run.steps() == [0, 4]


def test_a_launch_that_does_not_fit_stops_nobody_and_one_that_does_stops_the_older_job(tmp_path):
    run = Run(tmp_path, steps=10**6, checkpoint_period=20, max_num_checkpoints_to_keep=2)
    with run.start() as older:
        older.wait_for("^Saved step 20 ")
        assert "base_mlp_dim=48 then, 96 now" in run.train(base_mlp_dim=96, status=2)
        older.wait_for(f"^Saved step {run.steps()[-1] + 40} ")
        with run.start() as newer:
            (result,) = older.wait()
            resumed = int(newer.wait_for(r"^Resumed from step (\d+)")[1])
            newer.wait_for(f"^Saved step {resumed + 40} ")
            newer.signal(0, signal.SIGTERM)
            assert newer.wait()[0].returncode == 75
    assert result.returncode == 2
    assert f"(pid {newer.processes[0].pid} on " in result.stderr
    assert [row[0] for row in run.history()] == list(range(run.steps()[-1] + 1))


def test_a_finite_dataset_ends_the_run_with_a_save(tmp_path):
    (tmp_path / "text.txt").write_text("a line of some thirty letters..\n" * 100)
    run = Run(tmp_path, grain_train_files=tmp_path / "text.txt", num_epoch=2, steps=1000)
    assert "the data is at its end (num_epoch=2)" in run.train()
    assert run.steps()[-1] == run.history()[-1][0] < 30
    assert sum(line.get("learning/total_weights", 0) for line in run.lines()) == 2 * 100 * 32


def events_in(file):
    data = file.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        yield event_pb2.Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_tensorboard_continues_and_a_restart_does_not_compile_again(tmp_path):
    run = Run(
        tmp_path, enable_tensorboard=True, tensorboard_dir=tmp_path / "board", jax_cache_dir=tmp_path / "jax"
    )
    run.train(steps=3)
    compiled = files_in(tmp_path / "jax")
    with run.start(steps=5, env={"JAX_LOG_COMPILES": "1"}) as job:
        assert re.search(r"cache hit for 'jit_\w*step", job.wait()[0].stderr)
    assert compiled
    assert files_in(tmp_path / "jax") == compiled
    launches = [list(events_in(file)) for file in files_in(tmp_path / "board")]
    assert [event.step for events in launches for event in events if event.HasField("session_log")] == [0, 3]
    points = [
        (value.tag, event.step, value.simple_value)
        for events in launches
        for event in events
        for value in event.summary.value
    ]
    assert [point[1:] for point in points if point[0] == "learning/loss"] == [
        (step, loss) for step, _, loss in run.history()
    ]
    assert [step for tag, step, _ in points if tag == "checkpoint/save_pause_seconds"] == [0, 2, 4]


def test_it_runs_as_a_file_without_checkpoints_and_refuses_a_typo(tmp_path):
    script = pathlib.Path(__file__).parents[2] / "MaxText/train.py"
    arguments = Run(tmp_path).arguments(enable_checkpointing=False, dataset_type="synthetic", steps=2)
    (result,) = run_job([script, *arguments], cwd=tmp_path, env={"PYTHONPATH": ""})
    assert (result.returncode, os.listdir(tmp_path)) == (0, ["metrics.jsonl"])
    (result,) = run_job([script, *arguments, "stepz=3"], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "steps" in result.stderr
