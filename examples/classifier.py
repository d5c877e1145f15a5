"""A text classifier from JSON Lines, in which each record has a "text" and a "label".

python examples/classifier.py [FILE]
"""

import sys

import torch
import toy_data
from transformers import BertConfig, BertForSequenceClassification

import snugbatch as sb
from snugbatch.integrations.torch import updates

path = sys.argv[1] if len(sys.argv) > 1 else toy_data.labelled_texts()
store = sb.Tokens.build(path, "classifier.store", tokenizer="bytes", keep=["label"], overwrite=True).path
data = sb.Tokens(store, labels="label")
loader = sb.Loader(data, sb.Padded(512, max_length=128, overlong="truncate"), accumulation=2, tensors="torch")

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
classes = max(sample["label"] for sample in data) + 1
model = BertForSequenceClassification(BertConfig(vocab_size=256, num_labels=classes, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), 0.003)

for epoch in range(4):
    losses = []
    # The loss is a mean over samples, and a batch of short texts holds more of them.
    for update in updates(loader, loss_reduction="samples"):
        losses.append(0.0)
        for batch, weight in update:
            loss = model(**batch).loss * weight
            loss.backward()
            losses[-1] += loss.nan_to_num().item()
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
