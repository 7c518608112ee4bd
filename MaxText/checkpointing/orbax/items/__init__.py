"""Turning the arguments and handlers of Orbax into our items and templates."""
