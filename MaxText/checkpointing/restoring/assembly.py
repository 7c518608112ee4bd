"""Putting pieces together into the leaves that a template asks for."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format

from ...runtime import private
from ...runtime.errors import MismatchError
from ..arrays.tiling import Box, Group, Index, box_of, cut, placement, spans, whole
from ..arrays.tree import Leaf
from . import buffers
from .buffers import Blank, Wish
from .template import Form, Target


def assemblies_for(targets: Sequence[Target], members: Group) -> list["Assembly"]:
    blanks = buffers.device_blanks([_wish(target, members) for target in targets])
    return [Assembly(target, members, own) for target, own in zip(targets, blanks, strict=True)]


def _wish(target: Target, members: Group) -> Wish | None:
    """For an array that devices will hold."""
    stored, sharding = target.stored, target.sharding
    if not (stored.shape and spans(sharding, members)):
        return None
    place = placement(sharding, len(stored.shape))
    devices = tuple(place.local_cells)
    if not devices or sharding.memory_kind != "device":
        return None
    return Wish(devices, place.tiling.cell_shape(stored.shape), target.dtype) if stored.nbytes else None


class Assembly:
    """Collects this process's cells of one array. The last piece moves it to its devices."""

    def __init__(self, target: Target, members: Group, blanks: dict[Any, Blank] | None = None) -> None:
        self._target, self.stored, self.axes, self._blanks = target, target.stored, target.axes, blanks
        self._result: Any = None
        stored, rank = target.stored, len(target.stored.shape)
        self._placement = placement(target.sharding, rank) if target.form is Form.DEVICE else None
        self._spread = spans(target.sharding, members)
        self.tiling = self._placement.tiling if self._placement and self._spread else whole(members, rank)
        self.cell_shape = self.tiling.cell_shape(stored.shape)
        self._cells: dict[Index, np.ndarray] = {}
        self._members = members
        self._lock = threading.Lock()
        self._count = self.tiling.count_held(jax.process_index())
        self._missing = stored.nbytes // self.tiling.holders.size * self._count
        self._spare: list[np.ndarray] = []
        if not self._missing:
            self._finish()

    def _cell(self, cell: Index) -> np.ndarray:
        with self._lock:
            if not self._cells and self._placement and (wish := _wish(self._target, self._members)):
                # Only now, so that no more memory is pinned than the arrays in transit take.
                self._blanks = self._blanks or buffers.pinned_blanks(wish)
                local = self._placement.local_cells
                self._cells = {local[device]: x.memory for device, x in (self._blanks or {}).items()}
            if cell not in self._cells:
                self._spare = self._spare or buffers.host_cells(
                    self._count, self.cell_shape, self._target.dtype
                )
                self._cells[cell] = self._spare.pop()
            return self._cells[cell]

    def place(self, cell: Index, box: Box) -> np.ndarray | None:
        """The bytes of a box, if they lie as they are stored. To paste what was read there copies nothing."""
        if self.axes or self._target.dtype != self.stored.numpy_dtype:
            return None
        view = cut(self._cell(cell), box)
        return view.reshape(-1).view(np.uint8) if view.flags.c_contiguous else None

    def paste(self, pieces: list[tuple[Index, Box, np.ndarray]]) -> None:
        """Copies each piece into its box in its cell, and casts it. Several threads may do so at once."""
        for cell, box, piece in pieces:
            if self._target.dtype == self.stored.numpy_dtype:
                self._cell(cell)[box] = piece
            else:
                _cast(self._target, piece, cut(self._cell(cell), box))
        with self._lock:
            self._missing -= sum(piece.nbytes for _, _, piece in pieces)
            complete = self._missing == 0
        if complete:
            self._finish()

    def abandon(self) -> None:
        """Frees the devices at once, whoever still refers to this object: an error's traceback does."""
        with self._lock:
            self._missing, self._cells, self._spare, self._blanks, self._result = -1, {}, [], None, None

    def take(self) -> Any:
        """The finished value.

        For the caller's thread, since a layout or a key takes a program on all hosts.
        """
        value, target, self._result = self._result, self._target, None
        if target.layout is not None and not _has_layout(value, target.layout):
            value = jax.device_put(value, Format(target.layout, target.sharding), donate=True)
        return jax.random.wrap_key_data(value, impl=self.stored.key_impl) if self.stored.key_impl else value

    def _finish(self) -> None:
        cells, blanks, self._cells, self._blanks = self._cells, self._blanks, {}, None
        target, stored = self._target, self.stored
        if not stored.nbytes:
            cells = {(0,) * len(stored.shape): np.zeros(stored.shape, target.dtype)}
        value = (
            self._on_devices(cells, blanks)
            if target.form is Form.DEVICE
            else _on_host(target, *cells.values())
        )
        with self._lock:
            self._result = value if self._missing == 0 else None

    def _on_devices(self, cells: dict[Index, np.ndarray], blanks: dict[Any, Blank] | None) -> jax.Array:
        assert self._placement
        target, shape, local = self._target, self.stored.shape, self._placement.local_cells
        shards: dict[Any, Any]
        if blanks:
            for device, cell in local.items():  # replicas
                if blanks[device].memory is not cells[cell]:
                    blanks[device].memory[...] = cells[cell]
            shards = buffers.to_devices(blanks)
        elif self._spread and self.stored.nbytes:
            shards = {device: cells[cell] for device, cell in local.items()}
        else:
            (array,), tile = cells.values(), self._placement.tiling.cell_shape(shape)
            shards = {device: cut(array, box_of(shape, tile, cell)) for device, cell in local.items()}
        kind = private.array_type(shape, target.dtype, target.weak_type, target.sharding)
        on_cpu = any(device.platform == "cpu" for device in local)
        return private.array_from_shards(kind, target.sharding, shards, target.committed, copy=on_cpu)


def _has_layout(array: Any, wanted: Any) -> bool:
    """What a layout leaves open, such as its tiling, may be anything."""
    own = array.format.layout
    return own is None or (
        own.major_to_minor == wanted.major_to_minor and wanted.tiling in (None, own.tiling)
    )


def _on_host(target: Target, array: np.ndarray) -> Any:
    if target.form is Form.NUMPY:
        return array
    return as_python(target.stored, target.python_type, array.item()) if target.python_type else array[()]


def as_python(stored: Leaf, python_type: type, value: Any) -> Any:
    try:
        return python_type(value)
    except (ValueError, TypeError) as error:  # an enum that lacks this member
        raise MismatchError(f"{stored.label}: {error}") from None


def _cast(target: Target, piece: np.ndarray, place: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        np.copyto(place, piece, casting="unsafe")
    if not target.may_round and not _stands_for(place, piece.item()):
        raise MismatchError(
            f"{target.stored.label} was saved as the number {piece.item()!r}, which does not fit the "
            f"template's {target.dtype}. Give the template a Python number or a wider type."
        )


def _stands_for(narrow: np.ndarray, number: Any) -> bool:
    """A fraction may round, as it did whenever JAX computed with it. Nothing else may change."""
    if isinstance(number, complex):
        return _stands_for(narrow.real, number.real) and _stands_for(narrow.imag, number.imag)
    value = narrow.item()
    if value == number or number != number:
        return True
    if not isinstance(number, float) or value == 0 or not np.isfinite(value):
        return False
    return not number.is_integer() or float(str(narrow)) == number  # 1e20 is no count
