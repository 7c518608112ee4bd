"""Which parameters are trained, by `trainable_parameters_mask`."""

import re

import jax
import optax

from ..pyconfig import Config
from ..runtime.errors import UsageError, listing
from .parameters import Params, abstract_params


def is_trained(config: Config) -> Params:
    """A boolean for each parameter.

    Raises:
        UsageError: no pattern matches any parameter.
    """
    patterns = config.trainable_parameters_mask or [""]
    paths = jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator="/"), abstract_params(config)
    )
    trained = jax.tree.map(lambda path: any(re.search(pattern, path) for pattern in patterns), paths)
    if not any(jax.tree.leaves(trained)):
        hint = " To name single layers, set scan_layers=false." * config.scan_layers
        raise UsageError(
            f"trainable_parameters_mask={list(patterns)} matches no parameter, so nothing would be trained."
            f"{hint} The paths are:{listing(jax.tree.leaves(paths), most=14)}"
        )
    return trained


def without_frozen(config: Config, params: Params) -> Params:
    """`params` with optax's empty node in the place of each frozen one."""
    return jax.tree.map(lambda trained, x: x if trained else optax.MaskedNode(), is_trained(config), params)


def with_frozen(config: Config, some: Params, params: Params) -> Params:
    """The trained parameters from `some`, and the frozen ones from `params`."""
    return jax.tree.map(lambda trained, x, y: x if trained else y, is_trained(config), some, params)
