"""Google's MaxText on our checkpoints: python -m MaxText.upstream CONFIG.yml key=value ...

This is the only place that replaces another package's functions, and it knows nothing of models. Google's
package is `maxtext`, in lower case. A launch goes through these files in order:

1. `interface` imports Google's MaxText, and checks that it has the functions that we count on.
2. `replacements` puts ours in their place, and MaxText's own `main` runs.
3. `flags` takes our flags out of its config, and refuses those of its own that we cannot honour.
4. `job` surrounds its training loop, so that a hang or one process's error ends all.
5. `checkpointer` is the manager that the loop saves to, and `data_position` has Grain's part in that.
6. `stored_state` checks that what is loaded fits MaxText's model.
7. `judging` passes each step's loss to the guard. After a rollback, MaxText sets its loop up again.

`post_training` is for MaxText's other trainers, which run under the launcher as any program does.
"""
