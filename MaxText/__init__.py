"""A config-driven JAX trainer built around exact, fast checkpointing."""
