"""Hugging Face and SentencePiece tokenizers, from files made here."""

import io
import json
import sys

import pytest
import sentencepiece

from MaxText.runtime.errors import MismatchError, UsageError
from tests.data import samples

WORDS = ["[UNK]", "the", "cat", "sat", "down"]


def write_hugging_face(path, special):
    """A word-level tokenizer.json that asks for truncation, as many do."""
    vocabulary = {word: i for i, word in enumerate([*WORDS, *special])}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [
            {"id": vocabulary[word], "content": word, "special": True, **plain} for word in special
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(model))
    return {"tokenizer_type": "huggingface", "tokenizer_path": path}


@pytest.fixture
def cats(tmp_path):
    return samples.write_text(tmp_path / "cats.txt", ["the cat sat", "", "sat down"])


@pytest.mark.parametrize(
    ("special", "inputs", "targets"),
    [
        (["<s>", "</s>"], [5, 1, 2, 3, 5, 3, 4], [1, 2, 3, 6, 3, 4, 6]),
        (["<|endoftext|>"], [5, 1, 2, 3, 5, 3, 4], [1, 2, 3, 5, 3, 4, 5]),
        ([], [1, 2, 3], [2, 3, 4]),
    ],
)
def test_hugging_face_documents_are_whole_and_marked(open_batches, cats, tmp_path, special, inputs, targets):
    flags = {**write_hugging_face(tmp_path / "tokenizer.json", special), "tokenizer_path": tmp_path}
    batch = next(open_batches(cats, data_streams=1, enable_data_shuffling=False, **flags))
    assert batch.arrays["inputs"][0].tolist()[: len(inputs)] == inputs
    assert batch.arrays["targets"][0].tolist()[: len(targets)] == targets


def test_sentencepiece_gives_the_ids_of_the_library(open_batches, tmp_path):
    texts, model = samples.texts(50), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=40, model_type="bpe", minloglevel=2
    )
    (tmp_path / "sp.model").write_bytes(model.getvalue())
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    file = samples.write_text(tmp_path / "a.txt", texts)
    flags = {"tokenizer_type": "sentencepiece", "tokenizer_path": tmp_path / "sp.model"}
    expected = [token for text in texts for token in library.encode(text, add_eos=True)]
    assert samples.one_pass(open_batches, file, **flags) == expected
    assert samples.one_pass(open_batches, file, grain_worker_count=1, **flags) == expected


def test_a_moved_tokenizer_resumes_and_another_is_refused(open_batches, cats, tmp_path):
    states = samples.stored(open_batches(cats, **write_hugging_face(tmp_path / "a.json", ["<s>"])))
    open_batches(cats, **write_hugging_face(tmp_path / "b.json", ["<s>"])).set_states(states)
    with pytest.raises(MismatchError, match=r'tokenizer was "huggingface \w+", is now "huggingface \w+"'):
        open_batches(cats, **write_hugging_face(tmp_path / "a.json", ["</s>"])).set_states(states)


def test_a_token_beyond_the_vocabulary_is_never_trained_on(open_batches, cats, tmp_path):
    with pytest.raises(UsageError, match=r"cats\.txt, line 3: token 4 is beyond vocab_size=4"):
        next(open_batches(cats, vocab_size=4, **write_hugging_face(tmp_path / "a.json", [])))


@pytest.mark.parametrize(
    ("kind", "module", "extra"), [("huggingface", "tokenizers", "hf"), ("sentencepiece",) * 3]
)
def test_a_tokenizer_that_cannot_be_loaded_says_why(open_batches, cats, monkeypatch, kind, module, extra):
    with pytest.raises(UsageError, match=r"there is no tokenizer\.\w+ at .*Llama-2-7b"):
        open_batches(cats, tokenizer_type=kind, tokenizer_path="meta-llama/Llama-2-7b")
    with pytest.raises(UsageError, match=f"cats.txt is not a file for tokenizer_type={kind}"):
        open_batches(cats, tokenizer_type=kind, tokenizer_path=cats)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"needs {module}.*\[{extra}\] extra"):
        open_batches(cats, tokenizer_type=kind, tokenizer_path=cats)
