"""The tokenizer that `export` writes gives the ids that training saw."""

import io
import json
import os
import random
import subprocess
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers

from MaxText import checkpointing
from MaxText.data.tokenizer import Tokenizer
from tests.ckpt.tool import FIXTURES, UNSTATED, ckpt_json
from tests.model import small
from tests.support import states

LINES = random.Random(0).sample([line for text in topics.values() for line in text.splitlines()], 300)
ODD = ["", " ", "  a  b ", "a\tb\n\nc\n", "東京 café ﬁ ①", "👍🏽", "a▁b ▁", "a<sep>b <sep>", f"x{' ' * 37}y"]
AS_LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
BPE = {
    "default": {"model_type": "bpe"},
    "as Llama's": {"model_type": "bpe", **AS_LLAMA},
    "own symbols": {"model_type": "bpe", "user_defined_symbols": "<sep>", "add_dummy_prefix": False},
}
OTHERS = {"unigram": {}, "as T5's": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}}
ENCODE = """
import json, sys, transformers
folders, texts = json.load(sys.stdin)
print(json.dumps([transformers.AutoTokenizer.from_pretrained(x)(texts).input_ids for x in folders]))
"""


def exported(folder, options):
    """Returns the function that gives a text's ids in training, without the EOS."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=400, minloglevel=2, **options
    )
    (file := folder.with_suffix(".model")).write_bytes(model.getvalue())
    ckpt_json("export", FIXTURES / "scanned", folder, *UNSTATED, f"tokenizer_path={file}")
    encoder = Tokenizer.read("sentencepiece", str(file)).load()
    return lambda text: [*encoder.bos, *encoder.encode(text.encode()).tolist()]


@pytest.mark.parametrize("name", BPE)
def test_a_bpe_model_becomes_a_tokenizer_json_with_the_same_ids(tmp_path, name):
    in_training = exported(tmp_path / "out", BPE[name])
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    assert [text for text in LINES + ODD if list(theirs.encode(text).ids) != in_training(text)] == []


def test_any_other_model_is_left_to_the_library_itself(tmp_path):
    exported(tmp_path / "out", {})
    config = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert (config["tokenizer_class"], config["special_tokens_pattern"]) == ("SentencePieceBackend", "bos")
    assert not (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.optional
def test_transformers_gives_the_same_ids(tmp_path):
    """TRANSFORMERS_PYTHON names a Python that has transformers 5 and sentencepiece."""
    encoders = {str(tmp_path / name): exported(tmp_path / name, x) for name, x in (BPE | OTHERS).items()}
    texts = [*LINES, *ODD, "<s>a</s> <unk>"]
    command = [os.environ["TRANSFORMERS_PYTHON"], "-c", ENCODE]
    found = json.loads(subprocess.check_output(command, input=json.dumps([list(encoders), texts]).encode()))
    assert found == [list(map(encode, texts)) for encode in encoders.values()]


@pytest.mark.parametrize(("trained_with", "ends"), [({"eos_id": 256}, 256), ({}, [256, 257])])
def test_generation_ends_at_the_token_that_ended_the_runs_documents(tmp_path, trained_with, ends):
    """A position without ids is that of a run which began when the config's tokens were not read."""
    ckpt_json(
        "export", FIXTURES / "scanned", folder := tmp_path / "tokenizer", *UNSTATED, "tokenizer_type=bytes"
    )
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text('{"eos_token_id": 256}')
    config = small.config(tokenizer_type="huggingface", tokenizer_path=str(folder))
    settings = {"tokenizer": Tokenizer.read("huggingface", str(folder)).identity, **trained_with}
    with checkpointing.CheckpointManager(tmp_path / "run", config=config.to_dict()) as manager:
        manager.save(0, {"params": small.params(config)}, states.Position({"settings": settings}))
    ckpt_json("export", tmp_path / "run", tmp_path / "out")
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text())["eos_token_id"] == ends
