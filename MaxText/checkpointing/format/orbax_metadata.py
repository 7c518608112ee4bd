"""The small files that make a step an ordinary Orbax checkpoint."""

import base64
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ...runtime.gc_pause import collector_paused
from ..arrays.tree import Kind, Leaf
from .manifest import FORMAT_VERSION, Manifest

ITEMS = "items"
MARKER = "commit_success.txt"
STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
SHARDINGS = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas/process_0"
DATA_POSITION = "iter/metadata"
OUR_TAG = "maxtext_checkpointing_format"
MARKER_TEXT = b"Committed by maxtext-checkpointing.\n"

SEQUENCE_KEY, DICT_KEY = 1, 2


@collector_paused()
def files(manifest: Manifest, shardings: Sequence[Any], data_position: bytes | None) -> dict[str, bytes]:
    """The files by their path in the step, given the sharding of each leaf that has one."""
    leaves = manifest.leaves
    handlers: dict[str, Any] = {ITEMS: ocp.PyTreeCheckpointHandler}
    if data_position is not None:
        handlers["iter"] = ocp.JsonCheckpointHandler
    content = {
        STEP_METADATA: {
            "item_handlers": {
                name: f"{kind.__module__}.{kind.__qualname__}" for name, kind in handlers.items()
            },
            "metrics": manifest.metrics or {},
            "performance_metrics": {},
            "init_timestamp_nsecs": int(manifest.time * 1e9),
            "commit_timestamp_nsecs": int(manifest.time * 1e9),
            "custom_metadata": {OUR_TAG: FORMAT_VERSION},
        },
        f"{ITEMS}/{TREE_METADATA}": {
            "tree_metadata": {str(tuple(map(str, leaf.keys))): _tree_entry(leaf) for leaf in leaves},
            "use_ocdbt": manifest.use_ocdbt,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": None,
        },
        f"{ITEMS}/{SHARDINGS}": {
            encode_name(leaf.name): text
            for leaf, sharding in zip(leaves, shardings, strict=True)
            if (text := _sharding_entry(sharding))
        },
        f"{ITEMS}/{ARRAY_METADATA}": {
            "array_metadatas": [_array_entry(leaf) for leaf in leaves if leaf.kind is Kind.ARRAY]
        },
    }
    if strings := {leaf.name: leaf.text for leaf in leaves if leaf.kind is Kind.STRING}:
        content[f"{ITEMS}/{STRINGS}"] = strings
    encoded = {path: json.dumps(value).encode() for path, value in content.items()}
    if data_position is not None:
        encoded[DATA_POSITION] = data_position
    return encoded | {f"{item}/{MARKER}": MARKER_TEXT for item in handlers}


def encode_name(name: str) -> str:
    return base64.urlsafe_b64encode(name.encode()).decode()


def _tree_entry(leaf: Leaf) -> dict[str, Any]:
    empty = leaf.kind is Kind.EMPTY
    value: dict[str, Any] = {"value_type": leaf.text if empty else leaf.kind, "skip_deserialize": empty}
    if leaf.kind is Kind.ARRAY:
        value["write_shape"] = leaf.chunk_shape
    keys = [
        {"key": str(key), "key_type": SEQUENCE_KEY if isinstance(key, int) else DICT_KEY} for key in leaf.keys
    ]
    return {"key_metadata": keys, "value_metadata": value}


def _array_entry(leaf: Leaf) -> dict[str, Any]:
    shapes = {"write_shape": leaf.chunk_shape, "chunk_shape": leaf.chunk_shape}
    extra = {"random_key_impl": leaf.key_impl} if leaf.key_impl else None
    return {"array_metadata": {"param_name": leaf.name, **shapes, "ext_metadata": extra}}


@functools.lru_cache(maxsize=1024)
def _sharding_entry(sharding: Any) -> str | None:
    """Leaves out the list of devices, which would repeat thousands of ids for every leaf."""
    if isinstance(sharding, jax.sharding.SingleDeviceSharding):
        return ocp.metadata.SingleDeviceShardingMetadata.from_jax_sharding(sharding).to_serialized_string()
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return None
    if sharding.num_devices < jax.device_count():
        return ocp.metadata.NamedShardingMetadata.from_jax_sharding(sharding).to_serialized_string()
    mesh = sharding.mesh
    return ocp.metadata.NamedShardingMetadata(
        np.array(mesh.axis_sizes), list(mesh.axis_names), tuple(sharding.spec), tuple(mesh.axis_types)
    ).to_serialized_string()
