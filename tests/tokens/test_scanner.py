import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snugbatch.core.ragged import offsets_of
from snugbatch.dialects.arrow_ids import ids_of_table
from snugbatch.dialects.record import Record
from snugbatch.dialects.token_records import read_record
from snugbatch.dialects.token_scanner import scan_lines


def scan(lines, field=None):
    """Each line's marked ids, or None if the scanner gave it up. The lines touch, so reading past one would show."""
    offsets = offsets_of([len(line) for line in lines])
    scanned = scan_lines(np.frombuffer(b"".join(lines), np.uint8), offsets[:-1], offsets[1:], field)
    rows = iter(scanned.ids)
    return [next(rows).tolist() if known else None for known in scanned.recognised]


@pytest.mark.parametrize(
    ("line", "ids"),
    [
        (b'{"tokens": [5, 0, 8191]}', [5, 0, 8191]),
        (b'{"tokens":[1,22,333,4444,666666,7777777,999999999,1]}', [1, 22, 333, 4444, 666666, 7777777, 10**9 - 1, 1]),
        (b' { "id" : "a b" , "n": -3, "tokens" : [ 7 , -8 ] , "other": [1, 2] } ', [7, ~8]),
        (b'{"labels": [-100, 2], "input_ids": [0, 2], "attention_mask": [1, 1]}', [~0, 2]),
        (b"[3, 4]", [3, 4]),
    ],
)  # fmt: skip
def test_usual_lines_are_scanned(line, ids):
    assert scan([line, line]) == [ids, ids]


ids = st.lists(st.integers(-9, 70_000) | st.integers(0, 10**11), max_size=12)
keys = st.sampled_from(["tokens", "input_ids", "labels", "attention_mask", "loss_mask", "Tokens", "Input IDs", "x"])


@st.composite
def lines(draw):
    tokens = draw(ids)
    fitting = st.sampled_from([tokens, [1] * len(tokens), [t if t % 2 else -100 for t in tokens]])
    values = fitting | ids | st.integers() | st.text(max_size=3) | st.none()
    comma, colon = draw(st.sampled_from([(", ", ": "), (",", ":"), (" , ", "\t:")]))
    fields = [
        (draw(st.sampled_from(["tokens", "input_ids"])), tokens),
        *draw(st.lists(st.tuples(keys, values), max_size=3)),
    ]
    items = (
        f'"{key}"{colon}{json.dumps(value, separators=(comma, colon))}' for key, value in draw(st.permutations(fields))
    )
    line = bytearray(("{" + comma.join(items) + "}" if draw(st.integers(0, 5)) else json.dumps(tokens)).encode())
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        place = draw(st.integers(0, len(line)))
        line[place : place + draw(st.integers(0, 2))] = draw(
            st.sampled_from([b"", *(bytes([c]) for c in b'09-,.e "[]{}\\:')])
        )
    return bytes(line)


@settings(max_examples=max(settings.default.max_examples, 400))
@given(st.lists(lines(), min_size=1, max_size=4), st.sampled_from([None, None, "input_ids", "x", "tokens"]))
@example([b'{"tokens": [1, 02, 3, 4, 5, 6]}', b'{"tokens": [1, 2, 3, 4, 5, 6,]}', b"[11, 12, 13.0, 14, 15]"], None)
@example([b'{"tokens": [1], "tokens": [2]}', b'{"tokens": [1]} x', b'{"tokens": [10, 20, 30', b"40]}"], None)
def test_whatever_is_scanned_is_what_the_parser_reads(lines, field):
    for line, scanned in zip(lines, scan(lines, field), strict=True):
        if scanned is not None:
            assert scanned == read_record(Record(json.loads(line)), field).tolist()


@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1), min_size=1), st.integers(0, 2))
def test_arrow_columns_give_what_their_rows_would(samples, offset):
    rows = [{"input_ids": [t for t, _ in s], "labels": [t if on else -100 for t, on in s]} for s in samples]
    table = pa.concat_tables([pa.Table.from_pylist(rows)] * 3)[offset:]
    assert [row.tolist() for row in ids_of_table(table, None)] == [
        read_record(Record(row), None).tolist() for row in table.to_pylist()
    ]


@pytest.mark.parametrize("labels", [[[9, 2]], [[1]], [None], [[1, None]], [[1.0, 2.0]]])
def test_unusual_arrow_columns_are_given_up(labels):
    assert ids_of_table(pa.table({"input_ids": [[1, 2]], "labels": labels}), None) is None
