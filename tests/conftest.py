"""Settings for every test: eight CPU devices, seeded property tests, and no way to a real cloud."""

import logging
import os

import hypothesis
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, in each of hundreds of processes

pytest_plugins = ["tests.support.bucket"]

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def plain_logger():
    """An entry point that ran in this process has turned the log to the console."""
    logger = logging.getLogger("maxtext")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
