"""Learning at once that a process has died, instead of after JAX's heartbeat time-out.

Each process holds a listening socket that accepts nobody, and its neighbour keeps a connection waiting there.
When a process ends, its kernel resets that connection and refuses the next. Only the refusal counts, since a
network may reset a connection too. A host that vanishes, or a firewall, leaves the matter to the heartbeat.
"""

import contextlib
import socket
import time

from ..concurrency import threads

Address = tuple[str, int]

_CONNECT_SECONDS = 5.0
_MOST_RESETS = 16


class Lifeline:
    """This process's socket, on the interface through which it reaches the job's coordinator."""

    def __init__(self, coordinator: Address) -> None:
        family, kind, *_, target = socket.getaddrinfo(*coordinator, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # which chooses a route, and sends nothing
            host = probe.getsockname()[0]
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: Address = (host, self._socket.getsockname()[1])
        threads.after_fork(self.close)  # or a forked child would keep it alive

    def close(self) -> None:
        self._socket.close()


def has_died(address: Address) -> bool:
    """Blocks for as long as the process with that lifeline lives. False if that cannot be told."""
    for attempt in range(_MOST_RESETS):
        try:
            connection = socket.create_connection(address, _CONNECT_SECONDS)
        except ConnectionRefusedError:
            return attempt > 0  # a firewall would have refused the first
        except ConnectionResetError:
            continue
        except OSError:
            return False
        with connection, contextlib.suppress(OSError):
            connection.settimeout(None)
            connection.recv(1)
        time.sleep(0.01 * attempt)
    return False
