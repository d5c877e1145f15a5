import json

import pytest

from tests.loading.released_states import CASES, CURRENT, FOLDER, batches_after, loader_of, second_stretch, state_of


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", sorted({CURRENT, *FOLDER.glob("*.json")}), ids=lambda path: path.stem)
def test_a_released_state_is_followed_by_the_same_batches(path, case):
    released = json.loads(path.read_text("utf-8"))[case]
    assert all(released["batches"])
    assert batches_after(case, released["state"]) == released["batches"]


@pytest.mark.parametrize("case", CASES)
def test_the_state_is_saved_as_its_version_was_released(case):
    assert state_of(case) == json.loads(CURRENT.read_text("utf-8"))[case]["state"]


@pytest.mark.parametrize("case", CASES)
def test_planner_1_finishes_its_epoch_through_further_saves_and_planner_2_goes_on(case):
    released = json.loads((FOLDER / "format-1-planner-1.json").read_text("utf-8"))[case]
    loader = second_stretch(case, released["state"], rank=0)
    first = next(iter(loader))
    loader = second_stretch(case, loader.state_dict(), rank=0)
    assert [first, *loader] == released["batches"][0]
    fresh = loader_of(case, CASES[case][2], rank=0, world_size=2, accumulation=2)
    fresh.set_epoch(2)
    assert loader.state_dict() == fresh.state_dict()
    assert list(loader) == list(fresh)
