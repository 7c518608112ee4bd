"""The files that go with a model's weights: its tokenizer's, and the ids of its special tokens."""

import dataclasses
from typing import Any

from ..data.tokenizer import BYTE_BOS, BYTE_EOS, Tokenizer
from ..runtime.errors import UsageError
from ..runtime.storage import Location, locate
from .folders import as_json, read_json

MODEL_CONFIG = "config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
MAIN_FILES = {"huggingface": "tokenizer.json", "sentencepiece": "tokenizer.model"}
"""By tokenizer_type, the preferred one first."""
FILES = (
    *MAIN_FILES.values(),
    _TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)
_CLASSES = {"huggingface": "PreTrainedTokenizerFast", "sentencepiece": "LlamaTokenizer"}
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings")


@dataclasses.dataclass(frozen=True)
class Companions:
    files: dict[str, bytes]
    config: dict[str, Any]
    """Entries for config.json."""


def read_files(folder: Location) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in folder.children() if name in FILES}


def kind_at(path: str) -> str:
    """The tokenizer_type of a file or folder, by its names."""
    is_json = path.endswith(".json") or MAIN_FILES["huggingface"] in locate(path).children()
    return "huggingface" if is_json else "sentencepiece"


def for_export(kind: str, path: str) -> Companions:
    """The tokenizer that a run with this `tokenizer_type` and `tokenizer_path` used, for transformers."""
    try:
        tokenizer = Tokenizer.read(kind, path)
    except UsageError as error:
        raise UsageError(f"{error}\nPass tokenizer_path=FOLDER, or tokenizer_path= to export none.") from None
    location, main = locate(path), MAIN_FILES[kind]
    folder = location.parent if location.name == main else location
    files, encoder = read_files(folder), tokenizer.load()
    files[main] = tokenizer.model
    files.setdefault(_TOKENIZER_CONFIG, as_json({"tokenizer_class": _CLASSES[kind]}))
    config = {"bos_token_id": next(iter(encoder.bos), None), "eos_token_id": next(iter(encoder.eos), None)}
    if MODEL_CONFIG in folder.children():  # of the model that the tokenizer came with
        config |= {key: value for key, value in read_json(folder / MODEL_CONFIG).items() if key in _INHERITED}
    return Companions(files, config)


def for_bytes() -> Companions:
    """A BPE model that knows no text at all, and so always falls back to bytes."""
    special = {"<s>": BYTE_BOS, "</s>": BYTE_EOS}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": text, "special": True, **plain} for text, at in special.items()
        ],
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | special,
            "merges": [],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BYTE_BOS], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    settings = {
        "tokenizer_class": _CLASSES["huggingface"],
        "bos_token": "<s>",
        "eos_token": "</s>",
        "split_special_tokens": True,  # in training, the text "<s>" was three bytes
    }
    return Companions(
        {MAIN_FILES["huggingface"]: as_json(tokenizer), _TOKENIZER_CONFIG: as_json(settings)},
        {"bos_token_id": BYTE_BOS, "eos_token_id": BYTE_EOS},
    )
