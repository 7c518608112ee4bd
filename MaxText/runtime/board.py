"""The coordination service's key-value store, as a notice board of JSON values."""

import json
from typing import Any

import jax

from . import private
from .errors import CheckpointError

_FOR_EVER = 10 * 365 * 24 * 3600.0


class Board:
    """The keys below one prefix. Values are anything that JSON holds, except None, which means "absent"."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"maxtext/{prefix}"

    def post(self, key: str, value: Any, replace: bool = False) -> None:
        """Sets a key. Unless `replace` is set, the first value stays."""
        self._call("key_value_set", key, json.dumps(value), replace, tolerate="ALREADY_EXISTS")

    def peek(self, key: str) -> Any:
        return json.loads(self._call("key_value_try_get", key, tolerate="NOT_FOUND") or "null")

    def wait(self, key: str, seconds: float = _FOR_EVER) -> Any:
        """Blocks until a key is set. The service remembers each wait until then, so use a short one only
        for a key that will soon be set."""
        found = self._call("blocking_key_value_get", key, int(seconds * 1000), tolerate="DEADLINE_EXCEEDED")
        return json.loads(found or "null")

    def by_process(self, folder: str) -> dict[int, Any]:
        """The values of the keys `folder/0`, `folder/1`, ... that are set."""
        entries = self._call("key_value_dir_get", folder, tolerate="NOT_FOUND") or []
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}

    def clear(self, key: str) -> None:
        """Deletes a key and all below it."""
        self._call("key_value_delete", key, tolerate="NOT_FOUND")

    def _call(self, method: str, key: str, *args: Any, tolerate: str) -> Any:
        client = private.coordination_client()
        if client is None:
            raise CheckpointError("jax.distributed was shut down while checkpointing still needed it.")
        try:
            return getattr(client, method)(f"{self._prefix}/{key}", *args)
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith(tolerate):
                return None
            reason = str(error).partition("\n")[0]
            raise CheckpointError(f"Lost contact with the job's coordinator: {reason}") from error
