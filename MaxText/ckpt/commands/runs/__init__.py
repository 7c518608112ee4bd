"""The commands that look at a run, change it or steer its job."""
