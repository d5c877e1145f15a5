"""Every kind is built by one pipeline: a store depends on its records alone, and a preset is a set of fields."""

import csv
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from PIL import Image

import snugbatch as sb
from snugbatch import fields
from snugbatch.fields.line_reader import LineScale
from snugbatch.fields.string import String

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

# Each example is several builds, so there are few, and a failing one is not shrunk.
FEW = settings(max_examples=settings().max_examples // 6, phases=[Phase.explicit, Phase.generate])
PICTURES = 4

WORDS = st.sampled_from(
    ["a", "cat", "é", "న", "😀", "12", "1.50", "true", "NA", "null", '"Yes."', "x,y", ";", "[1]", "\\n"]
)
TEXTS = st.lists(WORDS, min_size=1, max_size=5).map(" ".join)
IDS = st.lists(st.sampled_from([0, 1, 255, 256, 70_000]), min_size=1, max_size=6)
IMAGES = st.integers(0, PICTURES - 1).map("{}.png".format)
INTEGERS = st.sampled_from([0, 1, -3, 300, 2**40])
REALS = st.sampled_from([0.5, -2.0, 1e-7, 0.1])
ARRAYS = st.lists(REALS, min_size=1, max_size=4)
SHARD_BYTES = st.sampled_from([1, 40, 200, 200_000, 16 << 20])


@dataclass(frozen=True)
class Case:
    build: Callable
    columns: dict
    #: CSV has no lists.
    formats: tuple = ("jsonl", "csv", "parquet", "list")

    def records(self):
        return st.lists(st.fixed_dictionaries(self.columns), min_size=1, max_size=10)


def built_by(kind, **own):
    return lambda inputs, out, **options: kind.build(inputs, out, **own, **options)


def pairs(inputs, out, **options):
    return sb.Pairs.build(inputs, None, out, **options)


WITHOUT_CSV = ("jsonl", "parquet", "list")
VALUES = {name: fields.Value() for name in ("count", "weight", "flag", "note")}
CASES = {
    "text": Case(built_by(sb.Tokens, tokenizer="bytes", keep=["count"]), {"text": TEXTS, "count": INTEGERS}),
    "grouped": Case(built_by(sb.Tokens, tokenizer="bytes", group=3, eos=0), {"text": TEXTS}),
    "ids": Case(built_by(sb.Tokens), {"input_ids": IDS}, WITHOUT_CSV),
    "completions": Case(built_by(sb.Tokens, tokenizer="bytes", eos=0), {"prompt": TEXTS, "completion": TEXTS}),
    "preferences": Case(
        built_by(sb.Preferences, tokenizer="bytes", eos=0),
        {"prompt": TEXTS, "chosen": TEXTS.map("{} good".format), "rejected": TEXTS},
    ),
    "pairs": Case(pairs, {"source": TEXTS, "target": TEXTS}),
    "lines": Case(built_by(sb.Lines, height=8, min_width=8), {"image": IMAGES, "label": TEXTS}),
    "images": Case(built_by(sb.Images), {"image": IMAGES, "caption": TEXTS}),
    "values": Case(
        built_by(sb.Records, fields=VALUES),
        {"count": INTEGERS, "weight": REALS, "flag": st.booleans(), "note": TEXTS.map("a {}".format)},
    ),
    "records": Case(
        built_by(
            sb.Records, fields={"image": fields.Image(), "text": fields.Text(tokenizer="bytes"), "x": fields.Array()}
        ),
        {"image": IMAGES, "text": TEXTS, "x": ARRAYS},
    ),
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(PICTURES):
        Image.new("RGB", (16 + 8 * number, 16), (60 * number, 0, 0)).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def fresh(tmp_path):
    """Makes a new folder, since all the examples of a test share its `tmp_path`."""
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path))


def saved(records, form, folder):
    path = folder / f"in_{form}.{form}"
    if form == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=3)
    elif form == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    return records if form == "list" else path


def plain(value):
    """With its type, since `1 == 1.0 == True`."""
    if isinstance(value, dict):
        return {name: plain(own) for name, own in value.items()}
    if isinstance(value, Image.Image | np.ndarray):
        return np.asarray(value).dtype.name, np.asarray(value).tolist()
    return repr(value)


def contents(data):
    return [plain(sample) for sample in data], data._subjects().tolist(), data.fingerprint


@pytest.mark.parametrize("name", CASES)
@FEW
@given(draws=st.data())
def test_neither_format_nor_shards_change_samples_subjects_or_fingerprint(name, draws, pictures, fresh):
    case, folder = CASES[name], fresh()
    records = draws.draw(case.records())
    expected = contents(case.build(records, folder / "expected", root=pictures, jobs=1))
    for form in case.formats:
        options = {"root": pictures, "shard_bytes": draws.draw(SHARD_BYTES, label=form), "jobs": 1}
        assert contents(case.build(saved(records, form, folder), folder / form, **options)) == expected, form


@pytest.mark.parametrize("name", CASES)
@settings(FEW, max_examples=FEW.max_examples // 2)
@given(draws=st.data())
def test_other_samples_have_another_fingerprint(name, draws, pictures, fresh):
    case = CASES[name]
    records = draws.draw(case.records())
    edits = [[{**records[0], key: draws.draw(values)}, *records[1:]] for key, values in case.columns.items()]
    stores = [case.build(own, fresh(), root=pictures, jobs=1) for own in (records, records[::-1], records * 2, *edits)]
    samples = [repr(contents(data)[0]) for data in stores]
    fingerprints = [data.fingerprint for data in stores]
    assert list(map(fingerprints.index, fingerprints)) == list(map(samples.index, samples))


@FEW
@given(
    values=st.lists(st.one_of(INTEGERS, REALS, st.booleans(), WORDS), min_size=1, max_size=6), shard_bytes=SHARD_BYTES
)
@example(values=[1, 0.5, True, 2, "cat"], shard_bytes=20)
@example(values=[2**53 + 1, 0.5, 0.5], shard_bytes=1)
@example(values=[1, 0.5, 2, 0.5, "cat"], shard_bytes=30)
def test_values_of_mixed_types_do_not_depend_on_which_share_a_shard(values, shard_bytes, fresh):
    path, chosen = saved([{"x": value} for value in values], "jsonl", fresh()), {"x": fields.Value()}
    whole, cut = (sb.Records.build(path, fresh(), fields=chosen, shard_bytes=own, jobs=1) for own in (999, shard_bytes))
    assert contents(cut) == contents(whole)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_an_array_beside_linked_files_keeps_its_type_in_any_shards(dtype, pictures, tmp_path):
    """Records that name files are cut further than their input is."""
    table = pa.table({"image": ["0.png"] * 20, "x": list(np.ones((20, 3), dtype))})
    pq.write_table(table, tmp_path / "in.parquet")
    options = {"fields": {"image": fields.Image(), "x": fields.Array()}, "root": pictures, "jobs": 1}
    whole = sb.Records.build(tmp_path / "in.parquet", tmp_path / "whole", **options)
    cut = sb.Records.build(tmp_path / "in.parquet", tmp_path / "cut", shard_bytes=10_000, **options)
    assert cut.built.new_shards > whole.built.new_shards
    assert cut[0]["x"].dtype == dtype
    assert contents(cut) == contents(whole)


def test_texts_from_the_middle_of_a_row_group_make_a_sound_shard(tmp_path):
    notes = [f"note {number}" for number in range(30)]
    pq.write_table(pa.table({"note": notes}), tmp_path / "in.parquet")
    data = sb.Records.build(tmp_path / "in.parquet", tmp_path / "s", fields={"note": fields.Value()}, shard_bytes=100)
    assert [sample["note"] for sample in data] == notes


def text(key=None, **options):
    return fields.Text(key, tokenizer="bytes", **options)


#: A case, the preset's options, its fields, and the columns in which it differs. A side or a label keeps its text too.
PRESETS = {
    "tokens": ("text", {"eos": 0}, {"tokens": text("text", eos=0), "count": fields.Value()}, set()),
    "ids": ("ids", {}, {"tokens": fields.Text("input_ids")}, set()),
    "images": ("images", {}, {"pixel_values": fields.Image("image"), "captions": String("caption")}, set()),
    "pairs": (
        "pairs",
        {"source_tokenizer": "bytes", "target_tokenizer": "bytes"},
        {"source": text(), "target": text()},
        {"key", "source.text", "target.text"},
    ),
    "lines": (
        "lines",
        {"tokenizer": "bytes"},
        {"images": fields.Image("image", scale=LineScale(8, 8, 512, 10)), "labels": text("label")},
        {"key", "labels.text", "path.value"},
    ),
}


def stored_columns(data, without=()):
    [shard] = data._store.table.shards
    return {name: shard.column(name).to_pylist() for name in shard.names if name not in without}


@pytest.mark.parametrize("name", PRESETS)
@FEW
@given(draws=st.data())
def test_a_preset_stores_what_records_does_with_its_fields(name, draws, pictures, fresh):
    case, options, chosen, own = PRESETS[name]
    records = draws.draw(CASES[case].records())
    preset = CASES[case].build(records, fresh(), root=pictures, jobs=1, **options)
    general = sb.Records.build(records, fresh(), fields=chosen, root=pictures, jobs=1)
    assert stored_columns(preset, without=own) == stored_columns(general, without=own)


@FEW
@given(records=CASES["preferences"].records())
def test_each_side_of_a_preference_is_a_text_whose_subject_is_the_prompt(records, fresh):
    preset = stored_columns(CASES["preferences"].build(records, fresh(), jobs=1))
    joined = [{**own, **{side: own["prompt"] + own[side] for side in ("chosen", "rejected")}} for own in records]
    chosen = {"prompt": text(), "chosen": text(eos=0), "rejected": text(eos=0)}
    general = stored_columns(sb.Records.build(joined, fresh(), fields=chosen, jobs=1))
    for column in ("chosen.tokens", "rejected.tokens"):
        assert preset[f"input_ids.{column}"] == general[column]
    assert preset["subject"] == general["subject"]


def batches(data, strategy, key):
    return [batch[key].tolist() for batch in sb.Loader(data, strategy, workers=0)]


def test_records_of_one_text_are_packed_as_tokens_are(fresh):
    records, strategy = [{"text": "word " * number} for number in range(1, 9)], sb.Packed(48, rows=2)
    general = sb.Records.build(records, fresh(), fields={"text": text()})
    preset = sb.Tokens.build(records, fresh(), tokenizer="bytes")
    for key in ("input_ids", "labels", "position_ids"):
        assert batches(general, strategy, key) == batches(preset, strategy, key)


def test_records_with_an_image_are_flipped_as_images_are(fresh):
    root, rng, strategy = fresh(), np.random.default_rng(0), sb.AspectBuckets(16, 2, multiple_of=8)
    Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(root / "a.png")
    records = [{"image": "a.png", "caption": "noise"}] * 8
    general = sb.Records.build(records, fresh(), fields={"pixel_values": fields.Image("image")}, root=root)
    preset = sb.Images.build(records, fresh(), root=root)
    flipped = [batches(sb.open_store(data.path, flip=0.5), strategy, "pixel_values") for data in (general, preset)]
    assert flipped[0] == flipped[1] != batches(preset, strategy, "pixel_values")


def test_neither_a_skipped_records_message_nor_a_files_name_is_in_the_fingerprint(tmp_path):
    stores = []
    for name, bad in (("a.jsonl", '{"text": "cut'), ("b.jsonl", '{"text": "comma",}')):
        (tmp_path / name).write_text(f'{{"text": "one"}}\n{bad}\n{{"text": "two"}}\n')
        stores.append(sb.Tokens.build(tmp_path / name, tmp_path / name[0], tokenizer="bytes", skip_bad=True))
    [first], [second] = (data.problems for data in stores)
    assert first.message != second.message
    assert stores[0].fingerprint == stores[1].fingerprint
