"""Other ways to call the manager: by the names of MaxText's functions, and with `pmap`'s states.

It may import `manager` and all below it.
"""
