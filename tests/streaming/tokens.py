"""Reading a stream's batches back into what they say of its sources."""

import json
from itertools import islice

import numpy as np

import snugbatch as sb

SPAN = 100_000
NAMES = ["web", "books", "tiny", "code"]
PAD = 999_999


def opened(stores, *names):
    return {name: sb.Tokens(stores[name].path, pad_id=PAD) for name in names or stores}


def rows_of(batch):
    return [row[row != PAD].tolist() for row in batch["input_ids"]]


def run(sources, phases, updates=None, *, state=None, world_size=1, accumulation=1, **options):
    """Each update's batches on all ranks, and the state after them, which all ranks must agree on."""
    ranks, states = [], []
    for rank in range(world_size):
        options = {"workers": 0, **options, "rank": rank, "world_size": world_size, "accumulation": accumulation}
        stream = sb.Stream(sources, phases, **options)
        if state is not None:
            stream.load_state_dict(json.loads(json.dumps(state)))
        ranks.append(list(islice(stream, None if updates is None else updates * accumulation)))
        states.append(stream.state_dict())
    assert all(state == states[0] for state in states)
    steps = list(zip(*ranks, strict=True))
    return [sum(steps[first : first + accumulation], ()) for first in range(0, len(steps), accumulation)], states[0]


def ids_in(updates):
    return np.array([token for update in updates for batch in update for row in rows_of(batch) for token in row], int)


def contents(updates):
    """Each update's batches, whoever got them."""
    return [sorted(map(rows_of, update)) for update in updates]
