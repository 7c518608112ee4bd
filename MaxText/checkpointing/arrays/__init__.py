"""A state as plain data: its leaves, the grids that shards and chunks make, and checks of its shardings.

Nothing here touches storage. It may import `options` and `runtime`.
"""
