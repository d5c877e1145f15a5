import enum
import io
from collections import OrderedDict

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from snugbatch.core.problems import DataWarning
from snugbatch.inputs.blocks import BARE
from snugbatch.inputs.opening import find_inputs, open_records
from snugbatch.inputs.records import find_key
from snugbatch.inputs.sources import Reading
from tests.inputs.support import first_block, open_sources, plain_columns, read, save


@given(st.lists(st.lists(st.integers(), max_size=5), max_size=30), st.integers(1, 4), st.integers(1, 300))
def test_any_cutting_gives_each_record_once_in_whole_groups(ids, group, shard_bytes):
    records = [{"text": str(each)} for each in ids]
    for inputs in [records, iter(records), pa.Table.from_pylist(records)]:
        reading = read(inputs, group=group, shard_bytes=shard_bytes)
        assert reading.records == list(enumerate(records, 1))
        assert all(count % group == 0 for count in reading.counts[:-1])


@given(
    st.lists(st.text(max_size=4).map("{}\n".format) | st.sampled_from(["\n\ud800", [1], {}]), max_size=20),
    st.integers(1, 3),
    st.integers(1, 400),
)
def test_strings_keep_their_place_among_other_records(records, group, shard_bytes):
    reading = read(records, group=group, shard_bytes=shard_bytes)
    assert reading.records == list(enumerate(records, 1))
    assert all(count % group == 0 for count in reading.counts[:-1])


def test_an_endless_generator_is_streamed():
    chunks = open_sources(iter(lambda: "again and again", None), shard_bytes=1000)[0].chunks()
    assert 0 < len(next(chunks).read()) < 100


def test_a_generator_may_reuse_its_buffer():
    def rows():
        buffer = np.zeros(2, np.uint16)
        for i in range(3):
            buffer[:] = i
            yield buffer

    assert [(row.tolist(), row.dtype) for row in read(rows()).values] == [([i, i], np.uint16) for i in range(3)]


def test_values_become_plain_and_need_no_class_of_the_user():
    class Role(enum.StrEnum):
        USER = "user"

    record = OrderedDict(role=Role.USER, id=np.int8(3), ids=range(2), words=np.array(["a"]), spare=lambda: 0, kind=int)
    assert repr(read([record]).values) == (
        "[{'role': 'user', 'id': 3, 'ids': [0, 1], 'words': ['a'], 'spare': <function>, 'kind': <type>}]"
    )
    assert read(np.array(["a b", "c d"]), texts=True).values == read(pa.array(["a b", "c d"])).values == ["a b", "c d"]


def test_equal_records_have_equal_digests():
    shared, array = "some text", np.arange(4)
    same = read([{"a": shared, "b": shared, "c": array[::2]}]).digests
    assert same == read([{"a": shared, "b": " ".join(["some", "text"]), "c": np.array([0, 2])}]).digests
    assert same != read([{"a": shared, "b": shared, "c": np.array([0, 3])}]).digests


def test_a_record_that_contains_itself_is_a_problem():
    loop = []
    loop.append(loop)
    reading = read([[1], loop, [2]])
    assert reading.records == [(1, [1]), (3, [2])]
    assert [str(problem)[:42] for problem in reading.problems] == ["<records>:2: this record contains itself, "]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "texts",
    [
        ["One sentence.", "And/or another one.", "See notes.txt"],
        ["你好", "世界"],
        ["a b", "", "data", "c d"],
        ["z" * 5000 + " z", "two\nlines.txt"],
    ],
    ids=range(4),
)
def test_a_list_of_sentences_is_texts(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert read(texts).values == read(iter(texts)).values == texts


@pytest.mark.parametrize(
    "paths",
    [
        ["trian.jsonl"],
        ["my file.txt.gz"],
        ["data/corpsu"],
        ["/no/such folder"],
        ["my data/corpsu"],
        ["a.txt", "the other"],
    ],
)
def test_a_mistyped_path_is_no_text(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "a.txt", "a").parent)
    (tmp_path / "my data").mkdir()
    with pytest.raises(FileNotFoundError):
        open_sources(paths)
    assert list(next(open_records(paths, Reading()).chunks()).read().content.values()) == paths


def test_single_words_are_texts_with_a_warning():
    with pytest.warns(DataWarning, match="'corpsu' is taken as a text, not as a path"):
        assert read(["corpsu"]).values == ["corpsu"]


def test_a_text_that_is_spelled_like_a_path_gets_a_hint():
    with pytest.raises(FileNotFoundError, match=r"give it as \{'text': \.\.\.\}\): 'see notes\.txt'"):
        read(["see notes.txt"])


def test_paths_from_a_generator_are_sorted(tmp_path):
    paths = [save(tmp_path / f"{name}.txt", name) for name in "bca"]
    assert read(iter(paths)).values == read(set(map(str, paths))).values == ["a", "b", "c"]
    assert read(list(map(str, paths))).values == ["b", "c", "a"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"train": [], "test": []}, "mapping with the keys 'train', 'test'; give one split"),
        (5, "not 5"),
        (b"a", "not b'a'"),
    ],
)
def test_what_is_neither_paths_nor_records(inputs, message):
    with pytest.raises(TypeError, match=message):
        open_sources(inputs)


def test_a_dataset_with_only_a_length_and_items():
    class Squares:
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return [i * i]

    assert read(Squares()).values == [[0], [1], [4]]


def test_a_hugging_face_dataset_is_read_as_its_user_sees_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset(pa.table({"text": [f"row {i}" for i in range(30)], "n": range(30)}), fingerprint="whole")
    chosen = whole.select([5, 3, 29, 3, 11]).shuffle(seed=1)
    reading = read(chosen, shard_bytes=30)
    assert reading.values == list(chosen)
    assert list(plain_columns(reading.chunks[0].read())) == ["text", "n"]
    assert read(chosen.with_format("numpy", columns=["n"])).values == [{"n": row["n"]} for row in chosen]
    assert read(chosen["text"]).values == list(chosen["text"])
    assert read(chosen.to_pandas()).values == read(chosen.to_iterable_dataset()).values == list(chosen)
    loud = chosen.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert read(loud, texts=True).values == [row["text"].upper() for row in chosen]
    chosen.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved").values == list(chosen)


def test_a_field_is_found_exactly_before_it_is_found_loosely():
    assert find_key(["TEXT", "text"], "text") == "text"
    assert find_key([1, " Input IDs"], "input_ids") == " Input IDs"
    assert find_key(["texts"], "text") is None


@pytest.mark.parametrize("given_as", [list, iter])
@pytest.mark.parametrize(
    ("records", "columns"),
    [
        (["a b", "é c"], [BARE]),
        ([[1, 0], [], [2**40]], [BARE]),
        ([np.arange(3, dtype=np.uint16)] * 2, [BARE]),
        ([{"text": "a", "n": 1, "p": 0.5, "ok": True, "ids": [1]}] * 2, ["text", "n", "p", "ok", "ids"]),
        ([[1], [True]], []),
        ([[1], [2.0]], []),
        ([[1], ["2"]], []),
        ([[1], [2**70]], []),
        ([{"n": 1}, {"n": 0.5}], []),
        ([{"n": 1}, {"m": 1}], []),
        ([{"n": 1}, {"n": 1, "m": 1}], []),
        ([np.arange(2), np.ones(2)], []),
    ],
)
def test_only_regular_records_become_columns(given_as, records, columns):
    assert list(plain_columns(first_block(given_as(records)))) == columns


def test_what_a_frame_lacks_is_absent_and_its_dicts_stay_as_they_are():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["a", "b"], "system": pandas.Series(["s", np.nan], dtype=object)})
    assert list(plain_columns(first_block(frame))) == ["text"]
    assert read(frame).values == [{"text": "a", "system": "s"}, {"text": "b", "system": None}]
    for odd in [[{"n": 1, "m": None}, {"n": 0.5}], ["a", 1]]:
        values = read(frame.assign(odd=odd)).values
        assert repr([(value["system"], value["odd"]) for value in values]) == repr([("s", odd[0]), (None, odd[1])])


def test_only_what_can_be_read_twice_is_repeatable():
    class Stream:
        items = iter([[1], [2]])

        def __iter__(self):
            return self.items

    for once in [iter([[1], [2]]), Stream()]:
        [source] = open_sources(once)
        assert (source.repeatable, next(source.chunks()).read().content.values()) == (False, [[1], [2]])
    for again in [[[1], [2]], [{}, [2]], pa.table({"n": [1, 2]})]:
        [source] = open_sources(again)
        assert (source.repeatable, [len(next(source.chunks()).read()) for _ in range(2)]) == (True, [2, 2])


def test_media_keep_their_own_file_unless_they_were_changed(tmp_path):
    Image.radial_gradient("L").convert("RGB").save(path := tmp_path / "a.jpg")
    (loaded := Image.open(path)).load()
    (drawn_on := Image.open(path)).putpixel((0, 0), (1, 2, 3))
    (reduced := Image.open(path)).draft(None, (64, 64))
    same = [Image.open(path), Image.open(io.BytesIO(path.read_bytes())), loaded]
    changed = [drawn_on, reduced, *map(loaded.convert, ["P", "CMYK", "F", "LA"])]
    [record] = read([{"same": same, "changed": changed, "path": path, "raw": b"\xff"}], media=True).values
    assert record["same"] == [{"bytes": path.read_bytes(), "path": None}] * 3
    assert [Image.open(io.BytesIO(each["bytes"])).tobytes() for each in record["changed"]] == [
        image.tobytes() for image in changed
    ]
    assert (record["path"], record["raw"]) == (str(path), b"\xff")


def test_an_image_that_is_gone_is_a_problem():
    (closed := Image.new("L", (1, 1))).close()
    reading = read([{"image": closed}, {"n": 1}], media=True)
    assert reading.records == [(2, {"n": 1})]
    assert [str(problem)[:36] for problem in reading.problems] == ["<records>:1: an image cannot be read"]


def test_hugging_face_images_stay_undecoded():
    datasets = pytest.importorskip("datasets")
    Image.new("RGB", (4, 4)).save(content := io.BytesIO(), "JPEG")
    rows = [{"image": {"bytes": content.getvalue(), "path": None}, "label": 1}]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "fox"]))
    photos = datasets.Dataset.from_list(rows, features)
    streamed = photos.to_iterable_dataset()
    for inputs in [photos, streamed, streamed.shuffle(seed=0).take(1)]:
        assert read(inputs, media=True).values == rows
    [row] = read(streamed.filter(lambda row: row["image"].width == 4), media=True).values
    assert Image.open(io.BytesIO(row["image"]["bytes"])).size == (4, 4)


def test_finding_sources_opens_nothing(tmp_path, monkeypatch):
    paths = [save(tmp_path / name, "a") for name in ("a.txt", "b.parquet")]
    with monkeypatch.context() as patch:
        patch.delattr(io, "open")
        patch.delattr("builtins.open")
        found = find_inputs(tmp_path, Reading())
    assert [file.location for file in found.files] == list(map(str, paths))
    assert [source.file for source in found.open()] == found.files
    assert [file.location for file in find_inputs([{"text": "a"}], Reading()).files] == [None]
