"""A position in a run of planned epochs, which can be saved and restored."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from snugbatch.core.checks import one_of, whole_number
from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.datasets.epochs import check_epochs, passes_an_epoch, strategy_for
from snugbatch.datasets.protocol import Dataset
from snugbatch.loading.base import BaseLoader
from snugbatch.loading.dataloaders import check_not_shared_out
from snugbatch.loading.epoch import Epoch, changed_sizes_error
from snugbatch.loading.state import PartialEpoch, Passes, Settings, State, state_from_json, state_to_json
from snugbatch.planning.plan import Plan
from snugbatch.planning.strategies import Strategy

T = TypeVar("T")


class Schedule(BaseLoader):
    """The epochs of a `Loader` or a `BatchSampler`, which differ only in what they hand over at each step."""

    def __init__(self, data: Dataset, strategy: Strategy, *, shuffle: bool, **options: Any) -> None:
        super().__init__(**options)
        self._data, self._strategy = data, strategy_for(data, strategy)
        self._shuffle = bool(one_of("shuffle", shuffle, (False, True)))
        # Bad data is found now. A plan waits until it is needed, since a resume may go to another epoch.
        ranks = {"world_size": self._world_size, "accumulation": self._accumulation}
        check_epochs(data, self._strategy, seed=self._seed, shuffle=self._shuffle, **ranks)

        # The passes by which epochs under other weights have put each source of a mix ahead.
        self._head_starts = (0.0,) * len(passes_an_epoch(data, self._strategy))
        self._epoch = self._whole_epoch(0)
        self._resuming = False  # True from `load_state_dict` until a batch is handed over.
        self._lengths: dict[int, int] = {}  # of whole epochs
        self._resumed_lengths: dict[int, int] = {}  # of epochs that were begun under other settings
        self._reported_lengths: set[int] = set()  # by `len`, which a training loop may have kept

    @property
    def data(self) -> Dataset:
        return self._data

    @property
    def strategy(self) -> Strategy:
        return self._strategy

    @property
    def epoch(self) -> int:
        """The current epoch. It advances when its last batch is handed over."""
        return self._epoch.number

    @property
    def remaining(self) -> int:
        """The batches of the current epoch that follow `step`."""
        return len(self) - self._step

    @property
    def plan(self) -> Plan:
        """The current epoch's plan. After a resume under other settings, the plan of what was left."""
        return self._epoch.plan

    def __len__(self) -> int:
        """The batches of the whole current epoch on each rank."""
        check_not_shared_out(self._world_size)
        self._reported_lengths.add(length := self._epoch.length)
        return length

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Just after `load_state_dict`, the loaded epoch keeps its position."""
        epoch = whole_number("epoch", epoch, minimum=0)
        if self._resuming and epoch < self.epoch:
            raise ValueError(
                f"set_epoch({epoch}) would repeat data, since the loaded state is in epoch {self.epoch}; "
                "loop over range(loader.epoch, epochs)"
            )
        if not (self._resuming and epoch == self.epoch):
            self._warn_of_stale_length()
            self._seek(self._reuse(self._whole_epoch(epoch)), 0, resuming=False)
            self._resumed_lengths = {number: n for number, n in self._resumed_lengths.items() if number < epoch}

    def total_updates(self, epochs: int) -> int:
        """The optimizer updates in the first `epochs` epochs, for a learning rate schedule. Plans each of them."""
        epochs = whole_number("epochs", epochs, minimum=0)
        return sum(map(self._length_of, range(epochs))) // self.accumulation

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, whatever world size, accumulation or budget it was saved under.

        A state that is refused changes nothing.
        """
        saved = state_from_json(state)
        if saved.fingerprint != self._data.fingerprint:
            raise DataError(
                f"the state was saved on other data: its fingerprint is {quote(saved.fingerprint)}, and this data's is "
                f"{quote(self._data.fingerprint)}; open the same data, or start without the state"
            )
        if saved.strategy_type != self.strategy.name:
            raise ValueError(
                f"the state was saved under the strategy {quote(saved.strategy_type)} and cannot go on under "
                f"{self.strategy.name!r}; a strategy's options may change, but not its class"
            )
        rates = passes_an_epoch(self._data, self.strategy)
        passes = saved.passes if saved.passes and saved.passes.rates else Passes(rates, (0.0,) * len(rates))
        if len(passes.rates) != len(rates):
            raise DataError(f"the state is of a mix of {len(passes.rates)} sources, and this data has {len(rates)}")
        continuation = None if saved.begun is None else self._continuation(saved.epoch, saved.begun, passes.head_starts)
        head_starts = passes.head_starts_for(rates, saved.epoch + bool(saved.begun))
        if head_starts != self._head_starts:
            self._head_starts, self._lengths = head_starts, {}
        if continuation is None:
            self._seek(self._reuse(self._whole_epoch(saved.epoch)), 0, resuming=True)
        else:
            self._seek(*continuation, resuming=True)
            self._resumed_lengths[saved.epoch] = len(self)

    @property
    def _settings(self) -> Settings:
        return Settings(self._strategy, self._world_size, self._accumulation)

    def _replan(self, world_size: int, accumulation: int) -> None:
        loaded = self._state_at(self._epoch, self._step) if self._resuming else None
        self._world_size, self._accumulation, self._lengths = world_size, accumulation, {}
        if loaded is None:
            self.set_epoch(self.epoch)
        else:
            self.load_state_dict(loaded)

    def _state_at(self, epoch: Epoch, step: int) -> dict[str, Any]:
        state = State(self._data.fingerprint, self.strategy.name, epoch.number, epoch.progress_at(step), epoch.passes)
        return state_to_json(state)

    def _continuation(self, number: int, begun: PartialEpoch, head_starts: tuple[float, ...]) -> tuple[Epoch, int]:
        """The epoch that finishes a begun one, and the step at which it goes on."""
        last = begun.stretches[-1]
        if last.settings == self._settings:
            earlier, steps = begun.stretches[:-1], last.steps
        elif part := last.steps % last.settings.accumulation:
            raise ValueError(
                f"the state was saved in the middle of an update, after {part} of its "
                f"{count(last.settings.accumulation, 'batch', 'batches')}, so it needs the settings that it was saved "
                f"under: {last.settings.strategy}, world_size={last.settings.world_size}, "
                f"accumulation={last.settings.accumulation}; to change them, save after an optimizer step"
            )
        elif begun.planner > 1 and last.settings.same_updates(self._settings):
            earlier, steps = begun.stretches[:-1], last.steps // last.settings.accumulation * self.accumulation
        else:
            earlier, steps = begun.stretches, 0
        epoch = self._reuse(
            Epoch(self._data, number, begun.seed, begun.shuffle, self._settings, earlier, begun.planner, head_starts)
        )
        if epoch.sizes_digest != begun.sizes_digest or (steps and steps >= len(epoch.plan)):
            raise changed_sizes_error(number)
        return epoch, epoch.first_step + steps

    def _iteration_start(self) -> tuple[Epoch, int]:
        """The epoch and step at which a new iteration starts."""
        self._check_ranks()
        self._warn_of_stale_length()
        return (self._epoch, self._step) if self._resuming else (self._whole_current_epoch(), 0)

    def _warn_of_stale_length(self) -> None:
        """Warn if the epoch is being left after just as many steps as `len` gave for another one."""
        if self._step and self._step in self._reported_lengths and not self._resuming:
            warn(
                f"epoch {self.epoch} was left after {self._step:,} of its {self._epoch.length:,} steps, which is what "
                "len(loader) gave for another epoch: the training loop seems to keep a stale length, and loses the "
                "rest; read len(loader) in each epoch, or use the Trainer or DataModule of snugbatch.integrations"
            )

    def _hand_over(self, items: Iterable[T], epoch: Epoch, start: int, following: Epoch) -> Iterator[T]:
        """Yield an item for each step from `start`, and advance the position: with the last item, to `following`."""
        seeks, length = self._seeks, epoch.length
        if start == length:
            self._move(following, 0)
        for done, item in enumerate(items, start + 1):
            self._check_unmoved(seeks)
            if done < length:
                self._move(epoch, done)
            else:
                self._move(following, 0)
            yield item

    def _seek(self, epoch: Epoch, step: int, *, resuming: bool) -> None:
        self._seeks += 1
        self._move(epoch, step)
        self._resuming = resuming

    def _move(self, epoch: Epoch, step: int) -> None:
        self._epoch, self._step, self._resuming = epoch, step, False

    def _whole_epoch(self, number: int) -> Epoch:
        return Epoch(self._data, number, self._seed, self._shuffle, self._settings, head_starts=self._head_starts)

    def _whole_current_epoch(self) -> Epoch:
        return self._reuse(self._whole_epoch(self.epoch))

    def _reuse(self, epoch: Epoch) -> Epoch:
        """Swap `epoch` for the current one if they are equal, since that one may be planned already."""
        return self._epoch if epoch == self._epoch else epoch

    def _length_of(self, number: int) -> int:
        if number == self.epoch:
            return len(self)
        if number in self._resumed_lengths:
            return self._resumed_lengths[number]
        if number not in self._lengths:
            self._lengths[number] = self._whole_epoch(number).length
        return self._lengths[number]
