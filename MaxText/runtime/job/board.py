"""A notice board of JSON values that all processes see: the key-value store of JAX's coordination service."""

import json
from typing import Any, Protocol

import jax

from .. import private
from ..errors import CheckpointError

_FOR_EVER_MS = 10 * 365 * 24 * 3600 * 1000


class Board(Protocol):
    """Keys are paths with slashes. Values are anything that JSON holds, except None, which means "absent"."""

    def post(self, key: str, value: Any, replace: bool = False) -> None:
        """Sets a key. Unless `replace` is set, the first value stays."""

    def peek(self, key: str) -> Any:
        """A key's value now."""

    def wait(self, key: str) -> Any:
        """Blocks until a key is set, so someone must set it: a thread that wakes while Python shuts down
        aborts the process. There is no time-out, since the service would remember each wait that had one."""

    def by_process(self, folder: str) -> dict[int, Any]:
        """The values of the keys `folder/0`, `folder/1`, ... that are set."""

    def clear(self, key: str) -> None:
        """Deletes a key and all below it."""


class ServiceBoard(Board):
    """The board of the job that this process has joined."""

    def __init__(self, client: Any = None) -> None:
        """Without a `client`, it is JAX's own at the time of each call."""
        self._client = client

    def post(self, key: str, value: Any, replace: bool = False) -> None:
        self._call("key_value_set", key, json.dumps(value), replace, tolerate="ALREADY_EXISTS")

    def peek(self, key: str) -> Any:
        return json.loads(self._call("key_value_try_get", key, tolerate="NOT_FOUND") or "null")

    def wait(self, key: str) -> Any:
        return json.loads(self._call("blocking_key_value_get", key, _FOR_EVER_MS))

    def by_process(self, folder: str) -> dict[int, Any]:
        entries = self._call("key_value_dir_get", folder, tolerate="NOT_FOUND") or []
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}

    def clear(self, key: str) -> None:
        self._call("key_value_delete", key, tolerate="NOT_FOUND")

    def _call(self, method: str, key: str, *args: Any, tolerate: str | None = None) -> Any:
        client = self._client or private.coordination_client()
        if client is None:
            raise CheckpointError("jax.distributed was shut down while checkpointing still needed it.")
        try:
            return getattr(client, method)(f"maxtext/{key}", *args)
        except jax.errors.JaxRuntimeError as error:
            if tolerate and str(error).startswith(tolerate):  # gRPC's status
                return None
            reason = str(error).partition("\n")[0]
            raise CheckpointError(f"Lost contact with the job's coordinator: {reason}") from error
