"""Pairs on PHOENIX and Multi30k: padding, dropout, and the speed and memory of features.

The features are generated, at PHOENIX's real frame counts.
"""

import contextlib
import io
import lzma
import subprocess
import sys
import time
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run, scratch
from benchmarks.planning import batches_in, lhotse_epochs, mates_meeting_again, padding_of
from tests.pairs.twins import sltunet_batches

WIDTH = 1024
MERGES = 4000


@cache
def lines_of(name):
    path = data(f"parallel/{name}")
    content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    return [" ".join(line.split()) for line in content.decode().split("\n")[:-1]]


def phoenix():
    names = ("gloss", "de", "frames")
    glosses, german, frames = (lines_of(f"phoenix2014t/train.{name}") for name in names)
    return glosses, german, list(map(int, frames))


def multi30k():
    return lines_of("multi30k/train.en.xz"), lines_of("multi30k/train.de.xz")


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def build(folder, source, target, frames=(), *, width=1, **options):
    """A store in SLTUNET's dialect. The first pairs have `frames`, and the others are text alone."""
    folder.mkdir()
    indexed = [f"{i if i < len(frames) else -1} {line}" for i, line in enumerate(source)]
    noise = np.random.default_rng(0).random((max(frames, default=0), width), np.float32)
    features = {i: noise[:count] for i, count in enumerate(frames)} or None
    files = write(folder / "source", indexed), write(folder / "target", target)
    with warnings.catch_warnings(action="ignore"):  # A few glosses are longer than their videos.
        return sb.Pairs.build(*files, folder / "store", features=features, dialect="sltunet", **options)


def padding():
    glosses, german, frames = phoenix()
    english, captions = multi30k()
    with scratch(0.1) as folder:
        signs = build(folder / "signs", glosses, german, frames).sizes()
        texts = build(folder / "texts", english, captions).sizes()
        both = build(folder / "both", glosses + english, german + captions, frames).sizes()
    table = Table(["data", "method", "padding", "budget used", "over budget", "mates meet again", "lost"])
    for title, sizes, budgets, text_columns, ranks in [
        ("PHOENIX frames / words, 8 ranks", signs[:, [2, 1]], (4096, 1024), [1], 8),
        ("Multi30k English / German", texts, (1024, 1024), [0, 1], 1),
        ("both: source / target / frames", both, (1024, 1024, 4096), [0, 1], 1),
    ]:

        def ours(slack, sizes=sizes, budgets=budgets, ranks=ranks):
            strategy = sb.Padded(budgets, slack=slack)
            return [batches_in(sb.plan(sizes, strategy, world_size=ranks, epoch=epoch)) for epoch in (0, 1)]

        theirs = [sltunet_epoch(sizes[:, text_columns], min(budgets), epoch) for epoch in (0, 1)]
        # lhotse budgets one duration. Each sample's largest share of a budget keeps all of ours.
        shares = (sizes * (max(budgets) // np.array(budgets))).max(axis=1)
        for method, epochs, lost in [
            ("`slack=0`", ours(0), 0),
            ("default `slack`", ours(sb.Padded(1).slack), 0),
            ("SLTUNET's rule", [yielded + held for yielded, held in theirs], sum(map(len, theirs[0][1]))),
            ("lhotse, 30 buckets", lhotse_epochs(shares, max(budgets), ranks)[:2], 0),
        ]:
            first = epochs[0]
            padded = " / ".join(f"{share:.1%}" for share in padding_of(first, sizes))
            used = (sizes.sum(axis=0) / budgets).max() / len(first)
            over = np.mean([(len(batch) * sizes[batch].max(axis=0) > budgets).any() for batch in first])
            shares_shown = f"{used:.1%}", f"{over:.1%}", f"{mates_meeting_again(*epochs):.1%}"
            table.add(f"{title}, {budgets}", method, padded, *shares_shown, str(lost))
    return table


def sltunet_epoch(lengths, budget, epoch, buffer_size=10_000):
    """The batches that SLTUNET's rule yields of shuffled pairs, and those that are left in its leak buffer."""
    order, yielded, held = np.random.default_rng(epoch).permutation(len(lengths)).tolist(), [], []
    rows = lengths.tolist()
    for first in range(0, len(order), buffer_size):
        buffer, held = [i for batch in held for i in batch] + order[first : first + buffer_size], []
        for batch in sltunet_batches(buffer, rows, budget):
            (held if lengths[batch].sum(axis=0).max() < budget / 2 else yielded).append(batch)
    return [np.array(batch) for batch in yielded], [np.array(batch) for batch in held]


def with_codes(folder, source, target, frames=()):
    """A store of text that subword-nmt has segmented, with its codes and a vocabulary; and subword-nmt's segmenter."""
    from subword_nmt.apply_bpe import BPE
    from subword_nmt.learn_bpe import learn_bpe

    words = Counter(word for line in source + target for word in line.split())
    codes = io.StringIO()
    with contextlib.redirect_stderr(io.StringIO()):
        learn_bpe([f"{word} {count}" for word, count in words.items()], codes, MERGES, is_dict=True)
    segmenter = BPE(codes)
    source, target = ([segmenter.process_line(line) for line in side] for side in (source, target))
    # Every piece that dropout can leave, so that the two give pieces at the same rate.
    symbols = [*sorted(set("".join(words))), *("".join(pair).removesuffix("</w>") for pair in segmenter.bpe_codes)]
    vocab = [symbol + mark for symbol in symbols for mark in ("", "@@")]
    path = write(folder / "codes", codes.getvalue().split("\n")[:-1])
    sides = {"source_tokenizer": path, "target_tokenizer": path, "source_vocab": vocab, "target_vocab": vocab}
    return build(folder / "pairs", source, target, frames, **sides), segmenter


def budgets_under_dropout():
    glosses, german, frames = phoenix()
    english, captions = multi30k()
    budgets, epochs = (1024, 1024, 4096), 20
    table = Table([f"{epochs} epochs, {budgets}", "batches", "over budget", "worst padding"])
    with scratch(0.1) as folder:
        store, _ = with_codes(folder, glosses + english, german + captions, frames)
        pairs = sb.Pairs(store.path, dropout=(0.2, 0.2), dropout_rate=0.6)
        loader = sb.Loader(pairs, sb.Padded(budgets, slack=0), workers=0)
        areas, paddings = [], []
        for _ in range(epochs):
            real, first, seen = np.zeros(3), len(areas), []
            for batch in loader:
                areas.append([np.prod(batch[name].shape[:2]) for name in ("source", "target", "features")])
                real += [batch[f"{name}_lengths"].sum() for name in ("source", "target", "feature")]
                seen.append(batch["indices"])
            agree(np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(pairs))), "not each pair came once")
            paddings.append(1 - real / np.sum(areas[first:], axis=0))
    worst = " / ".join(f"{share:.1%}" for share in np.max(paddings, axis=0))
    over = (np.array(areas) > budgets).any(axis=1).sum()
    table.add("PHOENIX and Multi30k, dropout 0.2 on 60%", f"{len(areas):,}", str(over), worst)
    return table


def dropout_speed():
    english, german = multi30k()
    with scratch(0.1) as folder:
        store, segmenter = with_codes(folder, english, german)
        pairs, elsewhere = (sb.Pairs(store.path, dropout=(0.1, 0.1)) for _ in range(2))
        pieces, epochs = {}, iter(range(100))

        def ours(collating):
            plan = sb.plan(pairs, sb.Padded(1024), epoch=next(epochs))
            batches = (collating.collate(plan.batch(step)) for step in range(len(plan)))
            lengths = [batch[name] for batch in batches for name in ("source_lengths", "target_lengths")]
            pieces["ours"] = np.concatenate(lengths).sum() - 2 * len(pairs)

        def theirs():
            pieces["theirs"] = sum(len(segmenter.segment(line, dropout=0.1).split()) for line in english + german)

        ours(elsewhere)
        runners = {
            "an epoch planned and collated": partial(ours, pairs),
            "the same, with each draw made twice": partial(ours, elsewhere),
            "subword-nmt segmenting the lines": theirs,
        }
        seconds = race(runners)
    agree(abs(pieces["ours"] / pieces["theirs"] - 1) < 0.005, f"the counts of pieces are {pieces}")
    table = Table(["Multi30k, dropout 0.1", "seconds", "times as fast"])
    for name, taken in seconds.items():
        table.add(name, f"{taken:.2f}", f"{list(seconds.values())[-1] / taken:.1f}")
    return table


def collating():
    glosses, german, frames = (column[:1000] for column in phoenix())
    with scratch(0.6) as folder:
        pairs = build(folder / "pairs", glosses, german, frames, width=WIDTH)
        plan = sb.plan(pairs, sb.Padded((1024, 1024, 4096)))
        batches = [plan.batch(step) for step in range(len(plan))]
        blocks = [pairs.collate(batch)["features"] for batch in batches]
        first = pairs[batches[0].indices[0]]["features"]
        agree(np.array_equal(blocks[0][0, : len(first)], first), "a batch does not hold its features")

        def collate():
            for batch in batches:
                pairs.collate(batch)

        def copy():
            for block in blocks:
                block.copy()

        seconds = race({"collating": collate, "`ndarray.copy` of each batch": copy}, rounds=7)
    table = Table([f"1,000 videos, float32, {WIDTH} wide", "GB/s", "÷ the copy"])
    size, copying = sum(block.nbytes for block in blocks), list(seconds.values())[1]
    for name, taken in seconds.items():
        table.add(name, f"{size / taken / 1e9:.1f}", f"{copying / taken:.2f}")
    return table


def building():
    import h5py

    glosses, german, frames = phoenix()
    videos = int(np.searchsorted(np.cumsum(frames) * WIDTH * 4, 2e9)) + 1
    table = Table([f"HDF5, {WIDTH} wide", "jobs", "seconds", "peak memory"])
    with scratch(4.5) as folder:
        noise = np.random.default_rng(0).random((max(frames), WIDTH), np.float32)
        with h5py.File(folder / "features.h5", "w") as file:
            for i in range(videos):
                file[str(i)] = noise[: frames[i]] + i
        files = write(folder / "source", glosses[:videos]), write(folder / "target", german[:videos])
        for jobs in (1, 2):
            with scratch(2.1) as out:
                options = ["--features", folder / "features.h5", "-o", out, "--jobs", jobs]
                seconds, peak = watched([sys.executable, "-m", "snugbatch", "build", "pairs", *files, *options])
                agree(np.array_equal(sb.Pairs(out)[-1]["features"], noise[: frames[i]] + i), "the last video")
            size = f"{sum(frames[:videos]) * WIDTH * 4 / 1e9:.1f} GB"
            table.add(size, str(jobs), f"{seconds:.1f}", f"{peak / 1e6:.0f} MB")
    return table


def watched(command):
    """A command's time, and the most memory that it and its workers held together, mapped files aside."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, own_memory(process.pid))
            time.sleep(0.005)
    agree(process.returncode == 0, "the build failed")
    return time.perf_counter() - start, peak


def own_memory(pid):
    with contextlib.suppress(OSError, IndexError):
        anonymous = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return anonymous + sum(map(own_memory, children.split()))
    return 0


if __name__ == "__main__":
    run(
        {
            "pairs-padding": padding,
            "pairs-budgets": budgets_under_dropout,
            "pairs-dropout": dropout_speed,
            "pairs-collating": collating,
            "pairs-building": building,
        }
    )
