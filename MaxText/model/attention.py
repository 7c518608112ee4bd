"""Causal attention within the segments of packed rows, by the kernel that the `attention` flag chooses.

Plain attention holds length x length scores for every head. Splash attention (TPUs) and cuDNN (GPUs) work
through them in blocks and never hold them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from ..pyconfig import Config
from ..runtime.errors import UsageError
from ..runtime.job.mesh import Device
from .sharding import array_sharding

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]

_LENGTH_MULTIPLE = 128  # a TPU's lanes; cuDNN only needs an even length
_SPLASH_BLOCK = 512


def attend(
    config: Config,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    mesh: Mesh | None = None,
) -> jax.Array:
    """What each query takes from itself and from the earlier positions of its segment.

    The heads are [rows, length, heads, head_dim], and `segments` is [rows, length]. The scores are not
    scaled, since 1/sqrt(head_dim) is part of the query weights.
    """
    device = _device_of(mesh)
    name, length = kernel_name(config, device), query.shape[1]
    if name == "dot_product":
        return _dot_product(query, key, value, segments, implementation="xla")
    kernel: Kernel = (
        functools.partial(_dot_product, implementation="cudnn")
        if name == "cudnn"
        else functools.partial(_splash, interpret=device.platform == "cpu")
    )
    if mesh is not None:  # The compiler cannot split a kernel, so each device is handed its rows and heads.
        heads = array_sharding(mesh, ["batch", "length", "heads", "head_dim"], key.shape).spec
        specs = (heads, heads, heads, PartitionSpec(heads[0]))
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    # No position sees a later one, so what is added at the end changes nothing.
    return kernel(*map(_lengthened, (query, key, value, segments)))[:, :length]


def kernel_name(config: Config, device: Device) -> str:
    """What the `attention` flag means on this device: dot_product, splash or cudnn."""
    wanted, platform = config.attention, device.platform
    if wanted == "dot_product":
        return wanted
    if wanted == "autoselected":
        if config.max_target_length < _LENGTH_MULTIPLE:
            return "dot_product"
        if platform == "gpu" and not _why_not_cudnn(config, device):
            return "cudnn"
        return "splash" if platform == "tpu" else "dot_product"
    if wanted == "flash" and platform != "gpu":
        return "splash"
    if reason := _why_not_cudnn(config, device):
        raise UsageError(f"attention={wanted} uses cuDNN, which {reason}. Set attention=autoselected.")
    return "cudnn"


def _device_of(mesh: Mesh | AbstractMesh | None) -> Device:
    if isinstance(mesh, AbstractMesh):
        return mesh.abstract_device
    return jax.devices()[0] if mesh is None else mesh.devices.flat[0]


def _why_not_cudnn(config: Config, device: Device) -> str | None:
    if device.platform != "gpu":
        return f"needs a GPU, and this job runs on {device.platform}"
    if not device.compute_capability[0].isdigit() or float(device.compute_capability) < 8:
        return f"needs an NVIDIA A100 or newer, not {device.device_kind}"
    if config.dtype != "bfloat16":
        return f"needs dtype=bfloat16, not {config.dtype}"
    if config.head_dim % 8 or config.head_dim > 128:
        return f"needs a head_dim that is a multiple of 8 and at most 128, not {config.head_dim}"
    return None


def _lengthened(array: jax.Array) -> jax.Array:
    extra = -array.shape[1] % _LENGTH_MULTIPLE
    return jnp.pad(array, [(0, extra if axis == 1 else 0) for axis in range(array.ndim)])


def _dot_product(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, *, implementation: Any
) -> jax.Array:
    """The mask is one for all heads. Unlike cuDNN's packed layout, it allows any number of segments."""
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=True, scale=1.0, implementation=implementation
    )


def _splash(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, *, interpret: bool
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # half a second to import

    _, length, heads, _ = query.shape
    block = math.gcd(length, _SPLASH_BLOCK)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        interpret=interpret,
    )
    by_head = (array.swapaxes(1, 2) for array in (query, key, value))
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(segments, segments)).swapaxes(1, 2)  # type: ignore[union-attr]
