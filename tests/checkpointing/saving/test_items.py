"""Named items, iterators of every kind, and checkpoints with no run around them."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import Files, MismatchError, UsageError
from MaxText.checkpointing.format import iterator_state
from MaxText.checkpointing.saving import items
from tests.support.states import (
    Position,
    array_bytes_read,
    assert_same,
    contents,
    flip_bit,
    manager,
    mesh_of,
    noise,
    place,
    restore,
    save,
)

STATE = {"w": jnp.arange(4.0)}
EMA = {"w": jnp.ones((256, 256))}
NOTES = {"lr": 0.1, "tags": ["a", None], "naïve": 2**70}


class Stateful:
    """As PyTorch's data loaders."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def run(tmp_path):
    (tmp_path / "code/inner").mkdir(parents=True)
    (tmp_path / "code/inner/model.py").write_bytes(b"pass")
    more = {"ema": EMA, "notes": NOTES, "rng": jax.random.key(3), "vocab": Files({"a.txt": b"\xff"})}
    with manager(tmp_path / "run") as saver:
        for step in (1, 2):
            saver.save(step, STATE, Position(step), items={**more, "code": tmp_path / "code"})
    return tmp_path / "run"


def test_with_no_template_everything_comes_back(run):
    restored = restore(run, None)
    assert_same(restored.state, STATE)
    assert_same([restored.items.pop("ema"), restored.items.pop("rng")], [EMA, jax.random.key(3)])
    assert restored.items == {
        "notes": NOTES,
        "vocab": {"a.txt": b"\xff"},
        "code": {"inner/model.py": b"pass"},
    }


def test_only_the_items_that_are_asked_for_are_read(run):
    with manager(run, read_only=True) as reader:
        before = array_bytes_read()
        assert reader.restore(STATE).items == {}
        notes = reader.restore(items=["notes"])
        assert (notes.state, notes.items) == (None, {"notes": NOTES})
        assert array_bytes_read() - before < 100
        sharded = {"w": place(np.zeros((256, 256), np.float32), mesh_of((8,)), "x")}
        assert reader.restore(items={"ema": sharded}).items["ema"]["w"].sharding == sharded["w"].sharding
        with pytest.raises(MismatchError, match="has no item emma; it has items, iter, ema"):
            reader.restore(STATE, items=["emma"])
    assert checkpointing.load(run / "2/notes") == NOTES


@pytest.mark.parametrize("file", ["notes/metadata", "vocab/a.txt", "code/inner/model.py", "ema/_CHUNKS"])
def test_the_items_of_a_step_stand_and_fall_together(run, file):
    flip_bit(run / "2" / file)
    assert restore(run, STATE).step == 1


def test_stock_orbax_reads_the_items(run):
    wanted = ocp.args.Composite(ema=ocp.args.StandardRestore(EMA), notes=ocp.args.JsonRestore())
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(read_only=True)) as stock:
        found = stock.restore(2, args=wanted)
    assert_same(found["ema"], EMA)
    assert found["notes"] == NOTES


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"items": EMA}, "cannot be called items"),
        ({"../up": 1}, "cannot name an item"),
        ({"_MANIFEST.json": 1}, "cannot name an item"),
        ({"f": Files({"../x": b""})}, "relative paths to bytes"),
        ({"ema": {"w": object()}}, "ema/w: a object"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_item_that_cannot_be_stored_is_refused_before_anything_is_written(tmp_path, more, message):
    with manager(tmp_path) as saver, pytest.raises(UsageError, match=message):
        saver.save(0, STATE, items=more)
    assert [path.name for path in tmp_path.iterdir()] == ["_launches"]


def test_what_reading_would_refuse_saving_refuses_first(tmp_path, monkeypatch):
    monkeypatch.setattr(iterator_state, "MAX_FILE_BYTES", 10**5)
    monkeypatch.setattr(items, "MAX_FILE_BYTES", 10**5)
    with manager(tmp_path) as saver:
        for arguments, message in [
            ({"state": {"w": np.zeros((1,) * 33)}}, "w: .* could not be read again"),
            ({"state": STATE, "data_iterator": Position("x" * 10**5)}, "state takes .* the limit is"),
            ({"state": STATE, "metadata": "x" * 10**5}, "`metadata` takes"),
            ({"state": STATE, "items": {"f": Files({"big": bytes(10**5 + 1)})}}, "f/big takes"),
        ]:
            with pytest.raises(UsageError, match=message):
                saver.save(0, **arguments)
        saver.save(0, {"text": "x" * 10**5})  # only the manifest's size tells, in the background
        with pytest.raises(UsageError, match="the limit is"):
            saver.wait_until_finished()
    assert [path.name for path in tmp_path.iterdir()] == ["_launches"]


def test_several_iterators_of_either_kind_come_back_with_their_arrays(tmp_path):
    state = {"order": noise((5,), np.int16), "key": jax.random.key(1), "seen": jnp.bfloat16(2), "at": (1, 2)}
    save(tmp_path, STATE, iterator={"train": Stateful(state), "eval": Position(b"7")})
    restore(tmp_path, STATE, iterators := {"train": Stateful(), "eval": Position()})
    assert_same(iterators["train"].state, state)
    assert iterators["eval"].state == b"7"
    with pytest.raises(MismatchError, match="no data position for iter_test"):
        restore(tmp_path, STATE, {"test": Position()})


def test_a_position_lies_where_grain_and_maxtext_look_for_it(tmp_path):
    save(tmp_path, STATE, iterator=Position({"next_index": 7}))
    assert json.loads((tmp_path / "0/iter/process_0-of-1.json").read_text()) == {"next_index": 7}


def test_a_large_position_takes_a_few_times_its_size_in_either_tier(tmp_path):
    state = {"buffer": noise((2**22,), np.uint8)}
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1, "checkpoint_period": 2}
    tier["local_checkpoint_directory"] = str(tmp_path / "local")
    for step in (2, 3):
        tracemalloc.start()
        with manager(tmp_path / "run", **tier) as saver:
            saver.save(step, STATE, Position(state))
        restored = restore(tmp_path / "run", STATE, position := Position(), **tier)
        assert restored.step == step
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_same(position.state, state)
        assert peak < 16 * 2**22


def test_a_lone_checkpoint_needs_no_template_and_overwrites_nothing(tmp_path):
    state = {"w": place(noise((8, 2)), mesh_of((2, 4)), "y"), "more": [np.arange(2), 3, "x", None]}
    checkpointing.save(tmp_path / "new/tuned", state, items={"notes": NOTES})
    found = checkpointing.load(tmp_path / "new/tuned")
    assert_same(found, state)
    assert found["w"].sharding == state["w"].sharding
    assert_same(ocp.StandardCheckpointer().restore(tmp_path / "new/tuned/items")["w"], state["w"])
    before = contents(tmp_path)
    for taken in ("new/tuned", "new"):
        with pytest.raises(UsageError, match="exists, and nothing is overwritten"):
            checkpointing.save(tmp_path / taken, STATE)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_lone_checkpoint_in_a_bucket(bucket):
    checkpointing.save(f"{bucket}/tuned", STATE)
    assert_same(checkpointing.load(f"{bucket}/tuned"), STATE)
