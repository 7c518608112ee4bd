"""From a Hugging Face Llama to a parameters checkpoint, with a config that trains from it."""

import functools
import os
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..checkpointing import Leaf, open_checkpoint
from ..checkpointing.arrays.tiling import box_of, whole
from ..checkpointing.arrays.tree import Kind
from ..checkpointing.format import safetensors
from ..checkpointing.format.manifest import Manifest
from ..checkpointing.saving.plan import chunk_shape
from ..checkpointing.saving.source import ReadChunk
from ..data.extras import require
from ..model.parameters import LAYER_AXIS
from ..runtime.errors import MismatchError, StorageError, UsageError
from ..runtime.log import logger
from ..runtime.redaction import redact
from ..runtime.storage import Location, locate
from . import bundle, chunks, layouts, settings, tensors, tokenizers
from .copying import Copy, OnProgress
from .tensors import EMBEDDING, OUTPUT, Parameter
from .tokenizers import MODEL_CONFIG

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class Import:
    """Checks all that can be checked, and writes nothing until `run`.

    `source` is a folder or a hub name. `arguments` may set `weight_dtype`, and `scan_layers` for the stored
    layers. These are apart unless asked: a stack must be in memory whole, and our trainer reads either.
    """

    def __init__(self, source: str, out: str, arguments: Sequence[str] = (), revision: str | None = None):
        self.out = locate(out)
        if self.out.children() or self.out.is_file():
            raise UsageError(f"{self.out} is not an empty folder. Choose another, or remove it yourself.")
        chosen = settings.given(arguments, ("weight_dtype", "scan_layers"))
        self._source = source
        # The config first, so that a model that is refused is not downloaded.
        theirs = _read_config(_fetch(source, revision, [MODEL_CONFIG]))
        found, self._length = settings.from_hugging_face(theirs, source), theirs.get(settings.CONTEXT_LENGTH)
        self.config = settings.model_config(
            settings.stated({"scan_layers": False}, "import") | found | chosen
        )
        wanted = [MODEL_CONFIG, "model*.safetensors", safetensors.INDEX, *tokenizers.FILES]
        self._folder = _fetch(source, revision, [*wanted, f"{tokenizers.NAMED_TEMPLATES}/*.jinja"])
        self._stored = open_checkpoint(_weights_in(self._folder))
        self._tensors = self._without_spares(self._stored.leaves)
        self._parameters = {each.path: each for each in tensors.parameters(self.config)}
        tensors.require_shapes(
            {name: tensor.shape for name, tensor in self._tensors.items()},
            {tensor.name: tensor.shape for each in self._parameters.values() for tensor in each.tensors},
            f"The weights of {source} are not those that its {MODEL_CONFIG} describes",
        )
        for name, leaf in self._tensors.items():
            if leaf.dtype not in layouts.FLOAT_TYPES:
                raise UsageError(
                    f"{name} is {safetensors.CODES[leaf.dtype]}; only F32, BF16 and F16 are imported."
                )
        self.nbytes = sum(self._leaf(each).nbytes for each in self._parameters.values())

    def _without_spares(self, found: dict[str, Leaf]) -> dict[str, Leaf]:
        """Some files also hold RoPE's frequencies, and some hold a tied table under its other name."""
        found = {name: tensor for name, tensor in found.items() if not name.endswith("rotary_emb.inv_freq")}
        if self.config.logits_via_embedding and (twin := found.pop(OUTPUT, None)):
            table = found.setdefault(EMBEDDING, twin)
            read = functools.partial(chunks.read, self._stored)
            if table is not twin and not np.array_equal(read(table), read(twin)):
                raise MismatchError(
                    f"{self._source} has tie_word_embeddings=true, but its {OUTPUT} is not its {EMBEDDING}. "
                    "Set it to false in config.json to keep both."
                )
        return found

    def run(self, on_progress: OnProgress) -> None:
        """Writes OUT/0, OUT/tokenizer and, last, OUT/config.yml."""
        tensors.warn_if_rounded(self.config)
        tokenizer = self._find_tokenizer()
        flags = (*settings.MODEL_FLAGS, "scan_layers", "weight_dtype")
        described = {flag: getattr(self.config, flag) for flag in flags}
        if isinstance(self._length, int) and self._length > 0:
            described["max_target_length"] = self._length
        if tokenizer.content.keys() & tokenizers.MAIN_FILES.values():
            described |= {
                "tokenizer_type": tokenizer.kind,
                "tokenizer_path": str(self.out / bundle.TOKENIZER),
                bundle.TRAINED_WITH: {"tokenizer": tokenizer.identity, "bos_id": None, "eos_id": None},
            }
        leaves, metadata = list(map(self._leaf, self._parameters.values())), {bundle.IMPORTED: self._source}
        manifest = Manifest(
            step=0, time=time.time(), config=described, metadata=redact(metadata), leaves=leaves
        )
        Copy(manifest, self._open, self._stored).write_step(self.out / "0", on_progress)
        for path, content in bundle.files(self.config, self.out.name, "0", tokenizer).items():
            (self.out / path).write_bytes(content)

    def _leaf(self, parameter: Parameter) -> Leaf:
        dtype, shape, limit = self.config.weight_dtype, parameter.shape, self.out.capabilities.chunk_bytes
        chunk = chunk_shape(shape, np.dtype(dtype).itemsize, whole((0,), len(shape)), limit)
        return Leaf(parameter.keys, Kind.NUMPY, shape, dtype, chunk_shape=chunk, weak_type=False)

    def _open(self, leaf: Leaf) -> ReadChunk:
        parameter = self._parameters[leaf.path]
        parts = (
            x.to_ours(chunks.read(self._stored, self._tensors[x.name]), leaf.dtype) for x in parameter.tensors
        )
        array = np.empty(leaf.shape, leaf.dtype) if parameter.stacked else next(parts)
        for layer, part in enumerate(parts):
            np.moveaxis(array, LAYER_AXIS, 0)[layer] = part
        return lambda index: array[box_of(leaf.shape, leaf.chunk_shape, index)]

    def _find_tokenizer(self) -> tokenizers.Files:
        files = tokenizers.read_files(self._folder)
        if kind := next((kind for kind, main in tokenizers.MAIN_FILES.items() if main in files), None):
            return tokenizers.Files(kind, files)
        logger.warning("%s has no tokenizer. The trainer will ask for one.", self._source)
        return tokenizers.Files("huggingface", files)


def _weights_in(folder: Location) -> Location:
    """As for transformers, other files in the folder are no part of the model."""
    names = folder.children()
    if safetensors.INDEX in names:
        return folder
    if safetensors.SINGLE_FILE in names:
        return folder / safetensors.SINGLE_FILE
    raise UsageError(
        f"{folder} has neither {safetensors.SINGLE_FILE} nor {safetensors.INDEX}. PyTorch's .bin and .pth "
        "files are pickles, which can run code, and are not read: save the model as safetensors first."
    )


def _read_config(folder: Location) -> dict[str, Any]:
    if MODEL_CONFIG not in folder.children():
        raise UsageError(f"There is no {MODEL_CONFIG} in {folder}. Name a model's folder, or OWNER/MODEL.")
    return settings.parse_json((folder / MODEL_CONFIG).read_bytes(), folder / MODEL_CONFIG)


def _fetch(source: str, revision: str | None, patterns: list[str]) -> Location:
    """The folder that holds these files. The hub's client keeps them in its own cache."""
    if os.path.exists(source) or not _HUB_NAME.fullmatch(source):
        if revision:
            raise UsageError(f"A revision needs a hub name, and {source} is a folder.")
        return locate(source)
    hub = require("huggingface_hub", "hf", f"{source} is not a folder, and downloading it")
    errors = require("huggingface_hub.errors", "hf", "Downloading")
    try:
        return locate(hub.snapshot_download(source, revision=revision, allow_patterns=patterns))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise UsageError(f"{source} is not a folder, and the hub does not give it out: {error}") from None
    except Exception as error:  # the client lets those of its HTTP library through
        raise StorageError(f"{source} is not a folder, and could not be downloaded: {error}") from error
