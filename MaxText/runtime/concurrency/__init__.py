"""Threads and time within one process: the pool, bounded I/O, the clock and signs of progress."""
