"""A text classifier from JSON Lines, in which each record has a "text" and a "label".

python examples/classifier.py [FILE]
"""

import sys

import torch
import toy_data
from transformers import BertConfig, BertForSequenceClassification

import snugbatch as sb

path = sys.argv[1] if len(sys.argv) > 1 else toy_data.labelled_texts()
store = sb.Tokens.build(path, "classifier.store", tokenizer="bytes", keep=["label"], overwrite=True).path
data = sb.Tokens(store, labels="label")
loader = sb.Loader(data, sb.Padded(1024, max_length=128, overlong="truncate"), tensors="torch")

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
classes = max(sample["label"] for sample in data) + 1
model = BertForSequenceClassification(BertConfig(vocab_size=256, num_labels=classes, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), 0.003)

for epoch in range(4):
    losses = []
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")
