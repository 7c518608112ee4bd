"""What `import`, `copy` and `average` write can be moved, with its settings and its tokenizer."""

import json
import shutil

import numpy as np
import pytest

from MaxText import pyconfig
from MaxText.data.tokenizer import Tokenizer
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt, ckpt_json
from tests.convert import llama, ours
from tests.model import small


@pytest.fixture
def source(tmp_path):
    ckpt("export", FIXTURES / "scanned", tmp_path / "bytes", *UNSTATED, "tokenizer_type=bytes")
    (tmp_path / "old").mkdir()
    model = llama.write(tmp_path / "old/model", llama.CONFIG | {"rope_scaling": llama.LLAMA3_ROPE})
    shutil.copy(tmp_path / "bytes/tokenizer.json", model)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [None, ("copy", "imported", "--params-only"), ("average", "imported", "imported/0")]
)
def test_a_moved_folder_loads_and_exports_with_nothing_of_its_origin_left(
    tmp_path, source, monkeypatch, command
):
    expected, tokenizer = llama.logits(*llama.read(source)), (source / "tokenizer.json").read_bytes()
    monkeypatch.chdir(source.parent)
    ckpt_json("import", source, "imported")
    if command:
        ckpt_json(*command, "out")
    moved = shutil.move("out" if command else "imported", tmp_path / "it's {new}: #1")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(source.parent)

    config = pyconfig.initialize([f"{moved.name}/config.yml", "dtype=float32"], {})
    logits = ours.logits(config, ours.load_params(config, config.load_parameters_path))
    np.testing.assert_allclose(logits, expected, atol=5e-5)
    assert Tokenizer.read(config.tokenizer_type, config.tokenizer_path).model == tokenizer
    ckpt_json("export", moved, "back")
    assert (tmp_path / "back/tokenizer.json").read_bytes() == tokenizer


def test_a_copys_config_may_be_edited_and_a_lost_tokenizer_costs_a_warning(tmp_path):
    config = small.config(tokenizer_type="huggingface", tokenizer_path=str(tmp_path / "gone"))
    ours.save(tmp_path / "run", {"params": small.params(config)}, config)
    result = ckpt("copy", tmp_path / "run", tmp_path / "out", "--dtype", "bfloat16", "--json")
    assert "The tokenizer does not go along" in result.stderr
    file = tmp_path / json.loads(result.stdout)["config"]
    file.write_text(file.read_text() + "steps: 7\n")
    copied = pyconfig.initialize([str(file)], {})
    assert (copied.weight_dtype, copied.tokenizer_path) == ("bfloat16", config.tokenizer_path)
    assert not ckpt_json("verify", tmp_path / "out")["damaged"]
