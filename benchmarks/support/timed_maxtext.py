"""Google's MaxText, `ours` or `stock`, with a clock around its own calls. `beside_stock` runs it."""

import json
import sys
import time
from typing import Any

import jax

from MaxText.upstream import interface, replacements


def main() -> None:
    theirs, figures = interface.import_maxtext(), {}
    if sys.argv.pop(1) == "ours":
        replacements.install(theirs)
    module = theirs.checkpointing
    load, save = module.load_state_if_possible, module.save_checkpoint

    def timed_load(*args: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        loaded = jax.block_until_ready(load(*args, **keywords))
        figures["restore"] = time.perf_counter() - started
        return loaded

    def timed_save(manager: Any, step: int, state: Any, *args: Any) -> bool:
        """It waits for the commit, so that no training competes with the save for the CPU."""
        leaves = jax.tree.leaves(jax.block_until_ready(state))
        started = time.perf_counter()
        saved = save(manager, step, state, *args)
        figures["pause"] = time.perf_counter() - started
        module.wait_until_finished(manager)
        figures["save"] = time.perf_counter() - started
        size = {"step": step, "arrays": len(leaves), "bytes": sum(leaf.nbytes for leaf in leaves)}
        sys.stderr.write(f"\nfigures: {json.dumps(figures | size)}\n")  # in one piece: other threads log
        return saved

    module.load_state_if_possible, module.save_checkpoint = timed_load, timed_save
    theirs.train.app.run(theirs.train.main)


if __name__ == "__main__":
    main()
