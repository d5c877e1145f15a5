import gzip
import io
import tarfile

import numpy as np
import pytest

from snugbatch.core.problems import DataError, Problems
from snugbatch.inputs.text import read_lines, read_text
from tests.inputs.support import COMPRESSORS, WAYS_TO_SAVE, read, save

LINES = ["größe 12 €", "", "a\u2028b\x85c\x0bd\x0ce", "  పుస్తకం 😀 "]


def lines_and_problems(path, **options):
    problems = Problems()
    return list(read_lines(path, problems, **options)), problems


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_saved_in_any_way_reads_like_the_clean_one(tmp_path, way):
    path = save(tmp_path / "a.txt", WAYS_TO_SAVE[way]("\n".join(LINES) + "\n"))
    assert lines_and_problems(path) == (list(enumerate(LINES, 1)), [])
    assert read_text(path).removesuffix("\n") == "\n".join(LINES)
    assert read(path).records == [(1, LINES[0]), (3, LINES[2]), (4, LINES[3])]
    assert read(path, document="paragraph").values == [LINES[0], "\n".join(LINES[2:])]
    assert read(path, document="file").values == ["\n".join(LINES)]


def test_a_lone_cr_is_text_if_the_file_has_an_lf_however_late(tmp_path):
    first = "a\rb" * 200_000
    assert lines_and_problems(save(tmp_path / "a.txt", first + "\nc"))[0] == [(1, first), (2, "c")]


def test_joined_files_lose_their_marks_except_where_one_may_be_text(tmp_path):
    content = '\ufeff"a"\n\ufeff"b"\n'
    assert lines_and_problems(save(tmp_path / "a.txt", content))[0] == [(1, '"a"'), (2, '"b"')]
    assert read(save(tmp_path / "a.jsonl", content), shard_bytes=8).values == ["a", "b"]
    assert read(tmp_path / "a.txt").values == ['"a"', '\ufeff"b"']


def test_a_zero_byte_does_not_make_utf16(tmp_path):
    assert read(save(tmp_path / "a.txt", "hello \0world\n")).values == ["hello \0world"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["hello world", "привет мир", "పుస్తకం ఇది"])
def test_utf16_without_a_mark_must_be_named(tmp_path, encoding, text):
    path = save(tmp_path / "a.txt", f"{text}\n".encode(encoding))
    reading = read(path)
    assert (reading.values, ["encoding='utf-16'" in each.message for each in reading.problems]) == ([], [True])
    assert read(path, encoding="utf-16").values == [text]


def test_an_undecodable_line_is_one_problem_and_the_rest_is_read(tmp_path):
    path = save(tmp_path / "a.txt", "one\ncafé crème\nthree\n".encode("cp1252"))
    reading = read(path)
    for lines, (problem,) in [lines_and_problems(path), (reading.records, reading.problems)]:
        assert lines == [(1, "one"), (3, "three")]
        assert "a.txt:2: byte 0xE9 in 'caf\ufffd cr\ufffdme' is not valid UTF-8" in str(problem)
        assert "--encoding cp1252 (encoding='cp1252')" in problem.message
    with pytest.raises(DataError, match=r"a\.txt:2: byte 0xE9"):
        read_text(path)
    assert read(path, encoding="cp1252").values == ["one", "café crème", "three"]


def test_an_undecodable_line_takes_its_paragraph_with_it(tmp_path):
    reading = read(save(tmp_path / "a.txt", b"a\n\nb\n\xff\nc\n\nd"), document="paragraph")
    assert reading.records == [(1, "a"), (7, "d")]
    assert [problem.line for problem in reading.problems] == [4]


def test_a_character_may_span_chunks_in_any_encoding(tmp_path):
    text = "a" + "日本語" * 60_000
    assert read_text(save(tmp_path / "a.txt", text.encode("shift_jis")), encoding="shift_jis") == text


def test_bytes_that_the_named_encoding_lacks_are_reported(tmp_path):
    lines, (problem,) = lines_and_problems(save(tmp_path / "a.txt", b"a\nb\x81\nc"), encoding="Windows-1252")
    assert lines == [(1, "a"), (3, "c")]
    assert (problem.line, "is not valid cp1252" in problem.message) == (2, True)


def test_a_mark_outranks_the_named_encoding(tmp_path):
    assert read_text(save(tmp_path / "a.txt", "é".encode("utf-16")), encoding="cp1252") == "é"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig"])
def test_a_named_encoding_needs_no_mark(tmp_path, encoding):
    content = "日本".encode(encoding)[len("".encode(encoding)) :]
    assert read_text(save(tmp_path / "a.txt", content), encoding=encoding) == "日本"


@pytest.mark.parametrize("encoding", ["latin-99", "hex", "rot13", ""])
def test_an_unknown_encoding_is_a_bad_argument(tmp_path, encoding):
    with pytest.raises(ValueError, match="is not known; give a name such as"):
        read(["some text"], encoding=encoding)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_joined_archives_are_read_to_the_end(tmp_path, suffix):
    pack = COMPRESSORS[suffix]
    padding = b"" if suffix == ".zst" else b"\0" * 4
    assert read_text(save(tmp_path / f"a.txt{suffix}", pack(b"a\n") + padding + pack(b"") + pack(b"b\n"))) == "a\nb\n"


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["cut off", "damaged"])
def test_a_broken_archive_gives_its_whole_lines_and_one_problem(tmp_path, suffix, damage):
    lines = [f"line number {i}" for i in range(6000)]
    first, second = (
        COMPRESSORS[suffix]("".join(f"{x}\n" for x in half).encode()) for half in (lines[:5000], lines[5000:])
    )
    rest = second[: len(second) // 2] if damage == "cut off" else b"junk" + second[4:]
    path = save(tmp_path / f"a.txt{suffix}", first + rest)
    reading = read(path, shard_bytes=20_000)
    for records, (problem,) in [lines_and_problems(path), (reading.records, reading.problems)]:
        assert len(records) > 3000
        assert records == list(enumerate(lines, 1))[: problem.line - 1]
        assert f"archive is {damage}" in problem.message


def tar_of_a_text():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return gzip.compress(content.getvalue())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04\x14\x00", "a zip archive"),
        (b"version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (np.arange(0, 50_000, 7, dtype=np.uint16).tobytes(), "binary data, not text"),
    ],
    ids=["zip", "pointer", "binary"],
)
def test_what_is_not_text_is_one_problem_that_says_what_it_is(tmp_path, content, message):
    reading = read(save(tmp_path / "train.bin", content))
    assert reading.records == []
    assert [message in problem.message for problem in reading.problems] == [True]


def test_a_tar_archive_is_no_text(tmp_path):
    with pytest.raises(DataError, match="a tar archive; unpack it"):
        read_text(save(tmp_path / "a.txt", tar_of_a_text()))
