"""Putting pieces together into the leaves that a template asks for."""

import math
import threading
from typing import Any

import jax
import numpy as np

from ...runtime import private
from ...runtime.errors import MismatchError, UsageError
from ..arrays.tiling import Box, Group, Index, cut, placement, whole
from ..arrays.tree import PYTHON_DTYPES, Kind, Leaf, Shape
from ..saving.snapshot import is_global
from .exchange import ALIGNMENT, aligned_empty


class Assembly:
    """Collects this process's cells of one array. The last piece moves it to its devices."""

    def __init__(self, stored: Leaf, template: Any, members: Group) -> None:
        self.stored, self._template = stored, template
        self.result: Any = None
        rank = len(stored.shape)
        self._spread = is_global(template, members) and _sharding_of(template) is not None
        self.tiling = placement(template.sharding, rank).tiling if self._spread else whole(members, rank)
        self.cell_shape = self.tiling.cell_shape(stored.shape)
        if any(size % count for size, count in zip(stored.shape, self.tiling.grid, strict=True)):
            raise UsageError(
                f"{stored.path}: {stored.type_name} cannot be split {list(self.tiling.grid)} ways."
            )
        self._cells: dict[Index, np.ndarray] = {}
        self._lock = threading.Lock()
        self._count = self.tiling.count_held(jax.process_index())
        self._missing = stored.nbytes // self.tiling.holders.size * self._count
        self._spare: list[np.ndarray] = []
        if not self._missing:
            self._finish()

    def _cell(self, cell: Index) -> np.ndarray:
        with self._lock:
            if cell not in self._cells:
                self._spare = self._spare or _allocate(self._count, self.cell_shape, self.stored.numpy_dtype)
                self._cells[cell] = self._spare.pop()
            return self._cells[cell]

    def place(self, cell: Index, box: Box) -> np.ndarray | None:
        """The bytes of a box, if they lie together. To paste what was read into them copies nothing."""
        view = cut(self._cell(cell), box)
        return view.reshape(-1).view(np.uint8) if view.flags.c_contiguous else None

    def paste(self, pieces: list[tuple[Index, Box, np.ndarray]]) -> None:
        """Copies each piece into its box in its cell. Several threads may do so at once."""
        for cell, box, piece in pieces:
            self._cell(cell)[box] = piece
        with self._lock:
            self._missing -= sum(piece.nbytes for _, _, piece in pieces)
            complete = self._missing == 0
        if complete:
            self._finish()

    def _finish(self) -> None:
        stored, template, cells = self.stored, self._template, self._cells
        self._cells = {}
        if not stored.nbytes:
            host = np.zeros(stored.shape, stored.numpy_dtype)
        elif self._spread:
            host = None
        else:
            host = cells[(0,) * len(stored.shape)]
        if host is not None and (value := _host_value(stored, template, host)) is not None:
            self.result = value
            return

        def part(box: Box) -> np.ndarray:
            if host is not None:
                return cut(host, box)
            return cells[
                tuple((span.start or 0) // width for span, width in zip(box, self.cell_shape, strict=True))
            ]

        self.result = _device_value(stored, template, part)


def _allocate(count: int, shape: Shape, dtype: np.dtype[Any]) -> list[np.ndarray]:
    """Aligned cells in one block: the kernel backs that with huge pages, which halves the time to fill it."""
    nbytes = math.prod(shape) * dtype.itemsize
    stride = -(-nbytes // ALIGNMENT) * ALIGNMENT
    block = aligned_empty(count * stride).reshape(count, stride)[:, :nbytes].view(dtype)
    return [row.reshape(shape) for row in block]


def _sharding_of(template: Any) -> Any:
    """None for an array that was never committed to a device, so that jit may still move it."""
    uncommitted = (
        isinstance(template, jax.Array) and not template.committed and template.sharding.num_devices == 1
    )
    return None if uncommitted else template.sharding


def _host_value(stored: Leaf, template: Any, array: np.ndarray) -> Any:
    """The value, if it belongs on the host."""
    if isinstance(template, np.ndarray):
        return array
    if isinstance(template, np.generic):
        return array[()]
    if not isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return type(template)(array.item())
    if isinstance(template, jax.Array) or template.sharding is not None or stored.kind is Kind.ARRAY:
        return None
    if stored.kind is Kind.NUMPY:  # a bare shape does not say where, so it comes back as it was
        return array
    return array.item() if stored.dtype in PYTHON_DTYPES.values() else array[()]


def _device_value(stored: Leaf, template: Any, part: Any) -> jax.Array:
    dtype = stored.numpy_dtype if stored.key_impl else template.dtype  # they differ for a Python number only
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise MismatchError(
            f"{stored.path} is {stored.type_name}, which JAX would narrow. Set jax_enable_x64."
        )

    def typed(box: Box) -> np.ndarray:
        return part(box).astype(dtype, copy=False)

    if (sharding := _sharding_of(template)) is None:
        array = jax.device_put(typed((slice(None),) * len(stored.shape)))
    else:
        array = jax.make_array_from_callback(stored.shape, sharding, typed, dtype)  # type: ignore[arg-type]
    if stored.key_impl:
        return jax.random.wrap_key_data(array, impl=stored.key_impl)
    return private.with_weak_type(array) if template.weak_type else array


def plain_value(stored: Leaf, template: Any) -> Any:
    """A string, or an integer too large for an array."""
    assert stored.text is not None
    return type(template)(int(stored.text) if stored.dtype else stored.text)
