"""What a place for steps must do, and the one on each host's own disk. The shared folder is in `run`.

It may import `saving`, `restoring` and all below them.
"""

from .local import LocalTier, branch_prefix, has_parts
from .tier import Offer, Tier

__all__ = ["LocalTier", "Offer", "Tier", "branch_prefix", "has_parts"]
