"""The bytes of one step, in our formats and in stock Orbax's: how they are encoded, found and checked.

Nothing here knows of other steps or other processes. It may import `arrays`.
"""
