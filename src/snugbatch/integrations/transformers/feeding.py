"""Feeding a loader's batches to transformers' Trainer, and keeping the two in step."""

import json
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
from snugbatch.integrations.transformers.model_inputs import Adapter
from snugbatch.integrations.transformers.runs import Run
from snugbatch.integrations.weighing import Reduction, parts_of

LOADER_STATE_NAME = "loader_state.json"


class TrainingFeed(TrainerCallback):  # type: ignore[misc]
    """One run of training: the iterable that Trainer draws from, and the callback that ends its epochs.

    Trainer would read a length once and lose the end of any longer epoch. So this has none, Trainer is given the
    number of updates instead, and it is told when each epoch is over.
    """

    def __init__(self, run: Run, adapter: Adapter, reduction: Reduction | None, on_begin: Callable[[], None]) -> None:
        self.reduction = reduction
        #: The real samples of each batch that Trainer has drawn and not yet trained on.
        self.waiting: deque[int] = deque()
        self._run, self._loader, self._adapter, self._on_begin = run, run.loader, adapter, on_begin
        self._batches: Generator[Batch] | None = None
        self._updates_left = self._tokens_seen = 0
        self._saved_state: dict[str, Any] = {}

    @property
    def samples(self) -> int:
        """The real samples of the batch at hand."""
        return self.waiting[0] if self.waiting else 1  # A callback may compute a loss on a batch of its own.

    def start(self, checkpoint: str | None, args: Any) -> int:
        """Put the loader where the checkpoint or a state just loaded has it, else at the start. Gives `max_steps`."""
        if checkpoint is None or args.ignore_data_skip:
            self._run.rewind()
        else:
            self._loader.load_state_dict(_read_json(Path(checkpoint, LOADER_STATE_NAME)))
        done = 0 if checkpoint is None else _read_json(Path(checkpoint, TRAINER_STATE_NAME))["global_step"]
        max_steps = self._run.last_update(done, max_steps=args.max_steps, epochs=args.num_train_epochs)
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
        self._run.begin_epoch()
        with closing(parts_of(self._loader, self.reduction, self._adapter.ahead)) as parts:
            for part in parts:
                self.waiting.append(part.samples)
                yield self._adapter.at_hand(part.batch)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = self._run.epochs_behind()
        state.num_train_epochs = self._run.epochs_begun(args.num_train_epochs)
        self._tokens_seen = state.num_input_tokens_seen
        self._on_begin()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.waiting.popleft()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.waiting.clear()
        self._updates_left -= 1
        self._saved_state = self._loader.state_dict()
        state.epoch = self._run.epochs_behind()
        control.should_epoch_stop |= self._loader.step == 0
        data, plan = self._loader._last_handed()
        if args.include_num_input_tokens_seen == "non_padding" and getattr(data, "kind", None) == "tokens":
            # Trainer would add up a 4-D mask, or without a mask leave out each token that has the pad token's id.
            update = plan.whole_update()
            self._tokens_seen += int(update.lengths[~update.filler].sum())
            state.num_input_tokens_seen = self._tokens_seen

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()
        if self._loader.step and not control.should_training_stop:  # Another callback has cut the epoch short.
            self._run.end_epoch()
            self._saved_state = self._loader.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.end()


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        fix = "resume from a whole checkpoint of snugbatch's Trainer, or load this one's weights and start a new run"
        raise DataError.at(path, None, f"missing, so the position in the data is unknown; {fix}") from None
    except (ValueError, RecursionError) as error:
        raise DataError.at(path, None, f"not valid JSON ({error}); resume from another checkpoint") from None
