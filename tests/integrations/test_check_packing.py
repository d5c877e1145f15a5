import pytest
import torch
import transformers

from snugbatch.integrations.transformers import check_packing
from tests.integrations.tiny import Wrapper, tiny_model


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
