"""A language model on packed rows, with gradient accumulation and a checkpoint that resumes exactly.

python examples/plain_loop.py [STORE]
"""

import sys
from pathlib import Path

import torch
import toy_data
from transformers import GPT2Config, GPT2LMHeadModel

import snugbatch as sb
from snugbatch.integrations.torch import updates
from snugbatch.integrations.transformers import check_packing

EPOCHS, ACCUMULATION = 2, 2
CHECKPOINT = Path("plain_loop.pt")

data = sb.Tokens(sys.argv[1] if len(sys.argv) > 1 else toy_data.tokens())
loader = sb.Loader(data, sb.Packed(128, rows=4, overlong="split"), accumulation=ACCUMULATION, tensors="torch")

model = GPT2LMHeadModel(GPT2Config(vocab_size=data.max_id + 1, n_embd=32, n_layer=1, n_head=2, eos_token_id=None))
assert check_packing(model, loader)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, loader.total_updates(EPOCHS))

parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
if CHECKPOINT.exists():
    for name, state in torch.load(CHECKPOINT).items():
        parts[name].load_state_dict(state)

for epoch in range(loader.epoch, EPOCHS):
    for update in updates(loader, loss_reduction="tokens"):
        update_loss = 0.0
        for batch, weight in update:
            loss = model(**batch).loss * weight  # this batch's share of the update's mean: do not divide it again
            loss.backward()
            update_loss += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"epoch {epoch}: loss {update_loss:.3f}")
        if schedule.last_epoch % 5 == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
CHECKPOINT.unlink(missing_ok=True)
