"""The files that people have: the same documents give the same batches, or the error names the cause."""

import bz2
import gzip
import json
import lzma
import os
import re
import sys
import tarfile
import threading
import tracemalloc

import psutil
import pyarrow
import pytest
import zstandard

from MaxText.data import sources
from MaxText.data.formats import lines, records, room
from MaxText.runtime.errors import UsageError
from MaxText.runtime.storage import DiskLocation, locate
from tests.data import samples
from tests.data.samples import WRITERS, as_bytes, digests, one_pass

TEXTS = samples.texts(12)
IDS = [[5, 300, 0, 7], [], [9], [1, 2]]

DISGUISES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "bom on each line": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\r\n")).encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "utf-16 crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd, a frame a line": lambda text: b"".join(map(zstandard.compress, text.encode().splitlines(True))),
    "gzip twice": lambda text: gzip.compress(gzip.compress(text.encode())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_its_documents(open_batches, tmp_path, name):
    assert one_pass(open_batches, WRITERS[name](tmp_path / name, TEXTS)) == as_bytes(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_in_a_bucket_resumes_a_local_run(open_batches, tmp_path, any_bucket, name):
    file = WRITERS[name](tmp_path / name, TEXTS)
    (locate(any_bucket) / name).write_bytes(file.read_bytes())
    local, remote = open_batches(file), open_batches(f"{any_bucket}/*")
    next(local)
    remote.set_states(samples.stored(local))
    assert digests(remote, 3) == digests(local, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "text.array_record"])
def test_a_bucket_is_read_in_place_and_ahead(open_batches, tmp_path, bucket, monkeypatch, name):
    file = WRITERS[name](tmp_path / name, samples.texts(60))
    (locate(bucket) / name).write_bytes(file.read_bytes())
    remote = open_batches(f"{bucket}/{name}", num_epoch=2, grain_prefetch_batches=0)
    expected = samples.targets(open_batches(file, num_epoch=2))
    assert not list(tmp_path.glob(f"cache/*/{records.COPY}"))

    threads, payload = [], records.Column.payload

    def watched(*arguments):
        threads.append(threading.current_thread().name.startswith("maxtext-data"))
        return payload(*arguments)

    monkeypatch.setattr(records.Column, "payload", watched)
    assert samples.targets(remote) == expected
    assert 120 <= len(threads) < 125
    assert sum(threads) > 100  # Two streams may wait for one document, where an epoch ends.


@pytest.mark.slow
def test_an_object_that_is_replaced_during_the_run_is_not_trained_on(open_batches, bucket):
    (locate(bucket) / "a.txt").write_bytes(b"ab\ncd\n")
    batches = open_batches(f"{bucket}/a.txt")
    (locate(bucket) / "a.txt").write_bytes(b"ab")
    with pytest.raises(UsageError, match=r"a\.txt, line 2: the record has changed since it was indexed"):
        next(batches)


@pytest.mark.parametrize("name", ["{}.jsonl.gz", "{}.parquet"])
def test_a_corpus_whose_copy_will_not_fit_is_refused_early(open_batches, tmp_path, monkeypatch, name):
    for shard in range(10):  # Each copy takes 100 x 1,000 bytes.
        texts, file = [f"{shard}{i:03}".ljust(976, "a") for i in range(100)], tmp_path / name.format(shard)
        (samples.write_jsonl if "gz" in name else samples.write_parquet)(file, texts)
        if "gz" in name:
            file.write_bytes(gzip.compress(file.read_bytes()))
    monkeypatch.setattr(room, "SAMPLE_BYTES", 190_000)
    monkeypatch.setattr(DiskLocation, "free_bytes", lambda self: 700_000)
    with pytest.raises(UsageError, match=r"has 683.6 KiB free where about [78]\d\d.\d KiB .*data\.convert"):
        open_batches(tmp_path / name.format("*"))
    assert len(list(tmp_path.glob("cache/*/*"))) == 3  # of the first file
    monkeypatch.setattr(DiskLocation, "free_bytes", lambda self: 800_000)
    open_batches(tmp_path / name.format("*"))


@pytest.mark.parametrize(
    "name",
    ["a.jsonl.zst", "c4.00000-of-01024.json.gz", "00.zst", "a.jsonl.txt", "a.JSON.TXT", "a.txt", "a.md"],
)
@pytest.mark.parametrize("pack", [zstandard.compress, bytes])
def test_json_lines_are_known_under_the_usual_names(open_batches, tmp_path, log, name, pack):
    (tmp_path / name).write_bytes(pack(samples.write_jsonl(tmp_path / "clean", TEXTS).read_bytes()))
    assert one_pass(open_batches, tmp_path / name) == as_bytes(TEXTS)
    assert not log.records


@pytest.mark.parametrize(
    "content",
    [
        '{"body": "a"}',
        'Title\n{"text": "a"}\n{"text": "b"}',
        '[{"text": "a"}]',
        '[\n {\n  "text": "a"\n }\n]',
    ],
)
def test_raw_json_is_trained_on_only_on_request(open_batches, tmp_path, content):
    file = samples.write_text(tmp_path / "a.txt", [content])
    assert one_pass(open_batches, file, grain_file_type="text") == as_bytes(content.splitlines())
    with pytest.raises(UsageError, match=r"a\.txt, line 1: .* set grain_file_type=text"):
        open_batches(file)


def test_text_that_quotes_json_is_text(open_batches, tmp_path):
    texts = ["{braces} first", '{"text": "a"}', "[1] and more"]
    assert one_pass(open_batches, samples.write_text(tmp_path / "a.txt", texts)) == as_bytes(texts)


@pytest.mark.parametrize("name", ["a.jsonl.txt", "a.txt"])
def test_a_run_that_began_on_raw_json_goes_on_and_is_told(open_batches, tmp_path, log, name):
    file = samples.write_jsonl(tmp_path / name, TEXTS)
    old, resumed = open_batches(file, grain_file_type="text"), open_batches(file)
    next(old)
    resumed.set_states(samples.stored(old))
    assert digests(resumed, 3) == digests(old, 3)
    assert samples.stored(resumed) == samples.stored(old)
    assert "began by training on the raw JSON" in log.text


def test_half_a_surrogate_pair_becomes_the_replacement_character(open_batches, tmp_path):
    text = "\ude00a\ud83db\ud83d"
    raw = text.encode(errors="surrogatepass")
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    (tmp_path / "b.txt").write_bytes(raw)
    (tmp_path / "c.txt").write_bytes(f"{text}\n".encode("utf-16", "surrogatepass"))
    samples.write_parquet(tmp_path / "d.parquet", pyarrow.array([raw]).view(pyarrow.string()))
    assert one_pass(open_batches, tmp_path / "?.*") == as_bytes(["\ufffda\ufffdb\ufffd"] * 4)


@pytest.mark.slow
def test_a_replaced_object_in_a_bucket_is_read_anew(open_batches, bucket):
    for text in "abc", "xyz":
        (locate(bucket) / "a.txt.gz").write_bytes(gzip.compress(text.encode()))
        assert one_pass(open_batches, f"{bucket}/a.txt.gz") == as_bytes([text])
    with pytest.raises(UsageError, match=f"no file matches {bucket}/b"):
        open_batches(f"{bucket}/b*")


@pytest.mark.parametrize("write", [samples.write_text, samples.write_jsonl])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_file_saved_another_way_is_the_same_dataset(open_batches, tmp_path, write, disguise):
    suffix = "txt" if write is samples.write_text else "jsonl"
    clean = write(tmp_path / f"clean.{suffix}", TEXTS)
    other = tmp_path / f"OTHER.{suffix.upper()}"
    other.write_bytes(DISGUISES[disguise](clean.read_bytes().decode()))
    assert one_pass(open_batches, other) == as_bytes(TEXTS)
    open_batches(other).set_states(samples.stored(open_batches(clean)))


@pytest.mark.parametrize("write", [samples.write_jsonl, samples.write_parquet, samples.write_examples])
def test_a_column_of_token_ids_is_used_as_it_is(open_batches, tmp_path, write):
    file = write(tmp_path / "shard", IDS, "ids")
    assert one_pass(open_batches, file, tokenize_train_data=False, train_data_columns="ids") == [300, 0, 7, 2]
    with pytest.raises(UsageError, match=r"shard, \w+ 1: .* for token ids, set tokenize_train_data=false"):
        open_batches(file, train_data_columns="ids")
    with pytest.raises(UsageError, match=r"shard.* no column 'text' .* the columns are 'id', 'ids'"):
        open_batches(file)


def test_a_pattern_reads_its_files_in_order_with_few_open_at_once(open_batches, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_OPEN_FILES", 2)
    for i, text in enumerate(TEXTS):
        (tmp_path / f"a,b/{i // 5}").mkdir(parents=True, exist_ok=True)
        samples.write_text(tmp_path / f"a,b/{i // 5}/{i:02}.txt", [text])
    (tmp_path / "a,b/empty.txt").touch()
    assert one_pass(open_batches, tmp_path / "a,b/**/*.txt") == as_bytes(TEXTS)
    before = len(psutil.Process().open_files())
    digests(open_batches(tmp_path / "a,b/**/*.txt", grain_prefetch_batches=0), 3)
    assert len(psutil.Process().open_files()) == before + 4


def test_the_text_itself_is_not_cleaned(open_batches, tmp_path):
    texts = ["a stray NUL at the end\0", "  indented\xa0and trailing  ", "\x1b[32mone\u2028line\x0c"]
    assert one_pass(open_batches, samples.write_text(tmp_path / "a.txt", texts)) == as_bytes(texts)


def test_files_that_will_train_badly_get_a_warning(open_batches, tmp_path, log):
    open_batches(samples.write_records(tmp_path / "a.array_record", TEXTS))
    assert not log.records
    open_batches(samples.write_records(tmp_path / "b.array_record", TEXTS[:3], "group_size:64"))
    assert "has group_size:64, so shuffled reads are slow" in log.text
    assert "has fewer records (3) than a batch has rows (4)" in log.text


def test_grain_file_type_overrides_the_name(open_batches, tmp_path):
    file = samples.write_text(tmp_path / "notes.csv", ["a,b"])
    with pytest.raises(UsageError, match=r"cannot tell the format.*grain_file_type"):
        open_batches(file)
    assert one_pass(open_batches, file, grain_file_type="text") == as_bytes(["a,b"])
    with pytest.raises(UsageError, match="is in the parquet format, but grain_file_type=jsonl"):
        open_batches(samples.write_parquet(tmp_path / "a.parquet", TEXTS), grain_file_type="jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: there is no column 'text'"),
        ("a.jsonl", b'{"text": 4}', "line 1: column 'text' holds 4, which is not text"),
        ("a.jsonl", b'{"messages": []}', "the columns are 'messages'. These are chat records"),
        ("a.jsonl", b'{"text": [{"role": "user"}]}', "which is not text. These are chat records"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b"}', "These are prompt and completion records"),
        ("a.json", b'[{"text": "a"}]', "JSON Lines has one object on each line"),
        ("a.json", b'{\n  "text": "a"\n}', "JSON Lines has one whole object on each line"),
        ("a.txt", "a\ncafé\n".encode("latin-1"), "a.txt, line 2: the text is not valid Unicode"),
        ("a.txt", "\na\nb\n".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        ("a.txt", "a\nb\n".encode("utf-16")[:-1], "not valid Unicode"),
        ("a.txt", b"", "nothing to train on"),
        ("a.txt.gz", gzip.compress(b"abc\n" * 9)[:-9], "a.txt.gz is cut short or damaged"),
        ("a.txt.gz", gzip.compress(b"abc\n")[:10] + b"\xff" * 30, "a.txt.gz is cut short or damaged"),
        ("a.txt.gz", gzip.compress(b"abc\n")[:-8] + bytes(8), "a.txt.gz is cut short or damaged"),
        ("a.txt.bz2", bz2.compress(b"abc")[:12] + bytes(30), "a.txt.bz2 is cut short or damaged"),
        ("a.txt.xz", lzma.compress(b"abc")[:20] + bytes(50), "a.txt.xz is cut short or damaged"),
        ("a.txt.zst", zstandard.compress(b"abc\n" * 9)[:-2], "a.txt.zst is cut short or damaged"),
        ("a.txt.zst", b"\x28\xb5\x2f\xfd" + b"\xff" * 30, "a.txt.zst is cut short or damaged"),
        ("a.txt.tar.gz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "is a tar archive; unpack it"),
        ("a.jsonl.zip", b"PK\x03\x04", "is a zip archive"),
        ("a.tfrecord-00000-of-00001", samples.tfrecords([b"abc"]), "is a TFRecord file"),
        ("a.tfrecord.gz", gzip.compress(samples.tfrecords([b"abc"])), "python -m MaxText.data.convert"),
        ("a.parquet", b"version https://git-lfs", "is only a Git LFS pointer"),
        ("a.parquet.gz", gzip.compress(b"PAR1"), "does not begin like a file in the parquet format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_before_the_first_batch(open_batches, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(message)):
        open_batches(tmp_path / name)
    assert not list(tmp_path.rglob("*.maxtext-partial"))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, -100], "-100 is not a token id"),
        ([1, 2**31], "2147483648 is not a token id"),
        ([1, 2.5], "not a list of integers"),
        ("1 2", "tokenize_train_data=false asks for token ids"),
    ],
)
def test_bad_token_ids_are_reported_with_their_line(open_batches, tmp_path, value, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        open_batches(samples.write_jsonl(tmp_path / "a.jsonl", [[1, 2], value]), tokenize_train_data=False)


@pytest.mark.parametrize("name", ["data.parquet", "text.array_record"])
def test_a_binary_file_that_was_cut_short_is_reported(open_batches, tmp_path, name):
    file = WRITERS[name](tmp_path / name, TEXTS)
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(UsageError, match=f"{name} is cut short or damaged"):
        open_batches(file)


def test_a_broken_example_is_reported_with_its_number(open_batches, tmp_path):
    file = samples.write_records(tmp_path / "a.array_record", [b"", samples.example({"text": "a"}), b"\xff"])
    with pytest.raises(UsageError, match=r"a\.array_record, record 3: the record is not a tf\.Example"):
        one_pass(open_batches, file)


@pytest.mark.parametrize("name", WRITERS)
def test_a_record_beyond_the_limit_is_refused(open_batches, tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1024)
    with pytest.raises(UsageError, match=r" 2: the record is larger than 1\.0 KiB"):
        one_pass(open_batches, WRITERS[name](tmp_path / name, ["a" * 1000, "a" * 1025]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("{}/*.txt", "grain_train_files: no file matches"),
        ("{}", "For the files in that folder, write"),
        ("{0}/corpus.jsonl;{0}/corpus.jsonl", "is not a pattern, a comma and a weight"),
        ("{}/corpus.jsonl,-1", "a weight of 0 or more"),
        ("{}/corpus.jsonl,0", "every weight is 0"),
    ],
)
def test_a_bad_pattern_is_an_error(open_batches, corpus, files, message):
    with pytest.raises(UsageError, match=message):
        open_batches(files.format(corpus.parent))


def test_a_cache_folder_that_cannot_be_used_is_named(open_batches, corpus):
    with pytest.raises(UsageError, match="data_cache_dir"):
        open_batches(corpus, data_cache_dir=corpus / "cache")


def test_a_second_start_scans_only_a_file_that_changed(open_batches, corpus, tmp_path, monkeypatch):
    scans, scan = [], lines.scan
    monkeypatch.setattr(lines, "scan", lambda *arguments: scans.append(1) or scan(*arguments))
    assert digests(open_batches(corpus), 1) == digests(open_batches(corpus), 1)
    assert len(scans) == 1
    samples.write_jsonl(corpus, ["new"])
    assert one_pass(open_batches, corpus) == as_bytes(["new"])
    assert len(scans) == 2


@pytest.mark.parametrize("name", ["index", "summary.json"])
def test_a_cache_that_was_cut_short_is_rebuilt(open_batches, corpus, tmp_path, name):
    expected = digests(open_batches(corpus, grain_prefetch_batches=0), 2)
    os.truncate(next(tmp_path.glob(f"cache/*/{name}")), 30)
    assert digests(open_batches(corpus), 2) == expected


def test_a_file_edited_during_the_run_is_not_trained_on(open_batches, tmp_path):
    file = samples.write_text(tmp_path / "a.txt", ["ab", "cd"])
    batches = open_batches(file)
    samples.write_text(file, ["ab", "cx"])
    with pytest.raises(UsageError, match=r"a\.txt, line 2: the record has changed since it was indexed"):
        next(batches)


def test_a_file_is_never_held_in_memory(open_batches, corpus, tmp_path):
    next(open_batches(corpus))
    file = samples.write_jsonl(tmp_path / "large.jsonl", ["a" * 500] * 20_000)
    tracemalloc.start()
    try:
        next(open_batches(file))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 20


def test_parquet_without_pyarrow_names_the_extra(open_batches, tmp_path, monkeypatch):
    file = samples.write_parquet(tmp_path / "a.parquet", TEXTS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"needs pyarrow.*\[parquet\] extra"):
        open_batches(file)
