"""Files and folders on a disk or in a bucket, behind one small interface.

`location` has the interface, and each other module one backend. A backend for `NAME://` is the module `NAME`,
with a `Location` of its own and a function `parse(text)`; `locate` finds it by that name.
"""

import functools
import importlib
import os
import pkgutil
import re

from ..errors import UsageError
from . import disk
from .disk import PARTIAL_SUFFIX, DiskLocation
from .location import Capabilities, Location, SetUpError

__all__ = ["PARTIAL_SUFFIX", "Capabilities", "DiskLocation", "Location", "PathLike", "SetUpError", "locate"]

PathLike = str | os.PathLike[str] | Location


def locate(where: PathLike) -> Location:
    """Parses a path as people write it: relative, with `~`, as `file://` or with a backend's scheme."""
    if isinstance(where, Location):
        return where
    text = os.fspath(where)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/(/?)", text)  # pathlib collapses the two slashes
    if scheme and scheme[1] in _schemes():
        return importlib.import_module(f"{__name__}.{scheme[1]}").parse(text)
    if scheme and scheme[2] and scheme[1] != "file":
        raise UsageError(
            f"{text}: {scheme[1]}:// is not supported. Use {', '.join(f'{name}://' for name in _schemes())}, "
            "or a folder on a file system that all hosts share (NFS, Lustre, FSx)."
        )
    return disk.parse(text)


@functools.cache
def _schemes() -> list[str]:
    return sorted({module.name for module in pkgutil.iter_modules(__path__)} - {"bucket", "disk", "location"})
