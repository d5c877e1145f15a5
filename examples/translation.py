"""A translation model on sentence pairs, with a budget of tokens for each side.

python examples/translation.py [STORE]
"""

import sys

import torch
import toy_data
from transformers import T5Config, T5ForConditionalGeneration

import snugbatch as sb

data = sb.Pairs(sys.argv[1] if len(sys.argv) > 1 else toy_data.pairs(), layout="transformers")
loader = sb.Loader(data, sb.Padded({"source": 128, "target": 160}, overlong="skip"), tensors="torch")

size = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
config = T5Config(vocab_size=max(data.vocab_sizes), decoder_start_token_id=data.pad_ids[1], **size)
model = T5ForConditionalGeneration(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(4):
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
