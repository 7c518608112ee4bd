"""Reading what stock Orbax, MaxText and Flax wrote, in today's layouts and in earlier ones.

It may import the rest of `format`, which never imports it.
"""
