"""From a record's payload to token ids, and the marks that open and close a document."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence

import numpy as np

from ..runtime.errors import UsageError
from ..runtime.storage import locate
from .extras import require
from .formats.records import TOKEN_ID

BYTE_BOS, BYTE_EOS = 256, 257
PRETOKENIZED = "none"

# tokenizer.json lists special tokens without saying which is which, so they are known by their usual names.
_BOS_NAMES = ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]")
_EOS_NAMES = ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]")


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A loaded tokenizer. `bos` and `eos` hold one id each, or none."""

    encode: Callable[[bytes], np.ndarray]
    bos: Sequence[int] = ()
    eos: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as plain data, which a worker process can be sent. `model` is the content of its file."""

    kind: str
    model: bytes = dataclasses.field(default=b"", repr=False)

    @classmethod
    def read(cls, kind: str, path: str) -> "Tokenizer":
        if kind == "bytes":
            return cls(kind)
        location = locate(path)
        usual = location / ("tokenizer.json" if kind == "huggingface" else "tokenizer.model")
        location = usual if usual.exists() else location
        try:
            tokenizer = cls(kind, location.read_bytes())
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise UsageError(
                f"tokenizer_path: there is no {usual.name} at {location}. Nothing is downloaded: name the "
                "file, or the folder that holds it."
            ) from None
        try:
            tokenizer.load()
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"{location} is not a file for tokenizer_type={kind}: {error}") from None
        return tokenizer

    @property
    def identity(self) -> str:
        return f"{self.kind} {hashlib.sha256(self.model).hexdigest()[:12]}" if self.model else self.kind

    def load(self) -> Encoder:
        return _load(self)


@functools.lru_cache(maxsize=2)  # A large vocabulary takes seconds to load, and every evaluation needs it.
def _load(tokenizer: Tokenizer) -> Encoder:
    if tokenizer.kind == "huggingface":
        return _hugging_face(tokenizer.model.decode("utf-8-sig"))
    if tokenizer.kind == "sentencepiece":
        return _sentencepiece(tokenizer.model)
    if tokenizer.kind == PRETOKENIZED:
        return Encoder(lambda payload: np.frombuffer(payload, TOKEN_ID))
    return Encoder(lambda payload: np.frombuffer(payload, np.uint8), [BYTE_BOS], [BYTE_EOS])


def _hugging_face(model: str) -> Encoder:
    tokenizers = require("tokenizers", "hf", "tokenizer_type=huggingface")
    compiled = tokenizers.Tokenizer.from_str(model).compile()
    special = {token["content"]: token["id"] for token in json.loads(model).get("added_tokens") or []}
    bos, eos = (
        [special[name] for name in names if name in special][:1] for names in (_BOS_NAMES, _EOS_NAMES)
    )

    def encode(payload: bytes) -> np.ndarray:
        # The file may ask for truncation, which would drop the rest of a long document.
        encoding = compiled.encode(payload.decode(), add_special_tokens=False, padding=None, truncation=None)
        return np.array(encoding.ids, np.int32)

    return Encoder(encode, bos or eos, eos)


def _sentencepiece(model: bytes) -> Encoder:
    sentencepiece = require("sentencepiece", "sentencepiece", "tokenizer_type=sentencepiece")
    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(model)
    bos, eos = ([token] if token >= 0 else [] for token in (processor.bos_id(), processor.eos_id()))
    return Encoder(lambda payload: np.array(processor.encode(payload.decode()), np.int32), bos or eos, eos)
