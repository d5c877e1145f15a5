"""A CTC model on line images, batched by width.

python examples/ocr_ctc.py [STORE]
"""

import sys

import torch
import toy_data
from torch import nn

import snugbatch as sb

STRIDE = 4  # pixels for each output step

data = sb.Lines(sys.argv[1] if len(sys.argv) > 1 else toy_data.lines())
loader = sb.Loader(data, sb.Padded(1024), tensors="torch")  # at most 1,024 columns of pixels in a batch

model = nn.Sequential(
    nn.AdaptiveAvgPool2d((16, None)),
    nn.Flatten(1, 2),
    nn.Conv1d(3 * 16, 64, 3 * STRIDE, stride=STRIDE, padding=STRIDE),
    nn.ReLU(),
    nn.Conv1d(64, data.vocab_size, 3, padding=1),
    nn.LogSoftmax(dim=1),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

for epoch in range(3):
    for batch in loader:
        log_probs = model(1 - batch["images"]).permute(2, 0, 1)
        labels, lengths = batch["labels"][:, 1:], batch["label_lengths"] - 2  # CTC needs no start and end
        losses = nn.functional.ctc_loss(
            log_probs, labels, batch["widths"] // STRIDE, lengths, reduction="none", zero_infinity=True
        )
        weights = batch["loss_weights"]  # 0 for a filler
        loss = (losses * weights).sum() / (lengths * weights).sum().clamp(min=1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
