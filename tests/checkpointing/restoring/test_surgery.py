"""A template may differ from what is stored only as the caller has said, and the log says what was done."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import Adaptation, MismatchError, Surgery
from tests.support.states import (
    abstract,
    assert_holds,
    assert_same,
    finite_noise,
    manager,
    mesh_of,
    place,
    save,
)

STORED = {"old": {"w": jnp.arange(3.0), "b": jnp.ones(2)}, "older": jnp.array(7)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    checkpointing.save(path := tmp_path_factory.mktemp("surgery") / "saved", STORED)
    return path


@pytest.mark.parametrize(
    ("expected", "surgery", "logged"),
    [
        ({**STORED, "head": jnp.zeros(4)}, Surgery(keep_missing=True), "head is not stored, and keeps"),
        ({**STORED, "older": jnp.bfloat16(7)}, Surgery(cast=True), "older is cast from int32 to bfloat16"),
        (
            {"new": {"in": STORED["old"]}, "older": STORED["older"]},
            Surgery(rename={"old": "new/in"}),
            "new/in/w is read from old/w",
        ),
    ],
    ids=["keep", "cast", "rename"],
)
def test_surgery_is_done_on_request_only_and_logged(path, caplog, expected, surgery, logged):
    template = jax.tree.map(jnp.zeros_like, expected)
    with pytest.raises(MismatchError):
        checkpointing.load(path, template)
    found = checkpointing.load(path, template, surgery=surgery)
    assert jax.tree.map(lambda x: (x.dtype, x.tolist()), found) == jax.tree.map(
        lambda x: (x.dtype, x.tolist()), expected
    )
    assert logged in caplog.text


@pytest.mark.parametrize(
    ("changes", "surgery", "message"),
    [
        ({"head": jax.ShapeDtypeStruct((4,), jnp.float32)}, Surgery(keep_missing=True), "no value to keep"),
        ({"older": jnp.zeros(2)}, Surgery(cast=True, keep_missing=True), r"older +stored int32\[\]"),
        ({}, Surgery(rename={"odl": "new"}), "odl cannot be renamed"),
        ({}, Surgery(rename={"old/w": "old/b"}), "would get the same name"),
        ({}, Surgery(transpose=["*/kernel"]), r"\*/kernel cannot be transposed"),
        ({"older": jnp.zeros((2, 2))}, Surgery(transpose={"older": (0, 0)}), "no order of its axes"),
        ({"older": jnp.zeros((2, 2))}, Surgery(transpose=["older"]), r"older +stored int32\[\]"),
    ],
    ids=["no value", "another shape", "mistyped", "collision", "no matrix", "bad axes", "another rank"],
)
def test_surgery_that_cannot_work_is_refused(path, changes, surgery, message):
    with pytest.raises(MismatchError, match=message):
        checkpointing.load(path, STORED | changes, surgery=surgery)


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"net": "model"}, {"model": {"mlp/~/linear": {"w": 1}, "a.b": 2}}),
        ({"net/mlp/~/linear": "head/~/out"}, {"head/~/out": {"w": 1}, "net": {"a.b": 2}}),
        ({"net/mlp": "enc", "net/a.b": "c/d"}, {"enc/~/linear": {"w": 1}, "c/d": 2}),
        ({"": "params", "net.a": ""}, {"params": {"net": {"mlp/~/linear": {"w": 1}}}, "b": 2}),
    ],
    ids=str,
)
def test_keys_may_hold_slashes_and_dots(tmp_path, rename, expected):
    checkpointing.save(tmp_path / "a", {"net": {"mlp/~/linear": {"w": 1}, "a.b": 2}})
    template = jax.tree.map(lambda _: 0, expected)
    assert checkpointing.load(tmp_path / "a", template, surgery=Surgery(rename=rename)) == expected


def test_a_new_name_that_two_leaves_have_is_refused(path):
    template = {"old": STORED["old"], "a/b": STORED["older"], "a": {"b": STORED["older"]}}
    with pytest.raises(MismatchError, match=r"older could be renamed to a\.b or to a/b"):
        checkpointing.load(path, template, surgery=Surgery(rename={"older": "a/b"}, keep_missing=True))


@pytest.mark.parametrize("tier", ["durable", "local"])
def test_transposed_arrays_are_cast_and_resharded(tmp_path, caplog, tier):
    mesh, values = mesh_of((4, 2)), {"kernel": finite_noise((64, 24)), "conv": finite_noise((16, 6, 4))}
    options = {"checkpoint_storage_concurrent_gb": 2**-19, "checkpoint_period": 1}
    if tier == "local":
        options |= {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1, "checkpoint_period": 9}
        options["local_checkpoint_directory"] = str(tmp_path / "local")
    with manager(tmp_path / "run", **options) as saver:
        saver.save(1, {"a": {name: place(value, mesh, "x", "y") for name, value in values.items()}})
    expected = {"kernel": values["kernel"].T.astype(jnp.bfloat16), "conv": values["conv"].transpose(2, 0, 1)}
    template = {"a": {name: abstract(value, mesh, "x", "y") for name, value in expected.items()}}
    surgery = Surgery(cast=True, transpose={"a/conv": (2, 0, 1), "a": None})
    with manager(tmp_path / "run", **options) as reader:
        restored = reader.restore(template, surgery=surgery)
    assert restored.location.path.startswith(str(tmp_path / "local")) == (tier == "local")
    for name, value in expected.items():
        assert_holds(restored.state["a"][name], np.ascontiguousarray(value))
    assert "a/kernel is transposed from float32[64,24]" in caplog.text


@pytest.mark.parametrize(
    "surgery", [Surgery(cast=True), Surgery(cast=True, transpose=["w"])], ids=["cast", "both"]
)
def test_surgery_holds_no_second_copy(tmp_path, surgery):
    cap = {"checkpoint_storage_concurrent_gb": 2**-7}
    save(tmp_path, {"w": np.ones((2000, 2000), np.float32)}, **cap)
    template = {"w": jax.ShapeDtypeStruct((2000, 2000), jnp.bfloat16)}
    tracemalloc.start()
    try:
        found = checkpointing.load(tmp_path, template, checkpointing.Options(**cap), surgery=surgery)["w"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.dtype == jnp.bfloat16
    assert found.nbytes < peak < 1.5 * found.nbytes
    assert (found == 1).all()


def test_an_adaptation_reads_another_layout(path):
    def adapt(stored, template):
        assert "old.w" in stored.leaves
        return Adaptation({"old": {"w": template[0]}}, lambda state: [state["old"]["w"]], partial=True)

    assert_same(checkpointing.load(path, [jnp.zeros(3)], adapt=adapt), [STORED["old"]["w"]])
