"""Google's MaxText itself, stock and on our checkpoints. `make test-maxtext` runs these."""

import functools
import json
import re
import shutil
import signal

import pytest

from MaxText import checkpointing
from tests.convert import ours as our_model
from tests.model import small
from tests.support import maxtext
from tests.support.maxtext import OURS, STOCK, Run

pytestmark = [
    pytest.mark.optional,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not maxtext.installed_at(), reason="needs Google's MaxText; run make test-maxtext"),
]

STEPS = 8
MODELS = {"dense": maxtext.DENSE, "experts": maxtext.EXPERTS}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return maxtext.write_text_records(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, text):
    """Stock MaxText's run from start to end."""

    @functools.cache
    def run_of(processes, model="dense"):
        run = Run(tmp_path_factory.mktemp("undisturbed"), processes, **text, **MODELS[model])
        run.launch(STOCK, steps=STEPS, checkpoint_period=2)
        assert len(set(run.losses().values())) == STEPS
        return run

    return run_of


def part(losses, start, stop=STEPS):
    return {step: losses[step] for step in range(start, stop)}


def flip_bits(step):
    """In the weights and in the moments."""
    for file in step.glob("items/ocdbt.process_*/d/*"):
        content = bytearray(file.read_bytes())
        for position in range(len(content) // 16, len(content), len(content) // 8):
            content[position] ^= 1
        file.write_bytes(content)


def custom_metadata(step):
    return json.loads((step / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("processes", [1, 2])
def test_stock_and_ours_take_turns_with_the_same_losses(tmp_path, text, undisturbed, processes, model):
    stock = undisturbed(processes, model)
    run = Run(tmp_path, processes, checkpoint_period=2, **text, **MODELS[model])
    for program, start, stop in ((OURS, 0, 3), (STOCK, 3, 6), (OURS, 6, STEPS)):
        log = run.launch(program, steps=stop)
        assert run.losses() == part(stock.losses(), start, stop)
    assert "Resumed from step 5" in log
    assert run.steps() == [0, 2, 4, 5, 6, 7]
    assert [step for step in run.steps() if (run.checkpoints / f"{step}/_MANIFEST.json").exists()] == [
        0,
        2,
        6,
        7,
    ]
    assert custom_metadata(stock.checkpoints / "7") == {"scan_layers": True}
    assert custom_metadata(run.checkpoints / "7")["scan_layers"] is True


def test_a_flipped_bit_falls_back_a_step_even_from_the_last(tmp_path, text, undisturbed):
    run = Run(tmp_path, 2, checkpoint_period=2, steps=6, **text)
    run.launch(OURS)
    flip_bits(run.checkpoints / "5")
    log = run.launch(OURS, enable_single_replica_ckpt_restoring=True)
    assert "Falling back to step 4 from the damaged step 5" in log
    assert run.losses() == part(undisturbed(2).losses(), 5, 6)
    assert run.steps() == [0, 2, 4, 5]


def test_a_rewind_can_skip_batches(tmp_path, text, undisturbed):
    run = Run(tmp_path, 1, checkpoint_period=2, **text)
    run.launch(OURS, steps=3)
    checkpointing.rewind(run.checkpoints, 2, skip=3)
    run.launch(OURS, steps=5)
    position = (run.checkpoints / "4/iter/process_0-of-1.json").read_text()
    expected = (undisturbed(1).checkpoints / "7/iter/process_0-of-1.json").read_text()
    assert json.loads(position) == json.loads(expected)


def test_sigterm_to_one_process_saves_on_all(tmp_path, text):
    run = Run(tmp_path, 2, enable_autocheckpoint=True, save_checkpoint_on_start=False, **text)
    with run.start(OURS, steps=5000, grain_worker_count=1) as job:
        job.wait_for(r"completed step: 1,")
        job.signal(1, signal.SIGTERM)
        results = job.wait()
        assert [result.returncode for result in results] == [0, 0], job.transcript()
    (saved,) = run.steps()
    assert all("Training stopped: Job received termination signal" in result.stderr for result in results)
    assert max(run.losses()) in (saved - 1, saved)  # MaxText writes a step's metrics during the next
    run.launch(STOCK, steps=saved + 3, grain_worker_count=1)
    assert list(run.losses()) == [saved + 1, saved + 2]


FAILING_DATA = """
import jax, runpy
from maxtext.input_pipeline.multihost_dataloading import MultiHostDataLoadIterator as Batches

real, calls = Batches.__next__, []

def failing(self):
    calls.append(None)
    if len(calls) == 4 and jax.process_index() == 1:
        raise {error}
    return real(self)

Batches.__next__ = failing
runpy.run_module("MaxText.upstream", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("OSError('the shard is gone')", "the shard is gone"),
        ("StopIteration", "at the end of this process's training data"),
    ],
)
def test_one_hosts_error_ends_the_job_with_its_cause(tmp_path, text, error, cause):
    run = Run(tmp_path, 2, checkpoint_period=2, steps=STEPS, checkpoint_timeout_seconds=20, **text)
    with run.start(["-c", FAILING_DATA.format(error=error)]) as job:
        results = job.wait()
        assert [result.returncode for result in results] == [1, 1], job.transcript()
        assert all(cause in result.stderr for result in results), job.transcript()
    assert run.steps() == [0, 2]


@pytest.mark.parametrize("flag", ["load_parameters_path", "load_full_state_path"])
def test_a_load_path_gives_what_it_gives_stock_and_is_checked(tmp_path, text, flag):
    source = Run(tmp_path / "source", **text)
    source.launch(OURS, steps=3)
    path = {flag: source.checkpoints / "2/items", "steps": 5, "async_checkpointing": False, **text}
    stock, ours = Run(tmp_path / "stock", **path), Run(tmp_path / "ours", **path)
    stock.launch(STOCK)
    assert f"Loaded {source.checkpoints / '2'}" in ours.launch(OURS, allow_fresh_data=True)
    assert ours.losses() == stock.losses()
    assert min(ours.losses()) == (0 if flag == "load_parameters_path" else 3)
    assert ours.losses().get(0) != source.losses()[0]

    flip_bits(source.checkpoints / "2")
    assert "is damaged" in Run(tmp_path / "refused", **path).launch(OURS, status=2)


def test_a_full_state_brings_its_place_in_the_data(tmp_path, text, undisturbed):
    run = Run(tmp_path, load_full_state_path=undisturbed(1).checkpoints / "4/items", steps=STEPS, **text)
    run.launch(OURS)
    assert run.losses() == part(undisturbed(1).losses(), 5)


def test_stored_layers_are_not_dropped_unasked(tmp_path):
    run = Run(tmp_path / "run", scan_layers=False, steps=3)
    run.launch(OURS, steps=1)
    tuned = Run(tmp_path / "tuned", scan_layers=False, load_parameters_path=run.checkpoints / "0/items")
    for each in (run, tuned):
        assert "is stored, and would be left out" in each.launch(OURS, status=2, base_num_decoder_layers=1)
    assert "Resumed from step 0" in run.launch(OURS, base_num_decoder_layers=1, allow_partial_restore=True)


def test_llama3_weights_arrive_in_maxtexts_order(tmp_path):
    """Without its scaling, MaxText's llama3.1 RoPE differs from the default one by the order alone."""
    config = small.config(
        base_emb_dim=32, base_mlp_dim=64, base_num_query_heads=2, head_dim=16, vocab_size=32_000
    )
    path = our_model.save(tmp_path / "weights", {"params": small.params(config)}, config) / "0/items"
    flags = {"load_parameters_path": path, "steps": 1, "dtype": "float32", "enable_dropout": False}
    plain = Run(tmp_path / "plain", **flags)
    stock, reordered = (Run(tmp_path / x, rope_type="llama3.1", rope_use_scale=False, **flags) for x in "ab")
    plain.launch(OURS)
    stock.launch(STOCK)
    reordered.launch(OURS)
    assert reordered.losses()[0] == pytest.approx(plain.losses()[0], abs=1e-5)
    assert stock.losses()[0] != pytest.approx(plain.losses()[0], abs=1e-3)


def test_the_emergency_tier_resumes_exactly_and_stock_takes_over(tmp_path, text, undisturbed):
    local = {"local_checkpoint_directory": tmp_path / "local", "local_checkpoint_period": 1}
    run = Run(tmp_path, enable_emergency_checkpoint=True, save_checkpoint_on_start=False, **local, **text)
    run.launch(OURS, steps=3, save_checkpoint_on_completion=False)
    assert run.steps() == []
    log = run.launch(OURS, steps=6, save_checkpoint_on_completion=False)
    assert f"Resumed from step 2 in {tmp_path / 'local'}" in log
    assert run.losses() == part(undisturbed(1).losses(), 3, 6)

    # The run has ended, and its result reaches the run's folder.
    assert "Nothing to do: 6 steps are done" in run.launch(OURS, steps=6)
    assert run.steps() == [5]
    assert "restoring from this run's directory step 5" in run.launch(STOCK, steps=7)
    # Stock's emergency manager saves no data position.
    assert "set allow_fresh_data=true" in run.launch(OURS, status=2, steps=8)
    assert "Resumed from step 6" in run.launch(OURS, steps=8, allow_fresh_data=True)


def test_the_emergency_tier_survives_a_lost_disk(tmp_path, text, undisturbed):
    run = Run(
        tmp_path / "run",
        2,
        enable_emergency_checkpoint=True,
        local_checkpoint_directory=f"'{tmp_path}/local{{process}}'",
        local_checkpoint_period=1,
        save_checkpoint_on_completion=False,
        local_checkpoint_copies=2,
        steps=STEPS,
        **text,
    )
    run.launch(OURS, steps=3)
    shutil.rmtree(tmp_path / "local1")
    assert "Resumed from step 2" in run.launch(OURS)
    assert run.losses() == part(undisturbed(2).losses(), 3)


def test_retention_is_stocks_and_our_flags_can_come_from_a_file(tmp_path):
    flags = {"steps": 8, "checkpoint_period": 2, "max_num_checkpoints_to_keep": 2}
    stock, ours, more = (Run(tmp_path / name, **flags) for name in ("stock", "ours", "more"))
    stock.launch(STOCK)
    ours.launch(OURS)
    assert ours.steps() == stock.steps() == [6, 7]
    (config := tmp_path / "more.yml").write_text("base_config: base.yml\ncheckpoint_keep_period: 4\n")
    more.launch(OURS, config=config)
    assert more.steps() == [0, 4, 6, 7]


@pytest.mark.parametrize("flag", ["enable_continuous_checkpointing=true", "checkpoint_period_seconds=0.001"])
def test_saves_come_between_maxtexts_periods(tmp_path, flag):
    run = Run(tmp_path, steps=6, async_checkpointing=False, **dict([flag.split("=")]))
    run.launch(OURS)
    assert run.steps() == [0, 1, 2, 3, 4, 5]


def test_a_growing_batch_follows_the_step_that_was_really_restored(tmp_path, text):
    rampup = {
        "enable_rampup_batch_size": True,
        "per_device_batch_size": 4,
        "per_device_batch_size_start": 1,
        "per_device_batch_size_increment": 1,
        "global_rampup_samples": 24,
        "checkpoint_period": 3,
        **text,
    }
    ours, stock = Run(tmp_path / "ours", **rampup), Run(tmp_path / "stock", **rampup)
    ours.launch(OURS, steps=7)
    shutil.copytree(ours.checkpoints / "3", stock.checkpoints / "3")
    flip_bits(ours.checkpoints / "6")
    ours.launch(OURS, steps=8)
    stock.launch(STOCK, steps=8)
    assert ours.losses() == stock.losses()
    assert min(ours.losses()) == 4


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ({"grain_use_elastic_iterator": True, "packing": False}, ["process_0.json"]),
        ({"expansion_factor_real_data": 2}, ["process_0-of-1.json"]),
    ],
    ids=["elastic", "one_host_reads"],
)
def test_maxtexts_other_data_positions_resume_exactly(tmp_path, text, flags, files):
    whole, run = (Run(tmp_path / name, 2, **flags, **text) for name in ("whole", "run"))
    whole.launch(STOCK, steps=5, enable_checkpointing=False)
    run.launch(OURS, steps=3)
    assert [path.name for path in (run.checkpoints / "2/iter").glob("process*")] == files
    run.launch(OURS, steps=5)
    assert run.losses() == part(whole.losses(), 3, 5)


def test_fewer_hosts_need_maxtexts_flag_for_their_data(tmp_path, text, undisturbed):
    ours, stock = (Run(tmp_path / name, steps=STEPS, **text) for name in ("ours", "stock"))
    for run in (ours, stock):
        shutil.copytree(undisturbed(2).checkpoints / "4", run.checkpoints / "4")
    log = ours.launch(OURS, status=2)
    assert re.search(r"saved by 2 process\(es\), and this job has 1.*expansion_factor_real_data", log)
    ours.launch(OURS, expansion_factor_real_data=0.5)
    stock.launch(STOCK, expansion_factor_real_data=0.5)
    assert ours.losses() == stock.losses()
    assert min(ours.losses()) == 5


def test_what_cannot_be_honoured_is_refused_before_anything_is_written(tmp_path):
    run = Run(tmp_path, enable_multi_tier_checkpointing=True, enable_single_controller=True)
    log = run.launch(OURS, status=2)
    assert "enable_multi_tier_checkpointing=True" in log
    assert "enable_single_controller=True" in log
    assert "Traceback" not in log
    assert not run.checkpoints.exists()
