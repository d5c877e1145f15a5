import copy
import gzip
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.core.problems import DataError
from snugbatch.inputs.spans import as_array, find_records, is_utf8
from tests.inputs import twins
from tests.inputs.support import open_sources, read, save

DOCUMENTS = ["line", "paragraph", "file"]
PIECES = [
    "a",
    "word ",
    "é",
    "本",
    "😀",
    "\u2028",
    "\u3000",
    "\xa0",
    " ",
    "\t",
    "b\rc",
    "\n",
    "\n",
    "\n\n",
    "\r\n",
    "\r\n\r\n",
]
EDGE_BYTES = list(b"\x00a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xec\xed\xee\xef\xf0\xf1\xf4\xf5\xff")


@given(
    st.lists(st.sampled_from(PIECES), max_size=80).map("".join),
    st.sampled_from(DOCUMENTS),
    st.integers(1, 4),
    st.integers(1, 60),
    st.booleans(),
)
def test_any_cutting_gives_the_same_records_in_whole_groups(folder, content, document, group, shard_bytes, packed):
    path = save(folder / "a.txt", gzip.compress(content.encode()) if packed else content)
    reading = read(path, document=document, group=group, shard_bytes=shard_bytes)
    assert (reading.records, reading.problems) == (twins.documents(content, document), [])
    assert all(count % group == 0 for count in reading.counts[:-1])


@pytest.mark.parametrize("document", ["line", "paragraph"])
@pytest.mark.parametrize("group", [1, 7])
def test_a_large_plain_file_gives_chunks_that_workers_read_for_themselves(tmp_path, document, group):
    content = "".join(np.random.default_rng(0).choice([*PIECES, "long " * 40], 40_000))
    path = save(tmp_path / "a.txt", "\ufeff" + content)
    reading = read(path, document=document, group=group, shard_bytes=100_000)
    assert reading.records == twins.documents(content, document)
    assert all(90_000 < chunk.size <= 100_003 for chunk in reading.chunks[:-1])
    assert len(reading.chunks) > 4
    assert not open_sources(path)[0].sequential
    assert max(len(pickle.dumps(chunk)) for chunk in reading.chunks) < 1000


@given(st.text(min_size=100, max_size=300), st.integers(0, 400), st.lists(st.sampled_from(EDGE_BYTES), max_size=2))
def test_a_fault_is_found_anywhere_in_a_long_stretch(text, at, inserted):
    content = text.encode()[:at] + bytes(inserted) + text.encode()[at:]
    assert is_utf8(as_array(content)) == twins.is_utf8(content)


def test_blank_means_what_it_means_to_python():
    characters = [chr(code) for code in range(0x3100) if code != 10] + [chr(sys.maxunicode)]
    found = find_records(as_array("\n".join(characters).encode()), "line")
    assert found.lines.tolist() == [line for line, text in enumerate(characters, 1) if not text.isspace()]


def test_a_digest_follows_content_and_options_but_not_the_name(tmp_path):
    def digest(name, content, **options):
        return read(save(tmp_path / name, content), **options).digests

    same = digest("a.txt", "1\n2\n")
    assert same == digest("b.txt", "1\n2\n") == digest("c.txt.gz", gzip.compress(b"1\n2\n"))
    assert same not in [
        digest("a.txt", "1\n3\n"),
        digest("a.jsonl", "1\n2\n"),
        digest("a.txt", "1\n2\n", document="file"),
    ]


def test_appending_to_a_file_leaves_its_earlier_chunks(tmp_path):
    before = read(save(tmp_path / "a.txt", "".join(f"line {i}\n" for i in range(100))), shard_bytes=100).digests
    after = read(save(tmp_path / "a.txt", "".join(f"line {i}\n" for i in range(150))), shard_bytes=100).digests
    assert len(before) > 5
    assert before[:-1] == after[: len(before) - 1]


def test_a_file_that_shrinks_is_named(tmp_path):
    (chunk,) = open_sources(save(tmp_path / "a.txt", "one\ntwo\n"))[0].chunks()
    save(tmp_path / "a.txt", "one\n")
    with pytest.raises(DataError, match=r"a\.txt: the file changed while it was being read"):
        chunk.read()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.json.gz"])
def test_an_empty_file_is_one_empty_chunk(tmp_path, name):
    reading = read(save(tmp_path / name, b""), texts=True)
    assert (reading.counts, reading.problems) == ([0], [])


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl"])
def test_a_copy_with_smaller_shards_gives_a_small_first_chunk(tmp_path, name):
    content = b'"a line"\n' * 10_000
    save(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    save(tmp_path / "README.md", "A note")
    [source] = open_sources(tmp_path)
    head = copy.copy(source)
    head.reading = replace(source.reading, shard_bytes=100)
    assert [len(next(each.chunks()).read()) for each in (head, source)] == [11, 10_000]
    assert source.sequential == source.portable == name.endswith(".gz")


def test_options_are_checked_before_any_reading():
    with pytest.raises(ValueError, match="document must be one of 'line', 'paragraph', 'file'"):
        open_sources("absent.txt", document="page")
    with pytest.raises(ValueError, match="group must be at least 1"):
        open_sources("absent.txt", group=0)
