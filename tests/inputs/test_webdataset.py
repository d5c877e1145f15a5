import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.core import limits
from snugbatch.core.problems import DataWarning
from snugbatch.inputs.files import find_files
from tests.inputs.support import COMPRESSORS, read, save


def tar(members, format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its content, or of a name and its type."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if data in (tarfile.DIRTYPE, tarfile.SYMTYPE):
                info.type, data = data, ""
            data = data.encode() if isinstance(data, str) else data
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def numbered(count):
    return [(f"{i}.{extension}", f"{extension} {i}") for i in range(count) for extension in ("txt", "jpg")]


def records(count):
    return [{"__key__": str(i), "txt": f"txt {i}", "jpg": f"jpg {i}".encode()} for i in range(count)]


def places(reading):
    return [(problem.line, problem.message) for problem in reading.problems]


@pytest.mark.parametrize("suffix", ["", *COMPRESSORS])
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_members_of_one_stem_are_a_record(tmp_path, suffix, format):
    key = "v1.0/" + "é" * 120
    members = [
        ("./v1.0", tarfile.DIRTYPE),
        (f"./{key}.JPG", b"\xff\xd8"),
        ("./v1.0/._x.jpg", b"Finder's"),
        (f"./{key}.mask.png", b"\x89PNG"),
        (f"./{key}.txt", "a\r\nfox\r\n".encode("utf-16")),
        (f"./{key}.cls", "7\n"),
        (f"./{key}.json", '\ufeff{"label": "fox", "cls": "mine"}'),
        ("__meta__/notes.txt", "about the archive"),
        ("v1.0/__meta__.json", "{}"),
        ("b.npy", npy(np.arange(3))),
    ]
    reading = read(save(tmp_path / f"a.tar{suffix}", COMPRESSORS.get(suffix, bytes)(tar(members, format))))
    (_, first), (line, second) = reading.records
    assert first == {
        "__key__": key,
        "jpg": b"\xff\xd8",
        "mask.png": b"\x89PNG",
        "txt": "a\nfox",
        "cls": 7,
        "json": {"label": "fox", "cls": "mine"},
        "label": "fox",
    }
    assert (line, second["npy"].tolist(), reading.problems) == (2, [0, 1, 2], [])


@given(st.integers(0, 12), st.integers(1, 3), st.integers(1, 5000))
def test_any_cutting_gives_each_record_once_in_whole_groups(tmp_path_factory, count, group, shard_bytes):
    path = save(tmp_path_factory.getbasetemp() / "cut.tar", tar(numbered(count)))
    reading = read(path, group=group, shard_bytes=shard_bytes)
    assert (reading.records, reading.problems) == (list(enumerate(records(count), 1)), [])
    assert all(count % group == 0 for count in reading.counts[:-1])


def test_the_digest_follows_the_content_alone(tmp_path):
    def digests(content):
        return read(save(tmp_path / "a.tar", content)).digests

    plain = digests(tar([("a.txt", "xy"), ("a.jpg", "z")]))
    assert plain == digests(COMPRESSORS[".gz"](tar([("a.txt", "xy"), ("a.jpg", "z")], tarfile.GNU_FORMAT)))
    assert plain != digests(tar([("a.txt", "x"), ("a.jpg", "yz")]))


@pytest.mark.parametrize("length", [100, 512, 515, 1024, 2100, 4096, 4096 + 511, 6 * 1024, 6 * 1024 + 100])
def test_a_cut_off_archive_gives_only_whole_records_and_a_problem(tmp_path, length):
    reading = read(save(tmp_path / "a.tar", tar(numbered(3), tarfile.GNU_FORMAT)[:length]), shard_bytes=1)
    [(line, message)] = places(reading)
    assert reading.values == records(line - 1)
    assert length // 2048 <= line <= length // 2048 + 1
    assert "the tar archive is cut off or damaged" in message


@pytest.mark.parametrize("damage", [b"x" * 512, bytes(512)])
def test_a_damaged_header_is_not_taken_for_the_end(tmp_path, damage):
    content = tar(numbered(4), tarfile.GNU_FORMAT)
    reading = read(save(tmp_path / "a.tar", content[:5120] + damage + content[5632:]))
    assert reading.values == records(2)
    assert [(line, message[:37]) for line, message in places(reading)] == [(3, "the tar archive is cut off or damaged")]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("x.cls", "fox")], "'x.cls': 'fox' is not a class's number"),
        ([("x.json", "{")], "'x.json': broken JSON"),
        ([("x.txt", b"caf\xe9")], "'x.txt': byte 0xE9"),
        ([("x.npy", npy(np.array([{}])))], "'x.npy': this is no plain NumPy array"),
        ([("x.jpg", tarfile.SYMTYPE)], "'x.jpg' is a link"),
        ([("x.jpg", "a"), ("x.JPG", "b")], "'x.JPG' comes twice"),
        ([("x.jpg", "a" * 5000), ("x.txt", "b")], "this record, with 'x.jpg', is longer than the limit"),
    ],
)
def test_a_bad_member_costs_only_its_record(tmp_path, monkeypatch, members, message):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 4096)
    reading = read(save(tmp_path / "a.tar", tar([*numbered(2)[:2], *members, *numbered(2)[2:]])))
    assert reading.records == list(zip([1, 3], records(2), strict=True))
    assert [(line, found[: len(message)]) for line, found in places(reading)] == [(2, message)]


def test_an_enormous_member_is_refused_from_its_header(tmp_path):
    (info := tarfile.TarInfo("x.jpg")).size = 1 << 40
    [(_, message)] = places(read(save(tmp_path / "a.tar", info.tobuf())))
    assert "'x.jpg', is longer than the limit" in message


def test_members_that_are_apart_or_unread_are_named(tmp_path):
    reading = read(save(tmp_path / "a.tar", tar([("a.jpg", ""), ("b.jpg", ""), ("notes", ""), ("a.txt", "")])))
    assert [str(problem)[:50] for problem in reading.problems] == [
        "a.tar: warning: the member 'notes' has no extensio",
        "a.tar:3: 'a.txt' lies apart from the others of its",
    ]


def names(inputs, **options):
    return [file.name for file in find_files(inputs, **options)]


def test_a_range_of_shards_must_be_whole(tmp_path):
    for i in (8, 9, 10, 12):
        save(tmp_path / f"s-{i:03}.tar", tar(numbered(1)))
    assert names(tmp_path / "s-{008..010}.tar") == ["s-008.tar", "s-009.tar", "s-010.tar"]
    assert len(read([f"{tmp_path}/s-{{009..010}}.tar"]).values) == 2
    with pytest.raises(FileNotFoundError, match=r"s-011\.tar"):
        find_files(tmp_path / "s-{008..999999999999}.tar")


@pytest.mark.filterwarnings("error")
def test_a_folder_gives_its_tars_unless_it_has_other_data(tmp_path):
    save(tmp_path / "00.tar", tar(numbered(1)))
    assert names(tmp_path) == ["00.tar"]
    save(tmp_path / "00_stats.json", "{}")
    assert names(tmp_path, media=True) == ["00.tar"]
    with pytest.warns(DataWarning, match=r"00\.tar: warning: passed over 1 tar archive"):
        assert names(tmp_path) == ["00_stats.json"]
    save(tmp_path / "train.jsonl", "{}")
    with pytest.warns(DataWarning, match="passed over 1 tar archive"):
        assert names(tmp_path, media=True) == ["00_stats.json", "train.jsonl"]
