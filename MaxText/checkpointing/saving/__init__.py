"""Writing one step on all processes: the snapshot, who writes which chunk, and the files.

It may import `directory`, `format` and `arrays`.
"""
