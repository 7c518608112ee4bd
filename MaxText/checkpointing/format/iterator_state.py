"""The states of the processes' data iterators: out of an iterator, into files, and back.

An iterator's folder holds `process_I-of-N.json` for each process, as Grain and MaxText write and read them,
and `metadata`, which we read: `{"states": [one for each process]}`. There, what JSON lacks is tagged with its
type, and a large state is only the name of a file, so that it never passes through process 0.
"""

import base64
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.gc_pause import gc_paused
from ...runtime.errors import MismatchError, UsageError
from ...runtime.log import format_bytes
from ..arrays.checksums import raw_bytes
from ..arrays.tree import DTYPES
from .manifest import ITERATOR, MAX_FILE_BYTES

INDEX = "metadata"

_TAG = "__type__"
_PLAIN = frozenset({type(None), bool, int, float, str})
_MOST_INDEXED_BYTES = 2**16


class DataIterator(Protocol):
    """Anything with a position; `state_dict()` and `load_state_dict(state)` do as well as these two.

    With `set_states(list)` too, it survives a change of process count.
    """

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> None: ...


class Position(NamedTuple):
    """One process's state, ready to be written."""

    entry: str
    """For the index."""
    files: dict[str, bytes]
    """By name in the iterator's folder."""


def is_iterator(value: Any) -> bool:
    pairs = (("get_state", "set_state"), ("get_state", "set_states"), ("state_dict", "load_state_dict"))
    return any(all(callable(getattr(value, name, None)) for name in pair) for pair in pairs)


def by_item(data_iterator: Any) -> dict[str, Any]:
    """One iterator, or a dict or list of several, by the names of their items."""
    if is_iterator(data_iterator) or not isinstance(data_iterator, dict | list | tuple):
        return {} if data_iterator is None else {ITERATOR: data_iterator}
    named = data_iterator.items() if isinstance(data_iterator, dict) else enumerate(data_iterator)
    return {f"{ITERATOR}_{name}": iterator for name, iterator in named}


@gc_paused()
def take(iterator: Any, process: int, count: int) -> Position:
    """A copy of the iterator's state at this moment."""
    state = _state_of(iterator)
    try:
        exact = json.dumps(_tagged(state)).encode()
    except RecursionError:
        raise UsageError("The data iterator's state is nested too deeply, or holds itself.") from None
    if len(exact) > MAX_FILE_BYTES:
        raise UsageError(
            f"The data iterator's state takes {format_bytes(len(exact))} as JSON, and the limit is "
            f"{format_bytes(MAX_FILE_BYTES)}. Keep a position in it, and not the data."
        )
    as_grain_writes = exact
    if _TAG.encode() in exact:
        with contextlib.suppress(TypeError):  # it is not Grain's then
            as_grain_writes = state if isinstance(state, bytes) else json.dumps(state).encode()
    files = {f"process_{process}-of-{count}.json": as_grain_writes}
    if len(exact) <= _MOST_INDEXED_BYTES:
        return Position(exact.decode(), files)
    name = next(iter(files)) if as_grain_writes is exact else f"exact_{process}.json"
    return Position(json.dumps({_TAG: "file", "value": name}), files | {name: exact})


def index(entries: Sequence[str]) -> bytes:
    return f'{{"states": [{", ".join(entries)}]}}'.encode()


def file_of(entry: str) -> str | None:
    """The file that an entry of the index stands for, if its state is a large one."""
    found = _decode(entry.encode())
    return found.name if isinstance(found, _InFile) else None


class _InFile(NamedTuple):
    name: str


class Positions(Sequence[Any]):
    """Each process's state. A large one is read when it is asked for."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        """`read` takes the name of a file in the iterator's folder."""
        self._read, self._states = read, _decode(read(INDEX))["states"]
        self.files = [state.name if isinstance(state, _InFile) else None for state in self._states]

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, process: Any) -> Any:
        name = self.files[process]
        return self._states[process] if name is None else _decode(self._read(name))


def from_grain(names: Sequence[str], read_json: Callable[[str], Any]) -> list[Any] | None:
    """The states in a folder with these files that Grain or MaxText wrote, if it has any."""
    found = (re.fullmatch(r"process_\d+-of-(\d+)\.json", name) for name in names)
    count = next((int(match[1]) for match in found if match), 0)
    return for_each([f"process_{process}-of-{count}.json" for process in range(count)], read_json) or None


def needed(iterator: Any, count: int) -> Sequence[int]:
    """Whose states this process's iterator continues from, of the `count` processes that saved."""
    if hasattr(iterator, "set_states"):
        return range(count)
    if count != jax.process_count():
        raise MismatchError(
            f"The data position was saved by {count} processes, and this job has "
            f"{jax.process_count()}. Resume with as many, or give the iterator a set_states(states) method "
            "that takes them all."
        )
    return [jax.process_index()]


def apply(iterator: Any, states: list[Any], from_grain: bool) -> None:
    """Takes the states that `needed` has named."""
    if hasattr(iterator, "set_states"):
        iterator.set_states(states)
        return
    (state,) = states
    if from_grain and isinstance(_state_of(iterator), bytes):  # Grain's DataLoader keeps its JSON as bytes
        state = json.dumps(state).encode()
    (iterator.set_state if hasattr(iterator, "set_state") else iterator.load_state_dict)(state)


def _state_of(iterator: Any) -> Any:
    if not hasattr(iterator, "get_state") and not hasattr(iterator, "state_dict"):
        raise UsageError(
            f"A {type(iterator).__name__} has no position to save. A data iterator needs get_state() and "
            "set_state(state), or state_dict() and load_state_dict(state)."
        )
    return iterator.get_state() if hasattr(iterator, "get_state") else iterator.state_dict()


def _tagged(state: Any) -> Any:
    """In plain JSON.

    Tuples, bytes, arrays and keys that are not strings are tagged, since iterators notice.
    """
    if type(state) in _PLAIN:
        return state
    if isinstance(state, list):
        return state if _PLAIN.issuperset(map(type, state)) else [_tagged(item) for item in state]
    if isinstance(state, dict):
        if _TAG not in state and all(isinstance(key, str) for key in state):
            return {key: _tagged(value) for key, value in state.items()}
        return {_TAG: "dict", "value": [_tagged(list(pair)) for pair in state.items()]}
    if isinstance(state, tuple):
        return {_TAG: "tuple", "value": _tagged(list(state))}
    if isinstance(state, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(state).decode()}
    if isinstance(state, np.generic):
        return _tagged(state.item())
    if isinstance(state, str | int | float):
        return state
    if isinstance(state, jax.Array) and jax.dtypes.issubdtype(state.dtype, jax.dtypes.prng_key):
        return {_TAG: "key", "value": [_tagged(jax.random.key_data(state)), str(jax.random.key_impl(state))]}
    if isinstance(state, jax.Array):
        return {_TAG: "jax", "value": _tagged(np.asarray(state))}
    if isinstance(state, np.ndarray) and state.dtype.name in DTYPES and state.dtype.isnative:
        return {_TAG: "numpy", "value": [state.dtype.name, state.shape, _tagged(raw_bytes(state).tobytes())]}
    what = f"an array of {state.dtype}" if isinstance(state, np.ndarray) else f"a {type(state).__name__}"
    raise UsageError(f"The data iterator's state must be JSON, bytes or arrays of numbers, but holds {what}.")


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "bytes": base64.b64decode,
    "tuple": tuple,
    "dict": dict,
    "numpy": lambda value: np.frombuffer(value[2], value[0]).reshape(value[1]).copy(),
    "jax": jax.device_put,
    "key": lambda value: jax.random.wrap_key_data(value[0], impl=value[1]),
    "file": _InFile,
}


@gc_paused()
def _decode(data: bytes) -> Any:
    return json.loads(
        data, object_hook=lambda node: _BUILDERS[node[_TAG]](node["value"]) if _TAG in node else node
    )
