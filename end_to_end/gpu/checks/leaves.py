"""Every type of leaf comes back from the device with its bits, by each way that a save can take."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from MaxText import checkpointing
from MaxText.checkpointing.arrays.tree import DTYPES

from .workers import Setting, require, serve

_WAYS = {
    "plain": {},
    "device snapshot": {"checkpoint_device_snapshot": True},
    "compressed, one file a chunk": {"checkpoint_compression": True, "checkpoint_storage_use_ocdbt": False},
}


def noise(shape: tuple[int, ...], name: str) -> np.ndarray:
    """Random bits, so that floats include NaNs with payloads, and denormals."""
    dtype = np.dtype(name)
    ceiling = 2 if name == "bool" else min(256, 2 ** jax.dtypes.itemsize_bits(dtype))
    raw = np.random.default_rng(0).integers(0, ceiling, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def make_state() -> dict:
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    matrix = jax.device_put(noise((1500, 1100), "float32"), here)
    return {
        "types": {name: jax.device_put(noise((33, 7), name), here) for name in sorted(DTYPES)},
        "large": matrix,
        "transposed": jax.device_put(matrix, Format(Layout(major_to_minor=(1, 0)), here)),
        "offloaded": jax.device_put(matrix, here.with_memory_kind("pinned_host")),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), 3)],
        "odd shapes": [jnp.zeros((0, 3)), jnp.float32(-0.0), jnp.asarray(0.5)],
        "host": [np.arange(5), np.float16(2), 2**70, 0.1, True, "text", None],
    }


def fingerprint(value: object) -> tuple:
    """All that must come back."""
    if not isinstance(value, jax.Array):
        return type(value), repr(value)
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    bits = np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    return jax.typeof(value), value.sharding, None if is_key else value.format.layout, bits


def round_trips(setting: Setting) -> dict:
    jax.config.update("jax_enable_x64", True)
    template, problems = make_state(), []
    expected = [
        (jax.tree_util.keystr(at), fingerprint(x)) for at, x in jax.tree.leaves_with_path(make_state())
    ]
    for way, flags in _WAYS.items():
        state = make_state()
        with checkpointing.CheckpointManager(setting.folder / way, checkpointing.Options(**flags)) as manager:
            manager.save(0, state)
            for leaf in jax.tree.leaves(state):  # as a donating step would
                if isinstance(leaf, jax.Array):
                    leaf.delete()
            restored = jax.tree.leaves(manager.restore(template).state)
        pairs = zip(expected, restored, strict=True)
        problems += [f"{path} ({way})" for (path, wanted), found in pairs if fingerprint(found) != wanted]
    require(not problems, f"These came back changed: {', '.join(problems)}")
    return {"leaves": len(expected), "ways": list(_WAYS)}


if __name__ == "__main__":
    serve(round_trips)
