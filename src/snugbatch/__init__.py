"""Tight, exact, resumable batches from variable-size training data."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AspectBuckets",
    "BatchPlan",
    "DataError",
    "DataWarning",
    "Dataset",
    "Field",
    "Images",
    "Lines",
    "Loader",
    "Mix",
    "Packed",
    "Padded",
    "Pairs",
    "Phase",
    "Plan",
    "Preferences",
    "Problem",
    "Ragged",
    "Records",
    "Report",
    "Stream",
    "Tokenizer",
    "Tokens",
    "fields",
    "open_store",
    "plan",
    "wrap",
]

# Names load on first use, so that `snugbatch --help` does not wait for NumPy, Numba and Arrow.
_HOMES = {
    "AspectBuckets": "planning.strategies",
    "BatchPlan": "planning.batch",
    "DataError": "core.problems",
    "DataWarning": "core.problems",
    "Dataset": "datasets.protocol",
    "Field": "fields.base",
    "Images": "datasets.images",
    "Lines": "datasets.lines",
    "Loader": "loading.loader",
    "Mix": "datasets.mix",
    "Packed": "planning.strategies",
    "Padded": "planning.strategies",
    "Pairs": "datasets.pairs",
    "Phase": "loading.streaming.phases",
    "Plan": "planning.plan",
    "Preferences": "datasets.preferences",
    "Problem": "core.problems",
    "Ragged": "core.ragged",
    "Records": "datasets.records",
    "Report": "report.page",
    "Stream": "loading.streaming.stream",
    "Tokenizer": "bpe.tokenizer",
    "Tokens": "datasets.tokens",
    "open_store": "datasets.kinds",
    "plan": "datasets.epochs",
    "wrap": "datasets.wrapped",
}

if _TYPE_CHECKING:
    from snugbatch import fields
    from snugbatch.bpe.tokenizer import Tokenizer
    from snugbatch.core.problems import DataError, DataWarning, Problem
    from snugbatch.core.ragged import Ragged
    from snugbatch.datasets.epochs import plan
    from snugbatch.datasets.images import Images
    from snugbatch.datasets.kinds import open_store
    from snugbatch.datasets.lines import Lines
    from snugbatch.datasets.mix import Mix
    from snugbatch.datasets.pairs import Pairs
    from snugbatch.datasets.preferences import Preferences
    from snugbatch.datasets.protocol import Dataset
    from snugbatch.datasets.records import Records
    from snugbatch.datasets.tokens import Tokens
    from snugbatch.datasets.wrapped import wrap
    from snugbatch.fields.base import Field
    from snugbatch.loading.loader import Loader
    from snugbatch.loading.streaming.phases import Phase
    from snugbatch.loading.streaming.stream import Stream
    from snugbatch.planning.batch import BatchPlan
    from snugbatch.planning.plan import Plan
    from snugbatch.planning.strategies import AspectBuckets, Packed, Padded
    from snugbatch.report.page import Report
else:

    def __getattr__(name: str) -> object:
        if name == "fields":
            return _import_module("snugbatch.fields")
        if name not in _HOMES:
            raise AttributeError(f"module 'snugbatch' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"snugbatch.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
