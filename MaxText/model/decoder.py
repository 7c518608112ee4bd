"""The forward pass: pre-norm Llama blocks with no biases.

In the einsums: b rows, t positions, e embedding, h heads, d head_dim, m MLP, v vocabulary.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import ArrayLike

from ..pyconfig import Config
from . import rope
from .attention import attend
from .parameters import LAYER_AXIS, Params
from .sharding import split_only

# The projections that each remat policy keeps for the backward pass. "none" keeps everything.
_KEPT = {
    "full": (),
    "save_qkv_proj": ("query", "key", "value"),
    "save_dot_except_mlp": ("query", "key", "value", "out"),
    "minimal": ("query", "key", "value", "out", "wi_0", "wi_1", "wo"),
}


def logits(
    config: Config,
    params: Params,
    tokens: ArrayLike,
    positions: ArrayLike | None = None,
    segments: ArrayLike | None = None,
    *,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Float32 logits [rows, length, vocabulary] for the token after each of `tokens` [rows, length].

    A token attends to itself and to the earlier tokens of its segment. By default a row is one segment, with
    positions from 0. With a `mesh`, activations stay split by rows, so that devices exchange weights.
    """
    tokens = jnp.asarray(tokens)
    positions = jnp.arange(tokens.shape[1])[None] if positions is None else jnp.asarray(positions)
    segments = jnp.ones_like(tokens) if segments is None else jnp.asarray(segments)
    weights = params["params"]

    # Left alone, TPUs and GPUs would multiply float32 matrices at a lower precision.
    with jax.default_matmul_precision("highest" if config.dtype == "float32" else "default"):
        x = _embed(config, weights["token_embedder"], tokens, mesh)
        x = _layers(config, weights["decoder"], x, positions, segments, mesh)
        return _unembed(config, weights, _rms_norm(config, weights["decoder"]["decoder_norm"], x))


def _embed(config: Config, weights: Params, tokens: jax.Array, mesh: Mesh | None) -> jax.Array:
    # Gather the table over fsdp first; otherwise the compiler looks up the global batch on every device.
    table = split_only("vocab", weights["embedding"].astype(config.dtype), mesh)
    return split_only("batch", jnp.take(table, tokens, axis=0), mesh)


def _layers(
    config: Config,
    decoder: Params,
    x: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
    mesh: Mesh | None,
) -> jax.Array:
    def block(x: jax.Array, layer: Params) -> jax.Array:
        normed = _rms_norm(config, layer["pre_self_attention_layer_norm"], x)
        attended = _attention(config, layer["self_attention"], normed, positions, segments, mesh)
        x += split_only("batch", attended, mesh)
        normed = _rms_norm(config, layer["post_self_attention_layer_norm"], x)
        return x + split_only("batch", _mlp(layer["mlp"], normed), mesh)

    if config.remat_policy != "none":
        policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[config.remat_policy])
        block = jax.checkpoint(block, policy=policy, prevent_cse=not config.scan_layers)

    if config.scan_layers:
        layers = jax.tree.map(lambda stack: jnp.moveaxis(stack, LAYER_AXIS, 0), decoder["layers"])
        return jax.lax.scan(lambda x, layer: (block(x, layer), None), x, layers)[0]
    for index in range(config.base_num_decoder_layers):
        x = block(x, decoder[f"layers_{index}"])
    return x


def _attention(
    config: Config,
    weights: Params,
    x: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
    mesh: Mesh | None,
) -> jax.Array:
    query, key, value = (_project("bte,ehd->bthd", x, weights, name) for name in ("query", "key", "value"))
    query, key = rope.rotate(config, query, positions), rope.rotate(config, key, positions)
    attended = attend(config, query, key, value, segments, mesh)
    return _project("bthd,hde->bte", attended, weights, "out")


def _mlp(weights: Params, x: jax.Array) -> jax.Array:
    gate, up = (_project("bte,em->btm", x, weights, name) for name in ("wi_0", "wi_1"))
    return _project("btm,me->bte", jax.nn.silu(gate) * up, weights, "wo")


def _project(equation: str, x: jax.Array, weights: Params, name: str) -> jax.Array:
    return checkpoint_name(jnp.einsum(equation, x, weights[name]["kernel"].astype(x.dtype)), name)


def _rms_norm(config: Config, weights: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(jnp.square(wide), axis=-1, keepdims=True)
    normed = wide * jax.lax.rsqrt(mean_square + config.normalization_layer_epsilon)
    return (normed * weights["scale"]).astype(x.dtype)


def _unembed(config: Config, weights: Params, x: jax.Array) -> jax.Array:
    if config.logits_via_embedding:
        kernel = weights["token_embedder"]["embedding"].T
        scale = config.base_emb_dim**-0.5 if config.normalize_embedding_logits else 1.0
    else:
        kernel, scale = weights["decoder"]["logits_dense"]["kernel"], 1.0
    return scale * jnp.einsum("bte,ev->btv", x, kernel.astype(x.dtype), preferred_element_type=jnp.float32)
