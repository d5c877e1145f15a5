import accelerate
import pytest
import torch
import transformers
from transformers.models.lfm2 import modeling_lfm2

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer, check_packing
from tests.integrations.tiny import Wrapper, arguments, tiny_model


@pytest.mark.filterwarnings("error::UserWarning", "ignore:a batch.s 4-D mask is float32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "mixtral"])
def test_models_that_keep_documents_apart(family, attention, dtype):
    model = tiny_model(family, attention).to(dtype)
    assert check_packing(model) is True
    assert check_packing(model, attention_mask=True) is True


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bloom", "mpt", "mamba"])
def test_models_that_leak(family, dtype):
    with pytest.warns(UserWarning, match="does not keep packed documents apart: .* leak .*; use sb.Padded in place of"):
        assert check_packing(tiny_model(family).to(dtype)) is False


class IgnoresPositions(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, attention_mask=None, use_cache=None):
        return super().forward(input_ids, attention_mask=attention_mask, use_cache=use_cache)


def test_a_model_that_heeds_the_mask_but_not_the_positions():
    with pytest.warns(UserWarning, match="depend on its place in the row"):
        assert not check_packing(IgnoresPositions(tiny_model("gpt2").config), attention_mask=True)


class NeedsTheMask(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, position_ids=None, attention_mask=None):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return super().forward(input_ids, position_ids=position_ids, attention_mask=mask)


def test_the_mask_is_advised_where_it_helps():
    with pytest.warns(UserWarning, match=r'or open the data with extras=\["attention_mask"\]'):
        assert not check_packing(NeedsTheMask(tiny_model("gpt2").config))


def test_wrappers_and_plain_modules():
    class RunningMean(torch.nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).cumsum(1)

    assert check_packing(Wrapper(tiny_model()))
    with pytest.warns(UserWarning, match="RunningMean does not keep packed documents apart"):
        assert not check_packing(RunningMean(64, 64))
    with pytest.raises(TypeError, match=r"cannot check whether Linear .*: it has no table of embeddings"):
        check_packing(torch.nn.Linear(2, 2))


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = tiny_model("gpt2", resid_pdrop=0.5).train()
    model.transformer.h[0].eval()
    random_state = torch.get_rng_state()
    assert check_packing(model)
    assert (model.training, model.transformer.h[0].training, model.transformer.h[1].training) == (True, False, True)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_nothing_that_a_change_of_mode_would_do_is_done():
    class SwapsKernels(Wrapper):
        kernels = "training"

        def train(self, mode=True):
            self.kernels = "training" if mode else "inference"
            return super().train(mode)

    model = SwapsKernels(tiny_model())
    assert check_packing(model)
    assert model.kernels == "training"


def test_a_compiled_model_compiles_nothing():
    torch.compiler.reset()
    graphs = []
    model = torch.compile(tiny_model(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert check_packing(model)
    assert not graphs


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_checked_though_it_usually_compiles():
    assert check_packing(tiny_model(attention="flex_attention", head_dim=16))


@pytest.mark.filterwarnings("ignore:.*does not keep packed documents apart")
@pytest.mark.parametrize(("family", "verdict"), [("llama", True), ("bloom", False)])
def test_offloaded_weights_are_checked_and_stay_offloaded(tmp_path, family, verdict):
    model = accelerate.disk_offload(tiny_model(family), tmp_path, execution_device="cpu")
    assert check_packing(model) is verdict
    assert all(weight.is_meta for weight in model.parameters())


def test_ids_are_checked_against_a_table_within_an_adapter(store, tmp_path):
    class Adapted(torch.nn.Module):
        def __init__(self, base_layer):
            super().__init__()
            self.base_layer = base_layer

        def forward(self, ids):
            return self.base_layer(ids)

    model = tiny_model(vocab_size=32)
    model.set_input_embeddings(Adapted(model.get_input_embeddings()))
    assert check_packing(model)
    with pytest.raises(sb.DataError, match="but the model's vocabulary has 32 ids"):
        Trainer(model, arguments(tmp_path), train_loader=sb.Loader(sb.Tokens(store), sb.Packed(32))).train()


def test_flash_attention_is_never_given_a_4d_mask(store, tmp_path):
    masks = []

    class Leaks(torch.nn.Embedding):
        config = transformers.LlamaConfig(attn_implementation="flash_attention_2")

        def forward(self, input_ids, attention_mask=None):
            masks.append(attention_mask)
            return super().forward(input_ids).cumsum(1)

    with pytest.warns(UserWarning, match="leak from the one before it"):
        assert not check_packing(Leaks(64, 64))
    with pytest.warns(UserWarning, match="FlashAttention cannot take a 4-D mask"):
        assert not check_packing(Leaks(64, 64), attention_mask=True)
    assert set(masks) == {None}
    loader = sb.Loader(sb.Tokens(store, extras=["attention_mask"]), sb.Padded(64))
    with pytest.raises(ValueError, match=r'needs none; open the data without extras=\["attention_mask"\]'):
        Trainer(Leaks(64, 64), arguments(tmp_path), train_loader=loader).train()


def test_a_convolution_whose_kernel_takes_seq_idx(store, tmp_path, monkeypatch):
    convolve = modeling_lfm2.causal_conv1d_fn

    def kernel(states, weight, bias=None, activation=None, seq_idx=None, **rest):
        """Stands in for causal-conv1d's, which needs a GPU."""
        if seq_idx is None:
            return convolve(states, weight, bias, activation)
        if (seq_idx.dtype, len(seq_idx)) != (torch.int32, 1):
            raise ValueError("seq_idx must be one row of int32")
        documents = states.split(seq_idx[0].bincount().tolist(), dim=2)
        return torch.cat([convolve(document, weight, bias, activation) for document in documents], dim=2)

    def loss(strategy, *extras):
        loader = sb.Loader(sb.Tokens(store, extras=extras).select(range(5)), strategy)
        model = tiny_model("lfm2", initializer_range=0.3)
        return Trainer(model, arguments(tmp_path), train_loader=loader).train().training_loss

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    with pytest.raises(ValueError, match=r'or open the data with extras=\["seq_idx"\], under sb.Packed with rows=1'):
        loss(sb.Packed(64, rows=2))
    with pytest.raises(ValueError, match=r"or give sb\.Packed rows=1"):
        loss(sb.Packed(64, rows=2), "seq_idx")
    assert loss(sb.Packed(128), "seq_idx") == pytest.approx(loss(sb.Padded(batch_size=5)))
