import gzip
import os
import unicodedata

import pytest

import snugbatch as sb
from snugbatch.core.findings import LEFT_OUT
from snugbatch.core.problems import DataError, DataWarning
from snugbatch.inputs.files import find_files, locate
from snugbatch.inputs.folders import relative_paths
from tests.inputs.support import read, save

NFD = unicodedata.normalize("NFD", "été")


def tree(root, *paths):
    for path in paths:
        save(root / path, '{"text": "a"}\n')
    return root


def names(inputs, **options):
    return [file.name for file in find_files(inputs, **options)]


@pytest.mark.filterwarnings("error")
def test_a_folder_gives_its_data_in_sorted_order_without_strays(tmp_path):
    data = ["B.JSONL", "a/z.txt.gz", "b.csv", "license_plates.txt", "notice.txt", "state/x.parquet", "t.tab"]
    strays = ["README.md", "readme.txt", "LICENSE", "dataset_info.json", "a/x.meta", "NOTICE.txt", "b.csv~"]
    hidden = [".hidden.txt", "._b.csv", ".git/a.txt", "__MACOSX/a.txt"]
    tree(tmp_path, *data, *strays, *hidden, "out/x.txt")
    sb.Tokens.build([{"text": "a"}], tmp_path / "store", tokenizer="bytes")
    with pytest.raises(DataError):
        sb.Tokens.build([{"text": 7}], tmp_path / "failed", tokenizer="bytes")
    save(tmp_path / "pytorch_model.bin", b"PK\x03\x04\0\0")
    assert names(tmp_path, skip=tmp_path / "out") == data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["a.txt", "a.csv"])
def test_every_file_that_a_folder_passes_over_is_counted(tmp_path, first):
    tree(tmp_path, "README.md", "a.txt.bak", ".hidden.txt", "train.de", "named.md")
    save(tmp_path / first, "text\na\n")
    save(tmp_path / "logo.png", b"\x89PNG\r\n")
    reading = read([tmp_path, tmp_path / "named.md"])
    assert reading.found.counts(LEFT_OUT) == {
        "notes, leftovers and other tools' files": 2,
        "hidden files and folders": 1,
        "text files with other extensions": 1,
        "files of other formats": 1,
    }
    assert [str(problem)[:42] for problem in reading.problems] == ["train.de: warning: passed over 1 text file"]


def test_a_manifest_that_holds_records_is_data(tmp_path):
    for name in ["spk1/manifest.json", "spk2/manifest.jsonl"]:
        save(tmp_path / name, '{"audio_filepath": "a.wav", "text": "a"}\n')
    save(tmp_path / "tool/manifest.json", '{"version": 1}\n')
    assert names(tmp_path) == ["spk1/manifest.json", "spk2/manifest.jsonl"]


def test_a_file_named_outright_is_always_read(tmp_path):
    tree(tmp_path, "README.md", ".hidden")
    assert names([tmp_path / "README.md", tmp_path / ".hidden"]) == ["README.md", ".hidden"]


def test_notes_beside_internlm_shards_are_strays(tmp_path):
    tree(tmp_path, "a/train.bin", "a/train.bin.meta", "notes.txt", "stats.json", "b/more.jsonl")
    assert names(tmp_path) == ["a/train.bin", "b/more.jsonl"]


def test_the_legacy_internlm_shards(outside_data):
    reading = read(outside_data / "legacy/internlm/input")
    assert (reading.counts, reading.problems) == ([0, 12, 14, 2], [])


def test_without_data_extensions_all_text_files_are_read(tmp_path):
    tree(tmp_path, "AA/wiki_00", "page.md", "README.md")
    save(tmp_path / "part.gz", gzip.compress(b"text"))
    save(tmp_path / "logo.png", b"\x89PNG\r\n")
    assert names(tmp_path) == ["AA/wiki_00", "page.md", "part.gz"]


def test_passing_over_text_is_not_silent(tmp_path):
    tree(tmp_path, "a.txt", "train.de", "train.en")
    with pytest.warns(DataWarning, match=r"train\.de: warning: passed over 2 text files, such as this one"):
        assert names(tmp_path) == ["a.txt"]


def test_what_cannot_be_an_input(tmp_path):
    with pytest.raises(DataError, match="this folder has no JSON Lines, text"):
        find_files(tree(tmp_path, "README.md"))
    for absent in [tmp_path / "typo.jsonl", tmp_path / "*.jsonl", "", "z" * 5000]:
        with pytest.raises(FileNotFoundError):
            find_files(absent)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="a pipe or a device"):
        find_files(tmp_path / "pipe")
    with pytest.raises(TypeError, match="all paths or all records"):
        find_files([tmp_path, {"text": "a"}])


def test_inputs_keep_their_order_and_come_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, "a.txt", "b.txt", "c.txt"))
    assert names(["c.txt", "*.txt", "./a.txt"]) == ["c.txt", "a.txt", "b.txt"]
    assert find_files("a.txt")[0].path == tmp_path / "a.txt"


def test_names_are_unique_and_the_same_on_every_system(tmp_path):
    tree(tmp_path, "x/en/a.txt", "x/en/b.txt", "y/en/a.txt", "de/a.txt", "c.txt")
    assert names([tmp_path / path for path in ("x/en", "y/en", "de/a.txt", "c.txt")]) == [
        *("x/en/a.txt", "x/en/b.txt", "y/en/a.txt", "de/a.txt", "c.txt")
    ]
    odd = tree(tmp_path / "odd", f"{NFD}.txt", "été.txt", os.fsdecode(b"\xff.txt"))
    assert names(odd) == ["été.txt", "été.txt (2)", "\\xff.txt"]


def test_links_are_followed_but_cannot_loop(tmp_path):
    root = tree(tmp_path, "root/z/a.txt", "outside/b.txt", "beside.txt") / "root"
    for link, target in {"a": "z", "z/up": "..", "above": "..", "out": "../outside", "out2": "../outside"}.items():
        (root / link).symlink_to(target)
    (root / "self").symlink_to("self")
    assert relative_paths(root) == ["out/b.txt", "self", "z/a.txt"]
    assert names(root) == ["out/b.txt", "z/a.txt"]


@pytest.mark.parametrize("written", [f"{NFD}/Photo.JPG", "été/Photo.JPG", "été\\Photo.JPG", ".\\ÉTÉ\\photo.jpg"])
def test_a_path_is_found_as_a_user_wrote_it(tmp_path, written):
    tree(tmp_path, f"{NFD}/Photo.JPG")
    assert locate(tmp_path, written) == tmp_path / NFD / "Photo.JPG"


def test_a_path_that_fits_no_file_or_two_is_left_as_written(tmp_path):
    tree(tmp_path, "Ab.png", "aB.png")
    for written in ["ab.png", "no/such.png", "Ab.png/x", "a\0b", "z" * 5000]:
        assert locate(tmp_path, written) == tmp_path / written


def test_an_arrow_file_that_a_folder_passes_over_is_named(tmp_path):
    (tmp_path / "saved").mkdir()
    for name in ("y.jsonl", "x.arrow", "saved/state.json", "saved/cache-1.arrow"):
        (tmp_path / name).write_bytes(b"ARROW1\0\0" if name.endswith("arrow") else b"{}")
    with pytest.warns(UserWarning, match="x.arrow: warning: passed over 1 Arrow file, such as this one; to read them"):
        assert [file.name for file in find_files(tmp_path)] == ["y.jsonl"]
