"""Turns the routes of a round into a few permutations. No devices, no I/O.

The processes of a route form a ring. At hop j each one that has the bytes passes them 2^j places on, so n
processes are served in log2(n) hops and each receives every byte once. With one reader in a ring this is a
tree broadcast; when all its members read, their messages combine into an all-gather.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .plan import Route


@dataclasses.dataclass
class Transfer:
    """One `ppermute`: every pair moves `slot_bytes`, of which at least half is not padding."""

    slot_bytes: int
    pairs: dict[int, int] = dataclasses.field(default_factory=dict)
    """Receivers by sender."""
    sends: list[int] = dataclasses.field(default_factory=list)
    """The routes whose bytes this process puts in its slot, in order."""
    receives: list[int] = dataclasses.field(default_factory=list)


class ExchangePlanner:
    """Plans rounds for one process. Slots are multiples of `unit` bytes."""

    def __init__(self, routes: Sequence[Route], process: int, process_count: int, unit: int) -> None:
        self._process, self._count, self._unit = process, process_count, unit
        self._links = [self._links_of(route) for route in routes]

    def _links_of(self, route: Route) -> np.ndarray:
        """Each (hop, sender, receiver) of a route, packed into one number."""
        ring = np.union1d(route.receivers, [route.reader])
        ring = np.roll(ring, -np.searchsorted(ring, route.reader))
        places = np.arange(1, len(ring))
        hops = np.frexp(places)[1].astype(np.int64) - 1
        return (hops * self._count + ring[places - 2**hops]) * self._count + ring[places]

    def transfers(self, route_bytes: dict[int, int]) -> list[Transfer]:
        """The transfers of a round, in the order in which they must run."""
        lengths = [len(self._links[route]) for route in route_bytes]
        links, link_of = np.unique(np.concatenate([self._links[r] for r in route_bytes]), return_inverse=True)
        sizes = np.bincount(link_of, np.repeat(list(route_bytes.values()), lengths)).astype(np.int64)
        route_of = np.repeat(list(route_bytes), lengths)
        hops, pairs = np.divmod(links, self._count**2)
        senders, receivers = np.divmod(pairs, self._count)

        by_hop: dict[int, list[tuple[Transfer, set[int]]]] = {}
        order = np.lexsort((-sizes, hops))
        columns = (column[order].tolist() for column in (hops, senders, receivers, sizes))
        for link, hop, sender, receiver, size in zip(order.tolist(), *columns, strict=True):
            opened = by_hop.setdefault(hop, [])
            for transfer, busy in opened:
                worthwhile = transfer.slot_bytes <= max(2 * size, self._unit)
                if worthwhile and sender not in transfer.pairs and receiver not in busy:
                    break
            else:
                transfer, busy = Transfer(self._slot(size)), set()
                opened.append((transfer, busy))
            transfer.pairs[sender] = receiver
            busy.add(receiver)
            if sender == self._process:
                transfer.sends = route_of[link_of == link].tolist()
            elif receiver == self._process:
                transfer.receives = route_of[link_of == link].tolist()
        return [transfer for opened in by_hop.values() for transfer, _ in opened]

    def _slot(self, size: int) -> int:
        """Rounds up to one of four sizes an octave, since each size is compiled."""
        units = -(-size // self._unit)
        step = 1 << max(0, units.bit_length() - 3)
        return -(-units // step) * step * self._unit
