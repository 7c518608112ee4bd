"""What the programs here share. None of them knows of this project. Each takes a folder."""

import hashlib
import pathlib
import sys

import jax
import numpy as np

FOLDER = pathlib.Path(sys.argv[1]).resolve()
STEPS, ROWS, WIDTH = 8, 4, 32
INPUTS, TARGETS = np.random.default_rng(0).normal(size=(2, STEPS + 1, ROWS, WIDTH)).astype(np.float32)


def print_weights(weights):
    content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(weights))
    print("weights", len(content), hashlib.sha256(content).hexdigest())
