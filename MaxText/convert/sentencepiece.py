"""A sentencepiece BPE model as a tokenizer.json that gives the same ids.

Given only the model's file, transformers builds Llama's tokenizer around its pieces, whatever the model's own
algorithm and normalization are. So both are spelled out here.
"""

import base64
from typing import Any

from ..data.extras import require

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BPE = 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5


def read(model: bytes) -> Any:
    """The model's protocol buffer."""
    schema = require("sentencepiece.sentencepiece_model_pb2", "sentencepiece", "A sentencepiece tokenizer")
    return schema.ModelProto.FromString(model)


def fits_json(proto: Any) -> bool:
    """A unigram model does not: the two libraries round differently, which decides between equal cuts."""
    spec, has_unused = proto.trainer_spec, any(piece.type == _UNUSED for piece in proto.pieces)
    return spec.model_type == _BPE and not (spec.treat_whitespace_as_suffix or has_unused)


def special_pieces(proto: Any) -> dict[str, int]:
    return {x.piece: number for number, x in enumerate(proto.pieces) if x.type in (_UNKNOWN, _CONTROL)}


def unknown_piece(proto: Any) -> str:
    return next(piece.piece for piece in proto.pieces if piece.type == _UNKNOWN)


def parts(proto: Any) -> dict[str, Any]:
    """The entries of tokenizer.json, but for its special tokens."""
    whole = sorted((x.piece for x in proto.pieces if x.type == _USER_DEFINED), key=len, reverse=True)
    apart = "|".join(map(_literal, whole))
    split = {"type": "Split", "pattern": {"Regex": apart}, "behavior": "Isolated", "invert": False}
    decoders = [_replace("String", _SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(proto.normalizer_spec)},
        "pre_tokenizer": split if apart else None,
        "model": _bpe(proto) | {"ignore_merges": bool(whole)},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _normalizers(spec: Any) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    if table := spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    if spec.remove_extra_whitespaces:
        steps += [_replace("Regex", " {2,}", " "), _replace("Regex", rf"\A |[ {_SPACE}]+\z", "")]
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": " "})
    return [*steps, _replace("String", " ", _SPACE)] if spec.escape_whitespaces else steps


def _replace(kind: str, pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _bpe(proto: Any) -> dict[str, Any]:
    """sentencepiece joins the two neighbours whose union has the highest score, wherever their seam is."""
    scores = {x.piece: x.score for x in proto.pieces if x.type == _NORMAL}
    pairs = [(piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece))]
    merges = [(left, right) for left, right in pairs if left in scores and right in scores]
    return {
        "type": "BPE",
        "unk_token": unknown_piece(proto),
        "fuse_unk": True,
        "byte_fallback": proto.trainer_spec.byte_fallback,
        "vocab": {x.piece: number for number, x in enumerate(proto.pieces)},
        "merges": sorted(merges, key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1]))),
    }


def _literal(text: str) -> str:
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
