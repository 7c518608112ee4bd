"""Our reading of an OCDBT store finds what TensorStore's own does."""

import random

import numpy as np
import pytest
import tensorstore as ts

from MaxText import checkpointing
from MaxText.checkpointing import DamageError
from MaxText.checkpointing.format import ocdbt_writer, zarr
from MaxText.checkpointing.format.ocdbt_reader import OcdbtIndex
from MaxText.checkpointing.format.range_reader import Span, Wanted, fetch
from MaxText.runtime.storage import locate
from tests.support.states import assert_same, flip_bit, noise, save, tensorstore_count


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else request.getfixturevalue("bucket"))


def deep_store(folder):
    """Three levels or more, with values in the index and outside it. Returns the values and their index."""
    dice, config = random.Random(0), {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 20}
    values = {f"layer{n % 7}.w/c/{n}": dice.randbytes(dice.randrange(4, 60)) for n in range(400)}
    store = ts.KvStore.open({"driver": "ocdbt", "base": folder.kvstore_spec(), "config": config}).result()
    with ts.Transaction(atomic=True) as transaction:
        for key, value in values.items():
            store.with_transaction(transaction)[key] = value
    assert ts.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] >= 2
    return values, OcdbtIndex(folder, (folder / ocdbt_writer.MANIFEST).read_bytes)


def test_every_value_of_a_deep_index_is_found_and_no_other(folder):
    values, index = deep_store(folder)
    found = {key: index.find(key, key) for key in values}
    spans = {key: where for key, where in found.items() if isinstance(where, Span)}
    assert 0 < len(spans) < len(found)
    fetched = fetch(folder, [Wanted(key, span, 60) for key, span in spans.items()])
    assert found | {key: b"".join(stored) for key, stored in zip(spans, fetched, strict=True)} == values
    for key in ("", "a", "z", "layer3", "layer3.w/c/", *(f"{key}x" for key in values)):
        assert (index.find(key, key), index.file_to_blame(key)) == (None, "")
    assert all(index.file_to_blame(key) == span.file for key, span in spans.items())


def test_a_damaged_node_hides_only_the_keys_below_it(tmp_path):
    values, index = deep_store(locate(tmp_path))
    base = ts.KvStore.open(locate(tmp_path).kvstore_spec()).result()
    root = ts.ocdbt.dump(base).result()["versions"][-1]["root"]["location"]
    *_, name, offset, _ = ts.ocdbt.dump(base, root).result()["entries"][0]["location"].split(":")
    flip_bit(tmp_path / name, int(offset) + 20)
    with pytest.raises(DamageError, match="the first"):
        index.find(min(values), "the first")
    assert index.file_to_blame(min(values)) == name
    assert index.find(max(values), "the last")


def test_a_value_is_read_into_its_place_only_if_it_fits(tmp_path):
    (tmp_path / "file").write_bytes(b"--body1234--")
    fitting, other = np.zeros(4, np.uint8), np.zeros(5, np.uint8)
    wanted = [Wanted("it", Span("file", 2, 8), 8, place) for place in (fitting, other)]
    assert [b"".join(stored) for stored in fetch(locate(tmp_path), wanted)] == [b"body1234"] * 2
    assert (fitting.tobytes(), other.any()) == (b"body", False)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span("../other/file", 0, 8), "outside the step"),
        (Span("/file", 0, 8), "outside the step"),
        (Span("file", 0, 2**50), "more than it can have"),
        (Span("file"), "more than it can have"),
        (Span("gone", 0, 8), "is missing"),
    ],
    ids=str,
)
def test_an_absurd_span_is_damage(folder, span, message):
    (folder / "file").write_bytes(bytes(100))
    with pytest.raises(DamageError, match=f"a chunk .*{message}"):
        fetch(folder, [Wanted("a chunk", span, 99)])


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_any_name_that_can_be_saved_is_found_again(folder, use_ocdbt):
    names = ["dense:0", "back\\slash", "mlp/~/linear", "100%25 é", "a b[1]*"]
    state = {name: noise((1024,), seed=seed) for seed, name in enumerate(names)}
    save(folder, state, checkpoint_storage_use_ocdbt=use_ocdbt)
    assert_same(checkpointing.load(folder, state), state)


def test_incompressible_chunks_stay_within_the_bound_on_their_size(tmp_path):
    state = {str(size): noise((size,), np.uint8) for size in (1, 1000, 2**20)}
    save(tmp_path, state, checkpoint_compression=True)
    assert_same(checkpointing.load(tmp_path, state), state)
    for leaf in checkpointing.open_checkpoint(tmp_path).leaves.values():
        assert leaf.nbytes < len(b"".join(zarr.encode(state[leaf.name], True))) <= zarr.most_bytes(leaf)


def test_small_arrays_in_a_bucket_share_their_requests(bucket):
    state = {str(number): noise((1024,), seed=number) for number in range(100)}
    save(bucket, state)
    before = tensorstore_count("gcs/read")
    assert_same(checkpointing.load(bucket, state), state)
    assert 0 < tensorstore_count("gcs/read") - before <= 10
