"""The parts of `MaxText.launch`. None touches a device: a launcher must not take a TPU from its child."""
