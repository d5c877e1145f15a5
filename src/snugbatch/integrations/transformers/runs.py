"""Where a run of Trainer differs between a loader, which has epochs, and a stream, which is all one."""

import math
from typing import TypeAlias

from snugbatch.core.problems import count
from snugbatch.core.types import Batch
from snugbatch.datasets.epochs import plan
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream
from snugbatch.planning.strategies import Packed


class LoaderRun:
    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def rewind(self) -> None:
        """For a run without a checkpoint: to the start, unless a state has just been loaded."""
        self.loader.set_epoch(self.loader.epoch if self.loader._resuming else 0)

    def last_update(self, done: int, *, max_steps: int, epochs: float) -> int:
        """Trainer's count at the end of the run, given that it has `done` so many updates."""
        loader, repeats = self.loader, self.loader.data.repeats()
        # An epoch of fractional repeats may be empty by chance, and the next one not.
        if len(loader) == 0 and (repeats is None or not repeats.any() or loader.plan.stats.skipped):
            raise ValueError("train_loader has no batch: its data is empty, or the strategy skips every sample")
        if max_steps > 0:
            return max_steps
        whole, begun = loader.total_updates(math.floor(epochs)), loader.total_updates(math.ceil(epochs))
        behind = loader.total_updates(loader.epoch) + loader.step // loader.accumulation
        if not (last := done + max(whole + math.ceil(epochs % 1 * (begun - whole)) - behind, 0)):
            raise ValueError(
                f"there is nothing to train on: num_train_epochs is {epochs:g}, and train_loader is at step "
                f"{loader.step} of epoch {loader.epoch}"
            )
        return last

    def begin_epoch(self) -> None:
        while self.loader.remaining == 0:
            self.end_epoch()

    def end_epoch(self) -> None:
        self.loader.set_epoch(self.loader.epoch + 1)

    def end(self) -> None:
        self.loader._resuming = False  # Even if the checkpoint left nothing to do, the next run starts afresh.

    def epochs_behind(self) -> float:
        loader = self.loader
        return loader.epoch + (loader.step / len(loader) if loader.step else 0.0)

    def epochs_begun(self, epochs: float) -> int:
        return math.ceil(epochs)

    def samples_an_update(self) -> int:
        return round(self.loader.plan.stats.samples * self.loader.accumulation / max(len(self.loader.plan), 1))

    def packed_examples(self) -> list[Batch]:
        """A batch with the keys that packed ones will have, if any will be packed."""
        return [self.loader[-1]] if self.loader.strategy.packs and len(self.loader) else []


class StreamRun:
    """As `LoaderRun`. A stream goes on from where it is to the end of its phases, whatever `num_train_epochs` says."""

    def __init__(self, stream: Stream) -> None:
        self.loader = stream

    def last_update(self, done: int, *, max_steps: int, epochs: float) -> int:
        last = done + (len(self.loader) - self.loader.step) // self.loader.accumulation
        if max_steps > last or not last:
            raise ValueError(
                f"the stream's phases end after {count(last, 'update')} of this run, which is too few"
                f"{f' for max_steps={max_steps}' * (max_steps > 0)}; give them more"
            )
        return max_steps if max_steps > 0 else last

    def _nothing(self) -> None:
        pass

    rewind = begin_epoch = end_epoch = end = _nothing

    def epochs_behind(self) -> float:
        return self.loader.step / len(self.loader)

    def epochs_begun(self, epochs: float) -> int:
        return 1

    def samples_an_update(self) -> int:
        return len(self.loader.samples_at(min(self.loader.step, len(self.loader) - 1) // self.loader.accumulation))

    def packed_examples(self) -> list[Batch]:
        if not any(strategy.packs for strategy in self.loader._strategies):
            return []
        sample = next(data for data in self.loader.sources.values() if len(data)).select([0])
        # The row has room for both sides of a pair.
        return [sample.collate(plan(sample, Packed(2 * max(int(sample.sizes().max()), 1))).batch(0))]


Run: TypeAlias = LoaderRun | StreamRun


def run_of(loader: Loader | Stream) -> Run:
    return LoaderRun(loader) if isinstance(loader, Loader) else StreamRun(loader)
