"""`export`, against an independent Llama and against the logits that MaxText computed."""

import json

import numpy as np
import pytest
import tokenizers

from MaxText import pyconfig
from MaxText.data.tokenizer import Tokenizer
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json, refusal
from tests.convert import llama, ours
from tests.model import small

SCANNED = FIXTURES / "scanned"


@pytest.mark.parametrize("name", ["scanned", "unscanned"])
def test_maxtexts_checkpoint_is_exported_from_its_shapes_and_the_arguments(tmp_path, name):
    printed = ckpt("export", FIXTURES / name / "checkpoints/20/items", tmp_path, *UNSTATED).stdout
    tokens, expected = ours.reference(name)
    np.testing.assert_allclose(llama.logits(*llama.read(tmp_path), tokens), expected, atol=1e-5)
    assert "No tokenizer was written" in printed
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_arguments_supply_what_the_shapes_cannot(tmp_path):
    ckpt_json("export", SCANNED, tmp_path, *UNSTATED[1:], "rope_max_timescale=5e5", "weight_dtype=bfloat16")
    config, weights = llama.read(tmp_path)
    assert (config["rope_theta"], config["torch_dtype"]) == (500_000, "bfloat16")
    assert {array.dtype.name for array in weights.values()} == {"bfloat16"}
    assert "max_position_embeddings" not in config


@pytest.mark.parametrize("left_out", UNSTATED)
def test_a_setting_that_nothing_states_is_refused_by_name(tmp_path, left_out):
    ckpt_json("copy", SCANNED, copy := tmp_path / "copy")
    given = [flag for flag in UNSTATED if flag != left_out]
    for step in (SCANNED, copy):
        said = refusal("export", step, tmp_path / "out", *given, "model_name=default")
        assert f"does not state {left_out.partition('=')[0]}, and" in said
    assert not (tmp_path / "out").exists()


def test_a_preset_states_the_settings_and_tied_logits_need_one_more(tmp_path):
    config = small.config(logits_via_embedding=True)
    run = ours.save(tmp_path / "tied", {"params": small.params(config)})
    assert "does not state normalize_embedding_logits," in refusal("export", run, tmp_path / "a", *UNSTATED)
    config = pyconfig.initialize(["base.yml", "model_name=tiny", "run_name=r", "dataset_type=synthetic"], {})
    run = ours.save(tmp_path / "tiny", {"params": small.params(config)})
    ckpt_json("export", run, tmp_path / "b", "model_name=tiny")


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("base_mlp_dim=48", "wi_0/kernel is [32, 2, 64], not [32, 2, 48]"),
        ("rope_theta=1", "rope_theta (command line) is not a flag"),
        ("dtype=bfloat16", "dtype would have no effect"),
        ("tokenizer_path=/no/such/folder", "tokenizer_path= to export none"),
        ("tokenizer_type=huggingface", "needs a tokenizer_path"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_written(tmp_path, argument, named):
    assert named in refusal("export", SCANNED, tmp_path / "out", *UNSTATED, argument)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scan_layers", [True, False])
@pytest.mark.slow
def test_the_division_of_tied_logits_is_folded_in_from_chunks_of_any_shape(tmp_path, scan_layers):
    config = small.config(
        logits_via_embedding=True, scan_layers=scan_layers, vocab_size=259, base_emb_dim=18, base_mlp_dim=301
    )
    params = small.params(config)
    ours.save(tmp_path / "run", {"params": params}, config, checkpoint_storage_concurrent_gb=1e-5)
    files = ckpt_json("export", tmp_path / "run", tmp_path / "out", "--file-mib", "0")["files"]
    assert sum(name.endswith(".safetensors") for name in files) > 6
    np.testing.assert_allclose(
        llama.logits(*llama.read(tmp_path / "out")), ours.logits(config, params), atol=1e-5
    )


def test_another_architecture_is_refused(tmp_path):
    params = small.params(small.config())
    params["params"]["decoder"]["layers"]["mlp"]["wo"]["bias"] = np.ones((16, 2), np.float32)
    assert "wo/bias has no place" in refusal(
        "export", ours.save(tmp_path / "a", {"params": params}), tmp_path / "out"
    )
    assert "no Llama-style decoder" in refusal(
        "export", ours.save(tmp_path / "b", {"w": 1}), tmp_path / "out"
    )


def test_an_export_that_fails_does_not_look_like_a_model(tmp_path):
    config = small.config(scan_layers=False)
    run = ours.save(tmp_path / "run", {"params": small.params(config)}, checkpoint_storage_use_ocdbt=False)
    (run / "0/items/params.params.token_embedder.embedding/c/0/0").write_bytes(b"damaged")
    assert "0 is damaged" in refusal("export", run, tmp_path / "out", *UNSTATED, "--file-mib", "0")
    assert not any((tmp_path / "out").iterdir())


def test_the_byte_tokenizer_becomes_one_that_hugging_face_reads(tmp_path):
    config, text = small.config(vocab_size=258), "Hi, é\n東 \x00"
    ckpt_json(
        "export", ours.save(tmp_path / "run", {"params": small.params(config)}, config), tmp_path / "out"
    )
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    encoder = Tokenizer("bytes").load()
    ids = theirs.encode(text).ids
    assert list(ids) == [*encoder.bos, *encoder.encode(text.encode())]
    assert theirs.decode(ids) == text
    assert [json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"]] == encoder.eos


def test_a_lone_tokenizer_file_is_given_the_names_that_transformers_expects(tmp_path):
    ckpt_json("export", SCANNED, tmp_path / "bytes", *UNSTATED, "tokenizer_type=bytes")
    lone = (tmp_path / "bytes/tokenizer.json").rename(tmp_path / "mine.json")
    files = ckpt_json("export", SCANNED, tmp_path / "out", *UNSTATED, f"tokenizer_path={lone}")["files"]
    assert files == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert (tmp_path / "out/tokenizer.json").read_bytes() == lone.read_bytes()
    assert llama.read(tmp_path / "out")[0]["bos_token_id"] == 256
