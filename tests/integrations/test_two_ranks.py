import signal
from types import SimpleNamespace

import pytest
import torch

import snugbatch as sb
from tests.integrations import lit, parallel, sharded, sharing
from tests.integrations.examples import assert_learns
from tests.integrations.losses import CUTS, LOSSES, assert_same_outcome, stock_outcome
from tests.integrations.tiny import (
    RECORDS,
    assert_close,
    one_at_a_time,
    tiny_model,
    train_one_at_a_time,
    updates_of,
    weights,
)
from tests.integrations.torchrun import torchrun
from tests.integrations.two_ranks import CASES, KILLED_AT, Recording, loader_for


@pytest.fixture(scope="module")
def launch(store, stores, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    begun = Recording(store, folder / "one-rank", max_steps=3, save_strategy="steps", save_steps=3)
    begun.train()
    torchrun("tests.integrations.two_ranks", store, stores, folder)
    ranks = [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(2)]
    return SimpleNamespace(folder=folder, ranks=ranks, seen_on_one_rank=begun.seen)


def in_one_process(store, case):
    model = tiny_model()
    return model, train_one_at_a_time(model, updates_of(loader_for(store, case, world_size=2).plan))


@pytest.mark.parametrize("case", CASES)
def test_a_plain_loop_learns_what_one_process_does(store, launch, case):
    expected = weights(in_one_process(store, case)[0])
    for results in launch.ranks:
        assert_close(results["plain"][case], expected)


def test_the_torchrun_example_learns(launch):
    assert_learns(launch.ranks[0]["example"])


def test_accelerate_learns_the_same_and_checkpoints_the_loader(store, launch):
    expected = weights(in_one_process(store, "packed")[0])
    for results in launch.ranks:
        trained, epoch_after_loading = results["accelerate"]
        assert_close(trained, expected)
        assert epoch_after_loading == 0


@pytest.mark.parametrize("case", CASES)
def test_trainer_learns_logs_and_evaluates_what_one_process_does(store, launch, case):
    model, losses = in_one_process(store, case)
    samples = range(CASES[case][1])
    for results in launch.ranks:
        trained, logged, metrics = results["trainer"][case]
        assert_close(trained, weights(model))
        assert_close(logged, losses)
        assert_close(metrics["eval_loss"], one_at_a_time(model, samples).item())
        assert metrics["eval_targets"] == sum(label != -100 for i in samples for label in RECORDS[i]["labels"][1:])
        assert case == "packed" or metrics["eval_rows"] == len(samples)


def test_resumed_from_one_rank_on_two_each_sample_comes_once_an_epoch(launch):
    (first, first_epoch), (second, second_epoch) = (results["resumed"] for results in launch.ranks)
    assert first_epoch == second_epoch == 2
    assert sorted(launch.seen_on_one_rank + first + second) == sorted(2 * list(range(len(RECORDS))))


def test_resumed_on_one_rank_again_the_run_ends_with_its_second_epoch(store, launch, tmp_path):
    trainer = Recording(store, tmp_path)
    trainer.train(resume_from_checkpoint=str(launch.folder / "resumed/checkpoint-6"))
    assert (trainer.state.epoch, trainer.state.global_step) == (2, trainer.state.max_steps)
    assert sorted(trainer.seen[-len(RECORDS) :]) == list(range(len(RECORDS)))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_gives_what_the_stock_trainer_does_on_one_batch(stores, launch, name, cut):
    for results in launch.ranks:
        assert_same_outcome(results["losses"][name, cut], stock_outcome(name, stores))


@pytest.mark.parametrize("case", sharing.CASES, ids="-".join)
def test_packed_and_shared_rows_give_what_the_stock_trainer_does(stores, launch, case):
    for results in launch.ranks:
        sharing.assert_as_stock(results["sharing"][case], *case[:2], stores)


def test_a_killed_run_of_lightning_resumes_to_the_same_weights(store, launch):
    plans = [sb.plan(lit.uneven(store), lit.STRATEGY, epoch=epoch, world_size=2) for epoch in range(3)]
    assert len(plans[0]) < KILLED_AT < len(plans[0]) + len(plans[1])
    for rank, results in enumerate(launch.ranks):
        exit_code, (seen, unbroken), (seen_after, resumed) = results["lightning"]
        assert seen == [(plan.epoch, own.indices[~own.filler].tolist()) for plan in plans for own in plan.batches(rank)]
        assert (exit_code, seen_after) == (-signal.SIGKILL, seen[KILLED_AT:])
        assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize(("kind", "changes"), [("tensor", parallel.TENSOR), ("context", parallel.CONTEXT)])
def test_processes_that_share_their_batches_give_the_loss_and_predictions_of_one(launch, kind, changes):
    model, samples = tiny_model(**changes), range(parallel.SAMPLES)
    losses = train_one_at_a_time(model, [samples] * 2)
    alone = [model(torch.tensor([RECORDS[sample]["input_ids"]])).logits[0].detach() for sample in samples]
    for results in (rank[kind] for rank in launch.ranks):
        assert results["world_size"] == 1
        assert_close([*results["losses"], results["eval_loss"]], [*losses, one_at_a_time(model, samples).item()])
        for logits, expected in zip(results["logits"], alone, strict=True):
            assert_close(logits[: len(expected)], expected)


@pytest.mark.parametrize("case", sharded.CASES)
@pytest.mark.parametrize("driver", ["loop", "trainer"])
def test_fsdp2_learns_evaluates_and_resumes_as_one_process_does(store, launch, driver, case):
    for results in launch.ranks:
        sharded.assert_as_in_one_process(results["fsdp"][driver, case], store, case)


def test_a_failing_check_leaves_every_sharded_weight_to_be_trained(launch):
    for results in launch.ranks:
        assert set(results["fsdp"]["failing check"]) == {True}
