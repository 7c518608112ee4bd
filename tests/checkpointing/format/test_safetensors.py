"""Safetensors as a checkpoint: every type and sharding, what is refused, and what two hosts read."""

import dataclasses
import json
import math

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from MaxText import checkpointing
from MaxText.checkpointing import DamageError, MismatchError, Options, Surgery, UsageError, orbax
from MaxText.checkpointing.arrays.tiling import box_of, indices
from MaxText.checkpointing.format.safetensors import INDEX, MAX_HEADER_BYTES, TYPES
from MaxText.runtime.job.agreement import Channel
from MaxText.runtime.storage import locate
from tests.support.scenarios import Scenarios, barrier
from tests.support.states import abstract, array_bytes_read, assert_holds, assert_same, mesh_of, noise

scenario = Scenarios()
TENSORS = {
    "layers.0.weight": noise((16, 24)),
    "layers.1.weight": noise((16, 24), seed=1),
    "step": np.array(7),
}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def write(file, tensors):
    file.parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, file)
    return file


def write_raw(file, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return file


def write_sharded(folder):
    homes = dict(zip(TENSORS, (FIRST, SECOND, SECOND), strict=True))
    for file in (FIRST, SECOND):
        write(folder / file, {name: TENSORS[name] for name in homes if homes[name] == file})
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return folder


def test_every_way_in_gives_the_tensors(tmp_path):
    file, folder = write(tmp_path / "one/adapter.safetensors", TENSORS), write_sharded(tmp_path / "several")
    write(folder / "consolidated.safetensors", {"other": np.ones(1)})
    for path in (file, file.parent, folder, folder / INDEX):
        assert_same(checkpointing.load(path), TENSORS)
        assert_same(checkpointing.load(path, checkpointing.describe(path)), TENSORS)
        assert_same(orbax.load(path), TENSORS)
    with ocp.v1.Context(checkpoint_layout=ocp.v1.options.CheckpointLayout.SAFETENSORS):
        assert_same(orbax.load(file), ocp.v1.load(file))
    assert checkpointing.load(folder / FIRST).keys() == {"layers.0.weight"}


@pytest.mark.slow
def test_a_bucket_serves_them(tmp_path, any_bucket):
    for file in write_sharded(tmp_path / "model").iterdir():
        (locate(f"{any_bucket}/model") / file.name).write_bytes(file.read_bytes())
    assert_same(checkpointing.load(f"{any_bucket}/model"), TENSORS)
    assert checkpointing.load(f"{any_bucket}/model/{SECOND}")["step"] == 7
    (locate(f"{any_bucket}/model") / FIRST).write_bytes((tmp_path / "model" / FIRST).read_bytes()[:-1])
    with pytest.raises(DamageError, match=r"does not hold all of layers\.0"):
        checkpointing.load(f"{any_bucket}/model")


def test_templates_and_surgery_work_as_for_a_step(tmp_path):
    file, mesh = write(tmp_path / "model.safetensors", TENSORS), mesh_of((4, 2))
    first, second = TENSORS["layers.0.weight"], TENSORS["layers.1.weight"]
    template = {"layers": [{"weight": abstract(first, mesh, "x", "y")}]}
    with pytest.raises(MismatchError, match=r"layers\.1\.weight .* not wanted"):
        checkpointing.load(file, template)
    assert_holds(checkpointing.load(file, template, partial=True)["layers"][0]["weight"], first)
    surgery = Surgery(rename={"layers/1/weight": "head/kernel"}, transpose=["*/kernel"])
    found = checkpointing.load(
        file, {"head": {"kernel": abstract(second.T, mesh, "y")}}, None, True, surgery=surgery
    )
    assert_holds(found["head"]["kernel"], second.T.copy())


@pytest.mark.parametrize("code", TYPES)
def test_every_type_comes_back_bit_for_bit(tmp_path, code):
    dtype = np.dtype(TYPES[code])
    raw = np.random.default_rng(0).integers(
        0, {"BOOL": 2, "F4": 16}.get(code, 256), 24 * dtype.itemsize, np.uint8
    )
    data = (raw[::2] | raw[1::2] << 4 if code == "F4" else raw).tobytes()
    header = {
        "w": {"dtype": code, "shape": [8, 3], "data_offsets": [0, len(data)]},
        "empty": {"dtype": code, "shape": [0, 4], "data_offsets": [0, 0]},
    }
    file = write_raw(tmp_path / "a.safetensors", header, data)
    expected = {"w": raw.view(dtype).reshape(8, 3), "empty": np.zeros((0, 4), dtype)}
    assert_same(checkpointing.load(file), expected)
    if dtype == jax.dtypes.canonicalize_dtype(dtype):
        template = {"w": abstract(expected["w"], mesh_of((8,)), "x")}
        assert_holds(checkpointing.load(file, template, partial=True)["w"], expected["w"])


@given(st.data(), st.sampled_from(["U8", "F4"]))
def test_any_box_is_read_rightly(tmp_path_factory, data, code):
    shape = (*data.draw(st.lists(st.integers(1, 5), max_size=3)), 2 * data.draw(st.integers(1, 3)))
    raw = np.random.default_rng(0).integers(0, 16, math.prod(shape), np.uint8)
    stored = (raw[::2] | raw[1::2] << 4 if code == "F4" else raw).tobytes()
    header = {"w": {"dtype": code, "shape": shape, "data_offsets": [0, len(stored)]}}
    file = write_raw(tmp_path_factory.getbasetemp() / "box.safetensors", header, stored)
    source, tile = checkpointing.open_checkpoint(file), tuple(data.draw(st.integers(1, x)) for x in shape)
    leaf = dataclasses.replace(source.leaves["w"], chunk_shape=tile)
    for index in indices(leaf.chunk_grid):
        expected = raw.reshape(shape)[box_of(shape, tile, index)]
        assert np.array_equal(source.read_chunk(leaf, index).view(np.uint8), expected)


def rewrite_index(folder, **changes):
    homes = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    (folder / INDEX).write_text(json.dumps({"weight_map": {k: v for k, v in homes.items() if v}}))


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


FAULTS = {
    "cut": (lambda x: edit(x / FIRST, lambda data: data[:-1]), f"{FIRST} .* does not hold all of layers.0"),
    "cut header": (lambda x: edit(x / FIRST, lambda data: data[:20]), f"{FIRST} .* ends within it"),
    "grown": (lambda x: edit(x / FIRST, lambda data: data + b" "), "goes on after its last tensor"),
    "lost": (lambda x: (x / SECOND).unlink(), f"not in its folder: {SECOND}"),
    "lost, no index": (lambda x: [(x / n).unlink() for n in (SECOND, INDEX)], f"missing:\n  {SECOND}"),
    "misplaced": (lambda x: rewrite_index(x, step=FIRST), f"step is not in {FIRST}"),
    "unlisted": (lambda x: rewrite_index(x, step=None), f"{SECOND} also holds step"),
    "outside": (lambda x: rewrite_index(x, step=f"../model/{SECOND}"), "not in its folder"),
    "no map": (lambda x: (x / INDEX).write_text("[]"), "cannot be understood"),
    "stray": (lambda x: write(x / "model.safetensors", TENSORS), "has model.safetensors beside"),
    "two indexes": (lambda x: (x / f"old-{INDEX}").write_text("{}"), "several indexes"),
    "twice": (lambda x: (x / INDEX).replace(write(x / "b.safetensors", TENSORS).with_name("i")), "both hold"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_folder_that_is_not_one_whole_model_is_refused_by_name(tmp_path, fault):
    spoil, message = FAULTS[fault]
    spoil(write_sharded(tmp_path / "model"))
    with pytest.raises(UsageError, match=message):
        checkpointing.load(tmp_path / "model")


def entry(shape=(4,), offsets=(0, 4), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(), "b": entry()}, "offsets of b"),
        ({"a": entry(shape=(-2, -2))}, "impossible shape"),
        ({"a": entry(), "b": entry((0, 2**62), (4, 4))}, "impossible shape"),
        ({"a": entry(dtype="F6_E2M3")}, "a in .* is F6_E2M3"),
        ({"../a": entry()}, "not usable as a name"),
        (b'{"a": 1, "a": 2}', "names a twice"),
        (b"[" * 10**5, "not a whole safetensors file"),
    ],
    ids=["overlap", "negative", "vast", "type", "name", "twice", "deep"],
)
def test_a_header_that_makes_no_sense_is_refused(tmp_path, header, message):
    with pytest.raises(UsageError, match=message):
        checkpointing.describe(write_raw(tmp_path / "a.safetensors", header, bytes(4)))


def test_a_header_past_the_limit_is_not_read(tmp_path):
    with (file := tmp_path / "a.safetensors").open("wb") as stream:
        stream.write((MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
        stream.truncate(2 * MAX_HEADER_BYTES)
    before = array_bytes_read()
    with pytest.raises(DamageError, match="the limit is 100,000,000"):
        checkpointing.load(file)
    assert array_bytes_read() - before == 8


def test_a_file_that_shrinks_after_its_header_was_read_is_damage(tmp_path):
    source = checkpointing.open_checkpoint(file := write(tmp_path / "a.safetensors", {"w": noise((8,))}))
    edit(file, lambda data: data[:-1])
    with pytest.raises(DamageError, match=r"w in a\.safetensors: the file ends"):
        source.read(source.leaves["w"])


def test_safetensors_beside_steps_do_not_hide_them(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "3/default", {"w": np.ones(2)})
    for folder in (tmp_path, tmp_path / "3"):
        write(folder / "model.safetensors", TENSORS)
    for folder in (tmp_path, tmp_path / "3"):
        assert checkpointing.load(folder).keys() == {"w"}


@scenario
def each_host_reads_its_own_ranges(folder):
    wide, narrow = noise((32, 16384)), noise((2048, 64))
    if jax.process_index() == 0:
        write(folder / "model.safetensors", {"wide": wide, "narrow": narrow})
    barrier("written")
    mesh = mesh_of((4,))
    for name, value, spec, mode, surgery, share in (
        ("narrow", narrow, ("x",), "direct", None, 1 / 2),
        ("wide", wide, (None, "x"), "direct", None, 1 / 2),
        ("wide", wide.T.copy(), ("x",), "direct", Surgery(transpose=["wide"]), 1 / 2),
        ("narrow", narrow, (None, "x"), "direct", None, 1),
        ("narrow", narrow.T.copy(), ("x",), "striped", Surgery(transpose=["narrow"]), None),
        ("wide", wide, (), "single_slice", None, None),
    ):
        before, options = array_bytes_read(), Options(checkpoint_restore_mode=mode, num_slices=2)
        found = checkpointing.load(
            folder, {name: abstract(value, mesh, *spec)}, options, True, surgery=surgery
        )
        assert_holds(found[name], value)
        shares = Channel(60).run("adding up", lambda _, x=before: array_bytes_read() - x, list)
        expected = 2 * share if share else 1
        assert sum(shares) / value.nbytes == pytest.approx(expected, abs=0.01), (name, spec, mode)


test_on_two_hosts = scenario.test(__file__, processes=2, devices=2)

if __name__ == "__main__":
    scenario.main()
