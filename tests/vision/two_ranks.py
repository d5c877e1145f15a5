"""Run by torchrun: at each step, one rank has an image and the other none."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import snugbatch as sb
from tests.vision.tiny import model

FAMILIES = ["idefics3", "llava", "qwen2_vl"]


def trained(net, store, **ranks):
    data = sb.Tokens(store).select([0, 5])
    loader = sb.Loader(data, sb.Packed(int(data.sizes().max())), tensors="torch", **ranks)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):  # DDP notices an unused weight only at the next step.
        for batch in loader:
            net(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().flatten() for weight in net.parameters()])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for family, path in zip(FAMILIES, sys.argv[2:], strict=True):
        net = model(family)
        if family == "llava":  # LLaVA never uses it.
            net.model.vision_tower.post_layernorm.requires_grad_(False)
        weights = trained(torch.nn.parallel.DistributedDataParallel(net), path)
        torch.save(weights, Path(sys.argv[1], f"{family}-{dist.get_rank()}.pt"))
    dist.destroy_process_group()
