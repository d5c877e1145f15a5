"""The hashes of keys and subjects, beside the xxhash library and plain arithmetic."""

import struct
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh64_intdigest

from snugbatch.core import hashing
from snugbatch.core.ragged import Ragged

HASHES = st.lists(st.integers(0, 2**64 - 1), max_size=20)


def chained(pieces):
    seed = 0
    for piece in pieces:
        seed = xxh64_intdigest(piece, seed)
    return seed


def plain_order(hashes):
    return sum(own * 0xD1342543DE82EF95**place for place, own in enumerate(hashes, 1)) % 2**64


def test_rows_of_every_length_get_xxh64():
    rng = np.random.default_rng(0)
    rows = [rng.bytes(length) for length in range(200)]
    assert hashing.hash_columns([rows], len(rows)).tolist() == list(map(xxh64_intdigest, rows))


@given(st.lists(st.tuples(st.text(max_size=50), st.integers(0, 2**32 - 1), st.binary(max_size=80)), min_size=1))
def test_each_column_is_seeded_with_the_hash_of_those_before(rows):
    texts, numbers, contents = map(list, zip(*rows, strict=True))
    expected = [chained([text.encode(), struct.pack("<I", number), content]) for text, number, content in rows]
    assert hashing.hash_columns([texts, np.array(numbers, np.uint32), contents], len(rows)).tolist() == expected


def test_a_column_of_another_length_is_refused():
    with pytest.raises(ValueError, match="a column has 2 rows, not 3"):
        hashing.hash_columns([np.zeros(2)], 3)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_ids_are_hashed_as_int32_whatever_their_type(dtype):
    rows = [[], [0], [255, 1, 2], list(range(40))]
    expected = [xxh64_intdigest(struct.pack(f"<{len(row)}i", *row)) for row in rows]
    assert hashing.hash_ids(Ragged.from_rows(rows, dtype)).tolist() == expected


def test_the_high_bits_of_an_id_count():
    rows = [[5], [-5], [5 + 2**32], [5 - 2**32], [5 + 2**62]]
    assert len(set(hashing.hash_ids(Ragged.from_rows(rows, np.int64)).tolist())) == len(rows)


@pytest.mark.parametrize("size", [0, 1, 39, 40, 41, 80, 100])
def test_content_is_hashed_piece_by_piece(size, monkeypatch):
    monkeypatch.setattr(hashing, "PIECE_BYTES", 40)
    content = bytes(range(size))
    pieces = [content[start : start + 40] for start in range(0, size, 40)] or [b""]
    assert hashing.hash_content(content) == hashing.hash_pieces(pieces) == chained(pieces)


@given(HASHES, st.lists(st.integers(0, 20), max_size=4))
def test_the_order_of_runs_joins_to_that_of_the_whole(hashes, cuts):
    runs = [np.array(hashes[start:end], np.uint64) for start, end in pairwise([0, *sorted(cuts), 20])]
    assert hashing.hash_order(np.array(hashes, np.uint64)) == plain_order(hashes)
    assert hashing.join_orders((hashing.hash_order(run), len(run)) for run in runs) == plain_order(hashes)
