"""What the benchmark shows of its measurements."""
