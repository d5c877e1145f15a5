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
    "Images",
    "Lines",
    "Loader",
    "Mix",
    "Packed",
    "Padded",
    "Pairs",
    "Plan",
    "Problem",
    "Ragged",
    "Report",
    "Tokenizer",
    "Tokens",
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
    "Images": "datasets.images.dataset",
    "Lines": "datasets.lines.dataset",
    "Loader": "loading.loader",
    "Mix": "datasets.mix",
    "Packed": "planning.strategies",
    "Padded": "planning.strategies",
    "Pairs": "datasets.pairs.dataset",
    "Plan": "planning.plan",
    "Problem": "core.problems",
    "Ragged": "core.ragged",
    "Report": "report.page",
    "Tokenizer": "bpe.tokenizer",
    "Tokens": "datasets.tokens.dataset",
    "open_store": "datasets.kinds",
    "plan": "datasets.epochs",
    "wrap": "datasets.wrapped",
}

if _TYPE_CHECKING:
    from snugbatch.bpe.tokenizer import Tokenizer
    from snugbatch.core.problems import DataError, DataWarning, Problem
    from snugbatch.core.ragged import Ragged
    from snugbatch.datasets.epochs import plan
    from snugbatch.datasets.images.dataset import Images
    from snugbatch.datasets.kinds import open_store
    from snugbatch.datasets.lines.dataset import Lines
    from snugbatch.datasets.mix import Mix
    from snugbatch.datasets.pairs.dataset import Pairs
    from snugbatch.datasets.protocol import Dataset
    from snugbatch.datasets.tokens.dataset import Tokens
    from snugbatch.datasets.wrapped import wrap
    from snugbatch.loading.loader import Loader
    from snugbatch.planning.batch import BatchPlan
    from snugbatch.planning.plan import Plan
    from snugbatch.planning.strategies import AspectBuckets, Packed, Padded
    from snugbatch.report.page import Report
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'snugbatch' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"snugbatch.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
