"""The command-line tool: python -m MaxText.ckpt COMMAND ...

A command is a module with `add_arguments(parser)` and `run(args) -> int`, listed in `__main__`. It imports
JAX, and whatever does so, inside its functions, so that `--help` answers at once.
"""
