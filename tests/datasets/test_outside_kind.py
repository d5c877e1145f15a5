"""The fifth kind of data on the architecture page, which uses public names only, gets all that the page promises."""

import json
import re
from pathlib import Path

import pytest

import snugbatch as sb


@pytest.fixture(scope="module")
def graphs():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert set(re.findall(r"\bsb\.(\w+)", code)) <= set(sb.__all__)
    assert "from snugbatch" not in code
    exec(code, namespace := {})
    return namespace["graphs"]


def delivered(batches):
    return [index for batch in batches for index in batch["indices"][batch["loss_weights"]].tolist()]


def test_ranks_take_equal_steps_within_the_budget(graphs):
    assert isinstance(graphs, sb.Dataset)
    ranks = [list(sb.Loader(graphs, sb.Padded({"edges": 100}), rank=rank, world_size=3)) for rank in range(3)]
    batches = [batch for rank in ranks for batch in rank]
    assert len({len(rank) for rank in ranks}) == 1
    assert max(batch["edges"][..., 0].size for batch in batches) <= 100
    assert sorted(delivered(batches)) == list(range(len(graphs)))


def test_it_resumes_under_another_budget_in_worker_processes(graphs):
    loader = sb.Loader(graphs, sb.Padded(128))
    before = [batch for _, batch in zip(range(5), loader, strict=False)]
    resumed = sb.Loader(graphs, sb.Padded(300), worker_type="process", start_method="fork")
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert sorted(delivered([*before, *resumed])) == list(range(len(graphs)))


def test_it_has_a_report(graphs, tmp_path):
    sb.Report(graphs, sb.Padded(128)).save(tmp_path / "graphs.html")
    assert "edges" in (tmp_path / "graphs.html").read_text("utf-8")
