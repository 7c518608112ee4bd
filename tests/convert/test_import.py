"""`import`, against an independent Llama."""

import json
import tracemalloc
from unittest import mock

import huggingface_hub.errors
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing, pyconfig
from MaxText.runtime.storage import locate
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, refusal
from tests.convert import llama, ours
from tests.convert.llama import CONFIG, LLAMA3_ROPE
from tests.support.processes import QUICK, run_job
from tests.support.states import contents


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def imported_logits(out):
    config = pyconfig.initialize([f"{out}/config.yml", "dtype=float32"], {})
    return ours.logits(config, ours.load_params(config, config.load_parameters_path))


@pytest.mark.parametrize(
    ("config", "dtype", "files", "flags"),
    [
        (CONFIG, jnp.float32, 1, []),
        (CONFIG | {"tie_word_embeddings": True, "head_dim": 6}, jnp.bfloat16, 3, ["scan_layers=true"]),
        (without(CONFIG, "num_key_value_heads") | {"rope_scaling": LLAMA3_ROPE}, jnp.float16, 2, []),
        (
            without(CONFIG, "rope_theta") | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 90}},
            jnp.float32,
            1,
            [],
        ),
    ],
    ids=["grouped queries", "tied, sharded, scanned", "llama3", "transformers 5"],
)
@pytest.mark.slow
def test_a_model_goes_in_with_its_logits_and_comes_out_with_its_weights(
    tmp_path, config, dtype, files, flags
):
    weights = llama.random_weights(config, dtype)
    ckpt_json("import", llama.write(tmp_path / "model", config, weights, files), tmp_path / "out", *flags)
    expected = llama.logits(config, weights)
    np.testing.assert_allclose(imported_logits(tmp_path / "out"), expected, atol=5e-5)

    ckpt_json("export", tmp_path / "out", tmp_path / "back")
    config_back, weights_back = llama.read(tmp_path / "back")
    np.testing.assert_allclose(llama.logits(config_back, weights_back), expected, atol=5e-6)
    assert weights_back.keys() == weights.keys()
    for name, array in weights.items():
        np.testing.assert_allclose(
            weights_back[name], array.astype(np.float32), rtol=2e-7 * ("q_proj" in name)
        )


@pytest.mark.slow
def test_the_config_trains_as_it_is_with_the_models_own_tokenizer(tmp_path):
    ckpt("export", FIXTURES / "scanned", tmp_path / "bytes", *UNSTATED, "tokenizer_type=bytes")
    source = llama.write(
        tmp_path / "model", CONFIG | {"eos_token_id": [257, 9], "max_position_embeddings": 77}
    )
    tokenizer = {
        "tokenizer.json": (tmp_path / "bytes/tokenizer.json").read_bytes(),
        "chat_template.jinja": b"hi",
    }
    for name, content in tokenizer.items():
        (source / name).write_bytes(content)
    ckpt_json("import", source, tmp_path / "it's: #1")

    flags = [
        "steps=1",
        "max_target_length=8",
        "jax_cache_dir=",
        "enable_tensorboard=false",
        "data_cache_dir=cache",
    ]
    [result] = run_job(["-m", "MaxText.train", "it's: #1/config.yml", *flags], env=QUICK, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    [run] = (tmp_path / "runs").iterdir()
    assert "documents finished" in ckpt("inspect", run).stdout
    ckpt_json("export", run, tmp_path / "back")
    config, weights = llama.read(tmp_path / "back")
    assert (config["eos_token_id"], config["max_position_embeddings"]) == ([257, 9], 77)
    assert {name: (tmp_path / "back" / name).read_bytes() for name in tokenizer} == tokenizer
    moved = np.abs(weights["lm_head.weight"] - llama.read(source)[1]["lm_head.weight"]).max()
    assert moved == pytest.approx(2e-5, rel=0.1)  # one step of Adam


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, 'model_type="gemma"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"mlp_bias": True}, "mlp_bias=true"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_scaling of type "linear"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters of type "yarn"'),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks factor, low_freq_factor"),
        ({"sliding_window": 16}, "sliding_window=16"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"vocab_size": -1}, "vocab_size in config.json"),
        ({"num_key_value_heads": 3}, "num_key_value_heads in config.json"),
        ({"intermediate_size": 48}, "model.layers.0.mlp.gate_proj.weight is [40, 32], not [48, 32]"),
        ({"num_hidden_layers": 2}, "model.layers.2.input_layernorm.weight has no place"),
        ({"num_hidden_layers": 4}, "model.layers.3.mlp.up_proj.weight is missing"),
        ({"tie_word_embeddings": True}, "its lm_head.weight is not its model.embed_tokens.weight"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_by_name(tmp_path, change, named):
    source = llama.write(tmp_path / "model", CONFIG | change, llama.random_weights(CONFIG))
    assert named in refusal("import", source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(32, np.float32)}, "q_proj.bias has no place"),
        ({"model.norm.weight": np.ones(32, np.int8)}, "is I8"),
    ],
)
def test_a_tensor_that_the_config_does_not_own_up_to_is_refused(tmp_path, extra, named):
    source = llama.write(tmp_path / "model", CONFIG, llama.random_weights(CONFIG) | extra)
    assert named in refusal("import", source, tmp_path / "out")


@pytest.mark.parametrize("dropped", [(), ("model.embed_tokens.weight",)])
def test_stored_frequencies_and_the_other_name_of_a_tied_table_are_accepted(tmp_path, dropped):
    config = CONFIG | {"tie_word_embeddings": True}
    weights = llama.random_weights(config)
    table = weights["model.embed_tokens.weight"]
    weights |= {"lm_head.weight": table.copy(), "model.layers.0.self_attn.rotary_emb.inv_freq": table[0]}
    ckpt_json("import", llama.write(tmp_path / "model", config, without(weights, *dropped)), tmp_path / "out")
    stored = checkpointing.open_checkpoint(tmp_path / "out")
    assert np.array_equal(stored.read(stored.leaves["params.params.token_embedder.embedding"]), table)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("model-0.safetensors", lambda data: data[:-1], "does not hold all of"),
        ("model-0.safetensors", lambda _: b"version https://git-lfs", "not a whole safetensors file"),
        ("model-1.safetensors", None, "model-1.safetensors"),
        (
            "model.safetensors.index.json",
            lambda data: data.replace(b"model-1", b"../model/model-1"),
            "not in",
        ),
        ("model.safetensors.index.json", None, "pickles"),
        ("config.json", lambda data: data[:-1], "config.json cannot be understood"),
        ("config.json", None, "no config.json"),
    ],
)
def test_a_broken_source_is_refused(tmp_path, name, content, named):
    file = llama.write(tmp_path / "model", files=2) / name
    if content:
        file.write_bytes(content(file.read_bytes()))
    else:
        file.unlink()
    assert named in refusal("import", tmp_path / "model", tmp_path / "out")


def test_nothing_in_the_way_is_touched(tmp_path):
    source = llama.write(tmp_path / "model")
    before = contents(tmp_path)
    for out in (source, source / "config.json"):
        assert "not an empty folder" in refusal("import", source, out)
        assert "not an empty folder" in refusal("export", FIXTURES / "scanned", out, *UNSTATED)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("head_dim", "rounds"), [(8, True), (16, False)])
def test_bfloat16_warns_where_folding_the_attention_scale_rounds(tmp_path, head_dim, rounds):
    config = CONFIG | {"head_dim": head_dim}
    weights = llama.random_weights(config, jnp.bfloat16)
    result = ckpt(
        "import", llama.write(tmp_path / "model", config, weights), tmp_path / "out", "weight_dtype=bfloat16"
    )
    assert (result.returncode, "rounded" in result.stderr) == (0, rounds)
    assert ckpt_json("export", tmp_path / "out", tmp_path / "back")["weight_dtype"] == (
        "float32" if rounds else "bfloat16"
    )
    back = llama.read(tmp_path / "back")[1]
    assert all(np.array_equal(back[name], array) for name, array in weights.items()) != rounds


def test_a_hub_name_is_downloaded_only_once_its_config_has_passed(tmp_path, monkeypatch):
    source, requests = llama.write(tmp_path / "model"), []

    def download(name, revision, allow_patterns):
        requests.append((name, revision, "model*.safetensors" in allow_patterns))
        return str(source)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ckpt_json("import", "owner/model", tmp_path / "out", "--revision", "v2")
    (source / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    refusal("import", "owner/other", tmp_path / "other")
    assert requests == [
        ("owner/model", "v2", False),
        ("owner/model", "v2", True),
        ("owner/other", None, False),
    ]


@pytest.mark.parametrize(
    ("error", "status"), [(huggingface_hub.errors.HFValidationError, 2), (ConnectionError, 1)]
)
def test_a_download_that_fails_says_that_the_name_is_no_folder_either(tmp_path, monkeypatch, error, status):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error("no")))
    result = ckpt("import", "models/typo", tmp_path)
    assert (result.returncode, "models/typo is not a folder" in result.stderr) == (status, True)


@pytest.mark.slow
def test_both_directions_work_in_a_bucket(tmp_path, bucket):
    source = llama.write(tmp_path / "model")
    ckpt_json("import", source, f"{bucket}/first")
    ckpt_json("export", f"{bucket}/first", f"{bucket}/model", "--file-mib", "0.05")
    ckpt_json("import", f"{bucket}/model", f"{bucket}/second")
    assert "model.safetensors.index.json" in locate(f"{bucket}/model").children()
    np.testing.assert_allclose(
        imported_logits(f"{bucket}/second"), llama.logits(*llama.read(source)), atol=5e-5
    )


@pytest.mark.slow
def test_exporting_scanned_layers_holds_a_few_tensors_and_never_a_stack(tmp_path):
    config = CONFIG | {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 32}
    tensor = 64 * 1024 * 4
    ckpt_json("import", llama.write(tmp_path / "model", config), tmp_path / "out", "scan_layers=true")
    state = checkpointing.load(tmp_path / "out", checkpointing.describe(tmp_path / "out"))
    ours.save(tmp_path / "small chunks", state, checkpoint_storage_concurrent_gb=16 * tensor / 2**30)
    tracemalloc.start()
    try:
        ckpt_json("export", tmp_path / "small chunks", tmp_path / "back", *UNSTATED, "--file-mib", "0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tensor < peak < 24 * tensor  # a stack is 32 of them
