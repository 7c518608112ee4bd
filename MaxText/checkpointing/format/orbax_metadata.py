"""The small files that make a step an ordinary Orbax checkpoint.

Tests against stock Orbax hold them in place.
"""

import base64
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.private import SingleDeviceSharding
from ..arrays.tree import Kind, Leaf
from .manifest import ItemKind, Manifest

MARKER = "commit_success.txt"
STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
SHARDINGS = "_sharding"
STRINGS = "_strings.json"
ARRAY_METADATA = "array_metadatas/process_0"
JSON_FILE = "metadata"
ONLY_LEAF = "checkpoint"
"""The key under which an item that is one array is stored."""
TEMPORARY = ".orbax-checkpoint-tmp"
"""In the name of a folder that is still being written."""
OUR_TAG = "maxtext_checkpointing_format"
MARKER_TEXT = b"Committed by maxtext-checkpointing.\n"

SEQUENCE_KEY, DICT_KEY = 1, 2

_HANDLERS = "orbax.checkpoint._src.handlers"
_USUAL_HANDLERS = {
    ItemKind.TREE: f"{_HANDLERS}.pytree_checkpoint_handler.PyTreeCheckpointHandler",
    ItemKind.ARRAY: f"{_HANDLERS}.array_checkpoint_handler.ArrayCheckpointHandler",
    ItemKind.JSON: f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler",
    ItemKind.ITERATOR: f"{_HANDLERS}.json_checkpoint_handler.JsonCheckpointHandler",
}
_MOST_LISTED_DEVICES = 64


def step_files(manifest: Manifest) -> dict[str, bytes]:
    """The step's own metadata, and a marker for each item, by their paths in the step."""
    handlers = {name: item.handler or _USUAL_HANDLERS.get(item.kind) for name, item in manifest.items.items()}
    as_orbax = manifest.layout == "orbax"
    content = {
        "item_handlers": {name: handler for name, handler in handlers.items() if handler},
        "metrics": {} if as_orbax else manifest.metrics or {},  # which has an item for them
        "performance_metrics": {},
        "init_timestamp_nsecs": int(manifest.time * 1e9),
        "commit_timestamp_nsecs": int(manifest.time * 1e9),
        "custom_metadata": manifest.metadata or {} if as_orbax else {OUR_TAG: manifest.format_version},
    }
    if manifest.is_bare:
        ((item, handler),) = handlers.items()
        return {f"{item}/{STEP_METADATA}": json.dumps(content | {"item_handlers": handler}).encode()}
    return {STEP_METADATA: json.dumps(content).encode()} | {
        f"{item}/{MARKER}": MARKER_TEXT for item in handlers
    }


@gc_paused()
def tree_files(
    leaves: Sequence[Leaf], shardings: Sequence[Any], use_ocdbt: bool, custom_metadata: Any
) -> dict[str, bytes]:
    """A tree's metadata by path in its folder, given the sharding of each leaf that has one."""
    content = {
        TREE_METADATA: {
            "tree_metadata": {str(tuple(map(str, leaf.keys))): _tree_entry(leaf) for leaf in leaves},
            "use_ocdbt": use_ocdbt,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": custom_metadata,
        },
        SHARDINGS: {
            encode_name(leaf.name): text
            for leaf, sharding in zip(leaves, shardings, strict=True)
            if (text := _sharding_entry(sharding))
        },
        ARRAY_METADATA: {
            "array_metadatas": [_array_entry(leaf) for leaf in leaves if leaf.kind is Kind.ARRAY]
        },
    }
    if strings := {leaf.name: leaf.text for leaf in leaves if leaf.kind is Kind.STRING}:
        content[STRINGS] = strings
    return {path: json.dumps(value).encode() for path, value in content.items()}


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
    """A large mesh over all devices is stored without their list, which would be repeated for every leaf."""
    if isinstance(sharding, str):  # a stored entry, which a copy keeps
        return sharding
    if isinstance(sharding, SingleDeviceSharding):
        return json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": str(*sharding.device_set)})
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return None
    mesh: Any = sharding.mesh
    entry = {
        "sharding_type": "NamedSharding",
        "shape": mesh.axis_sizes,
        "axis_names": mesh.axis_names,
        "axis_types": [f"AxisType.{kind.name}" for kind in mesh.axis_types],
        "partition_spec": tuple(sharding.spec),
    }
    reordered = mesh.size <= _MOST_LISTED_DEVICES and list(mesh.devices.flat) != jax.devices()
    if reordered or mesh.size < jax.device_count():
        ids = np.vectorize(lambda device: {"id": device.id}, otypes=[object])(mesh.devices)
        entry["device_mesh"] = {"mesh": ids.tolist()}
    return json.dumps(entry)


@functools.lru_cache(maxsize=1024)
def sharding_from(text: str) -> jax.sharding.Sharding | None:
    """What an entry of `SHARDINGS` describes; None if this job does not have those devices."""
    entry: Mapping[str, Any] = json.loads(text)
    if entry["sharding_type"] == "SingleDeviceSharding":
        name = entry["device_str"].replace("TFRT_CPU_", "cpu:")
        device = next((device for device in jax.local_devices() if str(device) == name), None)
        return device and SingleDeviceSharding(device)
    by_id = {device.id: device for device in jax.devices()}
    listed = np.ravel(entry["device_mesh"]["mesh"]) if entry.get("device_mesh") else None
    devices = jax.devices() if listed is None else [by_id.get(device["id"]) for device in listed]
    if (
        entry["sharding_type"] != "NamedSharding"
        or None in devices
        or len(devices) != np.prod(entry["shape"])
    ):
        return None
    kinds = tuple(jax.sharding.AxisType[kind.rpartition(".")[2]] for kind in entry.get("axis_types") or ())
    mesh = jax.sharding.Mesh(np.reshape(devices, entry["shape"]), entry["axis_names"], kinds or None)  # type: ignore[arg-type]
    parts = (tuple(part) if isinstance(part, list) else part for part in entry["partition_spec"])
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*parts))
