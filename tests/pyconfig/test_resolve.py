"""Flags that follow from others, and flags that contradict each other."""

import pytest

from MaxText import pyconfig
from MaxText.runtime.errors import UsageError


def quickstart(overrides):
    return pyconfig.initialize(["quickstart.yml", *overrides.split()], {})


@pytest.mark.parametrize(
    ("overrides", "checkpoint_dir", "tensorboard_dir"),
    [
        ("", "runs/quickstart/checkpoints", "runs/quickstart/tensorboard"),
        ("base_output_directory=gs://b/ run_name=a", "gs://b/a/checkpoints", "gs://b/a/tensorboard"),
        ("checkpoint_dir=here", "here", "runs/quickstart/tensorboard"),
        ("run_name= checkpoint_dir=here/", "here/", "here_tensorboard"),
        ("run_name= checkpoint_dir=gs://b", "gs://b", "gs://b/tensorboard"),
        ("tensorboard_dir=board", "runs/quickstart/checkpoints", "board"),
        ("run_name= enable_checkpointing=false", "", ""),
    ],
)
def test_folders_follow_the_run_name(overrides, checkpoint_dir, tensorboard_dir):
    config = quickstart(overrides)
    assert (config.checkpoint_dir, config.tensorboard_dir) == (checkpoint_dir, tensorboard_dir)
    assert config.enable_tensorboard == bool(tensorboard_dir)


@pytest.mark.parametrize(("steps", "schedule", "lengths"), [(5, -1, (5, 5)), (-1, 9, (9, 9)), (5, 9, (5, 9))])
def test_the_run_and_its_schedule_follow_each_other_unless_set(steps, schedule, lengths):
    config = quickstart(f"steps={steps} learning_rate_schedule_steps={schedule}")
    assert (config.steps, config.learning_rate_schedule_steps) == lengths


def test_single_replica_restoring_means_single_slice():
    assert quickstart("enable_single_replica_ckpt_restoring=true").checkpoint_restore_mode == "single_slice"


@pytest.mark.parametrize(
    ("overrides", "devices", "rows"),
    [
        ("per_device_batch_size=2 gradient_accumulation_steps=3", 8, 48),
        ("per_device_batch_size=0.25", 8, 2),
        ("per_device_batch_size=0.1", 30, 3),
        ("global_batch_size=6 gradient_accumulation_steps=3", 8, 6),
    ],
)
def test_the_global_batch_counts_all_devices_and_microbatches(overrides, devices, rows):
    assert quickstart(overrides).global_batch(devices) == rows


def test_a_batch_of_half_a_row_is_refused():
    with pytest.raises(UsageError, match=r"per_device_batch_size=0.25 on 2 device\(s\) makes 0.5 rows"):
        quickstart("per_device_batch_size=0.25").global_batch(2)


@pytest.mark.parametrize(
    "overrides",
    [
        "run_name=",
        "base_output_directory=",
        "load_parameters_path=a load_full_state_path=b",
        "enable_single_replica_ckpt_restoring=true checkpoint_restore_mode=striped",
        "enable_emergency_checkpoint=true local_checkpoint_period=5",
        "local_checkpoint_directory=local",
        "ici_data_parallelism=-1",
        "dcn_tensor_parallelism=-1",
        "global_batch_size=8 gradient_accumulation_steps=3",
        "dataset_type=synthetic eval_steps=-1",
        "dataset_type=synthetic num_epoch=2",
        "grain_train_files=",
        "grain_eval_files=",
        "eval_only=true grain_eval_files=",
        "eval_follow=true enable_checkpointing=false",
        "tokenizer_type=huggingface",
        "tokenizer_path=tokenizer.json",
        "vocab_size=257",
        "base_num_kv_heads=3",
        "head_dim=7",
        "rope_high_frequency_factor=1",
        "steps=-1 learning_rate_schedule_steps=-1",
    ],
)
def test_a_contradiction_names_the_flags_that_make_it(overrides):
    with pytest.raises(UsageError) as refusal:
        quickstart(overrides)
    for override in overrides.split():
        assert f"\n  {override}" in str(refusal.value)


def test_a_contradiction_says_where_each_flag_was_set():
    with pytest.raises(UsageError) as refusal:
        quickstart("ici_data_parallelism=-1")
    assert str(refusal.value).splitlines()[1:] == [
        "  ici_data_parallelism=-1 (command line)",
        "  ici_fsdp_parallelism=-1 (the default)",
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        "dataset_type=synthetic vocab_size=16",
        "tokenize_train_data=false vocab_size=16",
        "enable_checkpointing=false load_parameters_path=elsewhere",
        "eval_only=true load_parameters_path=elsewhere run_name= grain_train_files=",
        "enable_emergency_checkpoint=true local_checkpoint_directory=ram/{process} local_checkpoint_period=5",
    ],
)
def test_flags_that_only_look_contradictory_are_accepted(overrides):
    config = quickstart(overrides)
    for key, text in (override.split("=") for override in overrides.split()):
        assert str(getattr(config, key)).lower() == text
