"""`CheckpointManager`: when to save, saving in the background, and which step to resume from.

It may import `tiers` and all below it.
"""
