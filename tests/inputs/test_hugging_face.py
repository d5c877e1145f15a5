"""Arrow and Hugging Face data give what the same records give as JSON Lines."""

import datetime
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from snugbatch.core.problems import DataError
from tests.inputs.support import json_lines, read, save


def calling(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


ASKING = {"role": "user", "content": "Hi"}
EVEN_TYPES = [
    {"messages": [ASKING, calling(city="Oslo", days=[1, None])], "options": {"think": True}},
    {"messages": [ASKING | {"name": "Ann"}, calling(ticker="A", range={"from": 1})], "options": {"effort": "low"}},
]
UNEVEN = {
    "an optional key": [{"messages": [ASKING]}, {"messages": [ASKING | {"weight": 0}]}],
    "uneven arguments": [{"messages": [calling(city="Oslo", n=None)]}, {"messages": [calling(ticker="é/", n=0.5)]}],
    "text or parts": [{"messages": [ASKING]}, {"messages": [{"role": "user", "content": [{"text": "a"}]}]}],
    "all of them": EVEN_TYPES,
}


def test_no_record_gets_the_keys_of_another(tmp_path):
    table = pa.Table.from_pylist(EVEN_TYPES)
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = datasets.Dataset(table, fingerprint="even")
    streamed = dataset.to_iterable_dataset()
    for inputs in [table, tmp_path / "a.parquet", dataset, streamed, streamed.map(dict)]:
        assert read(inputs).values == EVEN_TYPES


@pytest.mark.parametrize("case", UNEVEN)
def test_uneven_records_come_back_from_a_dataset_as_they_went_in(tmp_path, case):
    path = save(tmp_path / "a.jsonl", json_lines(UNEVEN[case]))
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for inputs in [dataset, tmp_path / "a.parquet", tmp_path / "saved", dataset.to_iterable_dataset()]:
        assert read(inputs).values == read(path).values


def test_maps_are_objects_and_dates_are_text():
    day, noon = datetime.datetime(2020, 1, 2), datetime.datetime(2020, 1, 2, 12)
    table = pa.table(
        {
            "map": pa.array([[("a", day)]], pa.map_(pa.string(), pa.timestamp("s"))),
            "times": pa.array([[noon, None]], pa.large_list(pa.timestamp("s"))),
            "empty": pa.array([None], pa.date32()),
            "translation": [{"de": "a", "en": None}],
        }
    )
    assert json.dumps(read(table).values) == (
        '[{"map": {"a": "2020-01-02"}, "times": ["2020-01-02T12:00:00", null], "empty": null,'
        ' "translation": {"de": "a", "en": null}}]'
    )


def test_broken_json_in_a_cell_costs_only_its_row():
    reading = read(pa.table({"a": pa.array(["{", "[1]"], pa.json_())}))
    assert (reading.records, [problem.line for problem in reading.problems]) == ([(2, {"a": [1]})], [1])


def texts(*values):
    return datasets.Dataset.from_dict({"text": values})


def test_a_folder_saved_twice_gives_only_the_live_records(tmp_path):
    texts("old", "older").save_to_disk(tmp_path, num_shards=2)
    texts("new").save_to_disk(tmp_path, num_shards=1)
    assert read(tmp_path, texts=True).values == ["new"]


def test_a_missing_shard_is_an_error(tmp_path):
    texts("a", "b").save_to_disk(tmp_path, num_shards=2)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"the shard 'data-00001-of-00002\.arrow' is missing"):
        read(tmp_path)


def test_splits_are_never_merged(tmp_path):
    splits = datasets.DatasetDict(train=texts("a"), test=texts("b"))
    splits.save_to_disk(tmp_path / "both")
    for folder in [tmp_path, tmp_path / "both"]:
        with pytest.raises(DataError, match=r"both: this folder holds the splits 'train', 'test'.*both/train"):
            read(folder)
    with pytest.raises(TypeError, match="'train', 'test'; give one split"):
        read(splits)
    datasets.DatasetDict(train=texts("a")).save_to_disk(tmp_path / "one")
    assert read(tmp_path / "both/train").values == read(tmp_path / "one").values == [{"text": "a"}]
