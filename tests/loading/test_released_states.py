import json

import pytest

from tests.loading.released_states import CASES, CURRENT, FOLDER, batches_after, state_of


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("path", sorted({CURRENT, *FOLDER.glob("*.json")}), ids=lambda path: path.stem)
def test_a_released_state_is_followed_by_the_same_batches(path, case):
    released = json.loads(path.read_text("utf-8"))[case]
    assert all(released["batches"])
    assert batches_after(case, released["state"]) == released["batches"]


@pytest.mark.parametrize("case", CASES)
def test_the_state_is_saved_as_its_version_was_released(case):
    assert state_of(case) == json.loads(CURRENT.read_text("utf-8"))[case]["state"]
