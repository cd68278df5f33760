"""Where casts go: a minimum cut between what has to be narrow and what has to be wide."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def cheapest_narrow(
    savings: Mapping[T, float], ties: Iterable[tuple[Sequence[T | bool], float]]
) -> set[T]:
    """Choose what to narrow, at the least total cost. A draw goes to wide.

    Leaving an item wide forgoes its saving. A tie costs its price unless all its members agree;
    among them True stands for something narrow, and False for something wide.
    """
    index = {item: number for number, item in enumerate(savings)}
    network = _Network(list(savings.values()))
    for members, price in ties:
        free = list(dict.fromkeys(index[m] for m in members if not isinstance(m, bool)))
        ends = {member for member in members if isinstance(member, bool)}
        if free and len(ends) < 2:
            network.tie(free, next(iter(ends), None), price)
    narrow = network.cut()
    return {item for item, number in index.items() if number in narrow}


class _Network:
    """Flow runs from supplies, which pull towards narrow, to demands, which pull towards wide."""

    def __init__(self, supplies: list[float]) -> None:
        self.balance = supplies
        self.room: list[dict[int, float]] = [{} for _ in supplies]

    def tie(self, free: list[int], end: bool | None, price: float) -> None:
        if end is None and len(free) == 2:
            self._edge(free[0], free[1], price)
            self._edge(free[1], free[0], price)
        elif end is None and len(free) > 2:
            self._edge(self._gather(free, inward=True), self._gather(free, inward=False), price)
        elif end is not None:
            hub = free[0] if len(free) == 1 else self._gather(free, inward=not end)
            self.balance[hub] += price if end else -price

    def cut(self) -> set[int]:
        # Demands are few, and each is met near by. What a failed search saw has no supply left to
        # give and never will, so no later search enters it; that keeps the whole close to linear.
        spent: set[int] = set()
        for vertex in range(len(self.balance)):
            while self.balance[vertex] < 0 and vertex not in spent:
                self._augment(vertex, spent)
        narrow = {vertex for vertex, balance in enumerate(self.balance) if balance > 0}
        pending = list(narrow)
        while pending:
            fresh = [v for v, room in self.room[pending.pop()].items() if room and v not in narrow]
            narrow.update(fresh)
            pending += fresh
        return narrow

    def _augment(self, demand: int, spent: set[int]) -> None:
        toward, queue = {demand: demand}, deque([demand])
        while queue:
            vertex = queue.popleft()
            if self.balance[vertex] > 0:
                self._push(vertex, demand, toward)
                return
            for other in self.room[vertex]:
                if other not in toward and other not in spent and self.room[other][vertex] > 0:
                    toward[other] = vertex
                    queue.append(other)
        spent.update(toward)

    def _push(self, supply: int, demand: int, toward: dict[int, int]) -> None:
        path, vertex = [], supply
        while vertex != demand:
            path.append((vertex, toward[vertex]))
            vertex = toward[vertex]
        amount = min(
            self.balance[supply], -self.balance[demand], *(self.room[a][b] for a, b in path)
        )
        for a, b in path:
            self.room[a][b] -= amount
            self.room[b][a] += amount
        self.balance[supply] -= amount
        self.balance[demand] += amount

    def _gather(self, members: list[int], *, inward: bool) -> int:
        """Add a vertex that is narrow if any member is (inward), or wide if any member is."""
        hub = len(self.balance)
        self.balance.append(0.0)
        self.room.append({})
        for member in members:
            self._edge(*((member, hub) if inward else (hub, member)), math.inf)
        return hub

    def _edge(self, start: int, end: int, room: float) -> None:
        self.room[start][end] = self.room[start].get(end, 0.0) + room
        self.room[end].setdefault(start, 0.0)
