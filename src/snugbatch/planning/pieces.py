"""What an epoch has to deliver: a list of (sample, copy, token range)."""

from dataclasses import dataclass, replace

import numpy as np

from snugbatch.core.jit import kernel
from snugbatch.core.randomness import draw, stream_key, uniform
from snugbatch.core.types import Array
from snugbatch.planning.checks import check_entry_count
from snugbatch.planning.ordering import any_column, in_units
from snugbatch.planning.sequences import Prefixes, Sequences


@dataclass(frozen=True, eq=False)
class Pieces:
    """One row a piece. A column that is None has its plain value throughout, so an ordinary epoch stores none."""

    lengths: Array
    """`[p, k]`"""
    samples: Array | None = None
    """None: piece i is of sample i."""
    copies: Array | None = None
    starts: Array | None = None
    truncated: Array | None = None
    rounds: Array | None = None
    """Which part of the epoch each copy is due in."""
    sequences: Sequences = Sequences()  # noqa: RUF009 (It is frozen.)
    """By sample, not by piece."""
    shared: Array | None = None
    """Once they are in rows under `share`: how many of its first tokens each takes from the piece before it."""

    def __len__(self) -> int:
        return len(self.lengths)

    def samples_of(self, chosen: Array) -> Array:
        return chosen if self.samples is None else self.samples[chosen]

    def take(self, chosen: Array, lengths: Array | None = None) -> "Pieces":
        """The pieces at the given positions, with new lengths if those are given."""
        columns = self.copies, self.starts, self.truncated, self.rounds
        copies, starts, truncated, rounds = (None if column is None else column[chosen] for column in columns)
        lengths = self.lengths[chosen] if lengths is None else lengths
        return Pieces(lengths, self.samples_of(chosen), copies, starts, truncated, rounds, self.sequences)

    @property
    def prefixes(self) -> Prefixes | None:
        return self.sequences.prefixes

    def tokens(self, multiple_of: int = 1) -> Array:
        """`[p, k]`: the lengths, or for pairs those of both sequences together, each rounded up to a multiple."""
        if (shorter := self.sequences.shorter) is None:
            return self.lengths
        others = np.minimum(shorter[self.samples_of(np.arange(len(self))), None], self.lengths)
        both: Array = multiple_of * (in_units(self.lengths, multiple_of) + in_units(others, multiple_of))
        return both

    def shareable(self) -> Array:
        """How many of its first tokens each could share, if it started like another. The rest of a sample has none."""
        assert self.prefixes is not None
        most: Array = np.maximum(self.lengths[:, 0].astype(np.int64) - self.prefixes.closing, 0)
        return most if self.starts is None else most * (self.starts == 0)

    def tree_sizes(self) -> Array:
        """Under `share`, the room that each takes alone. A pair holds its prompt once."""
        assert self.prefixes is not None
        sizes = self.tokens()[:, 0].astype(np.int64)
        if self.sequences.shorter is not None:
            sizes -= np.minimum(self.prefixes.longest(self.samples_of(np.arange(len(self)))), self.shareable())
        return sizes

    def computed(self) -> Array:
        """`[p, k]`: the tokens that a model runs on for each."""
        return self.tokens() if self.shared is None else (self.tree_sizes() - self.shared)[:, None]

    def where(self, mask: Array) -> "Pieces":
        return self if mask.all() else self.take(np.arange(len(self), dtype=np.int32)[mask])

    def repeated(self, repeats: Array, seed: int, epoch: int, phases: Array | None) -> "Pieces":
        """Each sample as often as its repeats give it in this epoch."""
        if phases is None:
            counts = np.empty(len(repeats), np.int32)
            _count_copies(stream_key(seed, 0, "plan/repeats"), repeats, epoch, counts)
        else:
            counts = repeats.astype(np.int32)
            counts += phases >= 1 - (repeats - counts)
        if self.samples is not None:
            counts = counts[self.samples]
        check_entry_count(int(counts.sum(dtype=np.int64)))
        chosen = np.repeat(np.arange(len(self), dtype=np.int32), counts)
        copies = np.arange(len(chosen), dtype=np.int32)
        copies -= (np.cumsum(counts, dtype=np.int32) - counts)[chosen]
        return replace(self.take(chosen), copies=copies)

    def cut(self, order: Array, *, longest: int, every: int | None = None, step: int = 1) -> tuple["Pieces", Array]:
        """Join the pieces in that order, cut a row off `every` so many tokens, and cut what is over `longest`.

        Each piece takes up a multiple of `step`, which `every` and `longest` are too. Also gives the offsets
        of the rows among the new pieces.
        """
        whole = self.lengths[:, 0][order]  # Gathered here, the cache misses overlap.
        total = step * int(in_units(whole, step).sum(dtype=np.int64))
        every = every or total + 1
        rows = max(1, -(-total // every))
        most = len(self) + rows - 1 + (int(((whole - 1).clip(0) // np.int64(longest)).sum()) if longest < every else 0)
        check_entry_count(most)
        parents, row_offsets = np.empty(most, np.int32), np.zeros(rows + 1, np.int32)
        starts, lengths = np.empty(most, whole.dtype), np.empty(most, whole.dtype)
        _cut(whole, order, every, longest, step, parents, starts, lengths, row_offsets)
        del whole
        made = row_offsets[-1]
        parents, starts, lengths = parents[:made], starts[:made], lengths[:made]

        pieces = self.take(parents, lengths[:, None])
        if pieces.truncated is not None:
            pieces.truncated[:-1] &= parents[:-1] != parents[1:]
        if pieces.starts is not None:
            starts += pieces.starts
        return replace(pieces, starts=starts), row_offsets

    def no_longer_than(self, longest: int) -> "Pieces":
        if int(self.lengths.max()) <= longest:
            return self
        return self.cut(np.arange(len(self), dtype=np.int32), longest=longest)[0]

    def rounds_at(self, longest: int) -> Array | None:
        """The rounds, where a sample that was cut every `longest` tokens goes on to the next with each piece."""
        if self.rounds is None or self.starts is None:
            return self.rounds
        rounds: Array = (self.rounds + self.starts // np.int64(longest)) % (int(self.rounds.max()) + 1)
        return rounds.astype(np.uint8)

    def joined(self) -> "Pieces":
        """In the order of the samples, with pieces that touch made one."""
        if self.starts is None or not len(self):
            return self
        owners = self.owners()
        order = np.lexsort((self.starts, owners)).astype(np.int32)
        owners, starts, lengths = owners[order], self.starts[order], self.lengths[order, 0]
        apart = (owners[1:] != owners[:-1]) | (starts[1:] != starts[:-1] + lengths[:-1])
        firsts, lasts = np.flatnonzero(np.append(True, apart)), np.flatnonzero(np.append(apart, True))
        spans = starts[lasts] + lengths[lasts] - starts[firsts]
        return replace(self.take(order[lasts], spans[:, None]), starts=starts[firsts])

    def resized(self, before: Array, after: Array) -> "Pieces":
        """For samples that are not split: each cell whose size has changed is whole again, at its new size."""
        samples = self.samples_of(np.arange(len(self)))
        sizes = after[samples]
        lengths = np.where(sizes == before[samples], self.lengths, sizes)
        return replace(self, lengths=lengths, truncated=any_column(lengths < sizes))

    def owners(self) -> Array:
        """For each piece, its sample × 2³¹ + its copy."""
        samples = self.samples_of(np.arange(len(self))).astype(np.int64)
        owners: Array = (samples << 31) + (0 if self.copies is None else self.copies)
        return owners


@kernel
def _count_copies(key: np.uint64, repeats: Array, epoch: int, counts: Array) -> None:
    """The fraction adds up over the epochs from a random start, and each whole number it passes is one more copy."""
    for sample in range(len(repeats)):
        whole = int(repeats[sample])
        part, phase = repeats[sample] - whole, uniform(draw(key, sample, 0))
        counts[sample] = whole + int(phase + part * (epoch + 1)) - int(phase + part * epoch)


@kernel
def _cut(
    whole: Array,
    order: Array,
    every: int,
    longest: int,
    step: int,
    parents: Array,
    starts: Array,
    lengths: Array,
    rows: Array,
) -> None:
    made, row, room = 0, 1, every
    for i in range(len(order)):
        start, left = 0, whole[i]
        while True:
            if left and not room:
                rows[row] = made
                row, room = row + 1, every
            length = min(left, min(room, longest))
            parents[made], starts[made], lengths[made] = order[i], start, length
            made, start, left = made + 1, start + length, left - length
            room -= length if step == 1 else -(-length // step) * step
            if not left:
                break
    rows[row] = made
