"""Rotary position embeddings in the split-half form, with Llama 3's scaling of long wavelengths."""

import jax
import jax.numpy as jnp
import numpy as np

from ..pyconfig import Config


def frequencies(config: Config) -> np.ndarray:
    """The angle that each pair of a head's features turns by, from one position to the next."""
    plain = config.rope_max_timescale ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if config.rope_type == "default":
        return plain
    # Pairs that turn often within the original context keep their speed, those that turn rarely are slowed
    # by the whole factor, and those in between are blended.
    turns = config.rope_original_max_position * plain / (2 * np.pi)
    kept = np.interp(turns, [config.rope_low_frequency_factor, config.rope_high_frequency_factor], [0, 1])
    return plain * (kept + (1 - kept) / config.rope_scaling_factor)


def rotate(config: Config, heads: jax.Array, positions: jax.Array) -> jax.Array:
    """Turns `heads` [rows, length, heads, head_dim] by their `positions` [rows, length]."""
    angles = positions[:, :, None, None] * jnp.asarray(frequencies(config), jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(heads.dtype)
