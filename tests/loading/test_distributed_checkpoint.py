"""torch.distributed.checkpoint loads only the keys that a fresh object's state has."""

import json
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

import snugbatch as sb
from tests.loading.released_states import CASES, FOLDER, loader_of, second_stretch
from tests.loading.toys import plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def reloaded(saved, fresh, folder):
    dcp.save({"loader": saved}, checkpoint_id=folder)
    dcp.load({"loader": fresh}, checkpoint_id=folder)
    return fresh


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("kind", ["loader", "mix", "stream"])
def test_a_state_of_any_step_loads_into_a_fresh_loader(tmp_path, kind, steps):
    data = sb.Tokens.build([{"input_ids": [n] * (1 + n % 7)} for n in range(60)], tmp_path / "store", jobs=1)
    make = {
        "loader": lambda: sb.Loader(data, sb.Padded(16), accumulation=2),
        "mix": lambda: sb.Loader(sb.Mix([data, data.select(range(9))], [1, 2]), sb.Padded(16), accumulation=2),
        "stream": lambda: sb.Stream({"a": data}, [sb.Phase(20, sb.Padded(16))], accumulation=2),
    }[kind]
    list(islice(begun := make(), steps))
    assert plain(reloaded(begun, make(), tmp_path / "checkpoint")) == plain(make())[steps:]


@pytest.mark.parametrize("case", ["padded", "mix"])
def test_so_does_that_of_an_epoch_that_the_first_release_began(tmp_path, case):
    released = json.loads((FOLDER / "format-1-planner-1.json").read_text("utf-8"))[case]
    fresh = loader_of(case, CASES[case][2], rank=0, world_size=2, accumulation=2)
    assert list(reloaded(second_stretch(case, released["state"], rank=0), fresh, tmp_path)) == released["batches"][0]
