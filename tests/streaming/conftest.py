import numpy as np
import pytest

from tests.storage.buckets import numbered
from tests.streaming.tokens import SPAN


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """No two tokens of these have the same id, and an id ÷ SPAN is its store's number."""
    folder, rng = tmp_path_factory.mktemp("sources"), np.random.default_rng(0)
    lengths = {
        "web": rng.integers(1, 33, 600),
        "books": rng.integers(1, 200, 60),
        "tiny": np.array([3, 17, 5]),
        "code": rng.lognormal(2, 0.8, 300).astype(int) + 1,
    }
    return {
        name: numbered(folder / name, own.tolist(), first=number * SPAN, shard_bytes=2500)
        for number, (name, own) in enumerate(lengths.items())
    }
