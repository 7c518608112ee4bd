"""Reading a stored state whose layout is not quite the trainer's.

The template is bent to what is stored, so the strict comparison and the sharded restore run as they always
do. The arrays are then bent back on their devices, one parameter at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from ..checkpointing import Adaptation, Checkpoint, config_changes
from ..model.parameters import LAYER_AXIS, Params
from ..pyconfig import Config
from ..runtime.errors import MismatchError
from ..runtime.log import logger
from .settings import SHAPELESS_FLAGS, flags_in_use

FLOAT_TYPES = ("float32", "bfloat16", "float16")
_RANDOM_KEYS = "nnx_aux"


def adapt_state(config: Config, stored: Checkpoint, template: Any) -> Adaptation:
    """For a whole state. No value changes, so the types must be the template's."""
    how = _adapt(config, stored, template)

    def finish(state: Any) -> Any:
        if any(leaf.keys[0] == _RANDOM_KEYS for leaf in stored.leaves.values()):
            logger.info("MaxText's random keys (%s) are left behind: this model draws none.", _RANDOM_KEYS)
        return how.finish(state)

    return Adaptation(how.template, finish, ignore=(_RANDOM_KEYS,))


def adapt_params(config: Config, stored: Checkpoint, template: Any) -> Adaptation:
    """For `{"params": ...}` alone, which is cast to `weight_dtype`. Nothing beside it is read."""
    how = _adapt(config, stored, template)
    weights = [leaf for leaf in stored.leaves.values() if leaf.is_below("params") and leaf.has_chunks]
    types = {leaf.dtype for leaf in weights}

    def finish(params: Any) -> Any:
        _warn_of_another_model(config, stored)
        if others := ", ".join(sorted(types - {config.weight_dtype})):
            logger.info("Casting the parameters from %s to %s.", others, config.weight_dtype)
        return how.finish(jax.tree.map(jnp.asarray, params))  # NumPy's, if the template has no shardings

    beside = {str(leaf.keys[0]) for leaf in stored.leaves.values() if not leaf.is_below("params")}
    return Adaptation(how.template, finish, ignore=tuple(beside), cast=types <= {*FLOAT_TYPES})


def is_scanned(stored: Checkpoint) -> bool | None:
    """Whether the stored layers are stacked; None if there are none."""
    for scanned, layers in ((True, "layers"), (False, "layers_0")):
        if any(name.startswith(f"params.params.decoder.{layers}.") for name in stored.leaves):
            return scanned
    return None


def is_interleaved(config: Config, stored: Checkpoint) -> bool:
    """Whether RoPE paired neighbouring features of a head, as MaxText's llama3.1 does, and not its halves."""
    if config.rope_type != "llama3.1" or stored.has_orbax_layout:
        return config.rope_type == "llama3.1"
    if not set(SHAPELESS_FLAGS) <= set((stored.manifest and stored.manifest.config) or ()):
        advice = (
            "For the first, save it with stock Orbax; for the second, give the manager "
            "config=config.to_dict()."
            if stored.manifest
            else "It was copied out of a step whose _MANIFEST.json says which. Name the whole step."
        )
        raise MismatchError(
            f"{stored.location} was saved without this trainer's config, so it may pair a head's features "
            f"for rope_type=llama3.1 as MaxText does or as Hugging Face does. {advice}"
        )
    return False


def deinterleave(kernel: Any) -> Any:
    """Moves features 2i and 2i+1 of each head to i and i + head_dim/2. Takes NumPy and JAX arrays."""
    return kernel.reshape(*kernel.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(kernel.shape)


def interleave(kernel: Any) -> Any:
    """Undoes `deinterleave`."""
    return kernel.reshape(*kernel.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(kernel.shape)


def reorder_heads(reorder: Callable[[Any], Any], state: Any) -> Any:
    """Applies one of the two above to the query and key weights, and to their moments."""

    def visit(path: jax.tree_util.KeyPath, array: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        is_read = not isinstance(array, jax.ShapeDtypeStruct)  # as it may not be in a partial restore
        rotated = is_read and name.endswith(("/query/kernel", "/key/kernel"))
        return _move(reorder, array, array.sharding) if rotated else array

    return jax.tree.map_with_path(visit, state)


def _adapt(config: Config, stored: Checkpoint, template: Any) -> Adaptation:
    depth, interleaved = config.base_num_decoder_layers, is_interleaved(config, stored)
    restack = is_scanned(stored) not in (None, config.scan_layers)

    def to_stored(decoder: Params) -> Params:
        if config.scan_layers:
            return _unstack(decoder, lambda stack: [_one_layer_of(stack)] * depth)
        return _stack(decoder, depth, lambda *layers: _stack_of(layers[0], depth))

    def from_stored(decoder: Params) -> Params:
        if config.scan_layers:
            return _stack(decoder, depth, _stack_arrays)
        return _unstack(decoder, _unstack_array)

    def finish(state: Any) -> Any:
        if interleaved:
            logger.info("Reordering query and key features from MaxText's llama3.1 pairing to ours.")
            state = reorder_heads(deinterleave, state)
        if restack:
            logger.info("Converting the stored layers to scan_layers=%s.", str(config.scan_layers).lower())
            state = _map_decoders(from_stored, state)
        return state

    return Adaptation(_map_decoders(to_stored, template) if restack else template, finish)


def _warn_of_another_model(config: Config, stored: Checkpoint) -> None:
    """These flags change what the weights compute, and no shape shows it."""
    now = {flag: value for flag, value in flags_in_use(config).items() if flag in SHAPELESS_FLAGS}
    if changes := config_changes(stored.manifest.config if stored.manifest else None, now):
        listed = ", ".join(f"{flag}={was} (now {value})" for flag, (was, value) in changes.items())
        logger.warning("These parameters were made for %s.", listed)


def _map_decoders(function: Callable[[Params], Params], state: Any) -> Any:
    """There is one in the parameters, and one in each of Adam's moments."""

    def is_model(node: Any) -> bool:
        return isinstance(node, dict) and "decoder" in node

    def visit(node: Any) -> Any:
        return node | {"decoder": function(node["decoder"])} if is_model(node) else node

    return jax.tree.map(visit, state, is_leaf=is_model)


def _stack(decoder: Params, depth: int, join: Callable[..., Any]) -> Params:
    rest = dict(decoder)
    layers = [rest.pop(f"layers_{index}") for index in range(depth)]
    return rest | {"layers": jax.tree.map(join, *layers)}


def _unstack(decoder: Params, split: Callable[[Any], list[Any]]) -> Params:
    rest = dict(decoder)
    stacks, structure = jax.tree.flatten(rest.pop("layers"))
    layers = zip(*map(split, stacks), strict=True)
    return rest | {f"layers_{i}": jax.tree.unflatten(structure, layer) for i, layer in enumerate(layers)}


def _stack_of(layer: Any, depth: int) -> jax.ShapeDtypeStruct:
    """No mesh splits the axis of the layers, so stacking and unstacking move nothing between devices."""
    return _with_axes(layer, lambda axes: [*axes[:LAYER_AXIS], (depth, None), *axes[LAYER_AXIS:]])


def _one_layer_of(stack: Any) -> jax.ShapeDtypeStruct:
    return _with_axes(stack, lambda axes: axes[:LAYER_AXIS] + axes[LAYER_AXIS + 1 :])


def _with_axes(like: Any, edit: Callable[[list[Any]], list[Any]]) -> jax.ShapeDtypeStruct:
    """`edit` changes the list of (size, mesh axes)."""
    named = isinstance(like.sharding, NamedSharding)
    splits = (*(like.sharding.spec if named else ()), *[None] * like.ndim)
    shape, spec = zip(*edit(list(zip(like.shape, splits, strict=False))), strict=True)
    sharding = like.sharding.update(spec=PartitionSpec(*spec)) if named else like.sharding
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)


def _stack_arrays(*layers: jax.Array) -> jax.Array:
    return _move(_joined, list(layers), _stack_of(layers[0], len(layers)).sharding)


def _unstack_array(stack: jax.Array) -> list[jax.Array]:
    return _move(_split, stack, _one_layer_of(stack).sharding)


_joined = functools.partial(jnp.stack, axis=LAYER_AXIS)
_split = functools.partial(jnp.unstack, axis=LAYER_AXIS)


def _move(rearrange: Callable[[Any], Any], arrays: Any, sharding: Any) -> Any:
    return _replacing(arrays, _on_bits(rearrange, jax.tree.leaves(arrays)[0].dtype, sharding)(arrays))


@functools.lru_cache(maxsize=256)
def _on_bits(rearrange: Callable[[Any], Any], dtype: Any, sharding: Any) -> Callable[[Any], Any]:
    """XLA may widen floats that it only moves, which changes NaNs and denormals. Integers it leaves alone."""

    def view(arrays: Any, as_type: Any) -> Any:
        return jax.tree.map(lambda array: jax.lax.bitcast_convert_type(array, as_type), arrays)

    bits = jnp.dtype(f"uint{8 * dtype.itemsize}")
    return jax.jit(lambda arrays: view(rearrange(view(arrays, bits)), dtype), out_shardings=sharding)


def _replacing(old: Any, new: Any) -> Any:
    """Frees `old` at once, so that devices hold one parameter twice, and never the whole state."""
    jax.block_until_ready(new)
    for array in jax.tree.leaves(old):
        array.delete()
    return new
