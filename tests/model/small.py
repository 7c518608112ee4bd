"""A model and a batch that are small enough to compile many times."""

import dataclasses
import math

import jax
import numpy as np

from MaxText import model, pyconfig
from MaxText.runtime.job.mesh import AXES

_FLAGS = """
    run_name=small dataset_type=synthetic dtype=float32 remat_policy=none vocab_size=64 base_emb_dim=16
    base_mlp_dim=32 base_num_query_heads=4 base_num_kv_heads=2 head_dim=8 base_num_decoder_layers=2
    learning_rate=0.01 steps=20 warmup_steps_fraction=0
"""


def config(**changes):
    return dataclasses.replace(pyconfig.initialize(["base.yml", *_FLAGS.split()], {}), **changes)


def mesh(*shape):
    return jax.sharding.Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), AXES)


def params(config):
    """NumPy parameters, with norm scales that are not all one."""
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: random.normal(0, 0.3, leaf.shape).astype(leaf.dtype), model.abstract_params(config)
    )


def batch():
    """Eight rows of two documents and uneven padding. Rows 1 and 5 are all padding."""
    tokens = np.random.default_rng(0).integers(1, 64, (8, 13))
    columns, lengths = np.arange(12), np.array([12, 0, 7, 3, 12, 0, 9, 11])
    segments = np.where(columns < lengths[:, None], 1 + (columns >= 5), 0)
    arrays = {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "inputs_position": columns - 5 * (segments == 2),
        "inputs_segmentation": segments,
        "targets_segmentation": segments,
    }
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def by_path(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
