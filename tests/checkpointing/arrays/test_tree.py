"""Any tree is either refused, or flattened into names that give the same tree back."""

import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from MaxText.checkpointing import UsageError
from MaxText.checkpointing.arrays import tree

leaves = st.one_of(
    st.integers(),
    st.booleans(),
    st.text(max_size=2),
    st.sampled_from([None, 0.5, np.float16(1), np.zeros((2, 0)), np.ones((2, 3), np.int8)]),
)


def trees(keys):
    def containers(children):
        return st.lists(children, min_size=1, max_size=3) | st.dictionaries(keys, children, min_size=1)

    return containers(st.recursive(leaves, containers, max_leaves=8))


@given(trees(st.text("ab0é ", min_size=1, max_size=3)))
def test_a_tree_with_plain_keys_comes_back_from_its_structure_and_from_its_keys_alone(state):
    flat = tree.flatten({"items": state})
    for rebuilt in (flat.unflatten(flat.values)["items"], tree.nest(flat.leaves, flat.values)):
        assert jax.tree.structure(rebuilt) == jax.tree.structure(state)
        assert list(map(id, jax.tree.leaves(rebuilt))) == list(map(id, jax.tree.leaves(state)))
    for leaf, value in zip(flat.leaves, flat.values, strict=True):
        assert leaf.nbytes == (np.asarray(value).nbytes if leaf.has_chunks else 0)


@settings(max_examples=300)
@example([{"a/c": {"a": 0, "a/c/0": 0}}])
@given(trees(st.sampled_from(["a", "b", "a.b", "a.0", "0", "a/c", "a/c/0", "a/zarr.json", "..", "../a", ""])))
def test_the_files_of_two_leaves_never_meet_and_never_leave_their_folder(state):
    try:
        names = [leaf.name for leaf in tree.flatten({"items": state}).leaves]
    except UsageError:
        return
    files = [f"{name}/{file}" for name in names for file in ("zarr.json", "c/0")]
    assert len(set(files)) == len(files)
    assert not any(other.startswith(f"{file}/") for file in files for other in files)
    assert not any({"", ".", ".."} & set(file.split("/")) for file in files)
