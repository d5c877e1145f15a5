import builtins
import gzip
import json

import pytest

from snugbatch.inputs import opening
from snugbatch.inputs.blocks import BARE
from tests.inputs.support import first_block, open_sources, plain_columns, read, save

FILES = {
    "text": {"a.txt": "one\r\n\r\ntwo\r\nthree", "b.txt": "", "c.txt": b"caf\xe9\nfour", "d.txt": "é".encode("utf-16")},
    "json": {"a.jsonl": '{"n": 1}\n{\n{"n": 2}', "b.json": json.dumps([{"n": 3}], indent=1), "c.json": '[{"n": 4}'},
    "tables": {"a.csv": "text,n\na,1\n", "b.tsv": "text\tn\nb\t2\n", "c.txt": "c"},
    "mixed": {"a.txt": "one", "b.jsonl": '{"n": 1}', "c.txt.gz": gzip.compress(b"two\nthree\n")},
    "damaged": {"a.txt": "one", "b.txt.gz": gzip.compress(b"two\n" * 9)[:-9], "c.parquet": "junk"},
}


@pytest.fixture
def bundle(monkeypatch):
    return lambda: monkeypatch.setattr(opening, "_MANY_FILES", 1)


@pytest.mark.parametrize("document", ["line", "paragraph", "file"])
@pytest.mark.parametrize("case", FILES)
def test_files_read_the_same_in_a_bundle(tmp_path, bundle, case, document):
    for name, content in FILES[case].items():
        save(tmp_path / name, content)
    apart = read(tmp_path, document=document)
    bundle()
    together = read(tmp_path, document=document)
    assert (together.records, together.problems) == (apart.records, apart.problems)
    assert len(together.chunks) < len(apart.chunks)
    assert all(together.digests)


def test_a_bundle_is_one_block_at_one_open_a_file(tmp_path, bundle, monkeypatch):
    paths = [save(tmp_path / f"{name}.txt", text) for name, text in zip("abc", ["1\n2", "", "3"], strict=True)]
    bundle()
    block = first_block(tmp_path)
    assert plain_columns(block)[BARE].to_pylist() == ["1", "2", "3"]
    assert [block.place(row) for row in range(3)] == [("a.txt", 1), ("a.txt", 2), ("c.txt", 1)]
    opened, real_open = [], open
    monkeypatch.setattr(builtins, "open", lambda path, *rest: opened.append(path) or real_open(path, *rest))
    [chunk] = open_sources(tmp_path)[0].chunks()
    chunk.digest()
    chunk.read()
    assert opened == list(map(str, paths))


def test_a_new_file_changes_one_bundle(tmp_path):
    for i in range(1200):
        save(tmp_path / f"{i}.txt", f"text {i}")
    before = read(tmp_path).digests
    save(tmp_path / "500b.txt", "new")
    assert 2 < len(before) < 20
    assert len(set(before) - set(read(tmp_path).digests)) == 1
