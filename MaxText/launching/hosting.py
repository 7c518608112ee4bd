"""Running a program as `__main__`, with Orbax's classes saving through us, and ending with its status."""

import functools
import importlib
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ..runtime.errors import EXIT_FAILURE, EXIT_PREEMPTED, CheckpointError
from ..runtime.job import launcher, preemption
from ..runtime.log import log_to_console, print_traceback
from .imports import Importing
from .program import PACKAGE, STEP_TIMEOUT

STAND_INS = f"{PACKAGE}.checkpointing.orbax"


def run_as_main(words: Sequence[str]) -> None:
    """`words` are as they follow `python`."""
    if words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


class Host:
    def __init__(
        self, flags: Mapping[str, Any], imported: launcher.Imports, repairs: Mapping[str, Callable[[], None]]
    ) -> None:
        """`repairs` run once the program has imported the module of that name."""
        self._flags, self._joins = dict(flags), bool(os.environ.pop(launcher.JOINS, ""))
        self._supervision: Any = None
        log_to_console(quiet=os.environ.get("JAX_PROCESS_ID", "0") != "0", timestamps=True)
        preemption.save_on_sigusr1()
        self._importing: Importing | None = None
        after = {"jax": self._after_jax, "orbax.checkpoint": self._after_orbax, STAND_INS: self._install}
        self._importing = Importing({**after, **repairs}, imported)

    def _after_jax(self) -> None:
        import jax

        jax.config.update("jax_enable_preemption_service", False)  # which would swallow SIGTERM
        if self._joins:
            from ..runtime.job.distributed import initialize_distributed

            with launcher.joining():
                initialize_distributed()
            jax.distributed.initialize = functools.wraps(jax.distributed.initialize)(lambda *_, **__: None)

    def _after_orbax(self) -> None:
        importlib.import_module(STAND_INS)  # If that is what imports Orbax, it is not complete yet.

    def _install(self) -> None:
        stand_ins, timeout = sys.modules[STAND_INS], self._flags.pop(STEP_TIMEOUT, None)
        if not self._supervision:
            self._supervision = stand_ins.supervision.begin(self._flags, timeout, self._note_running)
            stand_ins.install()

    def _note_running(self) -> None:
        launcher.note_running(self._importing.seen if self._importing else ())

    def run(self, words: Sequence[str]) -> NoReturn:
        try:
            run_as_main(words)
            code: Any = 0
        except SystemExit as end:
            if (code := end.code) not in (None, 0, EXIT_PREEMPTED):
                self._fail_together(end, code if isinstance(code, int) else EXIT_FAILURE)
                sys.last_value = end
        except Exception as error:
            code = error.exit_status if isinstance(error, CheckpointError) else EXIT_FAILURE
            if self._supervision and self._supervision.has_fallen_back:
                code = EXIT_FAILURE  # The next launch finds the step before the damaged one.
            self._fail_together(error, code)
            sys.last_value = error  # for the ledger of a manager that is still open
            sys.excepthook(type(error), error, error.__traceback__)
        was_preempted = self._supervision and self._supervision.end()
        sys.exit(code or (EXIT_PREEMPTED if was_preempted else 0))

    def _fail_together(self, error: BaseException, status: int) -> None:
        """In a job of several processes. On its way out, JAX would wait for the others."""
        if "jax" not in sys.modules or not sys.modules["jax"].distributed.is_initialized():
            return
        if watchdog := self._supervision and self._supervision.watchdog:
            watchdog.fail(error, status)
        print_traceback(error)
        sys.stdout.flush()
        os._exit(status)
