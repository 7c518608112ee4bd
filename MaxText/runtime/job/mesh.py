"""Which devices form a slice, and the data x fsdp x tensor mesh over all slices."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from ..errors import UsageError

AXES = ("data", "fsdp", "tensor")

Device = Any  # jax.Device, whose attributes depend on the platform
T = TypeVar("T")


def process_slices(num_slices: int | None) -> list[list[int]]:
    """The process indices of each slice. A single process is one slice, however its devices are split."""
    if jax.process_count() == 1:
        return [[0]]
    slices = device_slices(jax.devices(), num_slices)
    return [sorted({device.process_index for device in devices}) for devices in slices]


def device_slices(devices: Sequence[Device], num_slices: int | None) -> list[list[Device]]:
    """The devices of each slice: as they report, unless `num_slices` asks for another count.

    TPUs report their true slice, GPUs often one slice a node, and CPUs a single slice. Another count makes
    equal runs of processes or, in a single process, of devices.
    """
    ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
    indices = sorted({_reported_slice(device) for device in ordered})
    if num_slices is None or num_slices == len(indices):
        return [[device for device in ordered if _reported_slice(device) == index] for index in indices]
    processes = sorted({device.process_index for device in ordered})
    if len(processes) == 1:
        return _equal_runs(ordered, num_slices, "device(s)")
    runs = _equal_runs(processes, num_slices, "processes")
    return [[device for device in ordered if device.process_index in run] for run in map(set, runs)]


def create_mesh(
    ici: Sequence[int | None],
    dcn: Sequence[int],
    num_slices: int | None,
    devices: Sequence[Device] | None = None,
    width: int = 0,
) -> Mesh:
    """A mesh over `devices` (default: all), with the sizes `ici` inside a slice and `dcn` across slices.

    Each axis is the product of its two sizes. See `axis_sizes` for those that are left open.
    """
    devices = devices or jax.devices()
    slices = device_slices(devices, num_slices)
    sizes = list(map(len, slices))
    if len(set(sizes)) > 1:
        raise UsageError(f"A mesh needs slices of one size, but these have {sizes} devices.")
    ici_shape, dcn_shape = axis_sizes(ici, dcn, sizes[0], len(slices), width)

    if slices == device_slices(devices, None):
        blocks = [
            mesh_utils.create_device_mesh(ici_shape, members, allow_split_physical_axes=True)
            for members in slices
        ]
    else:  # Only a physical slice has a topology for mesh_utils to follow.
        blocks = [np.array(members).reshape(ici_shape) for members in slices]
    grid = np.array(blocks).reshape(*dcn_shape, *ici_shape)
    # Slices are the outer factor of each axis, so that neighbours on an axis share the fast interconnect.
    grid = grid.transpose(0, 3, 1, 4, 2, 5).reshape(np.multiply(dcn_shape, ici_shape))
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def axis_sizes(
    ici: Sequence[int | None], dcn: Sequence[int], slice_size: int, slices: int, width: int = 0
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`ici` and `dcn` with their open sizes filled in. One in each may be -1, and takes what is left.

    The data axis of `ici` may be None. That is 1, unless fsdp is -1 and would not divide `width`. Then fsdp
    takes as much as does, and data the rest.
    """
    sizes = [1 if size is None else size for size in ici]
    data, fsdp, tensor = _complete("ici", sizes, slice_size, f"a slice has {slice_size} device(s)")
    across = _complete("dcn", dcn, slices, f"there are {slices} slice(s); see num_slices")
    if ici[0] is None and ici[1] == -1 and width % across[1] == 0:
        dividing = math.gcd(fsdp, width // across[1])
        data, fsdp = fsdp // dividing, dividing
    return (data, fsdp, tensor), across


def name_axes(mesh: Mesh) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def _reported_slice(device: Device) -> int:
    return getattr(device, "slice_index", None) or 0


def _equal_runs(items: list[T], num_slices: int, noun: str) -> list[list[T]]:
    if num_slices < 1 or len(items) % num_slices:
        raise UsageError(f"num_slices={num_slices} does not divide the job's {len(items)} {noun}.")
    length = len(items) // num_slices
    return [items[start : start + length] for start in range(0, len(items), length)]


def _complete(family: str, sizes: Sequence[int], total: int, fact: str) -> tuple[int, ...]:
    """Replaces the -1 so that the sizes multiply to `total`."""
    flags = ", ".join(f"{family}_{axis}_parallelism={size}" for axis, size in zip(AXES, sizes, strict=True))
    fixed = [size for size in sizes if size != -1]
    if len(fixed) < len(sizes) - 1 or min(fixed) < 1:
        raise UsageError(f"Mesh sizes must be positive, but for a single -1:\n  {flags}")
    shape = tuple(total // math.prod(fixed) if size == -1 else size for size in sizes)
    if math.prod(shape) != total:
        raise UsageError(f"These sizes must multiply to {total}, because {fact}:\n  {flags}")
    return shape
