"""Small made-up corpora, and short ways to build and load them."""

import contextlib
import io
import random
from functools import cache

import numpy as np

import snugbatch as sb

_WORDS = (
    "morgen heute regen regnet sonne sonnig wolken wolkig norden nordwesten süden südosten wind windig schnee schneit"
    " nebel gewitter abend nacht kalt warm im am und es der die 20 grad"
)
WORDS = _WORDS.split()


def sentences(count, seed=0, longest=9):
    pick = random.Random(seed)
    return [" ".join(pick.choices(WORDS, k=pick.randint(1, longest))) for _ in range(count)]


def write(path, lines):
    path.write_bytes(lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode())
    return path


def build(folder, source, target, *, out="store", **options):
    files = write(folder / "train.src", source), write(folder / "train.tgt", target)
    return sb.Pairs.build(*files, folder / out, **options)


def texts_of(data):
    return [(data.decode(pair["source"], side="source"), data.decode(pair["target"])) for pair in data]


def frames(count, mark=0, width=3, dtype=np.float32):
    """Features that can be told from all others by their first value."""
    return (mark + np.arange(count * width).reshape(count, width) / 1024).astype(dtype)


def batches(data, strategy, **options):
    plan = sb.plan(data, strategy, **options)
    return [data.collate(plan.batch(step, rank)) for step in range(len(plan)) for rank in range(plan.world_size)]


def rows_by_index(collated, name):
    """Each pair's ids, or features, without their padding."""
    lengths = f"{name.removesuffix('s')}_lengths"
    return {
        index: row[:length].tolist()
        for batch in collated
        for index, row, length in zip(batch["indices"].tolist(), batch[name], batch[lengths], strict=True)
    }


def plain(value):
    """A batch as lists, to compare."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


@cache
def codes():
    """The text of codes that subword-nmt learns from the words."""
    from subword_nmt.learn_bpe import learn_bpe

    learnt = io.StringIO()
    with contextlib.redirect_stderr(io.StringIO()):
        learn_bpe(sentences(200), learnt, 50)
    return learnt.getvalue()


def segmenter():
    from subword_nmt.apply_bpe import BPE

    return BPE(io.StringIO(codes()))


def every_piece():
    """A vocabulary that has whatever dropout can leave."""
    merged = ("".join(merge.split()).removesuffix("</w>") for merge in codes().splitlines()[1:])
    return [symbol + mark for symbol in [*sorted(set("".join(WORDS))), *merged] for mark in ("", "@@")]


def with_codes(folder, vocab):
    path = write(folder / "codes.bpe", codes().encode())
    return {"source_tokenizer": path, "target_tokenizer": path, "source_vocab": vocab, "target_vocab": vocab}
