"""Hugging Face's Llama in NumPy, from its config.json and safetensors. It shares no code with the product."""

import json

import jax.numpy as jnp  # also teaches NumPy bfloat16
import numpy as np
import safetensors.numpy

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 24))
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 272,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "rope_scaling": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def random_weights(config, dtype=jnp.float32):
    width, mlp, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads = config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    queries, keys = heads * head, config.get("num_key_value_heads", heads) * head
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": (vocabulary, width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(1)
    return {
        f"{name}.weight": (0.2 * random.standard_normal(shape, np.float32) + (len(shape) == 1)).astype(dtype)
        for name, shape in shapes.items()
    }


def write(folder, config=CONFIG, weights=None, files=1):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    weights = random_weights(config) if weights is None else weights
    homes = {name: f"model-{number % files}.safetensors" for number, name in enumerate(weights)}
    if files == 1:
        homes = dict.fromkeys(weights, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for home in set(homes.values()):
        safetensors.numpy.save_file(
            {name: weights[name] for name in homes if homes[name] == home}, folder / home
        )
    return folder


def read(folder):
    index = folder / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"] if index.exists() else {}
    files = {home: safetensors.numpy.load_file(folder / home) for home in set(homes.values())}
    weights = {name: files[home][name] for name, home in homes.items()}
    config = json.loads((folder / "config.json").read_text())
    return config, weights or safetensors.numpy.load_file(folder / "model.safetensors")


def logits(config, weights, tokens=TOKENS, interleaved=False):
    """In float64. `interleaved` pairs neighbouring features in RoPE, as MaxText's llama3.1 does."""
    w = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in weights.items()}
    heads, (rows, length) = config["num_attention_heads"], tokens.shape
    head = config.get("head_dim", config["hidden_size"] // heads)
    turn = np.exp(1j * np.outer(np.arange(length), _frequencies(config, head)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def to_heads(x, name):
        x = (x @ w[name].T).reshape(rows, length, -1, head).transpose(0, 2, 1, 3)
        return x.repeat(heads // x.shape[1], axis=1)

    def rotated(x):
        real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
        return (real + 1j * imaginary) * turn

    x = w["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (to_heads(normed, f"{layer}.self_attn.{letter}_proj") for letter in "qkv")
        scores = (rotated(q) @ rotated(k).conj().swapaxes(-1, -2)).real / np.sqrt(head)
        attention = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        attended = (attention / attention.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3)
        x = x + attended.reshape(rows, length, -1) @ w[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (normed @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return (
        norm(x, "model.norm") @ w["model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"].T
    )


def _frequencies(config, head):
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    frequencies = 1 / rope["rope_theta"] ** (np.arange(0, head, 2) / head)
    if rope.get("rope_type") != "llama3":
        return frequencies
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] / (2 * np.pi / frequencies)
    smooth = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - smooth) * frequencies / rope["factor"] + smooth * frequencies
