"""What the program that started this process, such as torchrun, mpirun or srun, says of its ranks."""

import os
import sys
from typing import Any, NamedTuple

from snugbatch.core.problems import quote


class Launcher(NamedTuple):
    """The environment variables in which a launcher gives each process its rank and the number of ranks."""

    rank: str
    world_size: str


TORCHRUN = Launcher("RANK", "WORLD_SIZE")
# Innermost first: srun may start mpirun, and either may start torchrun.
LAUNCHERS = (
    TORCHRUN,
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    Launcher("PMI_RANK", "PMI_SIZE"),
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has SLURM_NTASKS too, and is one process.
)


def process_group() -> Any:
    """torch.distributed if the program has initialised it, else None."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def launched_world_size() -> int:
    """How many processes were started side by side, this one included."""
    if group := process_group():
        return int(group.get_world_size())
    sizes = (number_in(launcher.world_size) for launcher in LAUNCHERS)
    return next((size for size in sizes if size is not None), 1)


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {variable} must be a whole number, not {quote(text)}") from None
