"""A convolutional model on photos of any ratio, each batch in a shape of its own.

python examples/image_autoencoder.py [STORE]
"""

import sys

import torch
import toy_data
from torch import nn

import snugbatch as sb

data = sb.Images(sys.argv[1] if len(sys.argv) > 1 else toy_data.images(), flip=0.5, crop="random")
loader = sb.Loader(data, sb.AspectBuckets(64, batch_size=8, multiple_of=8), tensors="torch")

model = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.GELU(), nn.ConvTranspose2d(16, 3, 4, stride=4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(2):
    for batch in loader:
        pixels, weights = batch["pixel_values"], batch["loss_weights"]  # 0 for a filler
        errors = (model(pixels) - pixels).square().mean(dim=(1, 2, 3))
        loss = (errors * weights).sum() / weights.sum().clamp(min=1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}, {pixels.shape[3]} x {pixels.shape[2]}: loss {loss.item():.3f}")
