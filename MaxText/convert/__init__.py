"""Between our layout and those of MaxText and Hugging Face."""

from .layouts import adapt_params, adapt_state

__all__ = ["adapt_params", "adapt_state"]
