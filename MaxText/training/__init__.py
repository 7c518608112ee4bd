"""What surrounds the training loop: setting a process up, the first state, and the metrics."""
