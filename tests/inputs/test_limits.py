import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from snugbatch.core import limits
from snugbatch.core.problems import DataError, Problems
from snugbatch.inputs.text import read_lines, read_text
from tests.inputs.support import COMPRESSORS, read, save

UNDER_A_CAP = """
import re, resource, sys
from pathlib import Path
from snugbatch.core.problems import DataError, Problems
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.sources import Reading
from snugbatch.inputs.text import read_lines, read_text

def count_records(path, problems):
    count = 0
    for chunk in find_inputs(path, Reading()).open()[0].chunks():
        count += len(block := chunk.read())
        problems += block.found.problems
    return count

folder = Path(sys.argv[1])
count_records(folder / "small.txt.zst", Problems())
used = int(re.search(r"VmData:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (256 << 20),) * 2)

problems = Problems()
print(count_records(folder / "large.txt.zst", problems))
count_records(folder / "endless.txt.zst", problems)
list(read_lines(folder / "endless.txt.zst", problems))
try:
    read_text(folder / "endless.txt.zst")
except DataError as error:
    problems += error.problems
print(*problems, sep="\\n")
"""


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1 << 17)
    return 1 << 17


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv"])
def test_a_file_in_another_encoding_is_refused_with_one_problem(tmp_path, name):
    content = b"text\n" * 9000 + b"caf\xe9\n" * 5000
    path = save(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(DataError, match=r"--encoding cp1252.*\n.*More than 1,000 lines") as caught:
        read(path, shard_bytes=1 << 14)
    assert [(problem.file, problem.line) for problem in caught.value.problems] == [(str(path), 9001)]


def test_scattered_undecodable_lines_are_each_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNDECODABLE_LINES", 3)
    path, problems = save(tmp_path / "a.txt", (b"text\n" * 199 + b"caf\xe9\n") * 10), Problems()
    assert len(list(read_lines(path, problems))) == len(read(path).values) == 1990
    assert [problem.line for problem in problems] == list(range(200, 2001, 200))


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_large_and_endless_archives_are_read_under_a_memory_cap(tmp_path):
    pack = COMPRESSORS[".zst"]
    read(save(tmp_path / "small.txt.zst", pack(b"compiles the kernels\n")))
    save(tmp_path / "large.txt.zst", pack((b"z" * 1023 + b"\n") * 1024) * 400)
    save(tmp_path / "endless.txt.zst", pack(b"z" * (16 << 20)) * 4096)
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    records, in_chunks, in_lines, whole = result.stdout.splitlines()
    assert int(records) == 400 * 1024
    assert in_chunks.startswith("endless.txt.zst:1: this line is longer than the limit of 128 MiB; split it")
    assert in_lines.endswith(in_chunks)
    assert "the file is larger than the limit of 128 MiB" in whole


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_line_at_the_limit_is_read_and_one_just_past_it_is_not(tmp_path, small_limit, pack):
    path = save(tmp_path / "a.txt", pack(b"a" * small_limit + b"\n" + b"b" * (small_limit + 1) + b"\nc"))
    reading = read(path, shard_bytes=1000)
    assert [(line, len(text)) for line, text in reading.records] == [(1, small_limit), (3, 1)]
    assert [str(problem)[:46] for problem in reading.problems] == ["a.txt:2: this line is longer than the limit of"]
    problems = Problems()
    assert [line for line, _ in read_lines(path, problems)] == [1]
    assert "the rest of the file was not read" in problems[0].message
    with pytest.raises(DataError, match="larger than the limit"):
        read_text(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "start", "filler", "options", "message"),
    [
        ("a.txt", "", "zz", {}, ":1: this line is longer"),
        ("a.txt", "a\n\n", "z\n", {"document": "paragraph"}, ":3: this paragraph is longer"),
        ("a.txt", "", "z\n\n", {"document": "file"}, "read it with --document paragraph or line"),
        ("a.txt", "", "z\n", {"group": 10**9}, "use a smaller group"),
        ("a.json", '[\n{"a": 1},\n', "[[", {}, ":3: this JSON value is longer"),
        ("a.csv", "id,text\n1,a\n", "zz", {}, ":3: this line is longer"),
    ],
)
def test_a_record_without_end_stops_the_file(tmp_path, small_limit, pack, name, start, filler, options, message):
    path = save(tmp_path / name, pack((start + filler * small_limit * 2).encode()))
    (problem,) = read(path, shard_bytes=50_000, **options).problems
    assert message in str(problem)
    assert problem.message.endswith("(the rest of the file was not read)")


@pytest.mark.parametrize("document", ["line", "paragraph", "file"])
def test_blank_lines_count_toward_no_record(tmp_path, small_limit, document):
    blank = "\n" * small_limit * 3
    content = blank + "a" + (blank + "b" if document != "file" else "")
    reading = read(save(tmp_path / "a.txt", content), shard_bytes=50_000, document=document)
    assert (reading.values, reading.problems) == (content.split(), [])


def test_the_limit_holds_for_records_and_rows_too(tmp_path, small_limit):
    long = {"text": "z" * (small_limit + 1)}
    records = [{"text": "a"}, long, {"text": "b"}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for inputs in [
        records,
        pa.Table.from_pylist(records),
        tmp_path / "a.parquet",
        save(tmp_path / "a.json", json.dumps(records)),
    ]:
        reading = read(inputs, texts=True)
        assert reading.values == ["a", "b"]
        assert ["is longer than the limit" in problem.message for problem in reading.problems] == [True]


def test_a_parquet_file_of_huge_rows_is_refused_from_its_footer(tmp_path, small_limit):
    pq.write_table(pa.table({"text": ["z" * small_limit * 2]}), tmp_path / "a.parquet")
    (problem,) = read(tmp_path / "a.parquet").problems
    assert str(problem).startswith("a.parquet:1: this file has a row that is longer than the limit")
