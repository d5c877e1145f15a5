"""Small datasets whose batches say exactly what was delivered."""

import json
import multiprocessing
import threading
from collections import Counter

import numpy as np

import snugbatch as sb

LENGTHS = np.random.default_rng(0).integers(1, 30, 100)


class Toy:
    """A dataset written against the public protocol alone."""

    def __init__(self, lengths=LENGTHS, *, repeats=None, jitter=0, fingerprint="toy"):
        self.lengths, self._repeats, self.jitter = np.asarray(lengths, np.int64), repeats, jitter
        self.fingerprint = fingerprint

    def __len__(self):
        return len(self.lengths)

    def sizes(self, *, seed=0, epoch=0):
        return self.lengths + np.random.default_rng([seed, epoch]).integers(0, self.jitter + 1, len(self))

    def repeats(self):
        return None if self._repeats is None else np.asarray(self._repeats, float)

    def collate(self, batch):
        return {
            "indices": batch.indices,
            "copies": batch.copies,
            "filler": batch.filler,
            "starts": np.zeros(len(batch), np.int64) if batch.starts is None else batch.starts,
            "lengths": batch.lengths.reshape(-1),
            "draws": np.array([batch.seed, batch.epoch]),
        }


def toy_loader(strategy=None, data=None, **options):
    return sb.Loader(Toy() if data is None else data, strategy or sb.Padded(64), **{"workers": 0, **options})


def plain(batches):
    """Batches in a form that `==` compares."""
    return [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in batches]


def tokens_in(batches):
    """How often each (sample, copy, token) comes, fillers aside."""
    return Counter(
        (sample, copy, token)
        for batch in plain(batches)
        for sample, copy, filler, start, length in zip(
            batch["indices"], batch["copies"], batch["filler"], batch["starts"], batch["lengths"], strict=True
        )
        if not filler
        for token in range(start, start + length)
    )


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def workers_alive():
    """The fetchers of remote shards are not among them: once any test has started those, they serve the process."""
    names = [worker.name for worker in [*threading.enumerate(), *multiprocessing.active_children()]]
    return [name for name in names if name.startswith("snugbatch-") and name != "snugbatch-fetcher"]
