import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.core.ragged import Ragged
from snugbatch.storage.manifest import ShardEntry
from snugbatch.storage.shards import Shard, map_file, write_shard
from snugbatch.storage.tables import Table


def table_of(folder, shards):
    opened = []
    for columns in shards:
        path = write_shard(folder, "0" * 32, columns, {})
        rows = len(next(iter(columns.values())))
        entry = ShardEntry(path.name, path.stat().st_size, rows, 0)
        opened.append(Shard(folder, entry, lambda entry: map_file(folder / entry.file)))
    return Table(opened)


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    """The same column in every width, an empty shard among them, and the rows as Python has them."""
    rng = np.random.default_rng(0)
    types = [np.uint8, np.uint16, np.uint8, np.uint32, np.uint64, bool]
    shards = [
        [rng.integers(0, 2 if t is bool else min(np.iinfo(t).max, 2**62), n) for n in rng.integers(0, 20, 5)]
        for t in types
    ]
    shards[2] = []
    columns = [{"ids": Ragged.from_rows(rows, t)} for rows, t in zip(shards, types, strict=True)]
    return table_of(tmp_path_factory.mktemp("shards"), columns), [row.tolist() for rows in shards for row in rows]


@given(st.lists(st.tuples(st.integers(-1, 25), st.integers(-1, 12), st.integers(-1, 12)), max_size=3))
def test_pieces_are_slices_or_an_error(lists, pieces):
    table, rows = lists
    arguments = np.array(pieces, np.int64).reshape(-1, 3).T
    if all(0 <= row < len(rows) and min(start, n) >= 0 and start + n <= len(rows[row]) for row, start, n in pieces):
        read = table.pieces("ids", *arguments)
        assert [piece.tolist() for piece in read] == [rows[row][start : start + n] for row, start, n in pieces]
    else:
        with pytest.raises(ValueError, match="planned for other data"):
            table.pieces("ids", *arguments)


def test_whole_rows_and_their_lengths(lists):
    table, rows = lists
    assert table.lengths("ids").tolist() == list(map(len, rows))
    assert [piece.tolist() for piece in table.pieces("ids", np.arange(25))] == rows
    assert [table.values("ids", row).tolist() for row in range(25)] == rows


@given(st.lists(st.none() | st.lists(st.integers(0, 24), max_size=4), min_size=1, max_size=3), st.randoms())
def test_subsets_and_joined_tables_read_like_lists(lists, selections, chance):
    table, rows = lists
    joined = Table.joined([table.select(None if own is None else np.array(own, int)) for own in selections])
    rows = [rows[row] for own in selections for row in (range(25) if own is None else own)]
    chosen = chance.sample(range(len(rows)), min(len(rows), 5))
    subset, rows = joined.select(np.array(chosen, int)), [rows[index] for index in chosen]
    assert subset.lengths("ids").tolist() == list(map(len, rows))
    assert [piece.tolist() for piece in subset.pieces("ids", np.arange(len(rows)))] == rows
    assert [subset.values("ids", index).tolist() for index in range(len(rows))] == rows


def test_any_arrow_reader_opens_a_shard(tmp_path):
    columns = {"text": ["é", ""], "file": [b"\0", b"ab"], "number": np.array([1.5, 2]), "flag": np.array([True, False])}
    table = table_of(tmp_path, [columns])
    assert pa.ipc.open_file(next(tmp_path.iterdir())).read_all().to_pydict() == {k: list(v) for k, v in columns.items()}
    assert (table.text("text", 0), table.numbers("number", np.float64).tolist()) == ("é", [1.5, 2])


@given(st.lists(st.lists(st.binary(max_size=200), min_size=1, max_size=4), min_size=1, max_size=3), st.randoms())
def test_rows_of_bytes_are_read_as_plain_slicing_gives_them(tmp_path_factory, runs, chance):
    folder, contents = tmp_path_factory.mktemp("bytes"), [content for run in runs for content in run]
    table = table_of(folder, [{"content": run} for run in runs])
    indices = np.array(chance.choices(range(len(contents)), k=5))
    lengths = np.array([chance.randint(0, len(contents[index])) for index in indices])
    expected = [contents[index][:length].ljust(200, b"\0") for index, length in zip(indices, lengths, strict=True)]
    assert list(map(bytes, table.byte_rows("content", indices, lengths, 200))) == expected
    assert list(map(bytes, table.cells("content", indices))) == [contents[index] for index in indices]
    for too_long, width in [(lengths + 201, 500), (lengths, lengths.max() - 1)][: 1 + bool(lengths.max())]:
        with pytest.raises(ValueError, match="planned for other data"):
            table.byte_rows("content", indices, too_long, width)
