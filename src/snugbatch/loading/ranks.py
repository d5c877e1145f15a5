"""Which rank this process is."""

from snugbatch.core.checks import whole_number
from snugbatch.core.launchers import LAUNCHERS, TORCHRUN, launched_world_size, number_in, process_group
from snugbatch.core.problems import warn

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: as given, or from torch.distributed, or from the launcher, or else 0 of 1."""
    group = process_group()
    world_size = whole_number("world_size", launched_world_size() if world_size is None else world_size)
    if rank is None:
        rank = 0 if world_size == 1 else group.get_rank() if group else _launched_rank(world_size)
    rank = whole_number("rank", rank, minimum=0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}")
    return rank, world_size


def local_rank(rank: int) -> int:
    """This process's number on its machine as the launcher gives it, or else among all. 0 if it trains alone."""
    group = process_group()
    if not (group or rank or number_in(TORCHRUN.rank)):
        return 0
    given = (number for number in map(number_in, _LOCAL_RANKS) if number is not None)
    return next(given, group.get_rank() if group else rank)


def warn_of_wrong_rank(rank: int, world_size: int) -> None:
    """Warn if ranks that were left to their defaults are not those of a process group that has started since."""
    if (group := process_group()) and (rank, world_size) != (group.get_rank(), group.get_world_size()):
        warn(
            f"this loader was made as rank {rank} of {world_size} before the process group, in which this process is "
            f"rank {group.get_rank()} of {group.get_world_size()}, so ranks may train on the same batches; make the "
            "loader after init_process_group, or pass rank= and world_size="
        )


def _launched_rank(world_size: int) -> int:
    if (rank := number_in(TORCHRUN.rank)) is not None:
        return rank
    for launcher in LAUNCHERS:
        if number_in(launcher.world_size) == world_size and (rank := number_in(launcher.rank)) is not None:
            # Unlike torchrun, these launchers also start runs that have nothing to do with each other.
            warn(
                f"this process is taken as rank {rank} of {world_size}, from {launcher.rank}, and gets only its share"
                " of the data; pass rank= and world_size= to confirm that, or world_size=1 if it trains on its own"
            )
            return rank
    return 0
