"""Which rank this process is."""

import os
import sys

from snugbatch.core.checks import whole_number
from snugbatch.core.problems import quote


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given comes from torch.distributed, then from RANK and WORLD_SIZE, and is otherwise 0 of 1."""
    distributed = sys.modules.get("torch.distributed")
    group = distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    if world_size is None:
        world_size = group.get_world_size() if group else _from_environment("WORLD_SIZE", 1)
    world_size = whole_number("world_size", world_size)
    if rank is None:
        rank = 0 if world_size == 1 else group.get_rank() if group else _from_environment("RANK", 0)
    rank = whole_number("rank", rank, minimum=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}")
    return rank, world_size


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else default
    except ValueError:
        raise ValueError(f"the environment variable {name} must be a whole number, not {quote(text)}") from None
