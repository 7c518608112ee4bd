"""The states of the processes' data iterators: to JSON and back, and into an iterator."""

import base64
import json
from typing import Any, Protocol

import jax
import numpy as np

from ...runtime.errors import MismatchError, UsageError

_TAG = "__type__"


class DataIterator(Protocol):
    """Anything with a position. With `set_states(list)` as well, it survives a change of process count."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> None: ...


def to_json(state: Any) -> Any:
    """A copy in plain JSON. Tuples, bytes and integer keys are tagged, since iterators notice them."""
    if isinstance(state, np.generic):
        state = state.item()
    if state is None or isinstance(state, str | int | float):
        return state
    if isinstance(state, list):
        return [to_json(item) for item in state]
    if isinstance(state, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(state).decode()}
    if isinstance(state, tuple):
        return {_TAG: "tuple", "value": to_json(list(state))}
    if not isinstance(state, dict):
        raise UsageError(
            f"The data iterator's state must be JSON or bytes, but holds a {type(state).__name__}."
        )
    if _TAG not in state and all(isinstance(key, str) for key in state):
        return {key: to_json(value) for key, value in state.items()}
    return {_TAG: "dict", "value": [to_json(list(pair)) for pair in state.items()]}


def encode(states: list[Any]) -> bytes:
    """The file, from each process's `to_json`."""
    return json.dumps({"states": states}).encode()


def decode(data: bytes) -> list[Any]:
    builders: dict[str, Any] = {"bytes": base64.b64decode, "tuple": tuple, "dict": dict}
    untag = lambda node: builders[node[_TAG]](node["value"]) if _TAG in node else node  # noqa: E731
    return json.loads(data, object_hook=untag)["states"]


def apply(iterator: DataIterator, states: list[Any], foreign: bool) -> None:
    if hasattr(iterator, "set_states"):
        iterator.set_states(states)
        return
    if len(states) != jax.process_count():
        raise MismatchError(
            f"The data position was saved by {len(states)} processes, and this job has "
            f"{jax.process_count()}. Resume with as many, or give the iterator a set_states(states) method "
            "that takes them all."
        )
    state = states[jax.process_index()]
    if foreign and isinstance(iterator.get_state(), bytes):  # Grain's DataLoader keeps its JSON as bytes
        state = json.dumps(state).encode()
    iterator.set_state(state)
