"""What plans waste, and what they cost to make. Peers are imported where they run."""

import heapq
import os
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np

import snugbatch as sb
from benchmarks.harness import Table, agree, data, race, run
from snugbatch.planning.packing.placements import Histogram, fewest_rows

MILLION = 10**6


def sample_of(name, samples, longest):
    """So many lengths drawn from a set, or from its histogram, and cut at `longest`."""
    values, random = np.load(data(f"lengths/{name}.npy")), np.random.default_rng(0)
    if name.endswith("_hist"):
        return random.choice(np.arange(1, len(values) + 1, dtype=np.int32), samples, p=values / values.sum())
    return random.choice(values.clip(max=longest), samples)


def batches_in(plan):
    """The sample numbers of each batch, by step and then by rank."""
    return [plan.batch(step, rank).indices for step in range(len(plan)) for rank in range(plan.world_size)]


def idle(batches, lengths, world_size, power=1):
    """The share of time that ranks wait, if a batch costs its count × its longest length to that power."""
    costs = np.array([len(batch) * int(lengths[batch].max()) ** power for batch in batches]).reshape(-1, world_size)
    return 1 - costs.mean() / costs.max(axis=1).mean()


def mates_meeting_again(first, second):
    """Of the pairs of samples that share a batch in one epoch, the share that do so in the next."""

    def batch_of(batches):
        numbers = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
        return numbers[np.unique(np.concatenate(batches), return_index=True)[1]]

    def pairs(labels):
        counts = np.unique(labels, return_counts=True)[1]
        return (counts * (counts - 1)).sum()

    return pairs(batch_of(first) * len(second) + batch_of(second)) / pairs(batch_of(first))


def long_tailed(mu, sigma, longest, samples):
    return np.random.default_rng(0).lognormal(mu, sigma, samples).clip(1, longest).astype(np.int32)


def chat_and_web(chats):
    """The lengths of short chats and of as many tokens of long web pages, and which are the pages."""
    chat, web = long_tailed(4.5, 0.6, 4096, chats), long_tailed(7.2, 0.6, 4096, chats)
    web = web[web.cumsum() <= chat.sum()]
    return np.append(chat, web), np.arange(chats + len(web)) >= chats


def updates_in(plan):
    """The sample numbers of each update."""
    return [plan.batch(step).whole_update().indices for step in range(0, len(plan), plan.accumulation)]


def updates_from_one_source(plan, is_web):
    """The share of updates that have over 90% of their tokens from one of two sources."""
    shares = np.array([np.average(is_web[update], weights=plan.sizes[update]) for update in updates_in(plan)])
    return np.mean(abs(shares - 0.5) > 0.4)


def rows_recurring(first, second):
    """Of the rows with several samples, the share that come again whole. A batch is one row."""
    before, after = ([frozenset(row.tolist()) for row in batches_in(plan) if len(row) > 1] for plan in (first, second))
    return len(set(before) & set(after)) / len(after)


def twins_meeting(plan):
    """Of the copies of repeated samples, the share whose batch holds another copy of the same."""
    counts = [np.unique(batch, return_counts=True)[1] for batch in batches_in(plan)]
    copies = np.isin(np.concatenate(batches_in(plan)), plan.repeated).sum()
    return sum(count[count > 1].sum() for count in counts) / copies


def timed(work):
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def trl_rows(lengths, capacity):
    """The rows that TRL's best fit decreasing needs, and its time. It packs tokens, here of one byte each."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.append(0, lengths.cumsum(dtype=np.int64))
    tokens = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="lengths")
    packed, seconds = timed(lambda: pack_dataset(dataset, capacity))
    kept = pa.compute.list_value_length(packed.data.column("input_ids")).to_numpy()
    agree(kept.sum() == offsets[-1] and kept.max() <= capacity, "TRL did not keep each token, within the capacity")
    return len(packed), seconds


def packing():
    table = Table(["1M lengths", "capacity", "fill", "upper bound", "TRL's fill", "seconds", "TRL's seconds"])
    for title, name, capacity in [
        ("instructions", "sft_gpt2", 2048),
        ("Wikipedia", "wikipedia_bert512_hist", 512),
        ("SQuAD", "squad384_hist", 384),
        ("dialogues", "chat_gpt2", 1536),
    ]:
        lengths = sample_of(name, MILLION, capacity)
        make = partial(sb.plan, lengths, sb.Packed(capacity))
        plan, (rows, seconds) = make(), trl_rows(lengths, capacity)
        agree(plan.stats.tokens == lengths.sum(), "the plan lost tokens")
        bound = fewest_rows(Histogram.of(lengths, capacity))
        ours, best, theirs = (f"{plan.stats.tokens / (capacity * count):.3%}" for count in (len(plan), bound, rows))
        table.add(title, str(capacity), ours, best, theirs, f"{race({'': make})['']:.2f}", f"{seconds:.1f}")
    return table


def lhotse_epochs(lengths, budget, world_size):
    """Two epochs of lhotse's `DynamicBucketingSampler` with 30 buckets, and the time that one rank takes for one."""
    from lhotse import CutSet, MonoCut
    from lhotse.dataset.sampling import DynamicBucketingSampler

    warnings.filterwarnings("ignore", "You are using DynamicBucketingSampler with an eagerly read CutSet")
    cuts = CutSet.from_cuts(MonoCut(str(i), 0, float(length), 0) for i, length in enumerate(lengths))

    def of_rank(epoch, rank):
        options = {"num_buckets": 30, "shuffle": True, "world_size": world_size, "rank": rank}
        sampler = DynamicBucketingSampler(cuts, max_duration=budget, **options)
        sampler.set_epoch(epoch)
        return [np.array([int(cut.id.partition("_dup")[0]) for cut in batch]) for batch in sampler]

    def whole(epoch):
        steps = zip(*(of_rank(epoch, rank) for rank in range(world_size)), strict=True)
        return [batch for step in steps for batch in step]

    return whole(0), whole(1), timed(lambda: of_rank(0, 0))[1]


def our_epochs(sizes, strategy, world_size, seed=0):
    make = partial(sb.plan, sizes, strategy, world_size=world_size, seed=seed)
    return batches_in(make(epoch=0)), batches_in(make(epoch=1)), timed(make)[1]


def padding_of(batches, sizes):
    agree(len(np.unique(np.concatenate(batches))) == len(sizes), "a sample was left out")
    return 1 - sizes.sum(axis=0) / sum(len(batch) * sizes[batch].max(axis=0) for batch in batches)


def padding():
    lengths, budget, ranks = np.load(data("lengths/sft_gpt2.npy")).clip(max=2048), 16384, 8
    table = Table(["", "padding", "budget unused", "idle", "idle, cost squared", "mates meet again", "ms"])

    def figures(first, second, seconds):
        unused = 1 - lengths.sum() / (budget * len(first))
        waits = (idle(first, lengths, ranks, power) for power in (1, 2))
        return padding_of(first, lengths), unused, *waits, mates_meeting_again(first, second), seconds

    def add(title, runs):
        *shares, seconds = np.transpose([figures(*epochs) for epochs in runs])
        table.add(title, *(f"{max(share):.1%}" for share in shares), f"{1000 * np.median(seconds):,.0f}")

    for title, options in [
        ("`Padded(16384)`", {}),
        ("with `balance=True`", {"balance": True}),
        ("with `slack=0`", {"slack": 0}),
    ]:
        add(title, [our_epochs(lengths, sb.Padded(budget, **options), ranks, seed) for seed in range(50)])
    add("lhotse, 30 buckets", [lhotse_epochs(lengths, budget, ranks)])
    return table


def karmarkar_karp(costs, ranks):
    """The dearest rank's cost under the largest differencing method, with as many batches for each rank."""
    heap = [(tier[-1] - tier[0], tier.tolist()) for tier in np.sort(costs)[::-1].reshape(-1, ranks)]
    heapq.heapify(heap)
    while len(heap) > 1:
        sums = sorted(np.add(heapq.heappop(heap)[1], heapq.heappop(heap)[1][::-1]).tolist(), reverse=True)
        heapq.heappush(heap, (sums[-1] - sums[0], sums))
    return heap[0][1][0]


def levelling():
    table = Table(["μ, σ, capacity", "ranks", "accumulation", "default", "Karmarkar-Karp", "`balance=True`"])
    for mu, sigma, capacity in (7.2, 1.5, 32_768), (7.6, 1.8, 131_072):
        lengths = long_tailed(mu, sigma, capacity, 200_000)
        pieces = lengths + lengths.astype(float) ** 2 / 24_576
        for ranks, accumulation in (8, 1), (64, 1), (8, 4), (64, 4):
            make = partial(sb.plan, lengths, world_size=ranks, accumulation=accumulation)
            plans = make(sb.Packed(capacity)), make(sb.Packed(capacity, balance=True))
            default, balanced = (plan.stats.idle_at(24_576) for plan in plans)
            costs = np.reshape([pieces[batch].sum() for batch in batches_in(plans[0])], (-1, accumulation, ranks))
            dearest = costs.sum(axis=1).max(axis=1).sum()
            agree(np.isclose(default, 1 - costs.sum() / ranks / dearest), "idle_at is not what the batches cost")
            theirs = 1 - costs.sum() / ranks / sum(karmarkar_karp(update.ravel(), ranks) for update in costs)
            shares = (f"{share:.1%}" for share in (default, theirs, balanced))
            table.add(f"{mu}, {sigma}, {capacity:,}", str(ranks), str(accumulation), *shares)
    return table


def shuffling():
    mixed, is_web = chat_and_web(MILLION)
    long, books = long_tailed(7.6, 1.8, 131_072, 20_000), np.append(long_tailed(6, 1, 10**5, 100_000), [500_000] * 50)
    instructions = np.load(data("lengths/sft_gpt2.npy")).clip(max=2048)
    photos = np.load(data("lengths/imagenet_val_sizes.npy"))[:200]

    def twins(sizes, strategy, repeats):
        return lambda plan: twins_meeting(plan(sizes, strategy, repeats=np.full(len(sizes), repeats)))

    def of_one_document(plan):
        return np.mean(
            [len(set(each)) == 1 for each in updates_in(plan(books, sb.Packed(2048, method="concat"), world_size=8))]
        )

    measures = {
        "updates over 90% from chat or from web pages, `Padded(16384)`, 64 ranks": (
            lambda plan: updates_from_one_source(plan(mixed, sb.Padded(16384), world_size=64), is_web)
        ),
        'updates of one document, `"concat"` over 100,000 pages and 50 books, 8 ranks': of_one_document,
        "rows that recur next epoch, 20,000 documents, `Packed(131072)`": (
            lambda plan: rows_recurring(*(plan(long, sb.Packed(131_072), epoch=epoch) for epoch in (0, 1)))
        ),
        "copies beside a twin, those documents 4 times": twins(long, sb.Packed(131_072), 4),
        "the same, instructions 4 times, `Padded(16384)`": twins(instructions, sb.Padded(16384), 4),
        "the same, 200 photos 10 times, `AspectBuckets(512, 4)`": twins(photos, sb.AspectBuckets(512, 4), 10),
    }
    table = Table(["what is counted", "share"])
    for title, measure in measures.items():
        table.add(title, f"{measure(sb.plan):.1%}")
    return table


STRATEGIES = {
    "`Packed(2048)`": sb.Packed(2048),
    '`Packed(2048, method="concat")`': sb.Packed(2048, method="concat"),
    "`Padded(16384)`": sb.Padded(16384),
}


def planning_speed():
    lengths = sample_of("sft_gpt2", MILLION, 2048)
    runners = {title: partial(sb.plan, lengths, strategy, world_size=8) for title, strategy in STRATEGIES.items()}
    sorts = dict.fromkeys(runners, "sort")
    long = long_tailed(7.2, 1.5, 32_768, MILLION)
    for title, sizes, strategy, sort in [
        ("`Packed(2048, rows=8)`, accumulation 4", lengths, sb.Packed(2048, rows=8), "sort"),
        (
            "`Packed(32768, balance=True)`, accumulation 4, log-normal",
            long,
            sb.Packed(32_768, balance=True),
            "sort long",
        ),
    ]:
        runners[title], sorts[title] = partial(sb.plan, sizes, strategy, world_size=8, accumulation=4), sort
    sorting = {
        "sort": partial(np.argsort, lengths, kind="stable"),
        "sort long": partial(np.argsort, long, kind="stable"),
    }
    seconds = race(runners | sorting, rounds=5)
    table = Table(["1M lengths, 8 ranks", "ms", "÷ `np.argsort`"])
    for title, sort in sorts.items():
        table.add(title, f"{1000 * seconds[title]:.0f}", f"{seconds[title] / seconds[sort]:.2f}")
    return table


def planning_scale():
    lengths = sample_of("sft_gpt2", 100 * MILLION, 2048)
    sorting = race({"sort": partial(np.argsort, lengths, kind="stable")}, rounds=1)["sort"]
    table = Table(["100M lengths, 1,024 ranks", "seconds", "÷ `np.argsort`", "bytes a sample", "resume ÷ planning"])
    for title, strategy in STRATEGIES.items():
        table.add(title, *at_scale(lengths, strategy, sorting))
    return table


def state_before_the_last_step(loader):
    loader.set_epoch(1)
    return next(loader.state_dict() for _ in loader if loader.remaining == 1)


def at_scale(lengths, strategy, sorting):
    dataset = sb.wrap(lengths, lengths, lambda samples, batch: {})
    state = state_before_the_last_step(sb.Loader(dataset, strategy, world_size=1024, rank=0, workers=0))

    def resume():
        loader = sb.Loader(dataset, strategy, world_size=512, rank=0, workers=0)
        loader.load_state_dict(state)
        return next(iter(loader))

    seconds = race({"plan": partial(sb.plan, lengths, strategy, world_size=1024), "resume": resume}, rounds=1)
    tracemalloc.start()
    plan = sb.plan(lengths, strategy, world_size=1024)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    agree(plan.stats.tokens == lengths.sum(dtype=np.int64), "the plan lost tokens")
    planning = seconds["plan"]
    return (
        f"{planning:.1f}",
        f"{planning / sorting:.2f}",
        f"{peak / len(lengths):.1f}",
        f"{seconds['resume'] / planning:.2f}",
    )


if __name__ == "__main__":
    run({each.__name__: each for each in (packing, padding, levelling, shuffling, planning_speed, planning_scale)})
