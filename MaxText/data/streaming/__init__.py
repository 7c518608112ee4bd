"""Logical streams: a data position that belongs to the run, and not to the hosts that read the data.

A run has a fixed number of streams, each with a bookmark of its own. `schedule` says which stream fills which
row of a batch, `host_rows` runs the streams that one host needs, and `feed` puts their rows on devices. None
of them knows what a row is: the trainer's data is built on them, and so is `stream_batches`, which runs a
pipeline of the user's.
"""
