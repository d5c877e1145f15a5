import sys
from types import SimpleNamespace

import pytest

import snugbatch as sb
from snugbatch.core.launchers import launched_world_size
from tests.loading.toys import Toy, toy_loader

SRUN = {"SLURM_PROCID": 1, "SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 4}
BATCH_SCRIPT = {"SLURM_PROCID": 0, "SLURM_NTASKS": 4}


@pytest.fixture
def place(monkeypatch):
    def place(environment, **options):
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        loader = sb.Loader(Toy(), sb.Padded(batch_size=4), **options)
        return loader.rank, loader.world_size

    return place


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, (1, 4)),
        ({**SRUN, "WORLD_SIZE": 4}, (1, 4)),
        ({**SRUN, "OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_SIZE": 8}, (5, 8)),
        ({**BATCH_SCRIPT, "PMI_RANK": 2, "PMI_SIZE": 3}, (2, 3)),
    ],
)
def test_the_ranks_of_srun_and_mpirun_are_taken_with_a_warning(environment, expected, place):
    with pytest.warns(sb.DataWarning, match="taken as rank {} of {}, from .* world_size=1".format(*expected)):
        assert place(environment) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("environment", "options", "expected"),
    [
        (BATCH_SCRIPT, {}, (0, 1)),
        ({**SRUN, "RANK": 9, "WORLD_SIZE": 32}, {}, (9, 32)),
        (SRUN, {"world_size": 1}, (0, 1)),
        (SRUN, {"rank": 3, "world_size": 4}, (3, 4)),
    ],
)
def test_what_is_certain_comes_first(environment, options, expected, place):
    assert place(environment, **options) == expected


def start_group(monkeypatch, rank, world_size):
    answers = {"is_available": True, "is_initialized": True, "get_rank": rank, "get_world_size": world_size}
    group = SimpleNamespace(**{name: lambda answer=answer: answer for name, answer in answers.items()})
    monkeypatch.setitem(sys.modules, "torch.distributed", group)


def test_a_process_group_comes_before_any_launcher_and_makes_builds_wait(place, monkeypatch):
    start_group(monkeypatch, 2, 3)
    assert place(SRUN) == (2, 3)
    assert launched_world_size() == 3


@pytest.mark.filterwarnings("error")
def test_a_loader_from_before_the_process_group_says_so(monkeypatch):
    guessed, told = (sb.Loader(Toy(), sb.Padded(batch_size=4), **options) for options in ({}, {"world_size": 1}))
    start_group(monkeypatch, 1, 2)
    list(told)
    with pytest.warns(sb.DataWarning, match="made as rank 0 of 1 before the process group, .* rank 1 of 2"):
        list(guessed)


@pytest.mark.parametrize(
    ("variables", "current", "expected"),
    [
        ({}, 0, 0),
        ({"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, 0, 2),
        ({"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, 3, 3),
        ({"RANK": "5", "WORLD_SIZE": "8"}, 0, 1),
        ({"SLURM_LOCALID": "2"}, 0, 0),
    ],
    ids=str,
)
def test_cuda_is_the_ranks_own_gpu_unless_another_was_set(monkeypatch, variables, current, expected):
    import torch

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, value in {"is_available": True, "device_count": 4, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    for loader in (toy_loader(), toy_loader(tensors="torch", device="cuda")):
        assert loader._tensors.device_of_kind("cuda") == torch.device("cuda", expected)
    assert toy_loader(tensors="torch", device="cuda:0")._tensors.device_of_kind("cuda").index == 0
