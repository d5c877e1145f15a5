"""64-bit hashes of many values at once, for the keys and subjects of samples.

The method is XXH64. Stores hold these hashes and splits depend on them, so it must never change.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from snugbatch.core.arrays import frozen
from snugbatch.core.columns import Column, to_arrow, to_ragged
from snugbatch.core.intrinsics import load_eight
from snugbatch.core.jit import kernel, subroutine
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array

#: A file is hashed in pieces of this size, so that it need not fit in memory.
PIECE_BYTES = 16 << 20

_P1, _P2, _P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
_P4, _P5 = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5)
_ORDER_BASE = 0xD1342543DE82EF95


def hash_columns(columns: Iterable[Column], rows: int) -> Array:
    """A uint64 for each row, of its bytes in all these columns. Each column's hash is the seed of the next one's."""
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        if isinstance(column, np.ndarray):
            column = Ragged(column, np.arange(len(column) + 1))
        elif not isinstance(column, Ragged):
            column = to_ragged(to_arrow(column))
        if len(column) != rows:
            raise ValueError(f"a column has {len(column):,} rows, not {rows:,}")
        _hash_rows(frozen(column.values).view(np.uint8), column.offsets * column.values.itemsize, hashes)
    return hashes


def hash_ids(ids: Ragged) -> Array:
    """Hash rows of whole numbers alike, whatever their type. They are taken as int32, with higher bits folded in."""
    low = ids.values.astype(np.int32, copy=False)
    if ids.values.itemsize > 4:
        low = low ^ (((ids.values.astype(np.int64, copy=False) - low) >> 32) * 0x9E3779B1).astype(np.int32)
    return hash_columns([Ragged(low, ids.offsets)], len(ids))


def hash_content(content: bytes) -> int:
    """Hash a file's content, as `hash_pieces` would."""
    view = memoryview(content)
    return hash_pieces(view[start : start + PIECE_BYTES] for start in range(0, len(view) or 1, PIECE_BYTES))


def short_hash(content_hash: int) -> int:
    """The half of a linked image's hash that a store keeps, to check the file by whenever it is loaded."""
    return content_hash & 0xFFFFFFFF


def hash_pieces(pieces: Iterable[Any]) -> int:
    hashes = np.zeros(1, np.uint64)
    for piece in pieces:
        _hash_rows(np.frombuffer(piece, np.uint8), np.array([0, len(piece)]), hashes)
    return int(hashes[0])


def hash_order(hashes: Array) -> int:
    """Hash a run of hashes in their order, as a polynomial, so that `join_orders` can join runs of any length."""
    return int((np.cumprod(np.full(len(hashes), _ORDER_BASE, np.uint64)) * hashes).sum())


def join_orders(runs: Iterable[tuple[int, int]]) -> int:
    """The `hash_order` of runs end to end, from that of each with its length."""
    total = before = 0
    for order, length in runs:
        total, before = (total + order * pow(_ORDER_BASE, before, 2**64)) % 2**64, before + length
    return total


@subroutine
def _rotated(bits: np.uint64, places: int) -> np.uint64:
    return (bits << np.uint64(places)) | (bits >> np.uint64(64 - places))


@subroutine
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotated(lane + word * _P2, 31) * _P1


@kernel
def _hash_rows(data: Array, offsets: Array, hashes: Array) -> None:
    """Replace each of the `hashes` by that of its row, for which it is the seed."""
    for row in range(len(hashes)):
        at, end, seed = offsets[row], offsets[row + 1], hashes[row]
        state = seed + _P5
        if end - at >= 32:
            a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
            while at + 32 <= end:
                a, b = _round(a, load_eight(data, at)), _round(b, load_eight(data, at + 8))
                c, d = _round(c, load_eight(data, at + 16)), _round(d, load_eight(data, at + 24))
                at += 32
            state = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
            for lane in (a, b, c, d):
                state = (state ^ _round(np.uint64(0), lane)) * _P1 + _P4
        state += np.uint64(end - offsets[row])
        while at + 8 <= end:
            state = _rotated(state ^ _round(np.uint64(0), load_eight(data, at)), 27) * _P1 + _P4
            at += 8
        if at + 4 <= end:
            word = np.uint64(0)
            for place in range(4):
                word |= np.uint64(data[at + place]) << np.uint64(8 * place)
            state = _rotated(state ^ (word * _P1), 23) * _P2 + _P3
            at += 4
        for last in range(at, end):
            state = _rotated(state ^ (np.uint64(data[last]) * _P5), 11) * _P1
        state = (state ^ (state >> np.uint64(33))) * _P2
        state = (state ^ (state >> np.uint64(29))) * _P3
        hashes[row] = state ^ (state >> np.uint64(32))
