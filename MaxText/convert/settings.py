"""Our model flags, and the config.json of a Hugging Face Llama that says the same."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..checkpointing.format.checkpoint import parsing
from ..pyconfig import Config, configs_folder
from ..pyconfig.presets import preset_file
from ..pyconfig.resolve import resolve
from ..pyconfig.sources import Setting, Settings, gather
from ..runtime.errors import DamageError, UsageError, listing

# Each of our flags with Hugging Face's name for it.
_SHAPES = {
    "base_emb_dim": "hidden_size",
    "base_mlp_dim": "intermediate_size",
    "base_num_query_heads": "num_attention_heads",
    "base_num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "base_num_decoder_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "logits_via_embedding": "tie_word_embeddings",
}
_CONSTANTS = {"normalization_layer_epsilon": "rms_norm_eps", "rope_max_timescale": "rope_theta"}
_LLAMA3_ROPE = {
    "rope_scaling_factor": "factor",
    "rope_low_frequency_factor": "low_freq_factor",
    "rope_high_frequency_factor": "high_freq_factor",
    "rope_original_max_position": "original_max_position_embeddings",
}

SHAPELESS_FLAGS = ("normalize_embedding_logits", *_CONSTANTS, "rope_type", *_LLAMA3_ROPE)
"""What the model computes depends on these, but no shape does."""
MODEL_FLAGS = (*_SHAPES, *SHAPELESS_FLAGS)
TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_path")
CONTEXT_LENGTH = "max_position_embeddings"

# What our model can be. A key that is absent or null has the first of these values.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "architectures": (["LlamaForCausalLM"],),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
}
_THEIR_DEFAULTS = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10_000}


def given(arguments: Sequence[str], allowed: Sequence[str]) -> Settings:
    """What the user's `key=value` arguments set, a model preset included."""
    found = {key: setting for key, setting in _gather(arguments).items() if not setting.is_default}
    if idle := [key for key in found if key not in allowed]:
        raise UsageError(f"{', '.join(idle)} would have no effect here. These would: {', '.join(allowed)}.")
    return found


def stated(values: Mapping[str, Any], origin: str) -> Settings:
    return {key: Setting(key, str(value), origin) for key, value in values.items()}


def model_config(settings: Settings) -> Config:
    """The defaults with `settings` on top, checked as a run's config is, though there is no run."""
    return resolve(_gather(["enable_checkpointing=false", "dataset_type=synthetic"]) | settings)


def _gather(arguments: Sequence[str]) -> Settings:
    return gather([str(configs_folder() / "base.yml"), *arguments], {})


def flags_in_use(config: Config) -> dict[str, Any]:
    """The model's flags, without those that this model does not read."""
    idle = [] if config.rope_type == "llama3.1" else list(_LLAMA3_ROPE)
    idle += [] if config.logits_via_embedding else ["normalize_embedding_logits"]
    return {flag: getattr(config, flag) for flag in MODEL_FLAGS if flag not in idle}


def require_stated(config: Config, known: Settings, source: object) -> None:
    """A preset speaks for every flag, and rope_type=llama3.1 for Llama 3.1's constants."""
    missing = [flag for flag in flags_in_use(config) if flag not in (*known, *_LLAMA3_ROPE)]
    if missing and not preset_file(config.model_name):
        raise UsageError(
            f"{source} does not state {', '.join(missing)}, and no shape shows a wrong value. Add what it "
            "was trained with as key=value, or its model_name. MaxText's defaults are: "
            + " ".join(f"{flag}={getattr(config, flag)}" for flag in missing)
        )


def from_hugging_face(content: Mapping[str, Any], source: object) -> Settings:
    """Refuses, by name, every setting that our model cannot reproduce."""
    theirs = _THEIR_DEFAULTS | {key: value for key, value in content.items() if value is not None}
    # transformers 4 has rope_theta beside rope_scaling; 5 has all of it in rope_parameters.
    rope_key = "rope_scaling" if "rope_scaling" in theirs else "rope_parameters"
    rope = theirs.get(rope_key, {})
    rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if isinstance(rope, dict):
        theirs |= rope
    problems = list(_unsupported(theirs))
    if rope_type not in ("default", "llama3"):
        problems.append(f'{rope_key} of type {json.dumps(rope_type)} (supported: "default", "llama3")')
    if problems:
        raise UsageError(f"{source} has settings that this model cannot reproduce:{listing(problems)}")

    heads, width = theirs.get("num_attention_heads"), theirs.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        theirs = {"num_key_value_heads": heads, "head_dim": width // heads} | theirs
    names = _SHAPES | _CONSTANTS | (_LLAMA3_ROPE if rope_type == "llama3" else {})
    if missing := [name for name in names.values() if name not in theirs]:
        raise UsageError(f"The config.json of {source} lacks {', '.join(missing)}.")
    implied = {
        "rope_type": "llama3.1" if rope_type == "llama3" else "default",
        "normalize_embedding_logits": False,
    }
    return stated(implied, "config.json") | {
        flag: Setting(flag, str(theirs[name]), f"{name} in config.json") for flag, name in names.items()
    }


def _unsupported(theirs: Mapping[str, Any]) -> Iterator[str]:
    if theirs.get("model_type") != "llama":
        yield f'model_type={json.dumps(theirs.get("model_type"))} (supported: "llama")'
    for key, values in _SUPPORTED.items():
        if theirs.get(key, values[0]) not in values:
            yield f"{key}={json.dumps(theirs[key])} (supported: {', '.join(map(json.dumps, values))})"


def to_hugging_face(config: Config, length: int, inherited: Mapping[str, Any]) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too.

    `length` is the trained context length, or 0. `inherited` has the entries that came with the tokenizer.
    """

    def renamed(names: Mapping[str, str]) -> dict[str, Any]:
        return {name: getattr(config, flag) for flag, name in names.items()}

    scaled = config.rope_type == "llama3.1"
    stretched = round(config.rope_original_max_position * config.rope_scaling_factor)
    length = max(length, inherited.get(CONTEXT_LENGTH) or stretched * scaled)
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        **renamed(_SHAPES | _CONSTANTS),
        "rope_scaling": {"rope_type": "llama3", **renamed(_LLAMA3_ROPE)} if scaled else None,
        "torch_dtype": config.weight_dtype,
        **inherited,
        **({CONTEXT_LENGTH: length} if length else {}),
    }


def parse_json(data: bytes, file: object) -> dict[str, Any]:
    with parsing(str(file)):
        content = json.loads(data)
    if not isinstance(content, dict):
        raise DamageError(f"{file} must hold a JSON object.")
    return content


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
