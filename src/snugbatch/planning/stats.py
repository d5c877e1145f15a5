"""What a plan delivers and what it wastes."""

from dataclasses import InitVar, asdict, dataclass
from typing import Any

import numpy as np

from snugbatch.core.checks import real_number
from snugbatch.core.types import Array
from snugbatch.planning.layout import Layout
from snugbatch.planning.loads import batch_loads, cost
from snugbatch.planning.ordering import sort_by_columns
from snugbatch.planning.pieces import Pieces
from snugbatch.planning.shapes import crop_fractions
from snugbatch.planning.strategies import AspectBuckets, Strategy


@dataclass(frozen=True)
class Bucket:
    width: int
    height: int
    samples: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The figures of one epoch, over all ranks. Shares are fractions."""

    samples: int
    """Samples delivered: each repeat counts, and no filler does."""
    steps: int
    """Batches on each rank."""
    fill: float
    """Real size ÷ batch area. A shared token counts once."""
    reuse: float = 1.0
    """The samples' tokens ÷ the tokens that are computed. It is above 1 only under `share`."""
    padding: tuple[float, ...]
    """For each column, the share of its area that is not real."""
    idle: float
    """The share of their time that ranks wait for the slowest of each update, if time goes with area."""
    tokens: int
    """The real size delivered, over all columns; pixels under `AspectBuckets`."""
    skipped: int
    truncated: int
    tokens_cut: int
    """What truncation loses."""
    split: int
    repeated: int
    fillers: int
    shapes: int
    """How many different shapes the batches have."""
    crop: float = 0.0
    """The mean share of an image that is cut away."""
    over_max_crop: int = 0
    enlarged: int = 0
    buckets: tuple[Bucket, ...] = ()
    _loads: InitVar[Array | None] = None
    """`[updates, ranks, 2]`. It is no field, so that the fields stay plain values."""

    def __post_init__(self, _loads: Array | None) -> None:
        object.__setattr__(self, "_loads", _loads)

    def idle_at(self, crossover: float) -> float:
        """`idle` with attention counted: if a sequence of length s costs s + s² ÷ `crossover`.

        For a transformer, `crossover` is about six times its width. Padded samples count at their padded length.
        """
        loads, crossover = vars(self)["_loads"], real_number("crossover", crossover, minimum=1)
        return self.idle if loads is None else _idle(cost(loads, crossover))

    def as_dict(self) -> dict[str, Any]:
        """The same figures as plain JSON values."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}


def measure(
    strategy: Strategy,
    ranks: tuple[int, int],
    sizes: Array,
    pieces: Pieces,
    layout: Layout,
    *,
    resumed: bool,
    **counts: Any,
) -> Stats:
    """`ranks` is (accumulation, world size). `counts` are the lengths of the plan's lists of samples."""
    slots, shapes = layout.slots_and_shapes(strategy)
    costs = (slots * strategy.areas(shapes)).reshape(-1, *ranks).sum(axis=1)
    computed = pieces.computed()
    if strategy.resizes:
        real, areas = [int(pieces.lengths.prod(axis=1, dtype=np.int64).sum())], [float(costs.sum())]
    else:
        real = [int(column.sum(dtype=np.int64)) for column in computed.T]
        areas = [float((slots * column.astype(np.float64)).sum()) for column in shapes.T]
    tokens = sum(real) if pieces.shared is None else int(pieces.tokens().sum(dtype=np.int64))

    return Stats(
        samples=_deliveries(pieces, resumed=resumed),
        steps=len(costs) * ranks[0],
        fill=_share(sum(real), sum(areas)),
        padding=tuple(1 - _share(part, area) for part, area in zip(real, areas, strict=True)),
        idle=_idle(costs),
        reuse=tokens / sum(real) if tokens else 1.0,
        tokens=tokens,
        tokens_cut=_tokens_cut(sizes, pieces),
        shapes=len(sort_by_columns(slots[:, None] if strategy.packs else shapes)[1]) - 1 if len(layout) else 0,
        _loads=batch_loads(layout, computed, strategy).reshape(-1, *ranks, 2).sum(axis=1),
        **counts | (_crops(sizes, pieces, strategy) if strategy.resizes and len(pieces) else {}),
    )


def _idle(costs: Array) -> float:
    """The share of their time that ranks wait, given what each has to do in each update, `[updates, ranks]`."""
    return 1 - _share(float(costs.sum()), float(costs.max(axis=1).sum()) * costs.shape[1])


def _share(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if whole else 1.0


def _deliveries(pieces: Pieces, *, resumed: bool) -> int:
    """How many (sample, copy) the pieces are of. After a resume, a sample's first piece may be gone."""
    if pieces.starts is None:
        return len(pieces)
    if resumed:
        return int(np.count_nonzero(np.diff(np.sort(pieces.owners()), prepend=-1)))
    return len(pieces) - int(np.count_nonzero(pieces.starts))


def _tokens_cut(sizes: Array, pieces: Pieces) -> int:
    if pieces.truncated is None:
        return 0
    cut = np.flatnonzero(pieces.truncated)
    before = 0 if pieces.starts is None else int(pieces.starts[cut].sum(dtype=np.int64))
    return int((sizes[pieces.samples_of(cut)] - pieces.lengths[cut]).sum(dtype=np.int64)) - before


def _crops(sizes: Array, pieces: Pieces, strategy: AspectBuckets) -> dict[str, Any]:
    shapes = pieces.lengths
    originals = sizes if pieces.samples is None else sizes[pieces.samples]
    crops = crop_fractions(originals, shapes)
    order, runs = sort_by_columns(shapes)
    counted = zip(shapes[order[runs[:-1]]].tolist(), np.diff(runs).tolist(), strict=True)
    buckets = [Bucket(width, height, samples) for (width, height), samples in counted]
    return {
        "crop": float(crops.mean()),
        "over_max_crop": int(np.count_nonzero(crops > strategy.max_crop + 1e-9)),
        "enlarged": int(np.count_nonzero((shapes > originals).any(axis=1))),
        "buckets": tuple(sorted(buckets, key=lambda bucket: bucket.width / bucket.height)),
    }
