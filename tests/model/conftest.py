import jax
import pytest


@pytest.fixture(autouse=True)
def _compile_quickly():
    """These programs run for microseconds, so optimising them is nearly all that they would cost."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
