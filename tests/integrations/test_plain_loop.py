import multiprocessing
import signal

import pytest
import torch

import snugbatch as sb
from snugbatch.integrations.torch import updates
from tests.integrations.tiny import assert_close, one_at_a_time, tiny_model, updates_of


def gradients(model):
    vector = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return vector


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
@pytest.mark.parametrize(
    ("strategy", "extras", "samples"),
    [
        (sb.Packed(32, rows=2, tail="fill"), [], 13),
        (sb.Packed(32, rows=2), ["attention_mask"], 2),
        (sb.Padded(batch_size=3, tail="fill"), [], 13),
    ],
    ids=["packed", "masked", "padded"],
)
def test_gradients_equal_those_of_the_samples_one_at_a_time(store, family, attention, strategy, extras, samples):
    model, data = tiny_model(family, attention), sb.Tokens(store, extras=extras).select(range(samples))
    loader = sb.Loader(data, strategy, accumulation=3, workers=0, tensors="torch")
    assert loader.plan.stats.fillers or strategy == sb.Packed(32, rows=2, tail="fill")
    planned, batches = list(updates_of(loader.plan)), iter(loader)
    assert sorted(sample for update in planned for sample in update) == list(range(samples))
    for update in planned:
        losses = [model(**next(batches)).loss for _ in range(3)]
        sum(losses).backward()
        batched = gradients(model)
        expected = one_at_a_time(model, update)
        expected.backward()
        assert_close(sum(losses).item(), expected.item())
        assert_close(batched, gradients(model))


def train(store, checkpoint, killed_at=None):
    """Two epochs with a checkpoint after each update, going on from the checkpoint if there is one."""
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = sb.Loader(sb.Tokens(store), sb.Packed(32, rows=2), accumulation=2, tensors="torch")
    parts, losses = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        losses = saved.pop("losses")
        for name, state in saved.items():
            parts[name].load_state_dict(state)
    for _ in range(loader.epoch, 2):
        for batch in loader:
            if len(losses) == killed_at:
                signal.raise_signal(signal.SIGKILL)
            loss = model(**batch).loss
            loss.backward()
            losses.append(loss.item())
            if loader.step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                torch.save({name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, checkpoint)
    return losses


def test_a_killed_run_resumes_with_the_same_losses(store, tmp_path):
    unbroken = train(store, tmp_path / "unbroken.pt")
    for killed_at in (3, len(unbroken) - 3):
        run = multiprocessing.get_context("fork").Process(target=train, args=(store, tmp_path / "run.pt", killed_at))
        run.start()
        run.join()
        assert run.exitcode == -signal.SIGKILL
    assert len(torch.load(tmp_path / "run.pt", weights_only=True)["losses"]) == len(unbroken) - 4
    assert train(store, tmp_path / "run.pt") == unbroken


def test_the_documented_loop_counts_the_balancing_loss_of_experts_once(store):
    def update_loss(coefficient):
        model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=coefficient)
        loader = sb.Loader(sb.Tokens(store), sb.Packed(32), accumulation=8, tensors="torch")
        outputs = [(model(**batch), weight) for batch, weight in next(updates(loader, loss_reduction="tokens"))]
        return sum(out.loss.item() * weight for out, weight in outputs), [out.aux_loss.item() for out, _ in outputs]

    (without, _), (loss, balancing) = update_loss(0.0), update_loss(1.0)
    assert min(balancing) <= loss - without <= max(balancing)
