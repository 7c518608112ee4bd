import contextlib
import logging

import pytest

from MaxText import data
from MaxText.runtime.log import logger
from tests.data import samples


@pytest.fixture
def open_batches(tmp_path):
    """Opens training batches from files and flags, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def open_batches(files, sharding=None, make=data.train_batches, **flags):
            config = samples.configure(tmp_path / "cache", files, **flags)
            return stack.enter_context(make(config, sharding or samples.sharding()))

        yield open_batches


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


@pytest.fixture
def corpus(tmp_path):
    return samples.write_jsonl(tmp_path / "corpus.jsonl", samples.texts(300))
