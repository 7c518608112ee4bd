"""A job's processes on this machine, with their standbys."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence

from ..runtime.job import cluster, launcher
from ..runtime.log import logger
from .child import Child, show
from .processes import Process, Supervisor

Environments = Mapping[int, Mapping[str, str]]
"""The variables to add for each child, by process id."""


def environments(processes: int | None, devices: int) -> Environments:
    """Without `processes` there is one, which finds its job by itself."""
    if processes is None:
        return {0: {}}
    coordinator, nodes, node_rank = cluster.describe_node(os.environ) or (cluster.loopback_address(), 1, 0)
    first, count = node_rank * processes, nodes * processes
    return {
        first + index: cluster.process_environment(coordinator, count, first + index, index, devices)
        | {launcher.JOINS: "1"}
        for index in range(processes)
    }


class Machine(Supervisor):
    def __init__(self, grace_seconds: float, for_launch: Callable[[], Environments], label: bool) -> None:
        """With `label`, each line of a process begins with its id."""
        super().__init__(grace_seconds)
        self._for_launch, self._label = for_launch, label
        self._environments: Environments = {}
        self._standbys: dict[int, Child] = {}

    def _start(self, command: Sequence[str], cleanup: contextlib.ExitStack) -> dict[int, Process]:
        self._environments = self._for_launch()
        running: dict[int, Process] = {}
        for process, env in self._environments.items():
            child = running[process] = self._living_standby(process) or self._child(command, process)
            cleanup.callback(child.close)
            logger.info("process %d: pid %d", process, child.process.pid, extra={"timestamp": False})
            child.call(env)
        return running

    def _child(self, command: Sequence[str], process: int) -> Child:
        env = {**self._environments[process], launcher.IMPORTS: json.dumps(self.reports.imports)}
        return Child(command, env, functools.partial(show, f"[{process}] " * self._label), self._hear)

    def _stand_by(self, command: Sequence[str], process: int) -> None:
        if process not in self._standbys:
            self._standbys[process] = self._child(command, process)

    def _living_standby(self, process: int) -> Child | None:
        if (child := self._standbys.pop(process, None)) and child.process.returncode is not None:
            child.close()
            return None
        return child

    def close(self) -> None:
        while self._standbys:
            self._standbys.popitem()[1].close()
