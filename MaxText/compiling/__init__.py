"""Compiling the trainer's programs for accelerators that are not here, to see whether they fit.

`targets` describes the machines, `programs` builds what would run on them, `check` compiles and judges it,
and `plugins` installs the compilers. Nothing imports JAX before `__main__` has kept it off real devices.
"""
