"""A template may differ from what is stored only as the caller has said, and the log says what was done."""

import jax
import jax.numpy as jnp
import pytest

from MaxText import checkpointing
from MaxText.checkpointing import Adaptation, MismatchError, Surgery
from tests.support.states import assert_same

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
    ],
    ids=["no value", "another shape", "mistyped", "collision"],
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


def test_an_adaptation_reads_another_layout(path):
    def adapt(stored, template):
        assert "old.w" in stored.leaves
        return Adaptation({"old": {"w": template[0]}}, lambda state: [state["old"]["w"]], partial=True)

    assert_same(checkpointing.load(path, [jnp.zeros(3)], adapt=adapt), [STORED["old"]["w"]])
