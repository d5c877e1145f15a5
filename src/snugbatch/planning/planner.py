"""Makes plans: decide what the epoch delivers, let the strategy group it, and deal the batches to the ranks."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.types import Array
from snugbatch.planning import arranging, version1
from snugbatch.planning.bins import Bins
from snugbatch.planning.checks import check_total, checked_groups, checked_repeats, checked_sizes
from snugbatch.planning.layout import Layout
from snugbatch.planning.limits import within_limits
from snugbatch.planning.ordering import Shuffler
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.plan import Plan
from snugbatch.planning.sequences import Sequences
from snugbatch.planning.shapes import assign_shapes
from snugbatch.planning.strategies import Strategy, check_strategy

# Saved loader states replay plans, so any change to what a plan holds needs a new version.
PLANNER_VERSION = 2

_MOST_RANKS = 2**20
_MOST_EPOCHS = 2**40


def plan(
    sizes: ArrayLike,
    strategy: Strategy,
    *,
    world_size: int = 1,
    accumulation: int = 1,
    seed: int = 0,
    epoch: int = 0,
    shuffle: bool = True,
    repeats: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    phases: Array | None = None,
    sequences: Sequences | None = None,
    version: int = PLANNER_VERSION,
) -> Plan:
    """The batches of one epoch, as a pure function of the arguments.

    Only samples of one of `groups` share a batch. `phases` say, from 0 to 1, how far each sample has come towards its
    next copy, which it gets when its `repeats` take it past 1; by default they follow from seed and epoch. An earlier
    `version` is for replaying a saved state. `share` and packed pairs need the samples' `sequences`.
    """
    strategy = check_strategy(strategy)
    world_size, accumulation = _checked_ranks(world_size, accumulation)
    shuffler = Shuffler(
        whole_number("seed", seed, minimum=None),
        whole_number("epoch", epoch, minimum=0, maximum=_MOST_EPOCHS),
        bool(one_of("shuffle", shuffle, (True, False))),
    )
    sizes = _as_columns(sizes, strategy)
    repeats = None if repeats is None else checked_repeats(repeats, len(sizes))
    groups = None if groups is None else checked_groups(groups, len(sizes), strategy)
    if not shuffler.shuffle:
        repeats = None

    pieces, skipped, sample_shapes = _admit(_ever_drawn(sizes, repeats), sizes, strategy, sequences)
    if repeats is not None:
        pieces = pieces.repeated(repeats, shuffler.seed, shuffler.epoch, phases)
        del repeats, phases
    return _arrange(
        pieces, sizes, groups, skipped, sample_shapes, strategy, world_size, accumulation, shuffler, version
    )


def plan_truncated(
    sizes: ArrayLike,
    strategy: Strategy,
    *,
    world_size: int,
    accumulation: int,
    shuffle: bool,
    repeats: ArrayLike | None,
) -> Plan:
    """Refuses what `plan` would, and plans only the samples that get truncated, which takes a fraction of the time."""
    _checked_ranks(world_size, accumulation)
    sizes = _as_columns(sizes, strategy)
    pieces = _ever_drawn(sizes, None if repeats is None else checked_repeats(repeats, len(sizes)))
    if not strategy.resizes:
        pieces, _ = within_limits(pieces, sizes, strategy)
    nothing = np.empty(0, np.int64)
    pieces = pieces.take(nothing) if pieces.truncated is None else pieces.where(pieces.truncated)
    return _arrange(pieces, sizes, None, nothing, None, strategy, 1, 1, Shuffler(0, 0, shuffle), PLANNER_VERSION)


def plan_rest(
    plan: Plan,
    steps_done: int,
    strategy: Strategy,
    *,
    world_size: int = 1,
    accumulation: int = 1,
    sizes: ArrayLike | None = None,
    sequences: Sequences | None = None,
) -> Plan:
    """A plan of exactly what `plan` has not delivered after `steps_done` steps, under other settings.

    What was skipped or cut off stays so. What is left must meet the new limits, and `overlong` applies to it afresh.
    Under `Padded`, `sizes` may give samples other sizes from here on, such as a draw that fits the new limits.
    `sequences` are needed if the new strategy differs in `share` or `distinct`.
    """
    if check_strategy(strategy).name != plan.strategy.name:
        raise ValueError(f"an epoch begun with {plan.strategy.name} cannot go on with {strategy}")
    world_size, accumulation = _checked_ranks(world_size, accumulation)
    steps_done = whole_number("steps_done", steps_done, minimum=0, maximum=len(plan))

    layout = plan._layout
    first = layout.first_entry(steps_done * plan.world_size)
    left = layout.bins.entries[first:]
    if layout.filler is not None:
        left = left[~layout.filler[first:]]
    pieces, planned_sizes = plan._pieces.take(np.sort(left)).joined(), plan._sizes
    if sizes is not None:
        planned_sizes = _as_columns(sizes, strategy)
        if not strategy.pads or planned_sizes.shape != plan._sizes.shape:
            raise ValueError("new sizes need Padded, and the shape of the old ones")
        pieces = pieces.resized(plan._sizes, planned_sizes)

    pieces, skipped, sample_shapes = _admit(pieces, planned_sizes, strategy, sequences or pieces.sequences)
    skipped = np.union1d(plan.skipped, skipped)
    shuffler = Shuffler(plan.seed, plan.epoch, plan.shuffle, plan._stretch + 1)
    version = plan._version if version1.knows(strategy) else PLANNER_VERSION
    return _arrange(
        pieces,
        planned_sizes,
        plan._groups,
        skipped,
        sample_shapes,
        strategy,
        world_size,
        accumulation,
        shuffler,
        version,
    )


def _as_columns(sizes: ArrayLike, strategy: Strategy) -> Array:
    checked = checked_sizes(sizes, strategy)
    return checked[:, None] if checked.ndim == 1 else checked


def _ever_drawn(sizes: Array, repeats: Array | None) -> Pieces:
    """Limits apply to every sample that some epoch will draw, so that no error waits for a later one."""
    return Pieces(sizes) if repeats is None else Pieces(sizes).where(repeats > 0)


def _checked_ranks(world_size: int, accumulation: int) -> tuple[int, int]:
    world_size = whole_number("world_size", world_size, maximum=_MOST_RANKS)
    return world_size, whole_number("accumulation", accumulation, maximum=16 * _MOST_RANKS // world_size)


def _admit(
    pieces: Pieces, sizes: Array, strategy: Strategy, sequences: Sequences | None
) -> tuple[Pieces, Array, Array | None]:
    """The pieces at the lengths that they will be delivered at, the samples skipped, and each image's shape."""
    pieces = replace(pieces, sequences=sequences or Sequences())
    if strategy.shares != (pieces.prefixes is not None):
        raise ValueError("share must know how the samples start; plan Tokens or Preferences, and not their sizes")
    if strategy.pads and strategy.distinct and pieces.sequences.subjects is None:
        raise ValueError("distinct must know the samples' subjects; plan a store, and not its sizes")
    if not strategy.resizes:
        return *within_limits(pieces, sizes, strategy), None
    # All the images have a say, drawn this epoch or not, so that none ever moves to another shape.
    shapes, choices = assign_shapes(sizes.astype(np.int64), strategy)
    sample_shapes = shapes.astype(np.int32)[choices]
    lengths = sample_shapes if pieces.samples is None else sample_shapes[pieces.samples]
    return Pieces(lengths, pieces.samples, pieces.copies), np.empty(0, np.int64), sample_shapes


def _arrange(
    pieces: Pieces,
    sizes: Array,
    groups: Array | None,
    skipped: Array,
    sample_shapes: Array | None,
    strategy: Strategy,
    world_size: int,
    accumulation: int,
    shuffler: Shuffler,
    version: int,
) -> Plan:
    check_total(pieces.lengths)
    if len(pieces):
        arrange = version1.arrange if version == 1 and version1.knows(strategy) else arranging.arrange
        of_pieces = groups if groups is None or pieces.samples is None else groups[pieces.samples]
        pieces, layout = arrange(pieces, of_pieces, strategy, world_size, accumulation, shuffler)
    else:
        nothing = Bins(np.empty(0, np.int32), np.zeros(1, np.int32))
        layout = Layout(nothing, batch_rows=nothing.offsets, shapes=pieces.lengths)
    return Plan(
        strategy=strategy,
        world_size=world_size,
        accumulation=accumulation,
        seed=shuffler.seed,
        epoch=shuffler.epoch,
        shuffle=shuffler.shuffle,
        skipped=skipped,
        _version=version,
        _stretch=shuffler.stretch,
        _sizes=sizes,
        _groups=groups,
        _sample_shapes=sample_shapes,
        _pieces=pieces,
        _layout=layout,
    )
