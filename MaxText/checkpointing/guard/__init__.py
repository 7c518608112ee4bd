"""Judging the steps of any loop by their losses: spikes, rollbacks, and steps that are trained twice."""

from .guard import Guard
from .rollback import Trouble

__all__ = ["Guard", "Trouble"]
