"""Hugging Face and SentencePiece tokenizers, from files made here."""

import functools
import io
import json
import sys

import pytest
import sentencepiece

from MaxText import data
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


CHAT = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 5, 6 and 7
DECLARED = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def first_document(batches):
    arrays = next(batches).arrays
    first = arrays["inputs_segmentation"][0] == 1
    return [int(arrays["inputs"][0, 0]), *arrays["targets"][0][first].tolist()]


@pytest.fixture
def open_chat(open_batches, cats, tmp_path):
    """Opens the cats with a tokenizer that has the given config files beside it."""

    def open_chat(configs, **flags):
        for name, content in configs.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content), "utf-8-sig")
        flags |= write_hugging_face(tmp_path / "tokenizer.json", CHAT)
        return open_batches(cats, data_streams=1, enable_data_shuffling=False, grain_eval_files=cats, **flags)

    return open_chat


@pytest.mark.parametrize(
    ("configs", "flags", "document"),
    [
        ({"tokenizer_config": DECLARED}, {}, [6, 1, 2, 3, 7]),
        ({"tokenizer_config": DECLARED}, {"add_bos": False}, [1, 2, 3, 7]),
        ({"tokenizer_config": DECLARED}, {"add_eos": False}, [6, 1, 2, 3]),
        ({"tokenizer_config": {"bos_token": None, "eos_token": {"content": "down"}}}, {}, [4, 1, 2, 3, 4]),
        ({"special_tokens_map": DECLARED, "tokenizer_config": {"eos_token": "down"}}, {}, [6, 1, 2, 3, 4]),
        ({"tokenizer_config": {"model_max_length": 2}}, {}, [5, 1, 2, 3, 5]),
    ],
)
def test_documents_have_the_marks_that_the_config_declares(open_chat, configs, flags, document):
    assert first_document(open_chat(configs, **flags)) == document


@pytest.mark.parametrize(
    ("config", "message"),
    [({"eos_token": "</s>"}, "eos_token </s>, which its tokenizer lacks"), ([], "not a tokenizer's config")],
)
def test_a_config_that_does_not_fit_its_tokenizer_is_refused(open_chat, config, message):
    with pytest.raises(UsageError, match=message):
        open_chat({"tokenizer_config": config})


def test_a_run_keeps_the_marks_that_it_began_with_and_is_told(open_chat, log):
    old = open_chat({})
    next(old)
    states = samples.stored(old)
    for key in "add_bos", "add_eos", "bos_id", "eos_id":  # The first release stored none of these.
        del states[0]["settings"][key]
    with pytest.raises(MismatchError, match="add_eos was true, is now false"):
        open_chat({}, add_eos=False).set_states(states)
    for _ in range(2):
        log.clear()
        resumed = open_chat({"tokenizer_config": DECLARED})
        resumed.set_states(states)
        assert samples.digests(resumed, 2) == samples.digests(old, 2)
        assert (
            "began with BOS 5 and EOS 5, and keeps them. The tokenizer's config declares 6 and 7" in log.text
        )
        states = samples.stored(resumed)
    evaluation = open_chat({}, make=functools.partial(data.eval_batches, like=resumed))
    assert first_document(evaluation) == [5, 1, 2, 3, 5]


@pytest.mark.parametrize("kind", ["huggingface", "sentencepiece"])
def test_a_tiktoken_vocabulary_is_named(open_batches, cats, tmp_path, kind):
    file = samples.write_text(tmp_path / "tokenizer.model", ["IQ== 0", "Ig== 1", "Iw== 2"])
    with pytest.raises(UsageError, match=r"is a tiktoken vocabulary.*tokenizer\.json"):
        open_batches(cats, tokenizer_type=kind, tokenizer_path=file)


@pytest.mark.slow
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

    (tmp_path / "sp.model").rename(tmp_path / "tokenizer.model")
    config = {"bos_token": "</s>", "eos_token": "<end>", "added_tokens_decoder": {"40": {"content": "<end>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert open_batches(file, **flags | {"tokenizer_path": tmp_path}).marks == {"bos_id": 2, "eos_id": 40}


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
