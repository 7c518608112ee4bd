"""Which tensor of Hugging Face's Llama is which of our parameters, and how one becomes the other."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .. import model
from ..model.parameters import LAYER_AXIS
from ..pyconfig import Config
from ..runtime.errors import MismatchError, listing
from ..runtime.log import logger
from .chunks import cast

Shape = tuple[int, ...]

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

# By our path below params/params: their name, and how many leading axes of our kernel are its input.
_NAMES = {
    "token_embedder/embedding": (EMBEDDING, 0),
    "decoder/decoder_norm/scale": ("model.norm.weight", 0),
    "decoder/logits_dense/kernel": (OUTPUT, 1),
}
_NAMES_IN_A_LAYER = {
    "pre_self_attention_layer_norm/scale": ("input_layernorm", 0),
    "self_attention/query/kernel": ("self_attn.q_proj", 1),
    "self_attention/key/kernel": ("self_attn.k_proj", 1),
    "self_attention/value/kernel": ("self_attn.v_proj", 1),
    "self_attention/out/kernel": ("self_attn.o_proj", 2),
    "post_self_attention_layer_norm/scale": ("post_attention_layernorm", 0),
    "mlp/wi_0/kernel": ("mlp.gate_proj", 1),
    "mlp/wi_1/kernel": ("mlp.up_proj", 1),
    "mlp/wo/kernel": ("mlp.down_proj", 1),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One of their tensors. A kernel of theirs is a matrix [outputs, inputs]; ours has the inputs first."""

    name: str
    our_shape: Shape
    input_axes: int
    factor: float
    """Their values are ours times this."""

    @property
    def shape(self) -> Shape:
        inputs, outputs = self.our_shape[: self.input_axes], self.our_shape[self.input_axes :]
        return (math.prod(outputs), math.prod(inputs)) if inputs else self.our_shape

    @property
    def is_rotated(self) -> bool:
        return self.name.endswith(("q_proj.weight", "k_proj.weight"))

    def to_ours(self, theirs: np.ndarray, dtype: Any) -> np.ndarray:
        ours = theirs.T.reshape(self.our_shape) if self.input_axes else theirs
        return cast(_scaled(ours, 1 / self.factor), dtype, self.name, are_weights=True)

    def to_theirs(self, ours: np.ndarray, dtype: Any) -> np.ndarray:
        theirs = ours.reshape(self.shape[::-1]).T if self.input_axes else ours
        return cast(_scaled(theirs, self.factor), dtype, self.name, are_weights=True)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One of our arrays: one tensor of theirs or, if it is `stacked`, one for each layer."""

    keys: tuple[str, ...]
    shape: Shape
    tensors: list[Tensor]
    stacked: bool

    @property
    def path(self) -> str:
        return "/".join(self.keys)


def parameters(config: Config) -> list[Parameter]:
    """All of the model's, with their keys in a checkpoint."""
    found = []
    for entries, array in jax.tree.leaves_with_path({"params": model.abstract_params(config)}):
        keys = tuple(entry.key for entry in entries)
        group, _, number = keys[3].partition("_")
        stacked = keys[3] == "layers"
        shape = array.shape[:LAYER_AXIS] + array.shape[LAYER_AXIS + stacked :]
        if group == "layers":
            module, input_axes = _NAMES_IN_A_LAYER["/".join(keys[4:])]
            layers = range(config.base_num_decoder_layers) if stacked else [int(number)]
            names = [f"model.layers.{layer}.{module}.weight" for layer in layers]
        else:
            name, input_axes = _NAMES["/".join(keys[2:])]
            names = [name]
        tensors = [Tensor(name, shape, input_axes, _factor(config, name)) for name in names]
        found.append(Parameter(keys, array.shape, tensors, stacked))
    return found


def _factor(config: Config, name: str) -> float:
    if name.endswith("q_proj.weight"):  # their attention divides by this; our query weights already have
        return config.head_dim**0.5
    if name == "model.norm.weight" and config.logits_via_embedding and config.normalize_embedding_logits:
        return config.base_emb_dim**-0.5  # we divide the logits; the last norm can do so for them
    return 1.0


def _scaled(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else np.multiply(array, np.float32(factor), dtype=np.float32)


def scaling_rounds(config: Config) -> bool:
    """Whether some tensor's factor is no power of two. Only in bfloat16 is that error large enough to see."""
    factors = (_factor(config, name) for name in ("q_proj.weight", "model.norm.weight"))
    return not all(math.log2(factor).is_integer() for factor in factors)


def warn_if_rounded(config: Config) -> None:
    if config.weight_dtype == "bfloat16" and scaling_rounds(config):
        logger.warning(
            "The two layouts differ by a scale that is no power of two, so in bfloat16 some weights are "
            "rounded, by up to 0.4%. weight_dtype=float32 avoids that."
        )


def require_shapes(found: Mapping[str, Shape], wanted: Mapping[str, Shape], headline: str) -> None:
    """A tensor without a place, such as a bias, is as bad as a missing one."""
    lines = [f"{name} has no place in this model" for name in found if name not in wanted]
    for name, shape in wanted.items():
        if name not in found:
            lines.append(f"{name} is missing")
        elif found[name] != shape:
            lines.append(f"{name} is {list(found[name])}, not {list(shape)}")
    if lines:
        raise MismatchError(f"{headline}:{listing(lines)}")
