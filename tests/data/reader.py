"""One process of a job that only reads: reader.py FOLDER LAUNCH STEPS SHARERS key=value ...

It continues from the states that the previous launch left in FOLDER. SHARERS devices hold each row.
"""

import itertools
import json
import pathlib
import sys

import jax
import numpy as np

from MaxText import data, pyconfig
from MaxText.runtime.errors import UsageError
from MaxText.runtime.job.distributed import initialize_distributed


def main(folder, launch, steps, sharers, flags):
    initialize_distributed()
    config = pyconfig.initialize(["base.yml", *(flag.format(process=jax.process_index()) for flag in flags)])
    # Transposed, so that the devices which share a row are in different processes.
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(sharers, -1).T, ("rows", "sharers"))
    with data.train_batches(config, jax.NamedSharding(mesh, jax.P("rows"))) as batches:
        if launch:
            batches.set_states([json.loads(file.read_text()) for file in folder.glob(f"{launch - 1}.*.json")])
        try:
            for batch in itertools.islice(batches, steps):
                print("batch", batch.digest, batch.tokens)
        except UsageError as error:
            print(error)
        (folder / f"{launch}.{jax.process_index()}.json").write_text(json.dumps(batches.get_state()))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:5]), sys.argv[5:])
