"""Gathering from ranks whose batches differ in their number of rows."""

from typing import Any

import torch
from accelerate.utils import gather, pad_across_processes, recursively_apply


def gather_rows(tensors: Any, *, replicas: int = 1) -> Any:
    """As `Accelerator.gather`. Of each run of `replicas` processes, which hold the same rows, it takes the first."""

    def gathered(tensor: Any) -> Any:
        if tensor.ndim == 0:
            return torch.atleast_1d(gather(tensor))[::replicas]
        counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = gather(pad_across_processes(tensor)).chunk(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)][::replicas])

    return recursively_apply(gathered, tensors)
