"""Choosing one of two sides for many things at once, by a minimum cut.

It places casts between narrow and wide nodes, and Transposes between layouts.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence


def cheapest_choice[T: Hashable](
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
        """Search outwards until there is supply enough, and move all of it as near as it goes."""
        balance, room = self.balance, self.room
        toward, reached, found = {demand: demand}, [demand], 0.0
        for vertex in reached:
            if balance[vertex] > 0 and (found := found + balance[vertex]) >= -balance[demand]:
                break
            for other in room[vertex]:
                if other not in toward and other not in spent and room[other][vertex] > 0:
                    toward[other] = vertex
                    reached.append(other)
        if not found:
            spent.update(toward)
        for vertex in reached[:0:-1]:
            nearer = toward[vertex]
            if (amount := min(balance[vertex], room[vertex][nearer])) > 0:
                room[vertex][nearer] -= amount
                room[nearer][vertex] += amount
                balance[vertex] -= amount
                balance[nearer] += amount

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
