"""The same loop on several ranks. Each takes the same number of steps, and no sample is dropped or repeated.

torchrun --nproc-per-node 2 examples/torchrun_loop.py [STORE]
"""

import os
import sys

import torch
import toy_data
from torch import distributed
from transformers import GPT2Config, GPT2LMHeadModel

import snugbatch as sb
from snugbatch.integrations.torch import updates

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens())
loader = sb.Loader(data, sb.Padded(512, overlong="truncate"), tensors="torch", device=device)  # finds its own rank

config = GPT2Config(vocab_size=data.max_id + 1, n_embd=32, n_layer=1, n_head=2, eos_token_id=None)
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(2):
    for [(batch, weight)] in updates(loader, loss_reduction="tokens"):  # Without accumulation, an update is one batch.
        loss = model(**batch).loss * weight  # DDP's mean over ranks makes this the exact mean over all their tokens
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        distributed.all_reduce(total)
        if loader.rank == 0:
            print(f"epoch {epoch}: loss {total / loader.world_size:.3f}")

distributed.destroy_process_group()
