"""Command lines and files that were written for Google's MaxText."""

import logging

import pytest

from MaxText import pyconfig
from MaxText.pyconfig import maxtext_flags
from MaxText.pyconfig.schema import FLAGS
from MaxText.runtime.errors import UsageError
from MaxText.runtime.log import logger


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def quickstart(overrides="", **environ):
    return pyconfig.initialize(["quickstart.yml", *overrides.split()], environ)


def test_what_cannot_change_the_results_passes_with_one_notice(notices):
    plain = quickstart()
    assert not notices.messages
    assert plain == quickstart(
        "profiler=xplane enable_goodput_recording=False sa_block_q=1024 ici_expert_parallelism=1 "
        "quantization= dropout_rate=0.0 mlp_activations=['silu','linear'] hf_access_token=secret "
        "eval_per_device_batch_size=8.0 checkpoint_conversion_fn=none checkpoint_storage_use_zarr3=false"
    )
    (notice,) = notices.messages
    assert "nothing here: profiler, enable_goodput_recording, sa_block_q, ici_expert_parallelism" in notice
    assert "\n  checkpoint_storage_use_zarr3 is not needed: Zarr 2 and 3 are both read" in notice
    assert "secret" not in notice


def test_what_would_change_the_run_is_refused_in_one_message_with_the_mistakes():
    refused = [
        *("quantization=int8", "ici_expert_parallelism=4", "dataset_type=tfds", "tokenizer_type=tiktoken"),
        *("model_name=gemma3-4b", "use_truncation=true", "eval_per_device_batch_size=2"),
        *("sa_ignore_segment_ids=true", "checkpoint_todelete_subdir=.old", "elastic_enabled=true"),
    ]
    with pytest.raises(UsageError) as error:
        quickstart(f"{' '.join(refused)} profiler=xplane adam_b1=2 learning_rat=1 quux=1", M_OPT_TYPE="sgd")
    mistakes, refusals = str(error.value).split("This trainer cannot do")
    assert all(part in mistakes for part in ("2 problems", "adam_b1=2", "Did you mean learning_rate"))
    for setting in refused:
        assert f"\n  {setting} (command line): " in refusals
    assert "opt_type=sgd (variable M_OPT_TYPE): only adamw is supported" in refusals
    assert "Not known here at all: quux." in refusals
    assert refusals.endswith("python -m MaxText.upstream.")
    assert "profiler" not in str(error.value)


def test_flags_about_files_do_not_matter_to_synthetic_data():
    synthetic = "dataset_type=synthetic"
    assert quickstart(f"{synthetic} tokenizer_type=tiktoken max_segments_per_seq=32") == quickstart(synthetic)


def test_a_policy_that_only_trades_speed_for_memory_gets_the_nearest(notices):
    assert quickstart("remat_policy=minimal_with_context").remat_policy == "minimal"
    assert "minimal is used" in notices.text


def test_maxtexts_own_base_is_found_from_its_tree_and_lies_below_the_preset(tmp_path, notices):
    configs = tmp_path / "src/maxtext/configs"
    (configs / "gpu").mkdir(parents=True)
    fixed = {key: rule.fits[0] for key, rule in maxtext_flags.RULES.items() if rule.fits and "*" not in key}
    idle = {f"moe_detail_{number}": "[[a, b], {c: d}]" for number in range(len(FLAGS))}
    base = fixed | idle | {"use_truncation": "true", "base_emb_dim": 2048, "max_target_length": 2048}
    (configs / "base.yml").write_text("".join(f"{key}: {value}\n" for key, value in base.items()))
    (configs / "gpu/run.yml").write_text("base_config: base.yml\nrun_name: a\ngrain_train_files: a.txt")
    config = pyconfig.initialize([str(configs / "gpu/run.yml"), "model_name=Llama3.1-8B-Instruct"], {})
    assert (config.base_emb_dim, config.max_target_length, config.rope_type) == (4096, 2048, "llama3.1")
    assert "does not hold here: a long document is split" in notices.text
    with (configs / "base.yml").open("a") as file:
        file.write("of_another_release: true\n")
    with pytest.raises(UsageError, match=r"Not known here at all: of_another_release.\n.*MaxText.upstream"):
        pyconfig.initialize([str(configs / "gpu/run.yml")], {})


def test_no_rule_hides_a_flag_of_ours_or_a_slip_in_one():
    slips = {key[:at] + key[at + 1 :] for key in FLAGS for at in range(len(key) + 1)}
    assert not [slip for slip in slips if maxtext_flags.rule_for(slip)]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama2-13b", 13_015_864_320),
        ("llama2-70b", 68_976_648_192),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("llama3.1-8b", 8_030_261_248),
        ("llama3.1-70b", 70_553_706_496),
        ("llama3.1-405b", 405_853_388_800),
        ("llama3.2-1b", 1_235_814_400),
        ("llama3.2-3b", 3_212_749_824),
    ],
)
def test_a_preset_has_the_published_number_of_parameters(name, published):
    c = quickstart(f"model_name={name}")
    attention = 2 * c.head_dim * (c.base_num_query_heads + c.base_num_kv_heads)
    layers = c.base_num_decoder_layers * (attention + 3 * c.base_mlp_dim + 2)
    assert c.base_emb_dim * (layers + 1 + c.vocab_size * (1 if c.logits_via_embedding else 2)) == published
