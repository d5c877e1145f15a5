"""With Accelerate. The loader is split among the ranks already, so it needs no `prepare`.

accelerate launch examples/accelerate_loop.py [STORE]
"""

import sys
from contextlib import nullcontext

import torch
import toy_data
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel

import snugbatch as sb
from snugbatch.integrations.torch import updates

ACCUMULATION = 2

# Accelerate is not told of the accumulation: it would divide a loss that is a share of the update's mean already.
accelerator = Accelerator()

data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens())
strategy = sb.Packed(128, rows=2, overlong="split")
place = {"rank": accelerator.process_index, "world_size": accelerator.num_processes, "device": accelerator.device}
loader = sb.Loader(data, strategy, accumulation=ACCUMULATION, tensors="torch", **place)
accelerator.register_for_checkpointing(loader)  # for save_state and load_state

model = GPT2LMHeadModel(GPT2Config(vocab_size=data.max_id + 1, n_embd=32, n_layer=1, n_head=2, eos_token_id=None))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))

for epoch in range(loader.epoch, 2):
    for update in updates(loader, loss_reduction="tokens"):
        update_loss = 0.0
        for number, (batch, weight) in enumerate(update, 1):
            with nullcontext() if number == len(update) else accelerator.no_sync(model):
                loss = model(**batch).loss * weight
                accelerator.backward(loss)
            update_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(update_loss, 'mean'):.3f}")
