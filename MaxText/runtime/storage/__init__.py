"""Files and folders on a disk or in a bucket."""

from .location import PARTIAL_SUFFIX, DiskLocation, Location, is_lasting, locate

__all__ = ["PARTIAL_SUFFIX", "DiskLocation", "Location", "is_lasting", "locate"]
