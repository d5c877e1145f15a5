"""The oldest fixtures: a store of each kind in format 1, without the files that say where its inputs were."""

import json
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
