"""The files that go with a model's weights: its tokenizer's, and the ids of its special tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..data.tokenizer import BYTE_BOS, BYTE_EOS, Marks, Tokenizer
from ..runtime.redaction import HIDDEN, redact
from ..runtime.storage import Location, locate
from . import sentencepiece
from .settings import CONTEXT_LENGTH, as_json, parse_json

MODEL_CONFIG = "config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"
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
    "chat_template.json",
    _GENERATION_CONFIG,
)
NAMED_TEMPLATES = "additional_chat_templates"
_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", CONTEXT_LENGTH)


class Files(NamedTuple):
    """A tokenizer's folder."""

    kind: str
    content: dict[str, bytes]

    @property
    def identity(self) -> str:
        return Tokenizer(self.kind, self.content[MAIN_FILES[self.kind]]).identity


@dataclasses.dataclass(frozen=True)
class Companions:
    files: dict[str, bytes]
    config: dict[str, Any]
    """Entries for config.json."""


def read_files(folder: Location) -> dict[str, bytes]:
    """The config.json of the model that they came with goes along, for its special tokens."""
    names = [name for name in folder.children() if name in (*FILES, MODEL_CONFIG)]
    names += [f"{NAMED_TEMPLATES}/{x}" for x in (folder / NAMED_TEMPLATES).children() if x.endswith(".jinja")]
    files = {name: (folder / name).read_bytes() for name in names}
    for name in (MODEL_CONFIG, _TOKENIZER_CONFIG, _GENERATION_CONFIG):
        # transformers has saved the arguments of from_pretrained here, the hub's token among them.
        config = _json(files, name)
        texts = {key: config[key] for key in ("chat_template", "added_tokens_decoder") if key in config}
        if (clean := redact(config) | texts) != config:
            files[name] = as_json({key: value for key, value in clean.items() if value != HIDDEN})
    return files


def lengthened(files: dict[str, bytes], length: int) -> dict[str, bytes]:
    """With no limit on the context below `length`."""
    for name, key in ((MODEL_CONFIG, CONTEXT_LENGTH), (_TOKENIZER_CONFIG, "model_max_length")):
        config = _json(files, name)
        if isinstance(limit := config.get(key), int | float) and limit < length:
            files = files | {name: as_json(config | {key: length})}
    return files


def kind_at(path: str, preferred: str) -> str:
    """The tokenizer_type of a file or folder, by its names. A folder may hold both kinds."""
    names = locate(path).children()
    if MAIN_FILES.get(preferred) in names:
        return preferred
    return "huggingface" if path.endswith(".json") or MAIN_FILES["huggingface"] in names else "sentencepiece"


def gather(kind: str, path: str) -> Files:
    """The tokenizer that a run with this `tokenizer_type` and `tokenizer_path` used, under its usual name."""
    location, main = locate(path), MAIN_FILES[kind]
    model = Tokenizer.read(kind, path).model
    return Files(kind, read_files(location.parent if location.name == main else location) | {main: model})


def for_export(
    kind: str, path: str, trained_with: Mapping[str, Any], adds_bos: bool, length: int
) -> Companions:
    """That tokenizer, for transformers. `trained_with` is what `bundle.trained_with` gives."""
    tokenizer, files = Tokenizer.read(kind, path), lengthened(gather(kind, path).content, length)
    marks = tokenizer.marks
    if trained_with:
        trained = {key: trained_with.get(key, usual) for key, usual in tokenizer.usual_marks.items()}
        marks = marks | {key: mark for key, mark in trained.items() if mark is not None}
    if kind == "sentencepiece":
        files = _from_sentencepiece(files, marks, adds_bos)
    files.setdefault(_TOKENIZER_CONFIG, as_json({"tokenizer_class": _CLASS}))
    inherited = {key: value for key, value in _json(files, MODEL_CONFIG).items() if key in _INHERITED}
    files.pop(MODEL_CONFIG, None)
    if (generation := _json(files, _GENERATION_CONFIG)) != (
        ending := _ending_at(marks["eos_id"], generation)
    ):
        files[_GENERATION_CONFIG] = as_json(ending)
    config = {"bos_token_id": marks["bos_id"], "eos_token_id": marks["eos_id"]} | inherited
    return Companions(files, _ending_at(marks["eos_id"], config))


def _json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return parse_json(files[name], f"The tokenizer's {name}") if name in files else {}


def _ending_at(eos: int | None, config: dict[str, Any]) -> dict[str, Any]:
    """Generation must also stop at the token with which the training documents ended."""
    listed = config.get("eos_token_id")
    ends = listed if isinstance(listed, list) else [] if listed is None else [listed]
    return config if not config or eos is None or eos in ends else config | {"eos_token_id": [*ends, eos]}


def _from_sentencepiece(files: dict[str, bytes], marks: Marks, adds_bos: bool) -> dict[str, bytes]:
    """A tokenizer.json that came with the model is dropped, since training did not use it."""
    proto, declared = sentencepiece.read(files[MAIN_FILES["sentencepiece"]]), _json(files, _TOKENIZER_CONFIG)
    added = {int(at): token["content"] for at, token in declared.get("added_tokens_decoder", {}).items()}
    names = dict(enumerate(piece.piece for piece in proto.pieces)) | added
    bos, eos = names.get(marks["bos_id"]), names.get(marks["eos_id"])
    opening = {bos: marks["bos_id"]} if bos and adds_bos else {}
    overriding = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token")
    settings = {key: value for key, value in declared.items() if key not in overriding} | {
        "bos_token": bos,
        "eos_token": eos,
        "unk_token": sentencepiece.unknown_piece(proto),
        # In training the text "<s>" was only text. A chat template, though, writes special tokens that way.
        "split_special_tokens": not any("chat_template" in name for name in (*declared, *files)),
    }
    files = {name: content for name, content in files.items() if name != MAIN_FILES["huggingface"]}
    if sentencepiece.fits_json(proto):
        special = sentencepiece.special_pieces(proto) | {added[at]: at for at in sorted(added)}
        tokenizer = _with_special_tokens(sentencepiece.parts(proto), special, opening)
        files[MAIN_FILES["huggingface"]] = as_json(tokenizer)
        settings["tokenizer_class"] = _CLASS
    else:  # this class, of transformers 5, runs the sentencepiece library itself
        pattern = "bos" if opening else "none"
        settings |= {"tokenizer_class": "SentencePieceBackend", "special_tokens_pattern": pattern}
    return files | {_TOKENIZER_CONFIG: as_json(settings)}


def for_bytes(adds_bos: bool) -> Companions:
    """A BPE model that knows no text at all, and so always falls back to bytes."""
    special = {"<s>": BYTE_BOS, "</s>": BYTE_EOS}
    parts = {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | special,
            "merges": [],
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    tokenizer = _with_special_tokens(parts, special, {"<s>": BYTE_BOS} if adds_bos else {})
    settings = {
        "tokenizer_class": _CLASS,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "split_special_tokens": True,  # in training, the text "<s>" was three bytes
    }
    return Companions(
        {MAIN_FILES["huggingface"]: as_json(tokenizer), _TOKENIZER_CONFIG: as_json(settings)},
        {"bos_token_id": BYTE_BOS, "eos_token_id": BYTE_EOS},
    )


def _with_special_tokens(
    parts: dict[str, Any], special: dict[str, int], bos: dict[str, int]
) -> dict[str, Any]:
    """A whole tokenizer.json. `bos` has the token that begins each text, if there is one."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    opening = [{"SpecialToken": {"id": name, "type_id": 0}} for name in bos]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": text, "special": True, **plain} for text, at in special.items()
        ],
        **parts,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*opening, first],
            "pair": [*opening, first, *opening, second],
            "special_tokens": {name: {"id": name, "ids": [at], "tokens": [name]} for name, at in bos.items()},
        },
    }
