"""Checkpoints at a path, with no run around them: Orbax's checkpointers, and v1's functions."""
