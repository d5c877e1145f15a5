import gzip
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.inputs.support import first_block, open_sources, plain_columns, read, save


def rows(count):
    return [{"Text": f"row {i} é", "ids": list(range(i % 4))} for i in range(count)]


def parquet(path, table, **options):
    pq.write_table(table, path, **options)
    return path


@given(st.integers(0, 40), st.integers(1, 30), st.integers(1, 4), st.integers(50, 1500))
def test_any_cutting_gives_each_row_once_in_whole_groups(folder, count, row_group_size, group, shard_bytes):
    table = pa.Table.from_pylist(rows(40))[:count]
    reading = read(
        parquet(folder / "a.parquet", table, row_group_size=row_group_size), group=group, shard_bytes=shard_bytes
    )
    assert (reading.records, reading.problems) == (list(enumerate(rows(count), 1)), [])
    assert all(count % group == 0 for count in reading.counts[:-1])


@pytest.mark.parametrize("row_group_size", [100, 5000])
def test_one_file_is_shared_among_many_chunks(tmp_path, row_group_size):
    path = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(rows(5000)), row_group_size=row_group_size)
    reading = read(path, shard_bytes=10_000, texts=True)
    assert reading.values == [row["Text"] for row in rows(5000)]
    assert len(set(reading.digests)) == len(reading.chunks) > 8
    assert reading.digests == read(path, shard_bytes=10_000).digests
    assert open_sources(path, shard_bytes=10_000)[0].sequential == (row_group_size == 5000)
    assert (max(len(pickle.dumps(chunk)) for chunk in reading.chunks) < 1000) == (row_group_size == 100)


def test_an_edit_changes_only_its_own_chunk(tmp_path):
    def digests(last):
        table = pa.table({"text": [f"row {i:03}" for i in range(299)] + [last]})
        return read(parquet(tmp_path / "a.parquet", table, row_group_size=100), shard_bytes=2000).digests

    assert [a == b for a, b in zip(digests("row aaa"), digests("row bbb"), strict=True)] == [True, True, False]


def test_a_repeated_string_does_not_hide_how_large_the_rows_are(tmp_path):
    path = parquet(tmp_path / "a.parquet", pa.table({"text": ["z" * 10_000] * 200}))
    assert max(read(path, shard_bytes=100_000).counts) <= 12


def test_parquet_is_told_by_its_content_and_may_be_compressed(tmp_path):
    content = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(rows(3))).read_bytes()
    assert read(save(tmp_path / "a.jsonl", content)).values == rows(3)
    assert read(save(tmp_path / "a.parquet.gz", gzip.compress(content))).values == rows(3)
    assert read(save(tmp_path / "a.txt", "PAR1 is a protein")).values == ["PAR1 is a protein"]


@pytest.mark.parametrize("keep", [0, 3, 200])
def test_a_cut_off_file_is_one_problem(tmp_path, keep):
    content = parquet(tmp_path / "a.parquet", pa.Table.from_pylist(rows(50))).read_bytes()
    (problem,) = read(save(tmp_path / "a.parquet", content[:keep]), texts=True).problems
    assert str(problem).startswith("a.parquet:1: the Parquet file is cut off or damaged")


def test_a_damaged_row_group_costs_only_its_chunk(tmp_path):
    path = parquet(tmp_path / "a.parquet", pa.table({"text": [f"row {i:03}" for i in range(300)]}), row_group_size=100)
    at = pq.read_metadata(path).row_group(1).column(0).data_page_offset
    content = path.read_bytes()
    reading = read(save(path, content[:at] + b"\xff" * 8 + content[at + 8 :]), shard_bytes=2000)
    assert [line for line, _ in reading.records] == [*range(1, 101), *range(201, 301)]
    assert [str(problem)[:52] for problem in reading.problems] == [
        "a.parquet:101: 100 rows from here on cannot be read:"
    ]


def test_an_invalid_string_is_a_problem_of_its_row(tmp_path):
    table = pa.table({"text": pa.array([b"a", b"\xff", b"c"]).view(pa.string())})
    reading = read(parquet(tmp_path / "a.parquet", table), texts=True)
    assert reading.records == [(1, "a"), (3, "c")]
    assert [(problem.line, "a cell cannot be read" in problem.message) for problem in reading.problems] == [(2, True)]


def test_columns_are_plain_unless_they_need_mending():
    marked = pa.field("marked", pa.string(), metadata={"ARROW:extension:name": "arrow.json"})
    table = pa.table({"kind": pa.array(["a"]).dictionary_encode(), "ids": [[1]], "day": pa.array([1], pa.date32())})
    table = table.append_column("json", pa.array(['"b"'], pa.json_())).append_column(marked, [['"c"']])
    assert list(plain_columns(first_block(table))) == ["kind", "ids"]
    assert read(table).values == [{"kind": "a", "ids": [1], "day": "1970-01-02", "json": "b", "marked": "c"}]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files(tmp_path, new_writer):
    table = pa.Table.from_pylist(rows(20))
    with new_writer(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    assert read(tmp_path / "a.arrow", shard_bytes=100).values == rows(20)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_damage_anywhere_gives_rows_or_problems_but_no_crash(tmp_path, name):
    table = pa.Table.from_pylist(rows(20))
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    parquet(tmp_path / "a.parquet", table, row_group_size=8, compression="none")
    content, random = (tmp_path / name).read_bytes(), np.random.default_rng(0)
    for at in random.integers(8, len(content), 120):
        damaged = content[:at] + random.bytes(1) + content[at + 1 :]
        reading = read(save(tmp_path / name, damaged), texts=True, shard_bytes=500)
        assert len(reading.records) == 20 or reading.problems
        assert all(reading.digests)
