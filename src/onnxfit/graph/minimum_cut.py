"""Choosing one of two sides for many things at once, by a minimum cut.

It places casts between narrow and wide nodes, and Transposes between layouts.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def cheapest_choice(
    savings: Mapping[T, float], ties: Iterable[tuple[Sequence[T | bool], float]]
) -> set[T]:
    """Choose the items that make the total cost least. In a draw an item is left out.

    Leaving an item out forgoes its saving. A tie costs its price unless all its members agree;
    among them True stands for something that is chosen, and False for something that is not.
    """
    index = {item: number for number, item in enumerate(savings)}
    network = _Network(list(savings.values()))
    for members, price in ties:
        free = list(dict.fromkeys(index[m] for m in members if not isinstance(m, bool)))
        ends = {member for member in members if isinstance(member, bool)}
        if free and len(ends) < 2:
            network.tie(free, next(iter(ends), None), price)
    chosen = network.cut()
    return {item for item, number in index.items() if number in chosen}


class _Network:
    """Flow runs from supplies, which pull items in, to demands, which pull them out."""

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
        chosen = {vertex for vertex, balance in enumerate(self.balance) if balance > 0}
        pending = list(chosen)
        while pending:
            fresh = [v for v, room in self.room[pending.pop()].items() if room and v not in chosen]
            chosen.update(fresh)
            pending += fresh
        return chosen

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
        """Add a vertex that is chosen if any member is (inward), or left out if any member is."""
        hub = len(self.balance)
        self.balance.append(0.0)
        self.room.append({})
        for member in members:
            self._edge(*((member, hub) if inward else (hub, member)), math.inf)
        return hub

    def _edge(self, start: int, end: int, room: float) -> None:
        self.room[start][end] = self.room[start].get(end, 0.0) + room
        self.room[end].setdefault(start, 0.0)
