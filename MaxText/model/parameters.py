"""The parameter tree: MaxText's names and shapes, with each array's sharding and initial value."""

import dataclasses
import zlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ..pyconfig import Config
from .sharding import array_sharding, shardings_of

Params = dict[str, Any]

LAYER_AXIS = 1  # where MaxText stacks scanned layers


@dataclasses.dataclass(frozen=True)
class _Parameter:
    """An array that starts as noise or, with no `stddev`, as ones."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    stddev: float | None = None

    def stacked(self, layers: int) -> "_Parameter":
        return _Parameter(
            (*self.dimensions[:LAYER_AXIS], "layers", *self.dimensions[LAYER_AXIS:]),
            (*self.shape[:LAYER_AXIS], layers, *self.shape[LAYER_AXIS:]),
            self.stddev,
        )


def abstract_params(config: Config, mesh: Mesh | None = None) -> Params:
    """The tree `state["params"]` as shapes, with shardings if there is a mesh. Allocates nothing."""

    def describe(parameter: _Parameter) -> jax.ShapeDtypeStruct:
        sharding = None if mesh is None else array_sharding(mesh, parameter.dimensions, parameter.shape)
        return jax.ShapeDtypeStruct(parameter.shape, jnp.dtype(config.weight_dtype), sharding=sharding)

    return jax.tree.map(describe, _layout(config))


def make_initial_params(config: Config, mesh: Mesh) -> jax.stages.Wrapped:
    """`() -> params`: random, each device drawing its shard. Neither the mesh nor scanning changes them."""
    # Layers are drawn stacked even when they are not scanned: the program to compile is then small.
    scanned = dataclasses.replace(config, scan_layers=True)

    def draw(path: jax.tree_util.KeyPath, parameter: _Parameter) -> jax.Array:
        if parameter.stddev is None:
            return jnp.ones(parameter.shape, config.weight_dtype)
        name = "/".join(entry.key for entry in path)
        key = jax.random.fold_in(jax.random.key(config.init_weights_seed), zlib.crc32(name.encode()))
        # Uniform noise takes one rounding, so it has the same bits however the compiler fuses or shards it.
        noise = jax.random.uniform(key, parameter.shape, minval=-1, maxval=1)
        return (noise * (3**0.5 * parameter.stddev)).astype(config.weight_dtype)

    def draw_all() -> Params:
        params = jax.tree.map_with_path(draw, _layout(scanned))
        params = jax.lax.with_sharding_constraint(params, shardings_of(abstract_params(scanned, mesh)))
        if not config.scan_layers:
            decoder = params["params"]["decoder"]
            stacks, structure = jax.tree.flatten(decoder.pop("layers"))
            layers = zip(*(jnp.unstack(stack, axis=LAYER_AXIS) for stack in stacks), strict=True)
            decoder |= {f"layers_{i}": jax.tree.unflatten(structure, layer) for i, layer in enumerate(layers)}
        return params

    return jax.jit(
        draw_all,
        out_shardings=shardings_of(abstract_params(config, mesh)),
        # This runs once, and on a CPU full optimisation of the generator takes seconds.
        compiler_options={"xla_backend_optimization_level": 1},
    )


def _layout(config: Config) -> Params:
    embed, vocab, depth = config.base_emb_dim, config.vocab_size, config.base_num_decoder_layers
    layer = _layer_layout(config)
    decoder: Params = {"decoder_norm": _norm_layout(config)}
    if config.scan_layers:
        decoder["layers"] = jax.tree.map(lambda parameter: parameter.stacked(depth), layer)
    else:
        decoder |= {f"layers_{index}": layer for index in range(depth)}
    if not config.logits_via_embedding:
        decoder["logits_dense"] = _kernel(embed**-0.5, embed=embed, vocab=vocab)
    # A table that also makes the logits, with nothing to scale them down, must start as small as a kernel.
    is_plain_kernel = config.logits_via_embedding and not config.normalize_embedding_logits
    embedding = _Parameter(("vocab", "embed"), (vocab, embed), embed**-0.5 if is_plain_kernel else 1.0)
    return {"params": {"token_embedder": {"embedding": embedding}, "decoder": decoder}}


def _layer_layout(config: Config) -> Params:
    embed, mlp, head_dim = config.base_emb_dim, config.base_mlp_dim, config.head_dim
    heads, kv_heads = config.base_num_query_heads, config.base_num_kv_heads
    return {
        "pre_self_attention_layer_norm": _norm_layout(config),
        "self_attention": {
            # As in MaxText, attention's 1/sqrt(head_dim) is part of the query weights.
            "query": _kernel((embed * head_dim) ** -0.5, embed=embed, heads=heads, head_dim=head_dim),
            "key": _kernel(embed**-0.5, embed=embed, heads=kv_heads, head_dim=head_dim),
            "value": _kernel(embed**-0.5, embed=embed, heads=kv_heads, head_dim=head_dim),
            "out": _kernel((heads * head_dim) ** -0.5, heads=heads, head_dim=head_dim, embed=embed),
        },
        "post_self_attention_layer_norm": _norm_layout(config),
        "mlp": {
            "wi_0": _kernel(embed**-0.5, embed=embed, mlp=mlp),
            "wi_1": _kernel(embed**-0.5, embed=embed, mlp=mlp),
            "wo": _kernel(mlp**-0.5, mlp=mlp, embed=embed),
        },
    }


def _norm_layout(config: Config) -> Params:
    return {"scale": _Parameter(("norm",), (config.base_emb_dim,))}


def _kernel(stddev: float, **dimensions: int) -> Params:
    return {"kernel": _Parameter(tuple(dimensions), tuple(dimensions.values()), stddev)}
