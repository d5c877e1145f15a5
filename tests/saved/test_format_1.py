"""The oldest fixtures: a store of each kind in format 1, without the files that say where its inputs were."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from tests.records.graphs import Edges  # noqa: F401  One store names this class.

FOLDER = Path(__file__).parents[1] / "fixtures/stores/format-1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


def as_json(value):
    return json.loads(json.dumps(value, default=np.ndarray.tolist))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_store_opens_whole(name, cli):
    photos, expected = name == "images", EXPECTED[name]
    data = sb.open_store(FOLDER / name, **({"root": FOLDER / "photos"} if photos else {}))
    assert data.fingerprint == expected["fingerprint"]
    assert as_json([data.sizes(), data.repeats()]) == [expected["sizes"], expected["repeats"]]
    assert [str(problem) for problem in data.problems] == expected["problems"]
    for index, sample in enumerate(expected["samples"]):
        assert {key: np.asarray(data[index][key]).tolist() for key in sample} == sample
        if not photos:
            assert list(data.place(index)) == expected["places"][index]
        if "texts" in expected:
            assert data.decode(data[index]["tokens"]) == expected["texts"][index]
        if "colours" in expected:
            assert list(data.image(index).convert("RGB").getpixel((0, 0))) == expected["colours"][index]

    strategy = sb.AspectBuckets(16, 1, multiple_of=8) if photos else sb.Padded(batch_size=1)
    assert len(list(sb.Loader(data, strategy, shuffle=False, workers=0))) == len(expected["samples"])
    assert cli("check", FOLDER / name, *(["--root", FOLDER / "photos"] if photos else [])).status == 0


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_store_from_before_the_default_eos_is_only_opened_by_its_call(overwrite, tmp_path):
    old = sb.Tokens(shutil.copytree(FOLDER / "no-eos", tmp_path / "store"))
    records = [{"text": "rain"}, {"prompt": "sun", "completion": "snow"}]
    again = sb.Tokens.build(records, old.path, tokenizer=old.tokenizer, overwrite=overwrite)
    assert again.built.unchanged
    assert (again.fingerprint, again.describe(0)["text"]) == (old.fingerprint, "rain")
    with pytest.raises(sb.DataError, match="overwrite"):
        sb.Tokens.build(records, old.path, tokenizer=old.tokenizer, eos=True)
    changed = sb.Tokens.build(records[:1], old.path, tokenizer=old.tokenizer, overwrite=True)
    assert changed.describe(0)["text"] == "rain</s>"
