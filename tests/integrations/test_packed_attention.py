import copy

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.nn.functional import cross_entropy

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer, logits_at_targets, use_packed_attention
from tests.integrations import tiny
from tests.integrations.test_tree_attention import DEVICES, nodes_of

SIZES = tiny.CONFIGS["llama"] | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOW_IN_ONE_LAYER = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
MODELS = [("llama", {}), ("qwen3", {}), ("qwen3", WINDOW_IN_ONE_LAYER), ("mistral", {"sliding_window": 5})]


def model_of(family="llama", attention="sdpa", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | {"initializer_range": 0.2} | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def prepared(model):
    model = copy.deepcopy(model)
    use_packed_attention(model)
    return model


def batch_of(shared, device="cpu"):
    """Two rows of 24 tokens, and the ids and labels of their samples."""
    trees = [(9, (3, (2,), (4,)), (4,)), (2,), (7, (6,), (5,)), (6,)] if shared else [(15,), (9,), (2,), (22,), (0,)]
    nodes = nodes_of(trees)
    ids = torch.randint(3, tiny.VOCABULARY, (48,), generator=torch.Generator().manual_seed(0))
    labels, depths, paths = torch.full_like(ids, -100), torch.zeros_like(ids), []
    for start, end, subtree_end in nodes:
        path = [place for a, b, c in nodes if a <= start < c for place in range(a, b)]
        depths[path] = torch.arange(len(path))
        if start < end == subtree_end:
            labels[start + 1 : end] = ids[start + 1 : end]
            paths.append(path)
    batch = {"input_ids": ids, "labels": labels, "position_ids": depths}
    batch = {key: value.view(2, 24) for key, value in batch.items()}
    _, ends, subtree_ends = zip(*nodes, strict=True)
    batch["node_bounds" if shared else "cu_seq_lens_q"] = torch.tensor([0, *ends], dtype=torch.int32)
    if shared:
        batch["subtree_ends"] = torch.tensor(subtree_ends, dtype=torch.int32)
    batch = {key: value.to(device) for key, value in batch.items()} | {"use_cache": False}
    return batch, [(ids[path].to(device), labels[path].to(device)) for path in paths]


def one_by_one(model, samples):
    logits = torch.cat([model(input_ids=ids[None]).logits[0, :-1] for ids, _ in samples])
    return cross_entropy(logits, torch.cat([labels[1:] for _, labels in samples]))


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("family", "changes"), MODELS)
def test_gradients_are_those_of_the_samples_one_by_one(family, changes, shared, device):
    stock, (batch, samples) = model_of(family, **changes).to(device), batch_of(shared, device)
    model, expected = prepared(stock), gradient(stock, one_by_one(stock, samples))
    assert error(gradient(model, model(**batch).loss), expected) < 1e-5
    assert error(gradient(model, model(**logits_at_targets(batch)).loss), expected) < 1e-5
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch).loss
    assert error(gradient(model, loss), expected) < 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.05)])
def test_trainer_checks_the_model_on_its_device_and_learns_from_shared_rows(tmp_path, device, bf16, tolerance):
    model, (_, samples) = model_of("mistral", sliding_window=5).to(device), batch_of(True, device)
    expected, before = gradient(model, one_by_one(model, samples)), tiny.weights(model)
    records = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in samples]
    records += records
    loader = sb.Loader(sb.Tokens.build(records, tmp_path / "store", jobs=1), sb.Packed(256, share=True))
    assert loader.plan.stats.reuse > 1
    args = tiny.arguments(tmp_path, use_cpu=device == "cpu", bf16=bf16, learning_rate=1e3)
    Trainer(model, args, train_loader=loader).train()
    AcceleratorState._reset_state(reset_partial_state=True)
    assert error((before - tiny.weights(model)) / 1e3, expected) < tolerance


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_remember_their_batch(reentrant):
    stock, (batch, samples) = model_of("mistral", sliding_window=5), batch_of(True)
    model = prepared(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**batch).loss
    model(**batch_of(False)[0])
    model(input_ids=batch["input_ids"])
    assert error(gradient(model, loss), gradient(stock, one_by_one(stock, samples))) < 1e-5


def test_it_serves_an_adapter_that_trains_few_weights_and_calls_forward_itself():
    stock, (batch, samples) = model_of(), batch_of(True)
    for name, weight in stock.named_parameters():
        weight.requires_grad_("v_proj" in name)
    model = prepared(tiny.Wrapper(stock))
    loss = model.inner.forward(**batch).loss
    assert error(gradient(model, loss), gradient(stock, one_by_one(stock, samples))) < 1e-5


@pytest.mark.parametrize("strategy", [sb.Packed(32, rows=2), sb.Padded(64)])
def test_a_loaders_batch_has_the_same_loss_from_the_logits_at_its_targets(store, strategy):
    batch = sb.Loader(sb.Tokens(store), strategy, tensors="torch")[0]
    stock = model_of()
    output = prepared(stock)(**logits_at_targets(batch))
    assert output.loss.item() == pytest.approx(stock(**batch).loss.item(), rel=1e-5)
    if not strategy.pads:
        assert output.logits.shape[:2] == (1, batch["labels"].ne(-100).sum())


def test_a_batch_without_targets_has_no_loss():
    batch = batch_of(True)[0] | {"labels": torch.full((2, 24), -100), "num_items_in_batch": 1}
    model = prepared(model_of())
    assert not gradient(model, model(**logits_at_targets(batch)).loss).any()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_batches_that_are_not_packed_keep_their_attention_and_mask(attention):
    stock = model_of("mistral", attention, sliding_window=5).eval()
    model, ids = prepared(prepared(stock)), batch_of(False)[0]["input_ids"]
    padded = {"input_ids": ids, "attention_mask": (torch.arange(24) >= torch.tensor([[0], [22]])).long()}
    assert torch.equal(model(**padded).logits, stock(**padded).logits)
    assert torch.equal(model.generate(**padded, max_new_tokens=4), stock.generate(**padded, max_new_tokens=4))


def test_the_earlier_attention_sees_its_own_name_and_no_packed_batch():
    names = []

    def recording(module, *inputs, **options):
        names.append(module.config._attn_implementation)
        return transformers.AttentionInterface()["sdpa"](module, *inputs, **options)

    transformers.AttentionInterface.register("recording", recording)
    model, (batch, _) = prepared(model_of(attention="recording")), batch_of(False)
    model(input_ids=batch["input_ids"])
    model(**batch)
    assert names == ["recording"] * SIZES["num_hidden_layers"]


def test_a_saved_model_does_not_name_it(tmp_path):
    prepared(model_of()).save_pretrained(tmp_path)
    assert not any(b"snugbatch" in file.read_bytes() for file in tmp_path.iterdir())
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma2", {}, "caps its scores"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "has sinks"),
        ("llama", {"attention_dropout": 0.1}, "dropout of 0.1; load it with that at 0"),
        ("llama", {"is_causal": False}, "mask is not causal"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("mamba", {}, "layers"),
        ("bloom", {}, "cannot be replaced"),
    ],
)
def test_what_would_not_be_exact_is_refused(family, changes, reason):
    model = tiny.tiny_model(family) if family in ("mamba", "bloom") else model_of(family, "eager", **changes)
    with pytest.raises(ValueError, match=f"cannot be exact for this {family} model: .*{reason}"):
        prepared(model)(**batch_of(True)[0])


def test_a_batch_that_was_cut_or_given_a_mask_is_refused():
    model, (batch, _) = prepared(model_of()), batch_of(True)
    with pytest.raises(ValueError, match="from 0 to 48, but the model got 1 x 24 tokens"):
        model(**batch | {"input_ids": batch["input_ids"][:1]})
    with pytest.raises(ValueError, match="takes no other attention_mask"):
        model(**batch, attention_mask=torch.ones(2, 24))
