"""Training data whose position belongs to the run, not to the hosts that happen to read it.

    with data.train_batches(config, sharding) as batches:
        manager.restore(template, batches)
        for batch in batches:
            state = train_step(state, batch.arrays)

Bottom up: `formats` gives random access to the records of a file, `sources` shuffles a set of files,
`streams` packs documents into rows, `rows` runs the streams that one host needs, `position` stores
where they are, and `batches` puts the rows on devices. `streaming` is the part that knows nothing of
documents; `StreamBatches` runs a user's own pipeline on it.
"""

from .batches import Batch, Batches
from .pipeline import eval_batches, train_batches
from .position import describe_position
from .streaming.stream_batches import StreamBatches

__all__ = ["Batch", "Batches", "StreamBatches", "describe_position", "eval_batches", "train_batches"]
