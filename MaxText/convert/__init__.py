"""Between our layout and those of MaxText and Hugging Face.

`layouts` converts while a trainer loads. `importing` and `exporting` convert files, one tensor at a time:
`settings` maps the configs, `tensors` the weights, and `tokenizers` and `safetensors` handle those files.
"""

from .layouts import adapt_params, adapt_state

__all__ = ["adapt_params", "adapt_state"]
