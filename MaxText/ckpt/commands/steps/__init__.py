"""The commands that read or convert a step."""
