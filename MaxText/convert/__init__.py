"""Between our layout and those of MaxText and Hugging Face.

`layouts` converts while a trainer loads. `importing` and `exporting` convert files, one tensor at a time:
`settings` maps the configs, `tensors` the weights, and `tokenizers` the tokenizer's files.
`copying` plans copies and averages. `bundle` has what travels with the weights.
`trees` finds the tree, and the parameters in it, that a command works on.
"""

from .layouts import adapt_params, adapt_state

__all__ = ["adapt_params", "adapt_state"]
