"""The cheapest way to switch some items and keep the others, as a minimum cut."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence

FORBIDDEN = 1 << 200
_SWITCHED, _KEPT = object(), object()


class Choice:
    """A sum of costs, each paid if any of some items is kept or switched."""

    def __init__(self) -> None:
        self._capacity: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self.cost_of_keeping = 0
        """The sum if nothing is switched."""

    def _edge(self, switched: Hashable, kept: Hashable, cost: int) -> None:
        self._capacity[switched][kept] = self._capacity[switched].get(kept, 0) + cost
        self._capacity[kept].setdefault(switched, 0)

    def if_any_kept(self, items: Sequence[Hashable], cost: int, while_switched: Hashable = _SWITCHED) -> None:
        if cost and items:
            hub = items[0] if len(items) == 1 else object()
            self._edge(while_switched, hub, cost)
            for item in items if len(items) > 1 else ():
                self._edge(hub, item, FORBIDDEN)
            self.cost_of_keeping += cost * (while_switched is _SWITCHED)

    def if_any_switched(self, items: Sequence[Hashable], cost: int, while_kept: Hashable = _KEPT) -> None:
        if cost and items:
            hub = items[0] if len(items) == 1 else object()
            self._edge(hub, while_kept, cost)
            for item in items if len(items) > 1 else ():
                self._edge(item, hub, FORBIDDEN)

    def _reach(self, start: Hashable, *, forward: bool) -> dict[Hashable, Hashable]:
        """Each vertex that spare capacity connects with `start`, and the one before it on the way."""
        capacity, previous, queue = self._capacity, {start: start}, deque([start])
        while queue:
            here = queue.popleft()
            for there, spare in capacity[here].items():
                if there not in previous and (spare if forward else capacity[there][here]):
                    previous[there] = here
                    if there is _KEPT:
                        return previous
                    queue.append(there)
        return previous

    def solve(self, items: Iterable[Hashable]) -> tuple[int, set[Hashable], set[Hashable]]:
        """The least sum, and the smallest and the largest set of switched items that reach it."""
        capacity, total = self._capacity, 0
        while _KEPT in (previous := self._reach(_SWITCHED, forward=True)):
            path, here = [], _KEPT
            while here is not _SWITCHED:
                path.append((previous[here], here))
                here = previous[here]
            flow = min(capacity[a][b] for a, b in path)
            total += flow
            for a, b in path:
                capacity[a][b] -= flow
                capacity[b][a] += flow
        everything = set(items)
        return total, everything & previous.keys(), everything - self._reach(_KEPT, forward=False).keys()
