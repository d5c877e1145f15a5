"""A tiny input of each kind, in two editions, that makes a store of several shards."""

import json
from abc import ABC, abstractmethod
from base64 import b64encode
from unittest import mock

import numpy as np

import snugbatch as sb
from snugbatch.core.digests import digest_bytes
from tests.records.graphs import Edges, ring

OLD, NEW = 0, 1


class Corpus(ABC):
    """The new edition changes one input, adds another, and leaves the rest alone."""

    strategy: object
    changing_input: str
    #: So small that a few records make several shards.
    shard_bytes: int

    def write(self, folder, edition):
        folder.mkdir(parents=True, exist_ok=True)
        self._write(folder, edition)
        return folder

    def build(self, folder, out, *, jobs=1, **options):
        with mock.patch("snugbatch.engines.tasks.SMALL_INPUT_BYTES", 0):
            return self._build(folder, out, jobs=jobs, shard_bytes=self.shard_bytes, **options)

    def open_with_draws(self, store):
        """With whatever sends stored values through more kernels."""
        return sb.open_store(store)

    def epoch(self, data):
        """A hash of each batch."""
        return [_digest(batch) for batch in sb.Loader(data, self.strategy, workers=0)]

    @abstractmethod
    def _write(self, folder, edition): ...

    @abstractmethod
    def _build(self, folder, out, **options): ...


class TokensCorpus(Corpus):
    strategy = sb.Packed(16, rows=2, overlong="split")
    changing_input = "b.jsonl"
    shard_bytes = 300

    def _write(self, folder, edition):
        (folder / "a.txt").write_text("".join(f"line {n} {'of text ' * (n % 3)}\n" for n in range(24)))
        records = [{"tokens": [-7, 70_000, *range(n + edition)]} for n in range(6)]
        (folder / "b.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        if edition == NEW:
            (folder / "c.txt").write_text("one more\n")

    def _build(self, folder, out, **options):
        return sb.Tokens.build(folder, out, tokenizer="bytes", **options)


class PairsCorpus(Corpus):
    strategy = sb.Padded(batch_size=4)
    changing_input = "target.txt"
    shard_bytes = 400

    def _write(self, folder, edition):
        import h5py

        rows = range(8 + edition)
        (folder / "source.txt").write_text("".join(f"{n if n % 4 else -1} {'a b@@ c ' * (n % 3)}d\n" for n in rows))
        targets = (f"{'xy é ' * (n % 2)}{'y' if (n, edition) == (4, NEW) else 'z'}\n" for n in rows)
        (folder / "target.txt").write_text("".join(targets), "utf-8")
        (folder / "codes.txt").write_text("#version: 0.2\nx y</w>\n")
        with h5py.File(folder / "features.h5", "w") as file:
            for n in range(9):
                file.create_dataset(str(n), data=np.full((n + 9, 4), n, np.float32), track_times=False)

    def _build(self, folder, out, **options):
        source, target, features = folder / "source.txt", folder / "target.txt", folder / "features.h5"
        options |= {"features": features, "dialect": "sltunet", "target_tokenizer": folder / "codes.txt"}
        return sb.Pairs.build(source, target, out, target_vocab=["x@@", "y@@", "y", "xy", "z", "é"], **options)

    def open_with_draws(self, store):
        return sb.open_store(store, dropout=(0, 0.5), variants=True)


class LinesCorpus(Corpus):
    strategy = sb.Padded(batch_size=4)
    changing_input = "5.png"
    shard_bytes = 4 << 10

    def _write(self, folder, edition):
        numbers = _write_pictures(folder, edition)
        # Both editions have one alphabet, since another would change the ids in every shard.
        (folder / "labels.txt").write_text("".join(f"{n}.png\tline {n if n < 6 else 10}\n" for n in numbers))

    def _build(self, folder, out, **options):
        return sb.Lines.build(folder / "labels.txt", out, height=8, min_width=8, **options)


class ImagesCorpus(Corpus):
    strategy = sb.AspectBuckets(16, 2, multiple_of=8)
    changing_input = "5.txt"
    shard_bytes = 120

    def _write(self, folder, edition):
        for n in _write_pictures(folder, edition, changed=None):
            (folder / f"{n}.txt").write_text(f"edition {edition}" if n == 5 else "a photo")
        (folder / "multiply.txt").write_text("2")

    def _build(self, folder, out, **options):
        return sb.Images.build(folder, out, **options)


class RecordsCorpus(Corpus):
    """Each of our fields, and one from outside the package."""

    strategy = sb.Padded(batch_size=4)
    changing_input = "b.jsonl"
    shard_bytes = 400

    def _write(self, folder, edition):
        np.save(folder / "frames.npy", np.ones((3, 2), np.float16))
        same = {
            "frames": "frames.npy",
            "image": f"data:image/x-portable-graymap;base64,{b64encode(b'P5 1 1 255 x').decode()}",
        }
        for name in "abc"[: 2 + edition]:
            numbers = range(2, 6 + edition * (name == "b"))
            records = [{"edges": ring(n), "text": name * n, "label": n, **same} for n in numbers]
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    def _build(self, folder, out, **options):
        own = {"text": sb.fields.Text(tokenizer="bytes"), "label": sb.fields.Value(), "frames": sb.fields.Array()}
        fields = {"edges": Edges(), "image": sb.fields.Image(), **own}
        return sb.Records.build(folder, out, fields=fields, **options)


CORPORA = {
    "tokens": TokensCorpus(),
    "pairs": PairsCorpus(),
    "lines": LinesCorpus(),
    "images": ImagesCorpus(),
    "records": RecordsCorpus(),
}


def stored_bytes(store):
    """Every file but those that hold paths and times. The problems are stored a second time, by the inputs' names."""
    local = ("sources.json", "problems.jsonl")
    return {path.name: path.read_bytes() for path in store.iterdir() if path.name not in local}


def shards(store):
    return sorted(store.glob("*.arrow"))


def _write_pictures(folder, edition, changed=5):
    from PIL import Image

    numbers = range(6 + edition)
    for n in numbers:
        Image.new("RGB", (20 + 4 * n, 16), (30 * n, 90 * edition * (n == changed), 0)).save(folder / f"{n}.png")
    return numbers


def _digest(batch):
    return digest_bytes(*(np.asarray(value).tobytes() for value in batch.values()))
