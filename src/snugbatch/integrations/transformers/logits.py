"""Sparing a causal model the logits that its loss would pass over."""

import torch

from snugbatch.core.types import Batch
from snugbatch.tokenizing.marks import IGNORED


def logits_at_targets(batch: Batch) -> Batch:
    """A copy of a batch of tensors for which a causal model gives the same loss, from fewer logits.

    The model's logits then line up with the copy's `shift_labels`. It keeps the same columns of every row, so packed
    rows are joined into one. That costs nothing after `use_packed_attention`, but enlarges stock attention's mask.
    """
    labels = batch["labels"]
    batch = batch | {"shift_labels": torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)}
    if ("cu_seq_lens_q" in batch or "node_bounds" in batch) and not torch.is_tensor(batch.get("attention_mask")):
        for key, value in batch.items():
            if torch.is_tensor(value) and value.shape[-2:] == labels.shape:
                batch[key] = value.flatten(-2).unsqueeze(-2)
    columns = batch["shift_labels"].ne(IGNORED).any(0).nonzero()[:, 0]
    return batch | {"logits_to_keep": columns, "shift_labels": batch["shift_labels"][:, columns].contiguous()}
