"""`CheckpointManager`: when to save, saving in the background, and which step to resume from.

A manager is a `reader`, or a `writer`, which is a reader with a launch. This package may import `run` and all
below it. Both protocols are numbered here. "All" is every process, and a vote is one phase of
`runtime/job/agreement.py`; the caller's thread is the training loop's.

A save:

1. All, caller's thread (`schedule`): is one due? If not, `save` returns with no I/O.
2. All, caller's thread (`saver`): wait for this tier's previous save, and refuse a step that is not the
   newest.
3. All, caller's thread (`saving/items`, `saving/snapshot`): copy the items and this process's share of the
   arrays. One vote compares the processes' trees (`arrays/sharding_checks`). The first save since a
   restore claims the folder and begins a branch of the history. Here the pause ends.
4. Process 0, background (`directory/commit`): check the lease, and make the staging folder. A vote.
5. All, background (`saving/data_files`): write and sync the chunks and the iterators' states. The vote
   carries each process's rows of the chunk table.
6. Process 0, background (`saving/step_writer`): write the chunk table, Orbax's index and metadata, and the
   manifest; see that every file is there; sync; check the lease; rename the folder or write the marker. A
   vote. Now the step counts.
7. Process 0, background (`run/launch`): choose the steps that are no longer kept, and hand them to the
   janitor's thread. A vote.
8. All, background (`lane`): call `on_event`.

The local tier (`tiers/local`) does 4 to 7 on every process, for its own part on its own disk.

A restore:

1. All, caller's thread (`resume`): wait for running saves; have each tier list its steps; take the newest.
2. All, a worker (`restoring/step_reader`): open the step, check a share of its small files, compare it with
   the template, and read the data position. A vote, and one more on the processes' templates.
3. All, caller's thread (`restoring/plan`): plan who reads each chunk, and allocate (`restoring/assembly`).
4. All, workers (`restoring/array_reader`): read and check the chunks. Pieces that must travel go in rounds
   (`restoring/exchange`), with a vote before each.
5. All (`restoring/step_reader`): set the iterators. A vote.
6. All, caller's thread (`resume`): after damage, go back to 2 with the next older step. Then claim the
   folder; if an older job has saved a newer step meanwhile, go back to 1. Set the damaged steps aside.
"""

from . import at_exit
from .following import follow
from .lane import Event, Lane, finished
from .manager import CheckpointManager
from .writer import Writer

__all__ = ["CheckpointManager", "Event", "Lane", "Writer", "at_exit", "finished", "follow"]
