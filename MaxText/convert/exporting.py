"""From a checkpoint, ours or MaxText's, to a Hugging Face Llama."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..checkpointing import Leaf
from ..checkpointing.arrays.tree import Kind
from ..checkpointing.saving import safetensors_writer
from ..data.tokenizer import BYTE_EOS
from ..model.parameters import LAYER_AXIS
from ..pyconfig import Config
from ..pyconfig.sources import Settings
from ..runtime.errors import MismatchError, UsageError
from ..runtime.storage import locate
from . import bundle, chunks, layouts, settings, tensors, tokenizers, trees

_STORED_FLAGS = (*settings.MODEL_FLAGS, *settings.TOKENIZER_FLAGS, "max_target_length")
_EMBEDDING = "token_embedder/embedding"
_ARGUMENTS = (*_STORED_FLAGS, "weight_dtype", "scan_layers", "model_name")


def _by_our_path(parameters: list[Leaf]) -> dict[str, Leaf]:
    """A tree that is the parameters has fewer keys above the model, and Flax's NNX adds `value` below."""
    paths = {x.name.removesuffix(".value").replace(".", "/"): x for x in parameters if x.has_chunks}
    above = next((path.removesuffix(_EMBEDDING) for path in paths if path.endswith(_EMBEDDING)), "")
    if len(paths) < sum(x.has_chunks for x in parameters) or not all(x.startswith(above) for x in paths):
        return {leaf.path: leaf for leaf in parameters if leaf.has_chunks}  # what has no place is then named
    return {f"params/params/{path.removeprefix(above)}": leaf for path, leaf in paths.items()}


class Export:
    """Checks all that can be checked, and writes nothing until `run`.

    A flag comes from `arguments`, or else the stored shapes or the stored config. None is guessed.
    """

    def __init__(self, step: str, out: str, arguments: Sequence[str] = (), item: str | None = None) -> None:
        self.out = locate(out)
        chosen = settings.given(arguments, _ARGUMENTS)
        self.stored = stored = trees.open_tree(step, item)
        self._leaves = _by_our_path(trees.parameters(stored, bool(item)))
        saved = bundle.saved_flags(stored)
        known = settings.stated({flag: saved[flag] for flag in _STORED_FLAGS if flag in saved}, "as saved")
        known |= settings.stated(self._flags_from_shapes(), "from the shapes") | chosen
        self.config = self._with_type(settings.model_config(known), chosen)
        self._length = self.config.max_target_length if "max_target_length" in known else 0
        self._parameters = tensors.parameters(self.config)
        tensors.require_shapes(
            {path: leaf.shape for path, leaf in self._leaves.items()},
            {parameter.path: parameter.shape for parameter in self._parameters},
            f"{stored.location} cannot be written as a Llama with these settings",
        )
        settings.require_stated(self.config, known, stored.location)
        self._interleaved = layouts.is_interleaved(self.config, stored)
        self.tokenizer = self._find_tokenizer(saved, chosen)
        self.nbytes = sum(leaf.nbytes for leaf in self._leaves.values())

    def _flags_from_shapes(self) -> dict[str, Any]:
        scanned = any(path.startswith("params/params/decoder/layers/") for path in self._leaves)

        def shape(path: str, rank: int) -> list[int]:
            leaf = self._leaves.get(f"params/params/{path}")
            if leaf is None or len(leaf.shape) != rank:
                raise MismatchError(
                    f"{self.stored.location} holds no Llama-style decoder: that has an array "
                    f"params/params/{path} with {rank} axes."
                )
            return list(leaf.shape)

        def in_a_layer(path: str, rank: int) -> list[int]:
            return (
                shape(f"decoder/layers/{path}", rank + 1)
                if scanned
                else shape(f"decoder/layers_0/{path}", rank)
            )

        vocabulary, width = shape(_EMBEDDING, 2)
        query, key = (in_a_layer(f"self_attention/{name}/kernel", 3) for name in ("query", "key"))
        apart = sum(path.endswith("/self_attention/query/kernel") for path in self._leaves)
        return {
            "base_emb_dim": width,
            "base_mlp_dim": in_a_layer("mlp/wi_0/kernel", 2)[-1],
            "base_num_query_heads": query[-2],
            "base_num_kv_heads": key[-2],
            "head_dim": query[-1],
            "base_num_decoder_layers": query[LAYER_AXIS] if scanned else apart,
            "vocab_size": vocabulary,
            "logits_via_embedding": "params/params/decoder/logits_dense/kernel" not in self._leaves,
            "scan_layers": scanned,
        }

    def _with_type(self, config: Config, chosen: Settings) -> Config:
        """Unless the user chooses, bfloat16 is written only where that loses nothing."""
        types = {leaf.dtype for leaf in self._leaves.values()}
        if others := types - set(layouts.FLOAT_TYPES):
            raise MismatchError(f"{self.stored.location} has parameters of type {', '.join(sorted(others))}.")
        if "weight_dtype" in chosen:
            return config
        lossless = types == {"bfloat16"} and not tensors.scaling_rounds(config)
        return dataclasses.replace(config, weight_dtype="bfloat16" if lossless else "float32")

    def _find_tokenizer(self, saved: Mapping[str, Any], chosen: Settings) -> tokenizers.Companions | None:
        kind: str = self.config.tokenizer_type
        path = self.config.tokenizer_path
        adds_bos = saved.get("add_bos") is not False
        if path:
            trained_with = bundle.trained_with(self.stored)
            trained_kind = trained_with.get("tokenizer", "").partition(" ")[0]
            if kind == "bytes" or ("tokenizer_path" in chosen and "tokenizer_type" not in chosen):
                kind = tokenizers.kind_at(path, preferred=trained_kind)
            try:
                identity = tokenizers.gather(kind, path).identity
                bundle.require_trained(self.stored, identity, path, is_named="tokenizer_path" in chosen)
                return tokenizers.for_export(kind, path, trained_with, adds_bos, self._length)
            except UsageError as error:
                advice = "Pass the right one as tokenizer_path=FOLDER, or tokenizer_path= to export none."
                raise UsageError(f"{error}\n{advice}") from None
        if "tokenizer_type" in chosen and kind != "bytes":
            raise UsageError(f"tokenizer_type={kind} needs a tokenizer_path.")
        # bytes is also the default, and so what a run says that never tokenized anything.
        read_bytes = (
            kind == "bytes" and saved.get("tokenize_train_data") and self.config.vocab_size > BYTE_EOS
        )
        wanted = "tokenizer_type" in chosen or (read_bytes and "tokenizer_path" not in chosen)
        if not wanted:
            return None
        bundle.require_trained(self.stored, "bytes", "the byte tokenizer")
        return tokenizers.for_bytes(adds_bos)

    def run(self, file_bytes: float, on_progress: Callable[[int], None]) -> None:
        """config.json comes last: without it, nothing takes the folder for a model."""
        tensors.warn_if_rounded(self.config)
        # Left out, the ids would be taken for Llama 2's.
        tokenizer = self.tokenizer or tokenizers.Companions({}, {"bos_token_id": None, "eos_token_id": None})
        content = settings.to_hugging_face(self.config, self._length, tokenizer.config)
        others = tokenizer.files | {tokenizers.MODEL_CONFIG: settings.as_json(content)}
        theirs = (tensor for each in self._parameters for tensor in each.tensors)
        leaves = [Leaf((x.name,), Kind.NUMPY, x.shape, self.config.weight_dtype) for x in theirs]
        safetensors_writer.write(self.out, leaves, self._converted(on_progress), file_bytes, others)

    def _converted(self, on_progress: Callable[[int], None]) -> Iterator[np.ndarray]:
        for parameter in self._parameters:
            stored, leaf = self.stored, self._leaves[parameter.path]
            arrays = (
                chunks.layers_of(stored, leaf, self.out) if parameter.stacked else [chunks.read(stored, leaf)]
            )
            for tensor, array in zip(parameter.tensors, arrays, strict=True):
                on_progress(array.nbytes)
                if self._interleaved and tensor.is_rotated:
                    array = layouts.deinterleave(array)
                yield tensor.to_theirs(array, self.config.weight_dtype)
