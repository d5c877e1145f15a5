"""A diffusers UNet from latents that are computed once, with and without a flip.

python examples/cached_latents.py [STORE]
"""

import sys
import tempfile

import torch
import toy_data
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel

import snugbatch as sb

store = sys.argv[1] if len(sys.argv) > 1 else toy_data.images()
folder = tempfile.TemporaryDirectory()  # A real run keeps its caches, and finds them there the next time.
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
vae = AutoencoderKL(**blocks, block_out_channels=[8, 8, 8], norm_num_groups=4).eval()


@torch.no_grad()
def encode(batch):
    latents = vae.encode(batch["pixel_values"]).latent_dist.mode() * vae.config.scaling_factor
    return {"latents": latents.half(), "captions": batch["captions"]}


caches = []
for flip in (0, 1):
    photos = sb.Loader(sb.Images(store, flip=flip), sb.AspectBuckets(48, batch_size=8, multiple_of=8), tensors="torch")
    caches.append(sb.Records.compute(photos, f"{folder.name}/flip-{flip}", encode, version="a random VAE"))
loader = sb.Loader(sb.Mix(caches), sb.Padded(batch_size=8), tensors="torch")  # Only equal shapes share a batch.

blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
unet = UNet2DModel(in_channels=4, out_channels=4, **blocks, block_out_channels=[16, 16], norm_num_groups=4)
scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(unet.parameters(), lr=0.003)

for epoch in range(2):
    for batch in loader:
        latents, weights = batch["latents"].float(), batch["loss_weights"]  # 0 for a filler
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),))
        errors = (unet(scheduler.add_noise(latents, noise, times), times).sample - noise).square().mean(dim=(1, 2, 3))
        loss = (errors * weights).sum() / weights.sum().clamp(min=1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"epoch {epoch}, {latents.shape[3]} x {latents.shape[2]}: loss {loss.item():.3f}")
