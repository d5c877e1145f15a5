"""Feeding a loader's batches to transformers' Trainer, and keeping the two in step."""

import json
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from snugbatch.core.files import write_whole
from snugbatch.core.problems import DataError
from snugbatch.core.types import Batch
from snugbatch.integrations.transformers.checks import check_batches
from snugbatch.integrations.weighing import Reduction, parts_of
from snugbatch.loading.loader import Loader

LOADER_STATE_NAME = "loader_state.json"


class TrainingFeed(TrainerCallback):  # type: ignore[misc]
    """One run of training: the iterable that Trainer draws from, and the callback that ends its epochs.

    Trainer would read a length once and lose the end of any longer epoch. So this has none, Trainer is given the
    number of updates instead, and it is told when each epoch is over.
    """

    def __init__(
        self,
        loader: Loader,
        prepare: Callable[[Batch], Batch],
        reduction: Reduction | None,
        on_begin: Callable[[], None],
    ) -> None:
        self.reduction = reduction
        #: The real samples of each batch that Trainer has drawn and not yet trained on.
        self.waiting: deque[int] = deque()
        self._loader, self._prepare, self._on_begin = loader, prepare, on_begin
        self._batches: Generator[Batch] | None = None
        self._updates_left = 0
        self._saved_state: dict[str, Any] = {}

    @property
    def samples(self) -> int:
        """The real samples of the batch at hand."""
        return self.waiting[0] if self.waiting else 1  # A callback may compute a loss on a batch of its own.

    def start(self, checkpoint: str | None, *, max_steps: int, epochs: float) -> int:
        """Put the loader where the checkpoint or a state just loaded has it, else at the start. Gives `max_steps`."""
        if checkpoint is None:
            self._loader.set_epoch(self._loader.epoch if self._loader._resuming else 0)
            done = 0
        else:
            self._loader.load_state_dict(_read_json(Path(checkpoint, LOADER_STATE_NAME)))
            done = _read_json(Path(checkpoint, TRAINER_STATE_NAME))["global_step"]
        check_batches(self._loader)
        if max_steps <= 0:
            max_steps = done + max(self._updates_in(epochs) - self._updates_behind(), 0)
        if max_steps == 0:
            raise ValueError(
                f"there is nothing to train on: num_train_epochs is {epochs:g}, and train_loader is at step "
                f"{self._loader.step} of epoch {self._loader.epoch}"
            )
        self._updates_left = max_steps - done
        self._saved_state = self._loader.state_dict()
        return max_steps

    def save(self, checkpoint: Path) -> None:
        """The position after the last whole update, even if Trainer has drawn the batches of the next."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        write_whole(checkpoint / LOADER_STATE_NAME, json.dumps(self._saved_state, indent=2).encode())

    def close(self) -> None:
        self.waiting.clear()
        if self._batches is not None:
            self._batches.close()

    def __iter__(self) -> Iterator[Batch]:
        self.close()
        self._batches = self._one_epoch()
        return self._batches

    def _one_epoch(self) -> Generator[Batch]:
        if self._updates_left <= 0:
            return
        while self._loader.remaining == 0:  # Fractional repeats can leave an epoch empty.
            self._loader.set_epoch(self._loader.epoch + 1)
        with closing(parts_of(self._loader, self.reduction)) as parts:
            for part in parts:
                self.waiting.append(part.samples)
                yield self._prepare(part.batch)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = self._epochs_behind()
        state.num_train_epochs = math.ceil(args.num_train_epochs)
        self._on_begin()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.waiting.popleft()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.waiting.clear()
        self._updates_left -= 1
        self._saved_state = self._loader.state_dict()
        state.epoch = self._epochs_behind()
        control.should_epoch_stop |= self._loader.step == 0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()
        if self._loader.step and not control.should_training_stop:  # Another callback has cut the epoch short.
            self._loader.set_epoch(self._loader.epoch + 1)
            self._saved_state = self._loader.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._loader._resuming = False  # Even if the checkpoint left nothing to do, the next run starts afresh.

    def _epochs_behind(self) -> float:
        loader = self._loader
        return loader.epoch + (loader.step / len(loader) if loader.step else 0.0)

    def _updates_behind(self) -> int:
        loader = self._loader
        return loader.total_updates(loader.epoch) + loader.step // loader.accumulation

    def _updates_in(self, epochs: float) -> int:
        whole, begun = self._loader.total_updates(math.floor(epochs)), self._loader.total_updates(math.ceil(epochs))
        return whole + math.ceil(epochs % 1 * (begun - whole))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        fix = "resume from a whole checkpoint of snugbatch's Trainer, or load this one's weights and start a new run"
        raise DataError.at(path, None, f"missing, so the position in the data is unknown; {fix}") from None
    except (ValueError, RecursionError) as error:
        raise DataError.at(path, None, f"not valid JSON ({error}); resume from another checkpoint") from None
