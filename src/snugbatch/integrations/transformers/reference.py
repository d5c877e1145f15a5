"""DPO's `precompute_ref_log_probs` for a loader: one pass over its samples, whose results are kept in a file."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, send_to_device

from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import write_whole
from snugbatch.datasets.epochs import plan_epoch
from snugbatch.integrations.transformers import trl
from snugbatch.integrations.transformers.gathering import gather_rows
from snugbatch.integrations.transformers.model_inputs import batch_adapter
from snugbatch.integrations.weighing import parts_in_place
from snugbatch.loading.loader import Loader

FOLDER = "reference_log_probs"


def precomputed(trainer: Any, loader: Loader, replicas: int) -> Any:
    """The reference's log-probabilities, `[samples, 2]`. Ranks take equally many steps, as a sharded model needs."""
    plan = plan_epoch(loader.data, loader.strategy, shuffle=False, world_size=loader.world_size)
    cuts = [each.tolist() for each in (plan.skipped, plan.truncated, plan.truncated_lengths)]
    name = digest_json([loader.data.fingerprint, cuts, trl.reference_name(trainer)])
    file, is_first = Path(trainer.args.output_dir, FOLDER, name), trainer.args.process_index == 0
    [kept] = broadcast_object_list([_read(file) if is_first else None])
    if kept is not None:
        return torch.tensor(kept)
    table, device = torch.full((len(loader.data), 2), torch.nan), trainer.args.device
    with closing(parts_in_place(loader, plan, None, batch_adapter(trainer).ahead)) as parts:
        for part in parts:
            values = torch.stack(trl.reference_log_probs(trainer, send_to_device(part.batch, device)), 1).float()
            is_real = torch.tensor(~part.plan.filler, device=device)
            indices = torch.tensor(part.plan.indices, dtype=torch.int64, device=device)
            indices, values = gather_rows((indices[is_real], values[is_real]), replicas=replicas)
            table[indices.cpu()] = values.cpu()
    if is_first:
        file.parent.mkdir(parents=True, exist_ok=True)
        content = table.numpy().astype("<f4").tobytes()
        write_whole(file, digest_bytes(content).encode() + b"\n" + content)
    return table


def _read(file: Path) -> Any:
    """None if the file is missing, or damaged."""
    digest, _, content = file.read_bytes().partition(b"\n") if file.exists() else (b"", b"", b"")
    return np.frombuffer(content, "<f4").reshape(-1, 2) if digest == digest_bytes(content).encode() else None
