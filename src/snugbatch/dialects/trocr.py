"""TrOCR's batches."""

import numpy as np

from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Batch
from snugbatch.fields.marks import IGNORED


def as_batch(plain: Batch) -> Batch:
    """Nothing but what TrOCR takes, so that `model(**batch)` is safe."""
    inputs = {"pixel_values": plain["images"] * 2 - 1}
    if "labels" not in plain:
        return inputs
    trained = length_mask(plain["label_lengths"], plain["labels"].shape[1]) & (plain["loss_weights"] > 0)[:, None]
    return inputs | {"labels": np.where(trained, plain["targets" if "targets" in plain else "labels"], IGNORED)}
