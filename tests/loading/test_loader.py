import copy
import pickle
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest

import snugbatch as sb
from tests.loading.toys import LENGTHS, Toy, plain, tokens_in, toy_loader


@pytest.mark.parametrize("strategy", [sb.Padded(64), sb.Packed(32, rows=2), sb.Packed(16, method="concat")])
def test_len_is_true_in_each_epoch_and_on_each_rank(strategy):
    data = Toy(jitter=3)
    loaders = [toy_loader(strategy, data, rank=rank, world_size=3, accumulation=2) for rank in range(3)]
    for epoch in range(3):
        (length,) = {len(loader) for loader in loaders}
        by_rank = [list(loader) for loader in loaders]
        assert [len(batches) for batches in by_rank] == [length] * 3
        assert length % 2 == 0
        delivered = tokens_in(batch for batches in by_rank for batch in batches)
        assert len(delivered) == delivered.total() == data.sizes(epoch=epoch).sum()


def test_batches_follow_the_plan_and_can_be_fetched_by_step():
    loader = toy_loader(seed=5, rank=1, world_size=2)
    loader.set_epoch(3)
    plan = sb.plan(LENGTHS, sb.Padded(64), seed=5, epoch=3, world_size=2)
    by_step = plain(loader[step] for step in range(len(loader)))
    assert [batch["indices"] for batch in by_step] == [plan.batch(i, 1).indices.tolist() for i in range(len(plan))]
    assert plain([loader[-1]]) == by_step[-1:]
    with pytest.raises(IndexError, match=f"step {len(plan)} is out of range"):
        loader[len(plan)]
    assert (loader.epoch, loader.step) == (3, 0)
    assert plain(loader) == by_step


def test_the_epoch_advances_as_its_last_batch_is_handed_over():
    loader = toy_loader()
    length = len(loader)
    positions = [(loader.epoch, loader.step, loader.remaining) for _ in loader]
    assert positions == [*((0, step, length - step) for step in range(1, length)), (1, 0, len(loader))]


def test_a_forgotten_set_epoch_repeats_nothing():
    forgetful, careful = toy_loader(), toy_loader()
    first, second = plain(forgetful), plain(forgetful)
    careful.set_epoch(1)
    assert [batch["indices"] for batch in first] != [batch["indices"] for batch in second]
    assert second == plain(careful)
    forgetful.set_epoch(0)
    assert plain(forgetful) == first


def test_iterating_after_a_break_starts_the_epoch_again():
    loader = toy_loader()
    begun = plain(islice(loader, 3))
    assert loader.step == 3
    assert plain(loader)[:3] == begun


def test_a_peek_does_not_disturb_a_loop():
    loader, seen = toy_loader(), []
    for batch in loader:
        seen.append(batch)
        if loader.step == 4:
            next(iter(loader))
    assert plain(seen) == plain(toy_loader())


def test_moving_the_position_under_a_loop_is_an_error():
    loader = toy_loader()
    batches = iter(loader)
    next(batches)
    loader.set_epoch(4)
    with pytest.raises(RuntimeError, match="moved during this iteration, by set_epoch"):
        next(batches)
    assert (loader.epoch, loader.step) == (4, 0)


def test_without_shuffling_each_epoch_is_the_same():
    loader = toy_loader(shuffle=False, seed=3)
    first, second = ([batch["indices"].tolist() for batch in loader] for _ in range(2))
    assert first == second


@pytest.mark.parametrize("workers", [0, 2])
def test_no_samples_give_empty_epochs(workers):
    loader = toy_loader(data=Toy([]), workers=workers)
    assert (len(loader), list(loader), loader.epoch, loader.total_updates(3)) == (0, [], 1, 0)


def test_total_updates_counts_epochs_of_unequal_length():
    loader = toy_loader(data=Toy(repeats=np.full(100, 0.4), jitter=20), accumulation=2)
    total = loader.total_updates(6)
    lengths = [len(list(loader)) for _ in range(6)]
    assert len(set(lengths)) > 1
    assert total == sum(lengths) // 2 == loader.total_updates(6)


def test_an_overlong_sample_is_named_when_the_loader_is_made():
    with pytest.raises(sb.DataError, match=r"sample 2.*65"):
        toy_loader(sb.Padded(64), Toy([3, 64, 65]))


@pytest.mark.parametrize("duplicate", [lambda loader: pickle.loads(pickle.dumps(loader)), copy.deepcopy])
def test_a_loader_pickles_in_the_middle_of_an_epoch(duplicate):
    loader = toy_loader(workers=2)
    batches = iter(loader)
    next(batches)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    assert plain(twin)[1:] == plain(batches)


def test_rank_and_world_size_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert plain(toy_loader()) == plain(toy_loader(rank=2, world_size=3))
    assert (toy_loader(rank=1).rank, toy_loader(world_size=1).rank) == (1, 0)
    monkeypatch.setenv("RANK", "two")
    with pytest.raises(ValueError, match="RANK must be a whole number, not 'two'"):
        toy_loader()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank must be below world_size, but rank is 2 and world_size is 2"),
        ({"rank": -1}, "rank must be at least 0"),
        ({"accumulation": 0}, "accumulation must be at least 1"),
        ({"workers": -1}, "workers must be at least 0"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"worker_type": "fiber"}, "worker_type must be one of 'thread', 'process'"),
        ({"start_method": "spawn"}, "start_method='spawn' needs worker_type=\"process\""),
        ({"tensors": "jax"}, "tensors must be one of 'numpy', 'torch'"),
        ({"device": "cpu"}, "device='cpu' needs tensors=\"torch\""),
        ({"tensors": "torch", "device": "abacus"}, "device 'abacus' is not one that torch knows"),
        ({"strategy": 64}, "strategy must be a Packed"),
        ({"data": [1, 2]}, r"data must be a snugbatch dataset.*sb\.wrap"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        toy_loader(**options)


Sparse = namedtuple("Sparse", "values shape")


def nested_batch(samples, plan):
    values = np.arange(3)
    return {
        "reversed": values[::-1],
        "read_only": np.broadcast_to(np.float32(1), (2, 2)),
        "scalar": np.array(4),
        "rows": [values, values[:1]],
        "sparse": Sparse(values, (3,)),
        "names": np.array(["a"]),
        "flag": False,
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_arrays_become_tensors_wherever_they_are(device):
    import torch

    loader = toy_loader(data=sb.wrap(LENGTHS, LENGTHS, nested_batch), workers=1, tensors="torch", device=device)
    for batch in (loader[0], next(iter(loader))):
        tensors = [batch["reversed"], batch["read_only"], batch["scalar"], *batch["rows"], batch["sparse"].values]
        assert {tensor.device.type for tensor in tensors} == {device or "cpu"}
        assert [tuple(tensor.shape) for tensor in tensors] == [(3,), (2, 2), (), (3,), (1,), (3,)]
        assert (batch["read_only"].dtype, batch["sparse"].shape) == (torch.float32, (3,))
        assert (batch["names"].tolist(), batch["flag"]) == (["a"], False)
        assert device == "meta" or batch["reversed"].tolist() == [2, 1, 0]


def test_batches_reach_a_gpu_or_its_absence_is_named():
    import torch

    if torch.cuda.is_available():
        assert next(iter(toy_loader(workers=1, tensors="torch", device="cuda")))["indices"].is_cuda
    else:
        with pytest.raises(ValueError, match="torch finds no CUDA device"):
            toy_loader(tensors="torch", device="cuda")


def test_a_datasets_groups_never_share_a_batch():
    class Grouped(Toy):
        def groups(self):
            return np.arange(len(self)) % 3

    planned = [batch.indices for batch in sb.plan(Grouped(), sb.Padded(64)).batches()]
    loaded = [batch["indices"] for batch in toy_loader(data=Grouped())]
    assert all(len(set(indices % 3)) == 1 for indices in planned + loaded)
    with pytest.raises(ValueError, match="3 groups that cannot share a batch, which needs Padded"):
        sb.plan(Grouped(), sb.Packed(64))
