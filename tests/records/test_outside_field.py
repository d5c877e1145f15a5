"""A user's own field gets all that ours get. The tests of crashes and damage run on it too, as the kind "records"."""

import subprocess
import sys

import numpy as np
import pytest

import snugbatch as sb
from snugbatch import fields
from tests.records.graphs import Edges, ring


def rings(out, sizes, **options):
    records = [{"graph": ring(nodes), "nodes": nodes} for nodes in sizes]
    return sb.Records.build(records, out, fields={"edges": Edges("graph", **options), "nodes": fields.Value()})


def test_it_is_planned_by_its_size_mixed_and_cut(tmp_path):
    small, large = rings(tmp_path / "small", range(2, 9)), rings(tmp_path / "large", range(20, 24))
    mix = sb.Mix([small.select([6, 0, 3]), sb.Records(large.path)])
    assert mix.size_columns == ("edges",) and mix.sizes().tolist() == [8, 2, 5, 20, 21, 22, 23]
    seen = []
    for batch in sb.Loader(mix, sb.Padded(44, max_length=21, overlong="truncate")):
        assert batch["edges"][..., 0].size <= 44
        for edges, length, nodes in zip(batch["edges"], batch["edges_lengths"], batch["nodes"], strict=True):
            assert edges[:length].tolist() == [[node, (node + 1) % nodes] for node in range(min(nodes, 21))]
            assert (edges[length:] == -1).all()
            seen.append(nodes)
    assert sorted(seen) == [2, 5, 8, 20, 21, 22, 23]


def test_its_options_are_kept_and_compared(tmp_path):
    one_way, both_ways = rings(tmp_path / "a", [3]), rings(tmp_path / "b", [3], both_ways=True)
    assert sb.open_store(both_ways.path).sizes().tolist() == [6]
    with pytest.raises(ValueError, match="must have the same options of edges"):
        sb.Mix([one_way, both_ways])
    with pytest.raises(sb.DataError, match=r"(?s)changed from.*overwrite=True"):
        rings(tmp_path / "a", [3], both_ways=True)


def test_its_errors_name_the_record(tmp_path):
    with pytest.raises(sb.DataError, match="<records>:2: 'edges': 'x' is not a list of edges; write them"):
        sb.Records.build([{"edges": "0-1"}, {"edges": "x"}], tmp_path, fields={"edges": Edges()})


def test_a_field_that_could_not_be_opened_again_is_refused_before_the_build(tmp_path):
    class Scaled(sb.Field):
        def __init__(self, key=None):
            super().__init__(key)
            self.table = np.ones(3)

    with pytest.raises(TypeError, match=r"Scaled cannot be made again.*underscore"):
        sb.Records.build([{"x": 1}], tmp_path, fields={"x": Scaled()})


@pytest.mark.parametrize("value", [b"\0\1", "text", {"a": [1, None]}, 2.5])
def test_without_a_size_values_come_as_they_were_stored(value, tmp_path):
    data = sb.Records.build([{"x": value}] * 3, tmp_path, fields={"x": sb.Field()})
    assert sb.Loader(data, sb.Padded(batch_size=3))[0]["x"] == [value] * 3


SCRIPT = """
import sys
import snugbatch as sb, snugbatch.engines.tasks as tasks

class Doubled(sb.Field):
    def encode(self, value): return value * 2
    def size(self, stored): return len(stored)

tasks.SMALL_INPUT_BYTES = 0
data = sb.Records.build(sys.argv[1], sys.argv[2], fields={"word": Doubled()}, shard_bytes=8, jobs=2)
print(data.summary()["shards"], data[1]["word"])
"""


def test_a_class_of_the_script_reaches_the_workers_and_is_not_needed_to_plan_or_check(tmp_path, cli):
    (tmp_path / "words.txt").write_text("ab\ncde\nfghi\njk\n")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "words.txt", tmp_path / "store"]
    shards, word = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert int(shards) > 1 and word == "cdecde"

    assert cli("plan", tmp_path / "store", "--json").json["samples"] == 4
    assert cli("check", tmp_path / "store").status == 0
    assert "cdecde" in cli("show", tmp_path / "store").out
    with pytest.raises(ValueError, match="has a field of the class Doubled; import it"):
        sb.Records(tmp_path / "store")[0]


def test_two_classes_of_one_name_are_not_confused_in_silence():
    type("Namesake", (sb.Field,), {"__module__": "graphs"})
    with pytest.warns(sb.DataWarning, match="graphs and meshes both have a field called Namesake"):
        type("Namesake", (sb.Field,), {"__module__": "meshes"})
