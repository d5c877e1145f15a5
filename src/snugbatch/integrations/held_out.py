"""What a trainer makes sure of in its evaluation data, before the first step."""

import numpy as np

from snugbatch.core.problems import count, warn
from snugbatch.datasets.base import BaseDataset
from snugbatch.integrations.vocabularies import check_same_vocabularies
from snugbatch.loading.loader import Loader
from snugbatch.loading.streaming.stream import Stream

# The subjects of so many take a few seconds and gigabytes.
_MOST_COMPARED = 100_000_000


def check_held_out(train_loader: Loader | Stream, other: Loader | Stream, name: str) -> None:
    """Refuse ids of another vocabulary, and count the samples whose subject is also trained on."""
    check_same_vocabularies(train_loader, other, name)
    trained = _comparable(train_loader)
    for data in _comparable(other) if trained and train_loader.rank == 0 else ():
        if len(leaked := np.unique(np.concatenate(list(map(data.overlap, trained))))):
            warn(
                f"{name} has {count(len(leaked), 'sample')} of {len(data):,} whose subject is also trained on, the"
                f" first at {data._cited(int(leaked[0]))}; take both loaders' data from one split, or select the"
                " samples that data.overlap(train) does not name"
            )


def _comparable(loader: Loader | Stream) -> list[BaseDataset]:
    ours = (data for data in loader._datasets if isinstance(data, BaseDataset))
    return [data for data in ours if data._has_hashes and len(data) <= _MOST_COMPARED]
