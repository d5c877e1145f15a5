"""Which shards a stream holds, and the room that they take in a cache."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from snugbatch.loading.streaming.phases import Span
from snugbatch.loading.streaming.position import Position
from snugbatch.loading.streaming.sources import Sources
from snugbatch.loading.streaming.window import Window
from snugbatch.storage import remote
from snugbatch.storage.shards import Shard

# The current window, the next one as it nears, and the leftovers of the one before.
_WINDOWS_IN_USE = 2.5


class OpenWindows:
    """The windows that one iteration has in use, each with its shards. Several threads may ask for them."""

    def __init__(
        self, sources: Sources, spans: Sequence[Span], plan: Callable[[Position], Window], first: Window | Position
    ) -> None:
        self._sources, self._spans, self._plan, self._next = sources, spans, plan, first
        self._open: deque[tuple[Window, list[Shard]]] = deque()
        self._lock = threading.Lock()

    def at(self, update: int, *, done: int) -> Window:
        """The window of `update`, planned by the first thread to ask. Those that end within `done` are released."""
        done = min(done, update)  # The stream may have been moved under this iteration.
        with self._lock:
            while not self._open or self._open[-1][0].stop <= update:
                window = self._next if isinstance(self._next, Window) else self._plan(self._next)
                if window.stop > done:
                    self._open.append((window, _hold_shards(self._sources, window, self._spans)))
                self._next = window.end
            while len(self._open) > 1 and self._open[0][0].stop <= done:
                self._open.popleft()
            return next(window for window, _ in self._open if update < window.stop)


def _hold_shards(sources: Sources, window: Window, spans: Sequence[Span]) -> list[Shard]:
    """Hold the shards that the window reads and each source's next group, and start fetching the remote ones."""
    needed: list[Shard] = []
    following: list[Shard] = []
    later = {name for span in spans if span.first >= window.span.stop for name in span.shares}
    for name, order in sources.orders.items():
        cursor, table, taken = window.end.cursors[name], order.data._table, window.taken_from(name)
        needed += map(table.lend, np.flatnonzero(np.bincount(table.shards_of(taken))).tolist())
        if name in later or name in window.span.shares:
            group = order.group_at(cursor, cursor.place)
            reach = group.stop - cursor.place + (name in window.span.shares)
            if name not in later:  # Rather too few than a group that the run never reaches.
                rate = (cursor.place - window.start.cursors[name].place) / window.updates
                reach = min(reach, int(0.9 * rate * (window.span.stop - window.stop)))
            groups = order.groups_between(cursor, cursor.place, cursor.place + reach)
            following += [table.lend(number) for group in groups for number in group.shards.tolist()]
    for shard in (shards := needed + following):
        shard.fetch_ahead()
    return shards


def check_room(
    sources: Sources, spans: Sequence[Span], trial: Callable[[Span], Window], shuffle_shards: int, updates_ahead: int
) -> None:
    """Raise unless the cache holds the groups of the windows in use, and the next. `trial` plans a phase's window."""
    stores = {name: order.data._store for name, order in sources.orders.items()}
    in_use: dict[str, float] = {}
    for span in spans:
        limited = (
            name for name in span.shares if isinstance(store := stores[name], remote.RemoteStore) and store.cache.limit
        )
        if names := list(limited):
            window = trial(span)
            for name in names:
                taken = window.end.cursors[name].place - window.start.cursors[name].place
                in_use[name] = max(in_use.get(name, 1), taken * (_WINDOWS_IN_USE + updates_ahead / window.updates))
    needs = []
    for name, samples in in_use.items():
        order, store = sources.orders[name], stores[name]
        assert isinstance(store, remote.RemoteStore)
        groups = -(-len(order.shards) // shuffle_shards)
        held = (math.ceil(samples * groups / len(order.data)) + 2) * -(-len(order.shards) // groups)
        shards = sorted(
            (order.data._table.shards[number] for number in order.shards.tolist()), key=lambda one: -one.entry.bytes
        )
        needs.append((store, store.room_for(shards[:held])))
    reason = (
        "a stream holds three groups of shuffle_shards shards of each source, or more if an update is large for them"
    )
    remote.check_room(needs, f"{reason}; raise the limit, or lower shuffle_shards")
