"""Pre-training from a bucket and Megatron's files. Two ranks are killed, and one goes on with another weight.

python examples/pretraining.py [URL]

Made-up data is uploaded to the URL, such as s3://my-bucket/toy, or else into a temporary folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import toy_data
from torch import distributed, nn

import snugbatch as sb

UPDATES, BATCHES_AN_UPDATE = 60, 2


def train(url: str, folder: Path, german_weight: float) -> None:
    """What each rank runs. It goes on from the checkpoint, if there is one."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", rank=rank, world_size=ranks)
    sources = {
        "english": sb.Tokens(url, cache=folder / "cache", cache_limit="100MB"),
        "german": sb.Tokens.from_megatron(folder / "german", tokenizer="bytes"),
    }
    weights = {"english": 1 - german_weight, "german": german_weight}
    phases = [sb.Phase(UPDATES, sb.Packed(64, rows=2, overlong="split"), weights=weights)]
    stream = sb.Stream(sources, phases, accumulation=BATCHES_AN_UPDATE // ranks, tensors="torch")

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(257, 32), nn.Linear(32, 257)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    saved, checkpoint = {"model": model, "optimizer": optimizer, "stream": stream}, folder / "checkpoint.pt"
    for name, state in torch.load(checkpoint).items() if checkpoint.exists() else ():
        saved[name].load_state_dict(state)

    for batch in stream:
        logits, labels = model(batch["input_ids"][:, :-1]), batch["labels"][:, 1:]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        (loss / batch["num_items_in_batch"]).backward()
        update, begun = divmod(stream.step, stream.accumulation)
        if not begun:
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0 and update % 10 == 0:
                torch.save({name: one.state_dict() for name, one in saved.items()}, folder / "unfinished.pt")
                (folder / "unfinished.pt").replace(checkpoint)
                print(f"update {update} on {ranks}: loss {loss.item() / (labels >= 0).sum():.3f}", flush=True)
    if rank == 0:
        for name, stats in stream.stats.items():
            print(f"{name}: {stats.shares[0]:.0%} of the tokens, in {stats.passes:.2f} passes")
    distributed.destroy_process_group()


def launch(ranks: int, *arguments: object) -> list[subprocess.Popen]:
    """As torchrun would."""
    command = [sys.executable, __file__, *map(str, arguments)]
    places = ({"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks))
    return [subprocess.Popen(command, env=os.environ | place, stdout=subprocess.PIPE, text=True) for place in places]


def main(url: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        url = sb.Tokens(toy_data.tokens()).upload(url or f"file://{folder}/english").url
        sb.Tokens(toy_data.tokens(toy_data.GERMAN)).export(f"{folder}/german", format="megatron")

        ranks = launch(2, url, folder, 0.2)
        print(ranks[0].stdout.readline(), end="")
        for rank in ranks:
            rank.kill()
        print(*(rank.communicate()[0] for rank in ranks), "killed", sep="")

        [rank] = launch(1, url, folder, 0.6)
        print(rank.communicate()[0], end="")
        sys.exit(rank.returncode)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
    else:
        main(*sys.argv[1:])
