import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snugbatch.core.ragged import offsets_of
from snugbatch.inputs.blocks import BARE, Block
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.json_records import JsonRecords
from snugbatch.inputs.spans import as_array
from tests.inputs.support import plain_columns


def scan(lines):
    """The columns that the scanner has filled. The lines touch, so reading past one would show."""
    offsets = offsets_of([len(line) for line in lines])
    content = JsonRecords(as_array(b"".join(lines)), offsets[:-1], offsets[1:])
    columns = plain_columns(Block(content, [InputFile(None, "a")], np.arange(len(lines)) + 1))
    return {key: column.to_pylist() for key, column in columns.items() if "int32" in str(column.type)}


@pytest.mark.parametrize(
    ("line", "columns"),
    [
        (b'{"tokens": [5, 0, 8191]}', {"tokens": [5, 0, 8191]}),
        (b'{"a":[1,22,333,4444,666666,7777777,999999999,1]}', {"a": [1, 22, 333, 4444, 666666, 7777777, 10**9 - 1, 1]}),
        (b'{ "id" : "\\"[1]\\\\" , "n": -3, "a" : [ 7 , -8 ] , "b": [1, 2] } ', {"a": [7, -8], "b": [1, 2]}),
        (b'{"a": [-100, 2, 3], "in": {"b": [3]}, "c": [[4]], "d": [0.5], "e": [12345678901]}', {"a": [-100, 2, 3]}),
        (b"[3, 4]", {BARE: [3, 4]}),
    ],
    ids=range(5),
)
def test_usual_lines_are_scanned(line, columns):
    assert scan([line] * 12) == {key: [ids] * 12 for key, ids in columns.items()}


def test_an_empty_array_is_an_empty_row():
    assert scan([b'{"a": [1, 2]}', b'{"a": []}', b'{"a": [3]}']) == {"a": [[1, 2], [], [3]]}


ids = st.lists(st.integers(-9, 70_000) | st.integers(0, 10**11), max_size=12)
keys = st.sampled_from(["tokens", "input_ids", "labels", "x"])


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
@given(st.lists(lines(), min_size=1, max_size=4))
@example([b'{"tokens": [1, 02, 3, 4, 5, 6]}', b'{"tokens": [1, 2, 3, 4, 5, 6,]}', b"[11, 12, 13.0, 14, 15]"])
@example([b'{"tokens": [1], "tokens": [2]}', b'{"tokens": [1]} x', b'{"tokens": [10, 20, 30', b"40]}"])
def test_whatever_is_scanned_is_what_the_parser_reads(lines):
    for some in [lines, *([line] for line in lines)]:
        for key, rows in scan(some).items():
            assert rows == [json.loads(line) if key == BARE else json.loads(line)[key] for line in some]
