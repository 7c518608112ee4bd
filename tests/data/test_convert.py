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


def test_an_output_of_other_data_is_neither_reused_nor_replaced(run, open_batches, tmp_path, log):
    (tmp_path / "books").mkdir()
    web, out = samples.write_jsonl(tmp_path / "a.jsonl", ["web"]), tmp_path / "out"
    assert run(web, out) == 0
    assert run(samples.write_jsonl(tmp_path / "books/a.jsonl", ["book"]), out) == 2
    assert run(web, out, "--type=text") == 2
    assert run(samples.write_jsonl(web, ["new"]), out) == 2
    assert log.text.count("was made from other data, or with other options") == 3
    assert one_pass(open_batches, out / "*") == as_bytes(["web"])


def test_an_output_whose_source_is_gone_is_not_left_among_the_others(run, tmp_path, log):
    files = [samples.write_text(tmp_path / f"{name}.txt", [name]) for name in "ab"]
    assert run(tmp_path / "*.txt", tmp_path / "out") == 0
    files[1].unlink()
    assert run(tmp_path / "*.txt", tmp_path / "out") == 2
    assert log.messages[-1].endswith("delete them:\n  b.txt.array_record")


def test_a_right_output_without_a_note_is_accepted(run, corpus, tmp_path, log):
    assert run(corpus, tmp_path / "out") == 0
    (tmp_path / "out/.converted_from/corpus.jsonl.array_record.note").unlink()
    assert run(corpus, tmp_path / "out") == run(corpus, tmp_path / "out") == 0
    assert log.text.count("is left as it is") == 1
