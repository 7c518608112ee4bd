"""From a record's payload to token ids, and the marks that open and close a document."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..runtime.errors import UsageError
from ..runtime.storage import Location, locate
from .extras import require
from .formats.records import TOKEN_ID

BYTE_BOS, BYTE_EOS = 256, 257
PRETOKENIZED = "none"

Marks = dict[str, Any]
"""`bos_id` and `eos_id`: each an id, or None."""

# The files beside a tokenizer that say which token is which, the weaker first.
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
# Without them, the special tokens of a tokenizer.json are known by their usual names.
_BOS_NAMES = ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[BOS]", "[CLS]")
_EOS_NAMES = ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[EOS]", "[SEP]")
_TIKTOKEN_LINES = re.compile(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}")


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A loaded tokenizer. `bos` and `eos` hold one id each, or none. `find` gives the id of a whole token."""

    encode: Callable[[bytes], np.ndarray]
    bos: Sequence[int] = ()
    eos: Sequence[int] = ()
    find: Callable[[str], int | None] = lambda token: None


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as plain data, which a worker process can be sent. `model` is the content of its file."""

    kind: str
    model: bytes = dataclasses.field(default=b"", repr=False)
    chosen: Marks | None = None  # None: the usual ones.

    @classmethod
    def read(cls, kind: str, path: str) -> "Tokenizer":
        """The tokenizer in a file or folder, with the BOS and EOS that its config declares.

        Raises:
            UsageError: there is none, it is of another kind, or its config names a token that it lacks.
        """
        if kind == "bytes":
            return cls(kind)
        location = locate(path)
        usual = location / ("tokenizer.json" if kind == "huggingface" else "tokenizer.model")
        location = usual if usual.exists() else location
        try:
            model = location.read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise UsageError(
                f"tokenizer_path: there is no {usual.name} at {location}. Nothing is downloaded: name the "
                "file, or the folder that holds it."
            ) from None
        if _TIKTOKEN_LINES.match(model):
            raise UsageError(
                f"{location} is a tiktoken vocabulary, as Llama 3's tokenizer.model is. Use the same model's "
                "tokenizer.json from Hugging Face, with tokenizer_type=huggingface."
            )
        try:
            encoder = _load(kind, model)
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"{location} is not a file for tokenizer_type={kind}: {error}") from None
        # A config describes the file with the usual name, and no other in its folder.
        declared = _declared(location.parent, encoder) if location.name == usual.name else {}
        return cls(kind, model, _marks(encoder, declared))

    @property
    def identity(self) -> str:
        return f"{self.kind} {hashlib.sha256(self.model).hexdigest()[:12]}" if self.model else self.kind

    @property
    def marks(self) -> Marks:
        return self.chosen or self.usual_marks

    @property
    def usual_marks(self) -> Marks:
        """The marks by the tokenizer's file alone, whatever its config declares."""
        return _marks(_load(self.kind, self.model), {})

    def load(self) -> Encoder:
        return self._encoder

    @functools.cached_property
    def _encoder(self) -> Encoder:
        bos, eos = _some(self.marks["bos_id"]), _some(self.marks["eos_id"])
        return dataclasses.replace(_load(self.kind, self.model), bos=bos, eos=eos)


def _some(token: int | None) -> list[int]:
    return [] if token is None or token < 0 else [token]


def _marks(encoder: Encoder, declared: dict[str, list[int]]) -> Marks:
    """Where there is no BOS, EOS stands in for it, so that a document's first token is a target too."""
    bos, eos = declared.get("bos_token", encoder.bos), declared.get("eos_token", encoder.eos)
    return {"bos_id": next(iter(bos or eos), None), "eos_id": next(iter(eos), None)}


def _declared(folder: Location, encoder: Encoder) -> dict[str, list[int]]:
    """The ids of `bos_token` and `eos_token`, as far as the folder's configs speak of them."""
    tokens: dict[str, str] = {}
    added: dict[str, int] = {}  # Tokens that were added to a sentencepiece model stand only in its config.
    for file in (folder / name for name in _CONFIGS if (folder / name).exists()):
        try:
            config = json.loads(file.read_bytes())
            added |= {token["content"]: int(n) for n, token in config.get("added_tokens_decoder", {}).items()}
            for key in {"bos_token", "eos_token"} & config.keys():
                token = config[key]["content"] if isinstance(config[key], dict) else config[key]
                tokens[key] = str(token or tokens.get(key, ""))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{file} is not a tokenizer's config: {error!r}") from None
    ids = {key: _some(encoder.find(token)) or _some(added.get(token)) for key, token in tokens.items()}
    if unknown := [f"{key} {token}" for key, token in tokens.items() if token and not ids[key]]:
        raise UsageError(f"The config in {folder} declares the {unknown[0]}, which its tokenizer lacks.")
    return ids


@functools.lru_cache(maxsize=2)  # A large vocabulary takes seconds to load, and every evaluation needs it.
def _load(kind: str, model: bytes) -> Encoder:
    if kind == "huggingface":
        return _hugging_face(model.decode("utf-8-sig"))
    if kind == "sentencepiece":
        return _sentencepiece(model)
    if kind == PRETOKENIZED:
        return Encoder(lambda payload: np.frombuffer(payload, TOKEN_ID))
    return Encoder(lambda payload: np.frombuffer(payload, np.uint8), [BYTE_BOS], [BYTE_EOS])


def _hugging_face(model: str) -> Encoder:
    tokenizers = require("tokenizers", "hf", "tokenizer_type=huggingface")
    # The file may ask for truncation, which would drop the rest of a long document.
    content = {**_json_object(model), "truncation": None, "padding": None}
    try:
        loaded = tokenizers.Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # Before 1.0, the library raises nothing narrower.
        raise ValueError(error) from None
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # From 1.0, encoding needs this.
    special = {token["content"]: token["id"] for token in content.get("added_tokens") or []}
    bos, eos = (
        [special[name] for name in names if name in special][:1] for names in (_BOS_NAMES, _EOS_NAMES)
    )

    def encode(payload: bytes) -> np.ndarray:
        return np.array(loaded.encode(payload.decode(), add_special_tokens=False).ids, np.int32)

    return Encoder(encode, bos, eos, loaded.token_to_id)


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(content := json.loads(text), dict):
        raise ValueError("it holds no JSON object")
    return content


def _sentencepiece(model: bytes) -> Encoder:
    sentencepiece = require("sentencepiece", "sentencepiece", "tokenizer_type=sentencepiece")
    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(model)

    def encode(payload: bytes) -> np.ndarray:
        return np.array(processor.encode(payload.decode()), np.int32)

    def find(token: str) -> int | None:
        found = processor.piece_to_id(token)  # That of <unk>, for what is no piece.
        return found if processor.id_to_piece(found) == token else None

    return Encoder(encode, _some(processor.bos_id()), _some(processor.eos_id()), find)
