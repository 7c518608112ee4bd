"""The two places that hold a run's steps, the shared folder and each host's disk, and what they keep.

It may import `saving`, `restoring` and all below them.
"""
