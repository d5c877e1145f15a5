"""Samples and batches as JSON, with a digest for each key, so that a failure names the key."""

import hashlib
import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLES, BATCHES = 10, 10


def plain(value):
    """As JSON. Floats are rounded, since another order of the same operations may change their last bit."""
    if isinstance(value, Image.Image):
        return plain(np.asarray(value))
    if isinstance(value, np.ndarray):
        numbers = value.astype(np.float64).round(4) + 0.0 if value.dtype.kind == "f" else value
        return [str(value.dtype), value.shape, numbers.tolist()]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | Path):
        return str(value).removeprefix(f"{Path.cwd()}/")
    return value.item() if isinstance(value, np.generic) else value


def digest(value):
    """A short value stands for itself, and an array shows its type and shape."""
    text = json.dumps(plain(value), sort_keys=True, default=lambda other: type(other).__name__)
    hashed = hashlib.sha256(text.encode()).hexdigest()[:8]
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} {hashed}"
    return text if len(text) <= 24 else hashed


def digests(items):
    """For each sample or batch."""
    return [{key: digest(value) for key, value in item.items()} for item in items]


def spread(data):
    """The numbers of some samples, from the first to the last."""
    return np.unique(np.linspace(0, len(data) - 1, min(len(data), SAMPLES)).astype(int)).tolist()


def samples(data):
    found = (data[index] for index in spread(data))
    return digests(sample if isinstance(sample, Mapping) else {"sample": sample} for sample in found)


def batches(loader):
    return digests(islice(loader, BATCHES))


def facts(data):
    repeats = data.repeats()
    return {
        "fingerprint": data.fingerprint,
        "length": len(data),
        "sizes": digest(data.sizes(seed=5, epoch=1).astype(np.int64)),
        "repeats": digest(np.ones(len(data)) if repeats is None else repeats.astype(np.float64)),
        "places": [[Path(file).name, line] for file, line in map(data.place, spread(data))],
    }


def assert_same(found, expected):
    """Both are `digests`. What was found may have further keys."""
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        differing = {key: (ours.get(key), value) for key, value in theirs.items() if ours.get(key) != value}
        assert not differing, f"number {number} differs, as (found, expected), in {differing}"
