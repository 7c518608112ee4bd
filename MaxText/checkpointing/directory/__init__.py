"""A run's folder: which steps it holds, and how a step comes to count or stops counting.

Everything here runs on one process. It may import `format` and `arrays`.
"""
