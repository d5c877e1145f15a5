import json
from itertools import chain

import numpy as np
import pytest
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

import snugbatch as sb
from snugbatch.integrations.torch import BatchSampler
from tests.loading.toys import LENGTHS, Toy


def test_lists_of_indices_follow_the_plan_of_each_epoch():
    repeats = np.full(100, 1.5)
    options = {"seed": 2, "world_size": 3, "accumulation": 2, "repeats": repeats}
    sampler = BatchSampler(LENGTHS.tolist(), sb.Padded(64), rank=1, **options)
    for epoch in range(3):
        plan = sb.plan(LENGTHS, sb.Padded(64), epoch=epoch, **options)
        assert len(sampler) == len(plan)
        batches = list(sampler)
        assert batches == [plan.batch(step, 1).indices.tolist() for step in range(len(plan))]
        assert {type(index) for batch in batches for index in batch} == {int}


def test_a_dataloader_that_reads_ahead_resumes_where_the_loop_was():
    def dataloader(workers):
        sampler = BatchSampler(LENGTHS, sb.Padded(batch_size=10))
        context = "fork" if workers else None
        options = {"collate_fn": list, "num_workers": workers, "multiprocessing_context": context}
        return sampler, DataLoader(range(100), batch_sampler=sampler, **options)

    sampler, unbroken = dataloader(2)
    states, batches = [], []
    for _ in range(2):
        for steps_done, batch in enumerate(unbroken, 1):
            batches.append(batch)
            states.append(json.loads(json.dumps(sampler.state_dict(steps_done=steps_done))))
    assert len(batches) == 20
    for done, state in enumerate(states, 1):
        sampler, resumed = dataloader(0)
        sampler.load_state_dict(state)
        assert sampler.state_dict(steps_done=sampler.step) == state
        assert [batch for _ in range(sampler.epoch, 2) for batch in resumed] == batches[done:]


def test_resuming_twice_under_other_world_sizes_gives_each_sample_once():
    seen, state = [], None
    for ranks, steps in [(1, 3), (3, 2), (2, None)]:
        samplers = [BatchSampler(LENGTHS, sb.Padded(64), rank=rank, world_size=ranks) for rank in range(ranks)]
        for sampler in samplers:
            if state:
                sampler.load_state_dict(state)
            start = sampler.step
            seen += chain.from_iterable(list(sampler)[:steps])
        state = sampler.state_dict(steps_done=start + (steps or 0))
    assert sorted(seen) == list(range(100))
    with pytest.raises(ValueError, match="steps_done is 1, but this epoch was resumed at step 5; count from the start"):
        sampler.state_dict(steps_done=1)
    with pytest.raises(ValueError, match="steps_done must be at most"):
        sampler.state_dict(steps_done=1000)


def test_a_state_of_other_sizes_is_refused():
    state = BatchSampler(LENGTHS, sb.Padded(64)).state_dict(steps_done=2)
    with pytest.raises(sb.DataError, match="saved on other data"):
        BatchSampler(LENGTHS[::-1], sb.Padded(64)).load_state_dict(state)


@pytest.mark.parametrize("strategy", [sb.Packed(16, overlong="split"), sb.Packed(64, method="concat")])
def test_plans_that_split_samples_are_refused(strategy):
    with pytest.raises(ValueError, match=r"this plan splits \d+ samples.*sb\.wrap"):
        BatchSampler(LENGTHS, strategy)


def test_a_dataset_gives_its_own_sizes_and_repeats():
    data = Toy(repeats=np.full(100, 2.0))
    assert sorted(chain.from_iterable(BatchSampler(data, sb.Packed(64)))) == sorted(2 * list(range(100)))
    with pytest.raises(ValueError, match="a dataset brings its own repeats"):
        BatchSampler(data, sb.Packed(64), repeats=np.ones(100))


def test_audio_lengths_on_eight_ranks(outside_data):
    frames = np.load(outside_data / "lengths/librispeech_train100_frames.npy")
    by_rank = [list(BatchSampler(frames, sb.Padded(40_000), rank=rank, world_size=8)) for rank in range(8)]
    batches = list(chain.from_iterable(by_rank))
    areas = np.array([len(batch) * frames[batch].max() for batch in batches])
    assert len({len(batches) for batches in by_rank}) == 1
    assert sorted(chain.from_iterable(batches)) == list(range(len(frames)))
    assert areas.max() <= 40_000
    assert frames.sum() / areas.sum() > 0.94


def test_accelerate_may_not_share_out_a_ranks_batches_again():
    Accelerator(cpu=True)
    sizes, ranks = [3] * 40, {"rank": 0, "world_size": 2}
    loader = sb.Loader(sb.wrap(range(40), sizes, lambda samples, plan: {"x": samples}), sb.Padded(6), **ranks)
    sampler = BatchSampler(sizes, sb.Padded(6), **ranks)
    for outer in (DataLoader(loader), DataLoader(range(40), batch_sampler=sampler)):
        prepared = prepare_data_loader(outer, num_processes=2, process_index=0, even_batches=False)
        with pytest.raises(ValueError, match=r"share them out again .* leave the DataLoader out of accelerator\.prep"):
            next(iter(prepared))
        assert len(list(outer)) == 10
    with pytest.raises(TypeError):  # Accelerate's own, for want of a batch sampler
        next(iter(prepare_data_loader(DataLoader(loader, batch_size=None), num_processes=2, even_batches=False)))
