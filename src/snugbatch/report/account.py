"""What the builds behind some data left unread, guessed, dropped or met on the way."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from snugbatch.core.problems import Problem
from snugbatch.datasets.mix import Mix
from snugbatch.datasets.splitting import count_duplicates
from snugbatch.datasets.stored import StoredDataset
from snugbatch.loading.streaming.stream import Stream

_LISTED_PROBLEMS = 200


@dataclass(frozen=True)
class Account:
    """Apart from the duplicates, the counts are of whole stores, though the data may be a subset."""

    unread: Counter[str]
    guesses: Counter[str]
    dropped: Counter[str]
    """By a chat template."""
    unknown_tokens: int
    duplicates: int
    errors: int
    warnings: int
    first_problems: list[Problem]
    """Errors come first."""


def account_of(data: object) -> Account | None:
    """`None` for data that no build made."""
    if not (stores := list(stores_in(data))):
        return None
    # Of no samples, so that no size is read and no shard fetched.
    summaries = [store._excerpt(np.empty(0, np.int64)).summary() for store in stores]
    unread, guesses, dropped = (
        sum((Counter(summary.get(key)) for summary in summaries), Counter[str]())
        for key in ("unused_fields", "guesses", "lost")
    )
    unknown = sum(own for summary in summaries for key, own in summary.items() if key.endswith("unknown_tokens"))
    duplicates = sum(count_duplicates(keys) for store in stores if (keys := store._keys()) is not None)
    problems = list(chain.from_iterable(store.problems for store in stores))
    errors, warnings = ([each for each in problems if each.severity == kind] for kind in ("error", "warning"))
    first = list(islice(chain(errors, warnings), _LISTED_PROBLEMS))
    return Account(unread, guesses, dropped, unknown, duplicates, len(errors), len(warnings), first)


def stores_in(data: object) -> Iterator[StoredDataset]:
    """Each store once, though a mix or a stream may hold several subsets of it."""
    if isinstance(data, Mix | Stream):
        parts = data.parts if isinstance(data, Mix) else data.sources.values()
        yield from {store.path: store for part in parts for store in stores_in(part)}.values()
    elif isinstance(data, StoredDataset):
        yield data
