"""The fast kernel's results and gradients on packed rows, against plain attention in float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from MaxText import pyconfig
from MaxText.model.attention import attend, kernel_name
from MaxText.runtime.job.mesh import create_mesh

from .workers import Setting, require, serve

_TOLERANCE = 0.02  # bfloat16 has 8 bits; a token that sees another document is off by about 1
_NAMES = ("output", "query gradient", "key gradient", "value gradient")


def results(config: pyconfig.Config, inputs: list[jax.Array], segments: jax.Array) -> list[jax.Array]:
    *heads, weights = (array.astype(config.dtype) for array in inputs)
    mesh = create_mesh((1, 1, 1), (1, 1, 1), None)
    with jax.default_matmul_precision("highest" if config.dtype == "float32" else "default"):
        output, backward = jax.vjp(functools.partial(attend, config, segments=segments, mesh=mesh), *heads)
        return [array.astype(jnp.float32) for array in (output, *backward(weights))]


def compare(setting: Setting) -> dict:
    fast = pyconfig.initialize(["base.yml", "run_name=check", "dataset_type=synthetic", "attention=flash"])
    plain = dataclasses.replace(fast, attention="dot_product", dtype="float32")
    random, errors = np.random.default_rng(0), {}
    # Rows, length, query heads, key heads, head_dim.
    shapes = [(2, 130, 2, 1, 64)] if setting.small else [(2, 4096, 8, 8, 128), (3, 1001, 9, 3, 64)]
    for rows, length, heads, key_heads, width in shapes:
        query, key, value, weights = (
            random.normal(size=(rows, length, count, width)) for count in (heads, key_heads, key_heads, heads)
        )
        inputs = [jnp.asarray(array, jnp.bfloat16) for array in (query / width**0.5, key, value, weights)]
        segments = 1 + np.cumsum(random.random((rows, length)) < 20 / length, axis=1, dtype=np.int32)
        segments[0, length // 2 :] = 0  # padding
        found, wanted = (jax.jit(results, static_argnums=0)(each, inputs, segments) for each in (fast, plain))
        errors[f"{rows} x {length}, {heads} heads of {width}"] = {
            name: float(np.linalg.norm(np.subtract(one, other)) / np.linalg.norm(other))
            for name, one, other in zip(_NAMES, found, wanted, strict=True)
        }
    agrees = all(error < _TOLERANCE for case in errors.values() for error in case.values())
    require(agrees, f"The relative errors are not all below {_TOLERANCE}: {errors}")
    return {"kernel": kernel_name(fast, jax.devices()[0]), "relative_errors": errors}


if __name__ == "__main__":
    serve(compare)
