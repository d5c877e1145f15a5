import ctypes
import mmap

import numpy as np

import snugbatch as sb
from snugbatch.storage import paging


def test_the_pages_asked_for_are_those_of_the_batch(tmp_path, monkeypatch):
    samples = np.random.default_rng(0).integers(256, 60_000, (40, 3000))
    data, asked, advise = sb.Tokens.build(list(samples), tmp_path / "store"), [], paging._madvise()

    def recording(start, length, advice):
        assert advise(start, length, advice) == 0
        asked.append(ctypes.string_at(start, length))

    monkeypatch.setattr(paging, "_BYTES_A_PIECE", 1)
    monkeypatch.setattr(paging, "_madvise", lambda: recording)
    batch = sb.plan(data, sb.Packed(2000, rows=4, method="concat")).batch(1)
    data.collate(batch)
    for pages, sample, start, length in zip(asked, batch.indices, batch.starts, batch.lengths, strict=True):
        assert pages.endswith(samples[sample, start : start + length].astype("<u2").tobytes())
        assert len(pages) < 2 * length + mmap.PAGESIZE


def test_asking_stops_while_nothing_comes_from_disk(monkeypatch):
    disk_reads = iter([5, 9, 9, 9, 12])
    monkeypatch.setattr(paging, "_disk_reads", lambda: next(disk_reads))
    pager = paging.Pager(2**60)
    assert [sum(pager.is_needed() for _ in range(16)) for _ in range(5)] == [16, 16, 0, 0, 16]


def test_a_store_that_fits_in_memory_is_soon_left_to_the_system(monkeypatch):
    monkeypatch.setattr(paging, "_madvise", lambda: lambda *range_and_advice: 0)
    small, huge = paging.Pager(2**24), paging.Pager(2**60)
    for pager in small, huge:
        assert pager.is_needed()
        pager.ask_for(np.zeros(64, int), np.ones(64, int))
    assert (small.is_needed(), huge.is_needed()) == (False, True)
