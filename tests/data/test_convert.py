"""Converting a corpus to ArrayRecord."""

import gzip

import pytest

from MaxText.data import convert
from tests.data import samples
from tests.data.samples import as_bytes, one_pass

TEXTS = samples.texts(12)


@pytest.fixture
def run(log, monkeypatch):
    monkeypatch.setattr(convert, "log_to_console", lambda: None)
    return lambda *arguments: convert.main(list(map(str, arguments)))


def test_every_format_gives_its_documents_and_a_second_call_finishes_the_work(
    run, open_batches, tmp_path, log
):
    (tmp_path / "in/sub").mkdir(parents=True)
    samples.write_text(tmp_path / "in/a.txt", TEXTS[:3])
    samples.write_jsonl(tmp_path / "in/b.jsonl", ["", *TEXTS[3:6]])
    samples.write_parquet(tmp_path / "in/c.parquet", [None, *TEXTS[6:9]])
    examples = samples.tfrecords([samples.example({"text": text}) for text in TEXTS[9:]])
    (tmp_path / "in/sub/a.txt").write_bytes(examples[:-1])
    assert run(tmp_path / "in/**/*.*", tmp_path / "out") == 2
    assert "sub/a.txt, record 3: the file is cut short or damaged" in log.text
    assert not list((tmp_path / "out/sub").iterdir())

    (tmp_path / "in/sub/a.txt").write_bytes(gzip.compress(examples))
    assert run(tmp_path / "in/**/*.*", tmp_path / "out") == 0
    assert log.text.count("is left as it is") == 3
    assert one_pass(open_batches, log.messages[-1].split("'")[1]) == as_bytes(TEXTS)


def test_token_ids_are_kept(run, open_batches, tmp_path):
    file = samples.write_jsonl(tmp_path / "a.jsonl", [[], [5, 300, 0], [1, 2]], "ids")
    assert run(file, tmp_path / "out", "--column=ids", "--token-ids") == 0
    flags = {"tokenize_train_data": False, "train_data_columns": "ids"}
    assert one_pass(open_batches, tmp_path / "out/*", **flags) == [300, 0, 2]


def test_a_mistake_is_named(run, corpus, tmp_path, log):
    assert run(tmp_path / "*.txt", tmp_path) == run(corpus, tmp_path, "--column=body") == 2
    assert "No file matches" in log.text
    assert "line 1: there is no column 'body'" in log.text
