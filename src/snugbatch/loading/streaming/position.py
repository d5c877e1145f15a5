"""The saved position of a stream. This is a stored format, so old states must load.

A position lists what has been taken from each source but not delivered. So a resume needs neither the settings, nor
the sources, nor the planner that led to it.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core.types import Array
from snugbatch.loading.state import read_state

FORMAT = "snugbatch stream"
FORMAT_VERSION = 1

# Beyond this many amounts in all cursors, the oldest two stretches are merged, which keeps a state small.
_MOST_AMOUNTS = 2000
_MOST_STATE_BYTES = 1 << 28


class Shuffle(NamedTuple):
    """The seed and `shuffle_shards` that order a source from `first_pass` on."""

    first_pass: int
    seed: int
    shards: int


def _no_places() -> Array:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Cursor:
    """A source's position. A *place* counts through its endless order: pass × samples + the number within the pass."""

    fingerprint: str
    samples: int
    #: The name that the source first had, which its order depends on.
    key: str
    shuffles: tuple[Shuffle, ...] = ()
    #: The first place that has not been taken.
    place: int = 0
    #: The places before it whose samples are still due, rising.
    due: Array = field(default_factory=_no_places)
    #: `[n, 3]`: the place, start and length of what is still due of samples that are partly delivered.
    rests: Array = field(default_factory=lambda: _no_places().reshape(0, 3))
    #: What it has delivered in each of the position's stretches.
    amounts: tuple[int, ...] = ()
    skipped: int = 0
    truncated: int = 0

    @cached_property
    def open_places(self) -> Array:
        """The places that are taken but not wholly delivered, in rising order."""
        return np.union1d(self.due, self.rests[:, 0]) if len(self.rests) else self.due

    @property
    def passes(self) -> float:
        return (self.place - len(self.open_places)) / max(self.samples, 1)

    def shuffle_of(self, number: int) -> Shuffle:
        return next(shuffle for shuffle in reversed(self.shuffles) if shuffle.first_pass <= number)

    def shuffled_by(self, seed: int, shards: int) -> "Cursor":
        """Use this seed and `shuffle_shards` for the passes not yet begun, and drop the shuffles of finished ones."""
        samples = max(self.samples, 1)
        oldest, unbegun = int(self.open_places.min(initial=self.place)) // samples, -(-self.place // samples)
        kept = [shuffle for shuffle in self.shuffles if shuffle.first_pass < unbegun]
        if not kept or kept[-1][1:] != (seed, shards):
            kept.append(Shuffle(unbegun, seed, shards))
        return replace(self, shuffles=tuple(kept[sum(later.first_pass <= oldest for later in kept[1:]) :]))


@dataclass(frozen=True, eq=False)
class Position:
    """Each source's cursor after `update` updates. `stretches` has the first update of each mixture so far."""

    update: int = 0
    cursors: Mapping[str, Cursor] = field(default_factory=dict)
    stretches: tuple[int, ...] = ()
    mixture: str = ""

    def with_mixture(self, mixture: str) -> "Position":
        """Begin a new stretch, unless the last one has that mixture."""
        if mixture == self.mixture:
            return self
        merge = len(self.stretches) > 1 and len(self.stretches) * len(self.cursors) > _MOST_AMOUNTS
        cursors = {
            name: replace(one, amounts=(*((sum(one.amounts[:2]), *one.amounts[2:]) if merge else one.amounts), 0))
            for name, one in self.cursors.items()
        }
        earlier = (self.stretches[0], *self.stretches[2:]) if merge else self.stretches
        return Position(self.update, cursors, (*earlier, self.update), mixture)

    @cached_property
    def text(self) -> str:
        """The position as canonical JSON, by which positions are also compared."""
        cursors = {name: _cursor_to_json(cursor) for name, cursor in self.cursors.items()}
        content = {"update": self.update, "stretches": self.stretches, "mixture": self.mixture, "cursors": cursors}
        return json.dumps(content, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class BegunUpdate:
    """An unfinished update, of which each rank has had `batches`. `digest` is the hash of all its batches."""

    batches: int
    world_size: int
    accumulation: int
    digest: str


@dataclass(frozen=True)
class State:
    position: Position
    #: The start of the window that `position` lies in. Planning it again gives the very same updates.
    window: Position | None = None
    begun: BegunUpdate | None = None


def state_to_json(state: State) -> dict[str, Any]:
    window, begun = state.window and state.window.text, state.begun and astuple(state.begun)
    content = f"[{state.position.text},{window or 'null'},{json.dumps(begun)}]"
    packed = base64.b64encode(zlib.compress(content.encode(), 4)).decode()
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "update": state.position.update, "position": packed}


def state_from_json(value: Any) -> State:
    return read_state(value, _parse, owner="stream", newest={"format_version": FORMAT_VERSION})


def _parse(value: Mapping[str, Any]) -> State:
    if (value["format"], value["format_version"]) != (FORMAT, FORMAT_VERSION):
        raise ValueError("its format is unknown")
    unpacker = zlib.decompressobj()  # zlib has a checksum of its own.
    content = unpacker.decompress(base64.b64decode(value["position"], validate=True), _MOST_STATE_BYTES)
    if not unpacker.eof:
        raise ValueError("it is cut off")
    position, window, begun = json.loads(content)
    state = State(_parse_position(position), window and _parse_position(window), begun and BegunUpdate(*begun))
    if state.position.update != value["update"]:
        raise ValueError("its update is not that of its position")
    return state


def _cursor_to_json(cursor: Cursor) -> dict[str, Any]:
    """Places are saved as the gaps between them, which compress to a few bits each."""
    places, starts, lengths = cursor.rests.T
    rests = [np.diff(places, prepend=0).tolist(), starts.tolist(), lengths.tolist()]
    plain = ("fingerprint", "samples", "key", "shuffles", "place", "amounts", "skipped", "truncated")
    return {
        **{name: getattr(cursor, name) for name in plain},
        "due": np.diff(cursor.due, prepend=0).tolist(),
        "rests": rests,
    }


def _parse_position(value: Any) -> Position:
    cursors = {}
    for name, saved in value["cursors"].items():
        rests = np.array(saved["rests"], np.int64).reshape(3, -1).T.copy()
        rests[:, 0] = rests[:, 0].cumsum()
        shuffles, due = tuple(Shuffle(*one) for one in saved["shuffles"]), np.array(saved["due"], np.int64).cumsum()
        cursors[name] = Cursor(
            **saved | {"shuffles": shuffles, "due": due, "rests": rests, "amounts": (*saved["amounts"],)}
        )
    return Position(value["update"], cursors, tuple(value["stretches"]), value["mixture"])
