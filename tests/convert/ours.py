"""Loading and running our model as the trainer does."""

import functools

import jax
import numpy as np

from MaxText import checkpointing, convert, model, pyconfig
from tests.ckpt.tool import FIXTURES
from tests.convert.llama import TOKENS

FIXTURE_FLAGS = """
    run_name=run dataset_type=synthetic dtype=float32 remat_policy=none base_emb_dim=32 base_mlp_dim=64
    base_num_query_heads=4 base_num_kv_heads=4 head_dim=8 base_num_decoder_layers=2 vocab_size=256
"""


def fixture_config(*flags):
    merged = dict(flag.split("=") for flag in (*FIXTURE_FLAGS.split(), *flags))
    return pyconfig.initialize(["base.yml", *map("=".join, merged.items())], {})


def reference(name):
    """Tokens, and the logits that MaxText computed for them."""
    with np.load(FIXTURES / name / "reference.npz") as file:
        return file["tokens"], file["logits"]


def load_params(config, path, mesh=None):
    template = {"params": model.abstract_params(config, mesh)}
    return checkpointing.load(path, template, adapt=functools.partial(convert.adapt_params, config))["params"]


def load_state(config, path, mesh):
    template = model.abstract_state(config, mesh)
    return checkpointing.load(path, template, adapt=functools.partial(convert.adapt_state, config))


def logits(config, params, tokens=TOKENS):
    return np.asarray(jax.jit(functools.partial(model.logits, config))(params, tokens))


def save(folder, state, config=None, **options):
    options = checkpointing.Options(**options)
    with checkpointing.CheckpointManager(folder, options, config=config and config.to_dict()) as manager:
        manager.save(0, state, force=True)
    return folder
