"""Tensor and context parallelism on two CPU processes, for two_ranks.py.

Accelerate allows them only on GPUs, so its check is turned off. The tensors are then really split over the ranks.
torch's ring attention has no CPU kernel: a model without attention stands in, on rows that are cut as torch cuts them.
"""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState
from torch import distributed

import snugbatch as sb
from snugbatch.integrations.transformers import Trainer
from tests.integrations.tiny import arguments, logged, tiny_model

SAMPLES = 9
STRATEGY = sb.Padded(batch_size=4, multiple_of=4, tail="fill")
TENSOR, CONTEXT = {"num_key_value_heads": 2}, {"num_hidden_layers": 0}


def _run(model, store, folder, **changes):
    data = sb.Tokens(store).select(range(SAMPLES))
    loaders = {"train_loader": sb.Loader(data, STRATEGY, accumulation=3), "eval_loader": sb.Loader(data, STRATEGY)}
    trainer = Trainer(model, arguments(folder, num_train_epochs=2, **changes), **loaders)
    trainer.train()
    results = {"eval_loss": trainer.evaluate()["eval_loss"]}
    results["logits"] = torch.tensor(trainer.predict(sb.Loader(data, STRATEGY)).predictions)
    return results | {"losses": logged(trainer), "world_size": trainer.train_loader.world_size}


@contextmanager
def _on_the_cpu():
    AcceleratorState._reset_state()
    with patch.object(ParallelismConfig, "_validate_accelerator"):
        yield
    AcceleratorState._reset_state()


def with_tensor_parallelism(store, folder):
    tiny_model(**TENSOR).save_pretrained(folder, is_main_process=distributed.get_rank() == 0)
    distributed.barrier()
    with _on_the_cpu():
        splitting = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=splitting)
        return _run(model, store, folder)


@contextmanager
def _cut_rows(mesh, buffers, buffer_seq_dims, no_restore_buffers):
    for buffer in buffers:
        quarters, rank = buffer.chunk(4, 1), distributed.get_rank()
        buffer.data = torch.cat([quarters[rank], quarters[3 - rank]], 1)
    yield


def with_context_parallelism(store, folder):
    with _on_the_cpu(), patch("torch.distributed.tensor.experimental.context_parallel", _cut_rows):
        options = {"parallelism_config": ParallelismConfig(cp_size=2)}
        results = _run(tiny_model(attention="sdpa", **CONTEXT), store, folder, **options)
        packed = sb.Loader(sb.Tokens(store), sb.Packed(32))
        with pytest.raises(ValueError, match="context parallelism attends over whole rows, so packed documents"):
            Trainer(tiny_model(attention="sdpa"), arguments(folder, **options), train_loader=packed).train()
        return results
