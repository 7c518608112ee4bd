"""The parts of `MaxText.launch`. None imports JAX: a launcher must not take a TPU from its child."""
