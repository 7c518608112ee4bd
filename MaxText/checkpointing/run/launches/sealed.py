"""Small JSON files that carry their own checksum."""

import json
import zlib
from typing import Any

from ....runtime.errors import DamageError
from ....runtime.storage import Location


def encode(key: str, content: Any) -> bytes:
    return json.dumps({key: content, "crc32": _checksum(content)}).encode()


def read(file: Location, key: str) -> Any:
    try:
        found = json.loads(file.read_bytes())
        if found["crc32"] != _checksum(found[key]):
            raise ValueError("its checksum differs")
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{file} is damaged ({error}).") from None
    return found[key]


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())
