"""Turns any routes into two all-to-alls, so that who sends what to whom is data. No devices, no I/O.

XLA compiles the pairs of a point-to-point transfer into its program, so every pattern would be a program of
its own. An all-to-all names no pairs. A route's bytes are cut into one *fragment* for each process:

1. Spreading: the reader sends fragment j to process j.
2. Delivering: process j sends its fragment to each of the route's receivers.

Every byte travels twice. In return all links carry the same load, however few read and however many receive.
Both steps move a table of bytes with a row for each peer, in *slots* of a few fixed sizes.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..arrays.tiling import Group
from .plan import Route

SLOT_BYTES = (2**18, 2**21, 2**24, 2**27)
"""What a process sends in one all-to-all. Each size is one program."""


def slot_width(width: int, process_count: int, unit: int) -> int:
    """How many columns of a table this wide travel at once: a multiple of `unit`.

    It is a quarter of the table at most, unless the table is tiny, so the last slot adds little padding.
    """
    widths = [-(-nbytes // (process_count * unit)) * unit for nbytes in SLOT_BYTES]
    return max((slot for slot in widths if 4 * slot <= width), default=widths[0])


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a route's fragments lie."""

    nbytes: int
    width: int
    reader: int
    spread_at: int
    """The first column, among the routes of the same reader."""
    group_at: int
    """The first column, among the routes with the same receivers."""


class ExchangePlanner:
    """Lays out the rounds of one process."""

    def __init__(self, routes: Sequence[Route], process: int, process_count: int) -> None:
        self.routes, self.process, self.count = routes, process, process_count
        numbers: dict[Group, int] = {}
        self.group_of = [numbers.setdefault(route.receivers, len(numbers)) for route in routes]
        self.groups = [np.array(group) for group in numbers]

    def layout(self, route_bytes: Mapping[int, int]) -> "Layout":
        return Layout(self, route_bytes)


class Layout:
    """One round's tables. Each all-to-all swaps row j of process i with row i of process j."""

    def __init__(self, planner: ExchangePlanner, route_bytes: Mapping[int, int]) -> None:
        self._process, self._count, self._groups = planner.process, planner.count, planner.groups
        self._by_group: dict[int, dict[int, _Place]] = {}
        read, group_widths = [0] * self._count, dict[int, int]()
        for route, nbytes in sorted(route_bytes.items()):
            reader, group = planner.routes[route].reader, planner.group_of[route]
            place = _Place(
                nbytes, -(-nbytes // self._count), reader, read[reader], group_widths.get(group, 0)
            )
            self._by_group.setdefault(group, {})[route] = place
            read[reader], group_widths[group] = place.spread_at + place.width, place.group_at + place.width
        received = np.zeros(self._count, np.int64)
        self._starts: dict[int, np.ndarray] = {}  # a group's first column in each of its members' rows
        for group, width in group_widths.items():
            self._starts[group] = received[self._groups[group]]
            received[self._groups[group]] += width
        self.spread_width, self.delivery_width = max(read), int(received.max())

    def to_spread(self, held: Mapping[int, np.ndarray]) -> np.ndarray:
        """The first table, from the bytes of the routes that this process has read."""
        table = np.zeros((self._count, self.spread_width), np.uint8)
        for places in self._by_group.values():
            for route, place in places.items():
                if place.reader == self._process and place.nbytes:
                    columns = table[:, place.spread_at : place.spread_at + place.width]
                    rows, rest = divmod(place.nbytes, place.width)
                    columns[:rows] = held[route][: rows * place.width].reshape(rows, -1)
                    columns[rows : rows + 1, :rest] = held[route][rows * place.width :]
        return table

    def to_deliver(self, spread: np.ndarray) -> np.ndarray:
        """The second table, from the first as it has come back."""
        table = np.zeros((self._count, self.delivery_width), np.uint8)
        for group, places in self._by_group.items():
            strip = np.concatenate([spread[x.reader, x.spread_at :][: x.width] for x in places.values()])
            for member, start in zip(self._groups[group].tolist(), self._starts[group].tolist(), strict=True):
                table[member, start : start + len(strip)] = strip
        return table

    def received(self, delivered: np.ndarray) -> dict[int, np.ndarray]:
        """The bytes of the routes that others have read for this process."""
        found = {}
        for group, places in self._by_group.items():
            for start in self._starts[group][self._groups[group] == self._process].tolist():
                for route, place in places.items():
                    if place.reader != self._process:
                        columns = delivered[:, start + place.group_at :][:, : place.width]
                        found[route] = columns.flatten()[: place.nbytes]
        return found
