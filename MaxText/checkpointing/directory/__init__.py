"""A run's folder: which steps it holds, how a step comes to count or stops counting, and who may write.

Everything here runs on one process. It may import `format` and `arrays`.
"""
