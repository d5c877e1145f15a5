"""The same input gives the first release's store, and the same batch plan gives its batch."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from tests import released_batches as released

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
STORES = Path("../stores")
BUILDS = list(released.BUILDS)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released").resolve()
    with zipfile.ZipFile(released.FIXTURE) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def among_the_inputs(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked / "inputs")


@pytest.mark.parametrize("name", BUILDS)
def test_a_released_store_is_up_to_date(name, expected, tmp_path):
    data = released.BUILDS[name](shutil.copytree(STORES / name, tmp_path / name))
    assert data.built.unchanged
    assert data.fingerprint == expected[name]["contents"]["fingerprint"]


@pytest.mark.parametrize("name", BUILDS)
def test_a_new_build_gives_the_released_store(name, expected, tmp_path):
    released.BUILDS[name](tmp_path / name)
    for local in ("sources.json", "problems.jsonl"):
        (tmp_path / name / local).unlink()
    found, pinned = released.contents(released.dataset(name, tmp_path)), dict(expected[name]["contents"])
    if name.startswith("photos"):  # Some take their captions from their names, which a new store says.
        found["problems"] = found["problems"][: len(pinned["problems"])]
    fingerprints = found.pop("fingerprint"), pinned.pop("fingerprint")
    assert found == pinned
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.parametrize("case", released.CASES)
def test_samples_sizes_and_repeats_are_the_released_ones(case, expected):
    assert released.contents(released.dataset(case, STORES)) == expected[case]["contents"]


@pytest.mark.parametrize("case", released.CASES)
def test_the_same_batch_plan_gives_the_released_batch(case, expected):
    data = released.dataset(case, STORES)
    assert expected[case]["batches"]
    for pinned in expected[case]["batches"]:
        strategy, _ = released.plans(case)[pinned["strategy"]]
        batch, levels = released.collated(data, pinned["plan"], strategy)
        assert batch == pinned["batch"], pinned["plan"]
        if levels is not None:
            assert np.abs(levels.ravel() - np.frombuffer(bytes.fromhex(pinned["levels"]), np.uint8)).max() <= 1


@pytest.mark.parametrize("case", released.VIEWS)
def test_a_batch_within_its_epoch_is_the_same_but_counts_the_whole_update(case):
    """A batch plan that is made by hand is an update of its own, and finds no draws kept from planning."""
    data, unplanned = released.dataset(case, STORES), released.dataset(case, STORES)
    for strategy, options in released.plans(case):
        plan = sb.plan(data, strategy, **options)
        for first in range(0, len(plan), plan.accumulation):
            steps = range(first, min(first + plan.accumulation, len(plan)))
            update = [plan.batch(step, rank) for step in steps for rank in range(plan.world_size)]
            batches = [dict(data.collate(batch_plan)) for batch_plan in update]
            for batch_plan, batch in zip(update, batches, strict=True):
                alone = dict(unplanned.collate(released.batch_plan(released.plan_fields(batch_plan), strategy)))
                if "num_items_in_batch" in alone:
                    targets = sum(np.count_nonzero(each["labels"] != -100) for each in batches)
                    alone["num_items_in_batch"] = max(targets, 1) / plan.world_size
                assert released.plain(batch) == released.plain(alone)
