"""What a batch costs on a large cluster, and from a store that is not in memory."""

import copy
import gc
import os
import resource
import time
from contextlib import nullcontext
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np
import pyarrow as pa

import snugbatch as sb
from benchmarks.harness import Table, agree, race, run, scratch
from benchmarks.tokens import instruction_ids
from snugbatch.storage.paging import Pager

PACKED = sb.Packed(2048, rows=8)


def one_store_many_times(folder, copies, *, masked=False):
    """A store of the instruction lengths, opened so many times."""
    samples = instruction_ids(1)
    records = (np.where(np.arange(len(row)) < len(row) // 2, -row, row) if masked else row for row in samples)
    return [sb.Tokens.build(records, folder, jobs=1)] * copies


def many_ranks():
    table = Table(["`Packed(2048, rows=8)`", "1 rank", "1,024 ranks, accumulation 8", "ratio"])
    with scratch(1) as folder:
        for title, masked in ("text", False), ("with loss masks", True):
            data = sb.Mix(one_store_many_times(folder / title, 100, masked=masked))
            alone, cluster = sb.plan(data, PACKED), sb.plan(data, PACKED, world_size=1024, accumulation=8)
            update = cluster.batch(0).update
            counted = sum((data.collate(batch.take(~batch.filler))["labels"] != -100).sum() for batch in update)
            agree(data.collate(update[0])["num_items_in_batch"] * 1024 == counted, "an update's targets are miscounted")

            steps = len(cluster) - 8  # The last update has short batches.

            def collate(plan, data=data, steps=steps):
                fresh = copy.copy(plan)  # It remembers no counts.
                for step in range(steps):
                    data.collate(fresh.batch(step))

            seconds = race({"one": partial(collate, alone), "many": partial(collate, cluster)}, rounds=7)
            each = (f"{1000 * seconds[name] / steps:.2f} ms" for name in ("one", "many"))
            table.add(title, *each, f"{seconds['many'] / seconds['one']:.1f}")
    return table


def evict(folder):
    gc.collect()  # Pages that are mapped would stay.
    for path in folder.rglob("*.arrow"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_run(folder, steps):
    """Bytes from disk for each one used, once the epoch is planned; seconds by the wall clock; and a sum of ids."""
    evict(folder)
    start = time.perf_counter()
    loader = sb.Loader(sb.Tokens(folder), PACKED, workers=0)
    used = 2 * sum(int(batch.lengths.sum()) for batch in islice(loader.plan.batches(), steps))
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    ids = sum(int(batch["input_ids"][:, ::64].sum()) for batch in islice(loader, steps))
    seconds = time.perf_counter() - start
    return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks) / used, seconds, ids


def cold_store():
    table = Table(["a cold store of 2 GB", "pages asked for", "left to the system"])
    with scratch(5) as folder:
        samples = instruction_ids(1)
        ids = pa.table({"tokens": pa.LargeListArray.from_arrays(samples.offsets, samples.values.astype(np.uint16))})
        with pa.ipc.new_file(folder / "ids.arrow", ids.schema) as writer:
            for _ in range(round(1e9 / len(samples.values))):
                writer.write_table(ids)
        sb.Tokens.build(folder / "ids.arrow", folder / "store", jobs=1)
        (folder / "ids.arrow").unlink()

        def medians(steps, rounds):
            unadvised = partial(mock.patch.object, Pager, "is_needed", lambda pager: False)
            runs = {nullcontext: [], unadvised: []}
            for way in list(runs) * rounds:
                with way():
                    runs[way].append(cold_run(folder / "store", steps))
            ours, theirs = (np.median(each, axis=0) for each in runs.values())
            agree(ours[2] == theirs[2], "the batches differ")
            return ours, theirs

        table.add("the first 20 batches: bytes read for each one used", *(f"{each[0]:,.0f}" for each in medians(20, 1)))
        table.add("a whole epoch, planning included", *(f"{each[1]:.1f} s" for each in medians(None, 3)))
    return table


if __name__ == "__main__":
    run({each.__name__: each for each in (many_ranks, cold_store)})
