"""The folders that a conversion reads and writes."""

import json
from typing import Any

from ..runtime.errors import DamageError, UsageError
from ..runtime.storage import Location


def require_empty(out: Location) -> None:
    """Nothing is overwritten, and no stale file can be taken for part of the result."""
    if out.children() or out.is_file():
        raise UsageError(f"{out} is not an empty folder. Choose another, or remove it yourself.")


def read_json(file: Location) -> dict[str, Any]:
    return parse_json(file.read_bytes(), file)


def parse_json(data: bytes, file: object) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{file} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise DamageError(f"{file} must hold a JSON object.")
    return content


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
