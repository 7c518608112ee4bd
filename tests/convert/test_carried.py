"""What must come through `import`, `copy`, `average` and `export` unchanged, and what must not."""

import json
import shutil

import numpy as np
import pytest

from MaxText import checkpointing, pyconfig
from MaxText.checkpointing.format import manifest
from MaxText.data.tokenizer import Tokenizer
from tests.ckpt.tool import ckpt, ckpt_json, refusal
from tests.convert import llama
from tests.model import small
from tests.support import states


def write_words(folder, words="abc", **config):
    folder.mkdir(exist_ok=True)
    model = {"type": "WordLevel", "unk_token": "a", "vocab": {word: n for n, word in enumerate(words)}}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def trained(run, words, **changes):
    """A step as the trainer saves it."""
    config = small.config(
        dataset_type="grain", tokenizer_type="huggingface", tokenizer_path=str(words), **changes
    )
    settings = {"tokenizer": Tokenizer.read("huggingface", str(words)).identity, "bos_id": None, "eos_id": 2}
    with checkpointing.CheckpointManager(run, config=config.to_dict()) as manager:
        manager.save(0, {"params": small.params(config)}, states.Position({"settings": settings}))
    return run


def through(way, step, out):
    arguments = {
        "copy": ["copy", step],
        "slim": ["copy", "--params-only", step],
        "mean": ["average", step, step],
    }
    return ckpt_json(*arguments[way], out)["checkpoint"] if way else step


def read(file):
    return json.loads(file.read_text())


WAYS = [None, "copy", "slim", "mean"]


@pytest.mark.parametrize("way", WAYS)
def test_only_the_tokenizer_that_was_trained_with_is_exported(tmp_path, way):
    run = trained(tmp_path / "run", write_words(tmp_path / "words"))
    right, wrong = write_words(tmp_path / "right"), write_words(tmp_path / "words", "cba")
    step, out = through(way, run, tmp_path / "derived"), tmp_path / "out"
    for flags in ([], [f"tokenizer_path={wrong}"], ["tokenizer_type=bytes", "tokenizer_path="]):
        assert "was trained with the tokenizer" in refusal("export", step, out, *flags)
    ckpt_json("export", step, out, f"tokenizer_path={right}")
    assert read(out / "config.json")["eos_token_id"] == 2
    assert "tokenizer.json" not in ckpt_json("export", step, tmp_path / "none", "tokenizer_path=")["files"]
    if way:
        config = pyconfig.initialize([f"{step}/config.yml"], {})
        with pytest.raises(checkpointing.UsageError, match="there is no tokenizer"):
            Tokenizer.read(config.tokenizer_type, config.tokenizer_path)


def test_a_tokenizer_that_cannot_be_checked_must_be_named(tmp_path):
    run = trained(tmp_path / "run", words := write_words(tmp_path / "words"))
    alone = shutil.copytree(run / "0/items", tmp_path / "alone")
    (run / "0/iter/metadata").write_text("damaged")
    for step in (run, alone):
        assert "no data position to tell" in refusal("export", step, tmp_path / "out")
    ckpt_json("export", run, tmp_path / "out", f"tokenizer_path={words}")


def test_steps_with_different_tokenizers_are_not_averaged(tmp_path):
    runs = [trained(tmp_path / x, write_words(tmp_path / "words", x)) for x in ("abc", "cba")]
    assert "the tokenizer: huggingface" in refusal("average", *runs, tmp_path / "out")


def test_an_import_keeps_to_its_tokenizer_and_never_falls_back_to_bytes(tmp_path):
    ckpt_json("import", model := llama.write(tmp_path / "model"), tmp_path / "bare")
    assert pyconfig.initialize([f"{tmp_path}/bare/config.yml"], {}).tokenizer_type == "huggingface"
    ckpt_json("import", write_words(model), tmp_path / "base")
    write_words(tmp_path / "base/tokenizer", "cba")
    assert "was trained with the tokenizer" in refusal("export", tmp_path / "base", tmp_path / "out")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("base", "expected"), [(None, 256), (64, 256), (512, 512)])
def test_the_context_is_the_longest_that_was_trained(tmp_path, way, base, expected):
    words = write_words(tmp_path / "words", model_max_length=base or 10**30)
    (words / "config.json").write_text(json.dumps({"max_position_embeddings": base} if base else {}))
    step = through(way, trained(tmp_path / "run", words, max_target_length=256), tmp_path / "derived")
    ckpt_json("export", step, out := tmp_path / "out")
    assert read(out / "config.json")["max_position_embeddings"] == expected
    assert read(out / "tokenizer_config.json")["model_max_length"] >= expected


def test_the_context_survives_an_import_without_a_tokenizer_and_an_average(tmp_path):
    for length in (9000, 64):
        model = llama.write(tmp_path / f"model{length}", llama.CONFIG | {"max_position_embeddings": length})
        ckpt_json("import", model, tmp_path / f"base{length}")
    ckpt_json("average", tmp_path / "base9000", tmp_path / "base64", tmp_path / "mean")
    ckpt_json("export", tmp_path / "mean", tmp_path / "out")
    assert read(tmp_path / "out/config.json")["max_position_embeddings"] == 9000


@pytest.mark.parametrize("way", WAYS)
def test_every_chat_template_comes_along_and_no_secret(tmp_path, way):
    inline = "Say password=unknown"
    model = llama.write(tmp_path / "model", llama.CONFIG | {"_name_or_path": "https://me:hunter2@host/m"})
    write_words(model, token="hunter2", use_auth_token="hunter2", chat_template=inline)
    (model / "additional_chat_templates").mkdir()
    names = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
    for name in names:
        (model / name).write_text(name)
    (written := tmp_path / "written").mkdir()
    ckpt_json("import", model, written / "base")
    ckpt_json("export", through(way, written / "base", written / "derived"), written / "out")
    assert [(written / "out" / name).read_text() for name in names] == names
    assert read(written / "out/tokenizer_config.json") == {"chat_template": inline}
    assert not [file for file in states.files_in(written) if b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize("way", WAYS[1:])
def test_a_secret_in_an_earlier_releases_step_stays_out_of_its_copies(tmp_path, way):
    file = trained(tmp_path / "run", write_words(tmp_path / "words")) / "0" / manifest.FILE
    old = manifest.Manifest.decode(file.read_bytes(), file)
    old.config["metrics_file"] = "https://me:hunter2@host/m"
    object.__setattr__(old, "metadata", {"hf_token": "hunter2"})
    file.write_bytes(old.encode())
    through(way, file.parent, tmp_path / "out")
    assert not [file for file in states.files_in(tmp_path / "out") if b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(
    ("value", "words"), [(1e-42, "zero in bfloat16"), (3.4e38, "too large for bfloat16")]
)
def test_neither_direction_casts_a_tensor_away(tmp_path, value, words):
    weights = llama.random_weights(llama.CONFIG) | {"model.norm.weight": np.full(32, value, np.float32)}
    model = llama.write(tmp_path / "model", llama.CONFIG, weights)
    assert words in refusal("import", model, tmp_path / "narrow", "weight_dtype=bfloat16")
    assert ckpt("inspect", tmp_path / "narrow").returncode == 2
    ckpt_json("import", model, tmp_path / "base")
    assert words in refusal("export", tmp_path / "base", tmp_path / "out", "weight_dtype=bfloat16")
