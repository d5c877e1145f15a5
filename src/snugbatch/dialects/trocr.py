"""TrOCR's batches."""

import numpy as np

from snugbatch.core.ragged import length_mask
from snugbatch.core.types import Batch
from snugbatch.planning.batch import BatchPlan
from snugbatch.tokenizing.marks import IGNORED


def as_batch(batch: Batch, plan: BatchPlan) -> Batch:
    """Nothing but what TrOCR takes, so that `model(**batch)` is safe."""
    inputs = {"pixel_values": batch["images"] * 2 - 1}
    if "labels" not in batch:
        return inputs
    trained = length_mask(batch["label_lengths"], batch["labels"].shape[1]) & (batch["loss_weights"] > 0)[:, None]
    return inputs | {"labels": np.where(trained, batch["targets" if "targets" in batch else "labels"], IGNORED)}
